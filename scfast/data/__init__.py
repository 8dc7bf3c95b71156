"""From files to cells that a model can read."""
