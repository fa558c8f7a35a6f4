"""A working directory of its own for an app that saves things, so that no two runs meet in it."""

import ast
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import chdir, contextmanager, suppress
from pathlib import Path, PurePath
from typing import Self

from bridge_flower.tasks.app.project import Project

_MAY_SAVE = re.compile(rb"mkdir|makedirs|wandb|def start\(|Server\):")
_SAVES = re.compile(r"\.(save(z\w*|_weights|_pretrained|_model)?|dump)\(|save_file\(")
_GOES_UP = re.compile(rb"""["']\.\.["'/]""")
_OUTPUTS = re.compile(r"^(out|result|checkpoint|ckpt|log|wandb|save)")
_MODELS = (".pt", ".pth", ".ckpt", ".safetensors", ".keras", ".h5")
_MOST_COPIED = 2**26


class Scratch:
    """It shows what the real directory holds, and is deleted with the app. Without a `root`, the
    app works in the real one."""

    def __init__(self, root: Path | None = None) -> None:
        self._root = root

    @classmethod
    def for_app(cls, project: Project, settings: object) -> Self:
        """Other apps keep the real directory, where a download is then made only once."""
        texts = [repr(settings).encode(), *(file.read_bytes() for file in project.sources())]
        saves = any(_MAY_SAVE.search(text) or _saves_in_a_round(text) for text in texts)
        if not saves or any(map(_GOES_UP.search, texts)):
            return cls()
        scratch = cls(root := Path(tempfile.mkdtemp(prefix="bridge-flower-app-")).resolve())
        weakref.finalize(scratch, shutil.rmtree, root, ignore_errors=True)
        _mirror(Path.cwd(), root, _MOST_COPIED, b"".join(texts), everything=False)
        return scratch

    @contextmanager
    def entered(self) -> Iterator[None]:
        if self._root is None:
            yield
            return
        # Or each attacked run would join the user's experiments at Weights & Biases.
        is_chosen = "WANDB_MODE" in os.environ
        os.environ.setdefault("WANDB_MODE", "disabled")
        try:
            with chdir(self._root):
                yield
        finally:
            if not is_chosen:
                os.environ.pop("WANDB_MODE", None)

    def holds(self, value: object) -> bool:
        """Say whether a value names a place in it, which means nothing to another process."""
        if not (self._root and isinstance(value, str | PurePath)):
            return False
        path = self._root / value
        with suppress(OSError):  # the text may be too long for a path
            found = (each.resolve() for each in (path, path.parent) if each.exists())
            return str(value).startswith(str(self._root)) or any(
                self._root in each.parents for each in found
            )
        return False


def _saves_in_a_round(source: bytes) -> bool:
    """Most apps save their last model at the end of `main`, which a simulation never reaches."""
    with suppress(SyntaxError, ValueError):
        return any(
            _SAVES.search(ast.unparse(node))
            for node in ast.walk(ast.parse(source))
            if isinstance(node, ast.FunctionDef | ast.Lambda)
            and getattr(node, "name", "") != "main"
        )
    return False


def _mirror(source: Path, target: Path, room: int, code: bytes, everything: bool) -> int:
    """Return the room that is left for copies. To write through a link would change the original.

    Folders are linked, since they may hold data sets, unless they are named as those for outputs.
    A model that the app's `code` names is copied however large it is.
    """
    for entry in sorted(source.iterdir()):
        with suppress(OSError):
            if entry.is_file() and (size := entry.stat().st_size) <= room:
                shutil.copyfile(entry, target / entry.name)
                room -= size
            elif entry.is_file() and entry.suffix in _MODELS and os.fsencode(entry.name) in code:
                shutil.copyfile(entry, target / entry.name)
            elif entry.is_dir() and (not entry.is_symlink() if everything else _is_output(entry)):
                (target / entry.name).mkdir()
                room = _mirror(entry, target / entry.name, room, code, everything=True)
            else:
                (target / entry.name).symlink_to(entry)
    return room


def _is_output(folder: Path) -> bool:
    return bool(_OUTPUTS.match(folder.name.lower()))
