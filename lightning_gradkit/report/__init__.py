"""Reading, diagnosing and drawing a run record."""
