"""The commands of `optimus-fx`, one a file."""
