"""A federation of peers whose members change: the operator's side, and a member's."""
