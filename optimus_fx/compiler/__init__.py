"""The one path from a record to a verified program, for `step` and `explain` alike."""
