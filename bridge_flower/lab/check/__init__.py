"""`bridge-flower check`: whether a graph tolerates b faulty nodes."""
