"""Swap nodes of a graph for our kernels, without changing a bit of any result.

Each rewrite matches the arithmetic itself, never a function's name, so a file whose `PACT` has
another body keeps that body, and a file from another tool is sped up too.
"""
