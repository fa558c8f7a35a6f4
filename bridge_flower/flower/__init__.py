"""All that touches Flower: strategies, client mods, the bundled app and its launcher."""
