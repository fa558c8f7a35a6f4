"""What the nodes learn: data sets, partitions and models."""
