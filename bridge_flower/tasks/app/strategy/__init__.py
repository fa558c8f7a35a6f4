"""An app's ServerApp and strategy, and the replies that reach it on a star."""
