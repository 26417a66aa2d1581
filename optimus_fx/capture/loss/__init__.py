"""Makes the average of the microbatches' losses the loss of one batch that holds them all."""
