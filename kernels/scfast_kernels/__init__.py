"""Numerical kernels: arrays in, arrays out, with no knowledge of AnnData, Keras or scfast."""
