"""Read quantized operators, as Q and DQ nodes or as onnxruntime fuses them, for any device."""
