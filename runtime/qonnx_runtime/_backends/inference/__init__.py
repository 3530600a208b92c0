"""Find each tensor's type and shape in the graph that onnxruntime has optimized.

A file may declare anything: -1 or one name for all its dynamic axes, or the shapes from before an
edit. Only its inputs' ranks and fixed sizes are checked at each run. So every shape is derived
again, from those and the constants. Two sizes are then equal only if they are so on every input.
"""
