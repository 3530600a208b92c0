"""Moves of channels and pixels between convolutions."""
