"""`task.embed`: a text for an embedding model. The output is its vector, and rows share requests."""
