"""Python runs this in each process that a test starts, since `conftest.py` puts it on the path.

Those processes spend most of their time on imports, and a third of that on collecting garbage.
"""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
