"""Ways in for people who already have a model."""
