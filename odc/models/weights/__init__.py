"""A rank's shards of a model's weights, and reading and writing them as a Hugging Face folder."""
