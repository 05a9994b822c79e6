"""Everything that observes a run. Nothing here changes it."""
