"""How earlier releases stored things. Whatever reads a stored thing brings it up to date here.

| Module | Brings up to date |
|---|---|
| `keys` | The keys in a config, a sweep's file or list of cells, and a federation file |
| `runs` | A run's identity, summary and checkpoint |
| `rosters` | A signed roster |

State that only the live app or module can complete is left to `tasks`, when it resumes a node.
"""
