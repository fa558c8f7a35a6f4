"""What a module holds beside its trained parameters, in a node's state and in files."""
