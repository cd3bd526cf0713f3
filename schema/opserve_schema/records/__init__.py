"""Specs for tf.Example features, and reports on TFRecord files."""
