"""Post-training quantization (PTQ) in NumPy: from statistics to a plan's numbers. No model runs."""
