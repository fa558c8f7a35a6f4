"""Models as users hold them, which the rules take apart and put together again."""
