"""Generating text: the one engine, how it chooses tokens, and how each kind of model is fed."""
