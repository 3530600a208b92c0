"""Search the graph for quantizers of activations, and for hand-made hard activations."""
