"""Errors, intervals and baselines, and the files and pictures that show them."""
