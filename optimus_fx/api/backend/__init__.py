"""`torch.compile(model, backend="optimus")`: the Triton lowering, for one device."""
