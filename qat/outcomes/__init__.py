"""Chooses each layer's width for a user who names a size or a loss, and not a scheme."""
