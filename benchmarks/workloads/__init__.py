"""The models and batches that are trained."""
