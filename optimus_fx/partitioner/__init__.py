"""Finds the encoders and the LLM, cuts them into stages, and chooses each weight's shard."""
