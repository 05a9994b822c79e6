"""The detectors that the recipe trains."""
