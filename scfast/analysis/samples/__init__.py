"""Differential expression with samples as the replicates."""
