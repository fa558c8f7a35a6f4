"""Writing and renaming files so that a power cut leaves either the old state or the new."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def write_whole(path: Path, data: bytes, mode: int = 0o666) -> None:
    with replacing(path) as draft:
        draft.touch(mode)
        draft.write_bytes(data)


@contextmanager
def replacing(path: Path, backup: Path | None = None) -> Iterator[Path]:
    """Yield a draft, which takes the place of a file once the block has written it.

    The old file becomes the `backup`. The backup before it goes first, so that the disk never holds
    more than two copies.
    """
    draft = path.with_name(f"{path.name}.part")
    try:
        if backup and path.exists():
            backup.unlink(missing_ok=True)
        yield draft
        sync(draft)
        if backup and path.exists():
            path.replace(backup)
        rename(draft, path)
    except BaseException:
        with suppress(OSError):
            draft.unlink()
        raise


def rename(source: Path, target: Path) -> None:
    """A name belongs to its folder, so a sync of the file alone does not keep it."""
    source.replace(target)
    for folder in dict.fromkeys([target.parent, source.parent]):
        sync(folder)


def make_folder(path: Path, mode: int = 0o777) -> None:
    """Make a folder and those above it, unless they exist."""
    made = [folder for folder in (path, *path.parents) if not folder.exists()]
    path.mkdir(mode, parents=True, exist_ok=True)
    for folder in made:
        sync(folder.parent)


def state_home() -> Path:
    """Return the user's folder for what must outlive any `out`."""
    usual = os.path.expanduser("~/.local/state")  # noqa: PTH111 (a service may have no home)
    return Path(os.environ.get("XDG_STATE_HOME") or usual) / "bridge-flower"


def sync(path: Path) -> None:
    """Put a file, or a folder's list of names, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)
