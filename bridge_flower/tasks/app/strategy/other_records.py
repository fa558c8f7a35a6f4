"""On a star, all that the replies hold beside the model's vector: attacked, and then screened."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from statistics import mode
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict

from bridge_flower.algorithms.star import TO_SERVER
from bridge_flower.attacks.adversary import Adversary
from bridge_flower.common import Clock, ConfigError, Vector
from bridge_flower.common.layout import Layout
from bridge_flower.defences.base import Defence
from bridge_flower.rules import Rule
from bridge_flower.rules.base import usable_b
from bridge_flower.rules.models.parts import Parts
from bridge_flower.server.draws import note_stall
from bridge_flower.server.forms import form_of, reals_of, record_from, well_formed
from bridge_flower.server.models import model_of
from bridge_flower.server.reports.columns import common_names
from bridge_flower.server.screening import Outcome
from bridge_flower.server.step import Round
from bridge_flower.server.strategies import is_screened
from bridge_flower.server.tally import commonest_reason, counting_replies
from bridge_flower.tasks.app.layout import RecordLayout
from bridge_flower.tasks.app.replies import LastReply, changed_buffers
from bridge_flower.tasks.app.strategy.forging import Forger, unforged
from bridge_flower.tasks.app.strategy.server import Server

INFLATION = 1000
Contents = dict[int, dict[str, Any]]
"""Each node's records, by name. The model's record has only its buffers."""


@dataclass(frozen=True)
class OtherRecords:
    adversary: Adversary
    server: int
    """The server's node."""
    defence: Defence | None
    """None where the algorithm judges by a model of its own."""

    def aggregate(
        self,
        server: Server,
        layout: RecordLayout,
        first: ArrayRecord,
        round: int,
        outcome: Outcome,
        asked: Mapping[int, tuple[Message, LastReply]],
    ) -> bool:
        """Give the strategy the replies that were heard, and say whether screening let it step."""
        if outcome.model is None:
            if server.screening:
                note_stall(server.strategy, outcome.screening, outcome.heard.asked)
            return False
        heard, lasts = outcome.heard, {node: last for node, (_, last) in asked.items()}
        vectors = {n: heard.neighbours[row][0] for row, n in enumerate(heard.positions.tolist())}
        rule, attackers = outcome.screening.rule, outcome.screening.attackers
        sent = self._sent(server, first, round, rule, lasts)
        buffers = {node: sent[node][last.model_name] for node, last in lasts.items()}

        def reply(node: int, records: dict[str, Any], model: ArrayRecord) -> Message:
            message, last = asked[node]
            return Message(RecordDict(records | {last.model_name: model}), reply_to=message)

        if self.defence and not self.defence.screens:
            replies = []
            for node, records in sent.items():
                # `Screened` has guards of its own.
                if not (self.adversary.learns(node, round) or is_screened(server.strategy)):
                    records = {name: unforged(record) for name, record in records.items()}
                replies.append(reply(node, records, layout.record(vectors[node], buffers[node])))
            attacking = [node for node in sent if self.adversary.attack_of(node, round)]
            stepped = server.aggregate(round, replies, list(sent.values()), attacking)
            return stepped or not is_screened(server.strategy)
        form = form_of(reals_of(first))
        assert form
        model = record_from(model_of(form, outcome.model, _as_parts(form, vectors, buffers)))
        faulty = heard.rejected.tolist()
        obstacle = server.aggregate_screened(
            Round(round + 1, rule, heard.asked, faulty, model, form.exempt, attackers),
            mode(last.model_name for last in lasts.values()),
            {node: reply(node, records, model) for node, records in sent.items()},
            vectors,
        )
        if obstacle and not (round or self.adversary.active):
            raise ConfigError(f"Nothing was trained. {obstacle}")
        return not obstacle

    def _sent(
        self,
        server: Server,
        first: ArrayRecord,
        round: int,
        rule: Rule,
        replies: Mapping[int, LastReply],
    ) -> Contents:
        """Return the replies with the attackers' numbers in all that the strategy may read."""
        contents = {node: reply.records() for node, reply in replies.items()}
        if not self.adversary.active:
            return contents
        models = {reply.model_name for reply in replies.values()}
        # A buffer that nobody trains, such as a table of indices, is left alone.
        trained = {key for r in replies.values() for key in changed_buffers(r.buffers, first)}
        forger = Forger(self.adversary, self.server, partial(self._combine, round, rule))
        for number, name in enumerate(common_names(list(contents.values()))):
            records = {node: content[name] for node, content in contents.items() if name in content}
            keys = common_names(list(records.values())) if server.reads_reports else []
            keys = sorted(trained) if name in models else [k for k in keys if k != server.count_key]
            clock = Clock(round, TO_SERVER + 1 + number)  # for random draws of its own
            for node, values in forger.forged(records, keys, clock).items():
                contents[node][name] = type(records[node])(values)
        for node, content in contents.items():
            if (attack := self.adversary.attack_of(node, round)) and attack.inflates:
                content |= {
                    name: _inflated(each, server.count_key) for name, each in content.items()
                }
        return contents

    def _combine(self, round: int, rule: Rule, vectors: list[Vector]) -> Vector:
        """The models have been screened, so if too few are left, the others were dropped."""
        finite = [v for v in vectors if np.isfinite(v).all()]
        b = usable_b(rule.b, rule._least_vectors, len(finite), rule.b)
        return rule._with_b(b or 0)._keyed([round + 1]).aggregate(finite)


def _inflated(record: Any, count_key: str) -> Any:
    if not (isinstance(record, MetricRecord) and isinstance(record.get(count_key), int | float)):
        return record
    return MetricRecord({**record, count_key: INFLATION * record[count_key]})


def _as_parts(
    form: Parts, vectors: Mapping[int, Vector], buffers: Mapping[int, ArrayRecord]
) -> list[Parts]:
    """Return the clients' models as named arrays, which are views of their vectors."""
    unscreened, split = form.buffers, Layout.of(form.shapes).split
    keys = [key for key in form.arrays if key not in unscreened]
    models = {
        node: dict(zip(keys, split(vectors[node]), strict=True)) | reals_of(record)
        for node, record in buffers.items()
    }
    with counting_replies() as reasons:
        if not (good := well_formed(form, models, unchecked=True)):
            raise ConfigError(f"No reply was usable. {commonest_reason(reasons)}")
    return list(good.values())
