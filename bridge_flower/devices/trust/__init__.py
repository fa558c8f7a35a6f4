"""Who belongs to a federation: its authority, certificates and rosters."""
