"""See each call that a model makes, and apply its quantizers."""
