"""A task's samples, and the batches in which they reach its module."""
