"""On a star, all that the replies hold beside the model's vector: attacked, and then screened."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

from bridge_flower.algorithms.star import TO_SERVER
from bridge_flower.attacks.adversary import Adversary
from bridge_flower.common import Clock, ConfigError, Vector
from bridge_flower.common.npy import view_npy
from bridge_flower.rules import Rule
from bridge_flower.rules.base import usable_b
from bridge_flower.tasks.app.forging import Forger, Unforged, in_type_of
from bridge_flower.tasks.app.layout import as_reals
from bridge_flower.tasks.app.replies import LastReply, changed_buffers
from bridge_flower.tasks.app.reports.columns import common_names
from bridge_flower.tasks.app.reports.training import safe_records
from bridge_flower.tasks.app.server import Server

Contents = dict[int, dict[str, Any]]
"""Each node's records, by name. The model's record has only its buffers."""


@dataclass(frozen=True)
class OtherRecords:
    adversary: Adversary
    server: int
    """The server's node."""
    rule: Rule | None
    """None where the server screens nothing."""

    def sent(
        self, server: Server, first: ArrayRecord, round: int, replies: Mapping[int, LastReply]
    ) -> Contents:
        """Return the replies with the attackers' numbers in all that the strategy may read."""
        contents = {node: reply.records() for node, reply in replies.items()}
        if not self.adversary.active:
            return contents
        models = {reply.model_name for reply in replies.values()}
        # A buffer that nobody trains, such as a table of indices, is left alone.
        trained = {key for r in replies.values() for key in changed_buffers(r.buffers, first)}
        forger = Forger(self.adversary, self.server, lambda vectors: self._combine(vectors, round))
        for number, name in enumerate(common_names(list(contents.values()))):
            records = {node: content[name] for node, content in contents.items() if name in content}
            keys = common_names(list(records.values())) if server.reads_reports else []
            keys = sorted(trained) if name in models else [k for k in keys if k != server.count_key]
            clock = Clock(round, TO_SERVER + 1 + number)  # for random draws of its own
            for node, values in forger.forged(records, keys, clock).items():
                contents[node][name] = type(records[node])(values)
        return contents

    def received(
        self, server: Server, round: int, sent: Contents, models: Mapping[int, str]
    ) -> Contents:
        """Return what the strategy gets, which behind a rule is what `Screened` would give it."""
        if not self.rule:
            nodes = [] if server.has_rule else sent  # `Screened` has guards of its own
            attackers = [node for node in nodes if not self.adversary.learns(node, round)]
            return sent | {node: _with_guards(sent[node]) for node in attackers}
        buffers = _lower_medians([sent[node][name] for node, name in models.items()])
        if server.reads_reports:
            sent = self._screened(server, round, sent, set(models.values()))
        return {node: sent[node] | {name: buffers} for node, name in models.items()}

    def _screened(self, server: Server, round: int, sent: Contents, models: set[str]) -> Contents:
        assert self.rule
        contents = [RecordDict(content) for content in sent.values()]
        order, arrays = common_names(contents), {}
        for name in common_names([content.array_records for content in contents]):
            records = [c.array_records[name] for c in contents if name in c.array_records]
            arrays[name] = ArrayRecord() if name in models else self._one_of(name, records, round)
        reports, _ = safe_records(contents, self.rule, server.count_key)
        each = ({**report, **arrays} for report in reports)
        return {
            node: {name: own[name] for name in order if name in own}
            for node, own in zip(sent, each, strict=True)
        }

    def _one_of(self, name: str, records: list[ArrayRecord], round: int) -> ArrayRecord:
        if 2 * sum(map(bool, records)) <= len(records):
            return ArrayRecord()
        try:
            values = [{k: as_reals(view_npy(v.data)) for k, v in r.items()} for r in records]
            screened = self._rule_for(len(values), round).aggregate(values)
        except ValueError as error:
            raise ConfigError(
                f"The app's record {name!r:.60} cannot be screened in round {round + 1}: {error}. "
                "Send finite arrays that have the same shapes at every node."
            ) from None
        like = next(record for record in records if record.keys() == screened.keys())
        return ArrayRecord({key: in_type_of(like[key], each) for key, each in screened.items()})

    def _rule_for(self, count: int, round: int) -> Rule:
        """The models have been screened, so if too few are left, the others were dropped."""
        rule = self.rule
        assert rule
        b = usable_b(rule.b, rule._least_vectors, count, rule.b)
        return (rule if b in (None, rule.b) else rule._with_b(b or 0))._keyed([round + 1])

    def _combine(self, vectors: list[Vector], round: int) -> Vector:
        finite = [vector for vector in vectors if np.isfinite(vector).all()]
        if not self.rule:
            return np.asarray(np.mean(finite, axis=0))
        return self._rule_for(len(finite), round).aggregate(finite)


def with_buffers(stepped: ArrayRecord, screened: Mapping[str, Array]) -> ArrayRecord:
    """As in `Screened`, undo a step that has made floats of integers, or has met infinities."""

    def is_spoilt(key: str) -> bool:
        was, now = view_npy(screened[key].data), view_npy(stepped[key].data)
        return was.dtype.kind == "f" or was.dtype != now.dtype

    return ArrayRecord({**stepped, **{key: screened[key] for key in screened if is_spoilt(key)}})


def _lower_medians(records: list[ArrayRecord]) -> ArrayRecord:
    """Each is one of the values that were sent, so it is exact in any integer type."""
    medians = ArrayRecord()
    for key, first in records[0].items():
        if all(record[key].data == first.data for record in records):
            medians[key] = first
        else:
            ranked = np.sort([view_npy(record[key].data) for record in records], axis=0)
            medians[key] = Array(np.asarray(ranked[(len(records) - 1) // 2]))
    return medians


def _with_guards(content: dict[str, Any]) -> dict[str, Any]:
    configs = {name: each for name, each in content.items() if isinstance(each, ConfigRecord)}
    return content | {name: Unforged(dict(record)) for name, record in configs.items()}
