"""A peer's own data, which changes while it trains."""
