"""Convert another fine-tuner's config. Each of its keys is carried, or named as not needed or not supported."""
