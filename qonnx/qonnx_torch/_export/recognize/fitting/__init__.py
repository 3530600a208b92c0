"""Prove that a formula is a uniform quantizer, and find its `Grid`."""
