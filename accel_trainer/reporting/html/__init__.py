"""report.html and loss.png, made from what a run folder holds."""
