"""`fit` and `Stepper`: training a model that you already have."""
