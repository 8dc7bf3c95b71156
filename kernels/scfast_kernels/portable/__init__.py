"""Kernels whose source is compiled both for the CPU and for CUDA."""
