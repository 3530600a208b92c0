"""What quantize and export both need of PyTorch."""
