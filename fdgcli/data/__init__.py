"""Finding images, splitting them, and the shard format."""
