"""The cases that `check` runs on a machine's devices."""
