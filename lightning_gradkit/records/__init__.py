"""Callbacks that keep a run's rows and incidents."""
