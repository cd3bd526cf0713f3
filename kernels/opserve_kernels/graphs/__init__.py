"""Many ops as one: pipelines and models."""
