"""Quantize an unedited float model."""
