"""Ways in from Python: training a model that you have, using a stored run, and sweeps."""
