"""This rank's pieces of the parameters, and the optimizers that see them."""
