"""What the benchmarks share: alternating timed steps, and peak memory."""
