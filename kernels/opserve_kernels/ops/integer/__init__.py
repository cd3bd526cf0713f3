"""Arithmetic on int8 and uint8, which gives the same bits on every CPU."""
