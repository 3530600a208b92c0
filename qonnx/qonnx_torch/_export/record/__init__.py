"""Run a captured graph, and record what it computes at each quantizer."""
