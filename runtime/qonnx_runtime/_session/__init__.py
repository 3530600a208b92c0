"""`Session`, and the tensors that it takes and gives."""
