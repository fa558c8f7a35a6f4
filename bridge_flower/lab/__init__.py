"""Tools around runs: sweeps, reports, the audit, the live page, the graph check and benchmarks."""
