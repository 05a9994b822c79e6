"""From a series to batches, and from those to a model's inputs."""
