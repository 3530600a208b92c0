"""Adapt each way of quantizing a model, so that all are captured alike. See `base.Frontend`."""
