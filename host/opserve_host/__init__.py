"""What the client and the kernels both ask of the machine: memory and output files."""
