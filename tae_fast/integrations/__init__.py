"""A file for each outside library. `import tae_fast` loads none of those libraries."""
