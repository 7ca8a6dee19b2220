"""Callbacks that look after the training process itself."""
