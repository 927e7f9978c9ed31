"""Features and training on one accelerator, against PyTorch on the same device."""
