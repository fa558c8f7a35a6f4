"""The ServerApp and ClientApp that we ship, for simulated and real SuperNodes."""
