"""The simulator and the planner, against published and measured runs."""
