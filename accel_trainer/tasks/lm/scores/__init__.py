"""Scores besides the loss."""
