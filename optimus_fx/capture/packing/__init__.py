"""Rewrites a record to compute only the rows, such as tokens, that the loss can depend on."""
