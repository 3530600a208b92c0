"""Rewrite a graph for our kernels, on each device."""
