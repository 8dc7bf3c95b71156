"""The bridge that lets XLA call numba kernels, through its foreign function interface."""
