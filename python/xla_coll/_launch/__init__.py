"""Places in a job, and what the launchers that start ranks on one host have in common."""
