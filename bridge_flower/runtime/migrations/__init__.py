"""All that is known of how earlier releases stored things. Whatever reads a stored thing calls it.

| Module | Brings up to date |
|---|---|
| `keys` | The keys in a config, a sweep's file or list of cells, and a federation file |
| `runs` | A run's identity, summary and checkpoint |
| `rosters` | A signed roster |
"""
