"""Tables of a compiled step."""
