"""Checkpoints, and resuming from them exactly."""
