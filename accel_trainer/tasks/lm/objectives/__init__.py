"""What training minimises, and how it is scored."""
