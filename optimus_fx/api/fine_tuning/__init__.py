"""What each rank of `optimus-fx train` does. It needs the packages of the `train` extra."""
