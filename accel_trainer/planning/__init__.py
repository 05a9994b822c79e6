"""`accel-trainer plan`: what a job would need, found without a GPU or the weights."""
