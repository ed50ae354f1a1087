"""What the launchers that start ranks on one host have in common."""
