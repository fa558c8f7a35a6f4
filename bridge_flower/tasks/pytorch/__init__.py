"""A user's `TorchTask` at work. These modules load torch."""
