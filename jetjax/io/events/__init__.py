"""Readers of generator and detector event files, with one module per format."""
