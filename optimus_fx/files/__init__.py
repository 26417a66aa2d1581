"""Job and plan files, read as people save them."""
