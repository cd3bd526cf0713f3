"""Finds where a port went wrong: in one convolution, or between two models."""
