"""`make gpu-check`: all that a machine with no GPU cannot check."""
