"""The bytes between peers, the gRPC that carries them, and why a call failed."""
