"""Using a trained forecaster: predicting and exporting."""
