"""The run directory: reading, writing and migrations. No other package knows its layout."""
