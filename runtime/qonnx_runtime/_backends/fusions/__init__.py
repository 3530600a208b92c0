"""Swap nodes for kernels that every device has, without changing a bit of any result.

Each fusion matches the arithmetic itself, never a function's name, so a file whose `PACT` has
another body keeps that body, and a file from another tool is sped up too.
"""
