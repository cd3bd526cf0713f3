"""tf.Example records, and TFRecord files."""
