"""What a quantized model stores."""
