"""Finding a backdoor in a torch module, and taking it out, with a few clean samples."""

from bridge_flower.common import ConfigError


class Unrepairable(ConfigError):  # noqa: N818
    """The model or the samples are of a kind that can be neither scanned nor repaired."""
