"""Label transfer: a classifier of cell types, and a test for types that the reference lacks."""
