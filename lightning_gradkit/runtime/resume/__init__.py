"""What ``ExactResume`` is made of: a recorder that follows a run, and a replay that returns to its points."""
