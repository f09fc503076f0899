"""What kernels are built from. Only this folder knows numba."""
