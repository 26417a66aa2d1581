"""What needs live ranks: the step, and all that it runs on."""
