"""Making a user's module, and running it for one node after another."""
