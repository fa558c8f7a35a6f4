"""What the rules compute from a sequence of vectors, for NumPy arrays and for tensors."""
