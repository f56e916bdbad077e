"""The Flask adapter of agensgraph-pool."""
