"""Scores beside the loss: multiple choice and generated answers."""
