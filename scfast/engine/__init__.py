"""Runs models: back ends, fused operations, the compiled loop and its schedule."""
