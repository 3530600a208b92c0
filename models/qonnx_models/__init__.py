"""Reference models and runnable examples. Nothing here is a stable interface."""
