"""`bridge-flower check`."""


def check() -> None:
    raise NotImplementedError
