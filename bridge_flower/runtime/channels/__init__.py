"""What happens to a packet on its way from one node to the inbox of another."""
