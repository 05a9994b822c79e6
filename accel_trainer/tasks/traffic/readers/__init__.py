"""From files to a series of readings, and to a road graph."""
