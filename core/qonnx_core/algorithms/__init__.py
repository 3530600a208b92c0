"""Post-training quantization (PTQ) in NumPy. `pipeline.py` lists the algorithms, in order."""
