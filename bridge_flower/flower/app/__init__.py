"""The bundled Flower app, for simulated and real SuperNodes, and its launcher."""
