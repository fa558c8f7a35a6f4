"""A node on a machine of its own: its links, its certificates, its folder and its fleet."""
