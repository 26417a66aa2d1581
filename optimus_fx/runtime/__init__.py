"""What needs live ranks: process groups, sharded parameters, the step and checkpoints."""
