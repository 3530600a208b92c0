"""Graph passes, one to a file. `lower.py` gives their order."""
