"""Where the checkout's folders are, for tests that each work in a folder of their own."""

from pathlib import Path

HELPERS = Path(__file__).parent
TESTS = HELPERS.parent
ROOT = TESTS.parent
