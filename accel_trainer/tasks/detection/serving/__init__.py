"""Using a trained detector: predicting and exporting."""
