"""Jobs: training runs that are described by their shapes, and simulated without a model."""
