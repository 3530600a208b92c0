"""Quantization-aware training (QAT): rounding with gradients, and the switches for it."""
