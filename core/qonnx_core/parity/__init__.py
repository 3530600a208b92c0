"""Compare a file's tensors with PyTorch's, and report the outcome."""
