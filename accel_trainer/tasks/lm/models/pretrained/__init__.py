"""Models from transformers."""
