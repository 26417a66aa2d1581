"""Chooses what a plan leaves open: estimates every candidate, then schedules the best few."""
