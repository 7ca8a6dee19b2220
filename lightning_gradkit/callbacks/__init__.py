"""The callbacks, one job a file."""
