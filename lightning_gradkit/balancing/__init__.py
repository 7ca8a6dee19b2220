"""Loss weights from gradient norms."""
