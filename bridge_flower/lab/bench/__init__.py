"""What `bridge-flower bench` measures. Each suite yields contests: rivals, side by side."""
