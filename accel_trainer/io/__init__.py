"""Files, text and figures, for the core and for tasks. Nothing here imports torch."""
