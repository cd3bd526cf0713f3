"""A file for each family of ops: the steps that they become, and their kernels."""
