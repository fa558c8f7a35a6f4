"""The samples that a defence may trust, and the forms of the key that names them."""

import re

OWN = "own"
"""Each node trusts its own training samples."""


def names_a_function(trusted: int | str) -> bool:
    """Say whether it is `module:name` or `file.py:name`, as for an app."""
    return bool(re.fullmatch(r"([\w.]+|.+\.py):(?!\d)[\w.]+", str(trusted)))
