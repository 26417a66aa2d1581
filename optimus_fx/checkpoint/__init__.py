"""A live run's state, saved, loaded and exported. `storage` knows the files."""
