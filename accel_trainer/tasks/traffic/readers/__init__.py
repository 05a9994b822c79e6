"""From files to a series of readings, and to a road graph. pandas and h5py load only for the formats that need them."""
