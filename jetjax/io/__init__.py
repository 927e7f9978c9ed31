"""Readers and writers of files, with one module per format."""
