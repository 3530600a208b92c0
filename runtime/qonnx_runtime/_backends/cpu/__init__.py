"""The rewrites for our CPU kernels."""
