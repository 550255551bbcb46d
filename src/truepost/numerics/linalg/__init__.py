"""Linear algebra on batches of problems."""
