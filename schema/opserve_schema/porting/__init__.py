"""A layer described in words, and in the code of other frameworks."""
