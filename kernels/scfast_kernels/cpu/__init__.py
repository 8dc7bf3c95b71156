"""CPU kernels: SIMD loops, cut into tasks that the threads of XLA share."""
