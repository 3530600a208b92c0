"""Where quantizers go, on a graph that knows no framework."""
