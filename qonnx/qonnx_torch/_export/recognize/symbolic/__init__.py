"""Write pointwise nodes as formulas, and reason about them over ranges of inputs."""
