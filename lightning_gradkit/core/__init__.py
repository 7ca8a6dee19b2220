"""Maths on tensors. Imports torch alone."""
