"""Models that torch.ao has converted, whose kernels work on quantized tensors."""
