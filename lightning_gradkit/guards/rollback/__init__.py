"""Returning to good weights."""
