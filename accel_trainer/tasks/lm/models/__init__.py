"""The models that the recipe trains."""
