"""What carries the edges that cross hosts."""
