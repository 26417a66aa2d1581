"""Conversations with images: from a data file to labelled microbatches."""
