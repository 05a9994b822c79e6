"""Folders of tensors and JSON that are either whole or known not to be. docs/checkpoints.md gives the format."""
