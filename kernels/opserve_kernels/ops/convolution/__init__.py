"""Convolution. `layer.py` chooses a kernel family; each family has a file."""
