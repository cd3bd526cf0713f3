"""tf.Example: `scan.py` reads records into columns, and the other files shape those."""
