"""`bridge-flower init`."""


def init() -> None:
    raise NotImplementedError
