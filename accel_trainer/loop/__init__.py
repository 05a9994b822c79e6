"""When things happen in a run, and each update, validation and rollback."""
