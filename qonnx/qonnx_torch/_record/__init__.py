"""Capture and recognize a model, and record what it computes at each quantizer."""
