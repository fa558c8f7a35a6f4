"""What the nodes learn: a built-in model, a user's torch module, or a user's Flower app."""
