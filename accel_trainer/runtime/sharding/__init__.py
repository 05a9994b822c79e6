"""Models that are too large for one device: FSDP, and weights that are computed only where they are needed."""
