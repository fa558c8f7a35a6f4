"""The client's half of a decentralised strategy."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MessageType, RecordDict

from bridge_flower.common import Clock
from bridge_flower.flower.client import ClientAppCallable, answer, direct_overlay
from bridge_flower.flower.dropin.graph.mod_host import Memory, ModHost, sends_its_model
from bridge_flower.flower.dropin.graph.mod_recorder import ModRecorder
from bridge_flower.flower.dropin.models import model_key, without
from bridge_flower.flower.grid import logger
from bridge_flower.flower.protocol import AppReport, RunApp
from bridge_flower.flower.records import HEADER, record_of, views_of
from bridge_flower.flower.relay import RelayOverlay
from bridge_flower.runtime.channels.compression import SPARSE
from bridge_flower.runtime.loop import run_rounds
from bridge_flower.runtime.results.recorder import Intervals, Recorder
from bridge_flower.tasks.app.trusted import TrustedFunction

_MODEL, _MEMORY, _RUN = "bridge.model", "bridge.memory", "bridge.run"


Loss = Callable[..., Any]


def bridge_mod(
    message: Message, context: Context, call_next: ClientAppCallable, trusted: Loss | None = None
) -> Message:
    """Give a ClientApp a model of its own, which it screens against its neighbours' and trains.

    Use it as `ClientApp(mods=[bridge_mod])`, with `Bridge` or another decentralised strategy on
    the server. Any other strategy's messages pass through untouched.

    Args:
        message: The server's message. Flower passes the first three arguments.
        context: The node's context, in whose `state` the model and the algorithm's own state are
            kept between messages.
        call_next: The next mod, or the app's own function.
        trusted: For `robust`, what this node trusts, in any form that `Screened` takes, or a
            function that makes a `Trusted`. A parameter `context` gets the node's. Give it by
            `functools.partial`. With a `Trusted`, the node ends by repairing its model.

    Returns:
        The app's reply, with the node's model in it.
    """
    if HEADER not in message.content.config_records:
        return call_next(message, context)
    return answer(message, context, partial(_run_app, message, context, call_next, trusted))


def _run_app(
    message: Message,
    context: Context,
    call_next: ClientAppCallable,
    trusted: Loss | None,
    request: RunApp,
) -> AppReport | Message:
    setup = request.setup
    own, memory = _own_state(request, context.state)

    def call_app(model: ArrayRecord, server_round: int) -> Message:
        config = {**request.app.config_records[setup.config_key], "server-round": server_round}
        message.content = RecordDict(
            {**request.app, setup.arrays_key: model, setup.config_key: ConfigRecord(config)}
        )
        return call_next(message, context)

    if message.metadata.message_type != MessageType.TRAIN:
        reply = call_app(without(own), request.until)
        return reply if reply.has_error() else AppReport(reply.content)
    loss = None if trusted is None else TrustedFunction.of(trusted, False, context)
    sparse = bool(request.direct and request.direct.wiring.compression == SPARSE)
    host, rounds = ModHost(setup, own, call_app, memory, loss, sparse), setup.schedule.rounds
    if loss and not (rounds or memory):
        logger.warning("Backdoors will not be removed: that needs the strategy's own start().")
    recorder = Recorder[ModHost](Intervals(request.until))
    if direct := request.direct:
        if not direct.credentials:  # a simulated node has no disk of its own
            recorder = ModRecorder(setup.run, direct, request.until, context, host.algorithm)
        overlay = direct_overlay(direct, context, host.packet_bytes, request.until, host.progress)
        run_rounds(host, overlay, recorder)
        report = replace(host.report(RecordDict()), history=host.history)
    else:
        host.clock = Clock(request.until - 1, request.exchange)
        run_rounds(host, RelayOverlay(host.packets(request.packets)), recorder)
        if host.reply and host.reply.has_error():
            return host.reply
        if host.problem:  # the strategy drops the reply, and logs why
            return host.report(RecordDict())
        report = host.report(host.reply.content if host.reply else RecordDict())
        if not sends_its_model(host.algorithm):
            report = replace(report, packet=host.send().get(setup.node))
    context.state[_MEMORY] = record_of(host.memory())
    model, repairs = host.repaired if 0 < rounds <= host.clock.round else (host.model, None)
    context.state[_MODEL], context.state[_RUN] = model, ConfigRecord({"id": setup.run})
    report.app[model_key(report.app, setup.arrays_key) or setup.arrays_key] = without(model)
    return replace(report, repairs=repairs)


def _own_state(request: RunApp, state: RecordDict) -> tuple[ArrayRecord, Memory]:
    if _RUN in state and state[_RUN]["id"] == request.setup.run:
        return state.array_records[_MODEL], views_of(state.array_records[_MEMORY])
    if request.setup.arrays_key not in request.app:
        raise RuntimeError("This node restarted and lost its model. It will rejoin next round.")
    return request.app.array_records[request.setup.arrays_key], {}
