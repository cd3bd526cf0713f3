"""TFRecord files, streamed in blocks so that memory does not grow with their size."""
