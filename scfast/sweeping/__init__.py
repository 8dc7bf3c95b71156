"""`sweep`: train a grid of settings and seeds, and choose among them on validation cells."""
