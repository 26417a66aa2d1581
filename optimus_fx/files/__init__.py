"""The TOML tables of plan and job files, read as people save them."""
