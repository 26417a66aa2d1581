"""What a live run measures, and what the scheduler learns from it."""
