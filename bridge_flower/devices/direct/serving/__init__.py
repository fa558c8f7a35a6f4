"""What a peer answers, and to whom."""
