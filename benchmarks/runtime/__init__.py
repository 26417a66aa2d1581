"""Training steps on live ranks: their time and memory, beside those of peers."""
