"""Which examples come when, and getting them to the device."""
