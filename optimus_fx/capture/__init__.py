"""Model to one ATen graph of forward and backward, with module paths and guards."""
