"""Using a trained model: generating, predicting and exporting."""
