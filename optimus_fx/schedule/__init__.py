"""Orders one LLM replica's work in time. Knows durations and dependencies, and nothing of FX."""
