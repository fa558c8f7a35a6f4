"""From a config to results: the plan, the host that steps the nodes, and the files."""
