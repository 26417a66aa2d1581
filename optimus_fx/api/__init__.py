"""What users call: `compile`, `explain`, the command line and the `torch.compile` backend."""
