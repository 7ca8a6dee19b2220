"""A small language model that shows the kit at work."""
