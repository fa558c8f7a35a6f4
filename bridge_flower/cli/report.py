"""`bridge-flower report`."""


def report() -> None:
    raise NotImplementedError
