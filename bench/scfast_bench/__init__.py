"""`scfast bench`: workloads, peers and profiles."""
