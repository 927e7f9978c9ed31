"""Benchmarks. Each peer is timed in the same process as jetjax, on the same core."""
