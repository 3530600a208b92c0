"""Graph passes, one to a file. `lowering.pipeline` gives their order."""
