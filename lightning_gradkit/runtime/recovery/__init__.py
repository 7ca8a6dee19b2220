"""What SpikeGuard and Rollback are made of."""
