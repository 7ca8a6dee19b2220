"""Callbacks that clip gradients."""
