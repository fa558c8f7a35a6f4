"""All that touches Flower. The modules here serve both the bundled app and the drop-ins."""
