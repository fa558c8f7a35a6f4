"""Whether an app still works on a graph, where its strategy never aggregates."""

import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Message

from bridge_flower.common import AppError, ConfigError
from bridge_flower.common.npy import MalformedError
from bridge_flower.tasks.app.app import App
from bridge_flower.tasks.app.clients import copy_of
from bridge_flower.tasks.app.packing import pack
from bridge_flower.tasks.app.strategy.server import Server

_MEND = "A graph has no server to do that. Use topology=server."


def check_needs_no_server(app: App, node: int) -> None:
    """Try a user's own strategy on copies of one node's first reply. Nothing is kept."""
    if app.server.stop:
        raise ConfigError(f"The app's should_stop decides when its training ends. {_MEND}")
    if not app.server.has_own_aggregation:
        return
    with app.server.unchanged():
        name, content = app.trial_reply(node)
    # The trials need one seed, or their samples could not be compared.
    seed = secrets.randbits(32) if app.server.seed is None else app.server.seed
    server = replace(app.server, seed=seed)
    first = app.initial()
    unmoved = app.layout.record(sent := first if first.any() else first + 1, server.arrays)
    with suppress(AppError, KeyError, MalformedError):  # it may need replies that differ
        plain, again = (_second_round(app, server, None)[1] for _ in range(2))
        merged, informed = _second_round(app, server, content)
        if app.layout.is_part and len(merged) > len(app.layout.keys):
            raise ConfigError(f"The app's strategy completes the replies to a whole model. {_MEND}")
        steady = [key for key in plain | informed if plain.get(key) == again.get(key)]
        for key in (key for key in steady if plain.get(key) != informed.get(key)):
            raise ConfigError(
                f"The app's strategy works out {key} from the replies, as SCAFFOLD does its "
                f"control variate. {_MEND}"
            )
        result = _second_round(app, server, {**content, name: unmoved}, unmoved)[0]
        if np.abs(app.layout.vector(result) - sent).max() > 1e-4 * np.abs(sent).max():
            raise ConfigError(
                "The app's strategy moves the model even if every client returns it unchanged, as "
                f"where it adds up their updates or gradients. {_MEND}"
            )


def _second_round(
    app: App, server: Server, reply: Mapping[str, Any] | None, first: ArrayRecord | None = None
) -> tuple[ArrayRecord, dict[str, bytes]]:
    """Return the model after a round in which all sent `reply`, and what else is sent next."""
    with server.unchanged():
        server.arrays = ArrayRecord(dict(first or server.arrays))
        asked = server.train_messages(0).values()
        if reply:
            server.aggregate(0, [Message(copy_of(reply), reply_to=message) for message in asked])
        model, messages = ArrayRecord(dict(server.arrays)), server.train_messages(1)
        sent = {"its sample of the nodes": pack(list(messages)).tobytes()}
        for node, message in messages.items():
            models = app.models_in(message)
            records: Mapping[str, Any] = message.content
            for name in sorted(records.keys() - set(models)):
                sent[f"node {node}'s record {name!r:.60}"] = pack(records[name]).tobytes()
        return model, sent
