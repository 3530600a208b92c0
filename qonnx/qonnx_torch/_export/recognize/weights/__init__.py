"""Find the quantized weights among a graph's constants, and how to store each."""
