"""Show a PyTorch model to the core: its graph for placement, its tensors for the algorithms."""
