"""Operations whose implementation depends on the compiler and the device.

Each has one reference implementation in plain JAX, which TPUs and exporters get. A CPU or CUDA
implementation stands beside it only where a benchmark shows that it pays, and is tested against it.
"""
