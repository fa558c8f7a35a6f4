"""What a peer finds out and tells about its own model and its neighbours."""
