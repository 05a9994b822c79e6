"""Using a trained detector on images and videos."""
