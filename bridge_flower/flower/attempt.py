"""What the server stores of a direct run, so that a later Flower run can find its devices."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ValidationError

from bridge_flower.common import ConfigError
from bridge_flower.common.durable import write_whole
from bridge_flower.flower.grid import logger

NAME = "devices.json"


class Attempt(BaseModel):
    """One start of the devices. A run that is resumed has several, of which the last is stored."""

    format: Literal[1] = 1
    name: str
    """What the devices call it when they talk to each other, and to the watcher."""
    addresses: dict[str, str]
    run: str
    """What they name their folders by. It is the same in every attempt."""
    identity: dict[str, Any] = {}
    """What a resumed run must agree on, unless the folder's summary holds that."""

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        path = folder / NAME
        try:
            return cls.model_validate_json(path.read_bytes()) if path.exists() else None
        except OSError as error:
            raise ConfigError(f"Cannot read {path} ({error.strerror}).") from None
        except ValidationError:
            raise ConfigError(
                f"{path} is damaged, or a later release wrote it. Restore it, or upgrade."
            ) from None

    def save(self, folder: Path) -> None:
        """The run can do without the file, so a failure is only a warning."""
        try:
            folder.mkdir(parents=True, exist_ok=True)
            write_whole(folder / NAME, self.model_dump_json(indent=2).encode())
        except OSError as error:
            logger.warning(
                "Cannot write to %s (%s), so no later run can take these devices over.",
                folder,
                error.strerror,
            )
        else:
            logger.info(
                'If an outage ends this Flower run, the devices go on. Give resume="%s" to '
                "follow them again and collect their results.",
                folder,
            )
