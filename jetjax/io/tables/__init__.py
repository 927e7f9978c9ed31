"""Readers of tables with one jet or event per row, with one module per format."""
