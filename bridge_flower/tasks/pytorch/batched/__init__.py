"""Many nodes' gradients or predictions from one pass through a module."""
