"""Models that torch.ao or torchao has prepared for quantization-aware training (QAT)."""
