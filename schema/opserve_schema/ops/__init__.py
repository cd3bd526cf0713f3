"""What each op means: a file for each family, and `table.py`, which lists them all."""
