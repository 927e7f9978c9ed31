"""The self-contained HTML reports of `compare` and `explain`."""
