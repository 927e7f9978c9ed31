"""Exporting trained taggers to formats that run without jetjax."""
