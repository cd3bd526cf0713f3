"""Tensors: their dtypes, their forms in a request, and JSON and binary framing."""
