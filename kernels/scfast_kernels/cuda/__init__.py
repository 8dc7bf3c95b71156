"""CUDA kernels, from the same arithmetic as the CPU kernels."""
