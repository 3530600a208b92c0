"""Steps around convolutions that only the CPU has kernels for."""
