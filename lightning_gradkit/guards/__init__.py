"""Callbacks that keep bad steps away from the weights."""
