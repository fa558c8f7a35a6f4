"""What a peer asks of its neighbours, and what their answers add up to."""
