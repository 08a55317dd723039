"""`onward run` and `onward.run`: the rows of files, or of a Python iterable."""
