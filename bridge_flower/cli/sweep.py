"""`bridge-flower sweep`."""


def sweep() -> None:
    raise NotImplementedError
