"""What the built-in tasks share. None of it is public."""
