"""The machine and the other processes: devices, precision, launchers, signals and failures."""
