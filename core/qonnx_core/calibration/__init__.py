"""Run a model to observe, measure and rank it. `pipeline.py` has the order of the steps."""
