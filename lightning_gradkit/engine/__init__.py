"""What several features share, built on Lightning."""
