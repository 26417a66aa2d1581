"""The one path from a record to a verified program, for `step`, `explain` and their search of plans."""
