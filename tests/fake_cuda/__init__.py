"""A CUDA device that is not there: it traces, differentiates and lowers, and runs no kernel."""
