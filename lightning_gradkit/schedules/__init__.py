"""Learning rates that count real updates."""
