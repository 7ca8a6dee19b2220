"""Names the silent bugs of a run while it trains."""
