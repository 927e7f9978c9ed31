"""Process-level support: files, locks, hosts, workers, progress, and the `compute` pipeline."""
