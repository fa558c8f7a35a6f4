"""`bridge-flower fleet`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bridge_flower.cli.devices.schema import Classes, Values, grown_by, say_gains
from bridge_flower.cli.exits import FAILED, stop
from bridge_flower.cli.terminal import warn
from bridge_flower.common import ConfigError

if TYPE_CHECKING:
    from bridge_flower.devices.fleet.operator import Fleet
    from bridge_flower.devices.fleet.signing import Draft

fleet = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Change a federation's members or its schema while its peers train.",
)

File = Annotated[Path, typer.Argument(metavar="FEDERATION.toml")]
Node = Annotated[str, typer.Argument(metavar="NODE")]
Other = Annotated[str, typer.Argument(metavar="OTHER")]
Certs = Annotated[Path, typer.Option(metavar="DIR", help="The folder of `bridge-flower certs`.")]
Days = Annotated[int, typer.Option(min=1, max=3650, help="How long the certificate is valid.")]
Offline = Annotated[bool, typer.Option("--offline", help="Only sign the roster; call no peer.")]
_CERTS, _DAYS = Path("certs"), 825
_SIGNED_APART = (
    "The peers have a roster that this one did not grow from, as after a restore from a backup. "
    "The removals, keys and newcomers of both hold, but the other edges and addresses of only one."
)


@fleet.command()
def add(
    federation: File,
    node: Node,
    address: Annotated[str, typer.Argument(metavar="HOST:PORT")],
    neighbour: Annotated[
        list[str] | None,
        typer.Option(metavar="NODE", help="Repeat it for each. By default, the least connected."),
    ] = None,
    certs: Certs = _CERTS,
    days: Days = _DAYS,
    offline: Offline = False,
) -> None:
    """Admit a node, and make its folder of certificates."""
    with _changing(federation, certs, offline) as (known, draft):
        from bridge_flower.devices.fleet import changes

        plan = known.federation.plan
        members = changes.add(known.members, plan, node, address, neighbour or [])
        warn(changes.check(members, plan, "Name more nodes with --neighbour."))
        draft.admit(node, days)
        draft.sign(members)
        heard = [sender for sender, receiver in members.edges if receiver == node]
        print(f"Node {node} has the neighbours {', '.join(heard)}.")
        print(f"Give it {_folder(certs, node)} and {federation}, and start its peer.")


@fleet.command()
def remove(federation: File, node: Node, certs: Certs = _CERTS, offline: Offline = False) -> None:
    """Remove a node, and revoke its certificate."""
    with _changing(federation, certs, offline) as (known, draft):
        from bridge_flower.devices.fleet import changes

        mend = (
            "Give them more with `fleet link` or `fleet add` first. To lock a stolen device out "
            "meanwhile, use `fleet rotate`."
        )
        if not draft.is_certified(node):  # it may have been taken out of the file already
            changes.require(known.members, node)
        members = known.members.without({node})
        warn(changes.check(members, known.federation.plan, mend))
        draft.revoke(node)
        draft.sign(members)


@fleet.command()
def rotate(
    federation: File,
    node: Annotated[str, typer.Argument(metavar="[NODE]", show_default=False)] = "",
    address: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Move the node too.", show_default=False)
    ] = "",
    watcher: Annotated[bool, typer.Option("--watcher", help="Replace the watcher's.")] = False,
    certs: Certs = _CERTS,
    days: Days = _DAYS,
    offline: Offline = False,
) -> None:
    """Give a node a new key and certificate, and revoke all its earlier ones."""
    with _changing(federation, certs, offline) as (known, draft):
        from bridge_flower.devices.fleet import changes

        members = known.members
        if bool(node) == watcher or (watcher and address):
            raise ConfigError("Name one node, or else give --watcher alone.")
        if watcher:
            draft.replace_watcher(days)
        else:
            changes.require(members, node)
            members = changes.move(members, node, address) if address else members
            draft.replace(node, days)
        draft.sign(members)
        if node:
            print(f"Copy {_folder(certs, node)} to node {node}. Until then, it is refused.")


@fleet.command()
def link(
    federation: File, node: Node, other: Other, certs: Certs = _CERTS, offline: Offline = False
) -> None:
    """Add an edge. In a directed graph, OTHER hears NODE."""
    _change_edge(federation, node, other, certs, offline, wanted=True)


@fleet.command()
def unlink(
    federation: File, node: Node, other: Other, certs: Certs = _CERTS, offline: Offline = False
) -> None:
    """Remove an edge."""
    _change_edge(federation, node, other, certs, offline, wanted=False)


@fleet.command()
def grow(
    federation: File,
    paths: Annotated[list[str] | None, typer.Argument(metavar="[PATH ...]")] = None,
    classes: Classes = None,
    values: Values = None,
    certs: Certs = _CERTS,
    offline: Offline = False,
) -> None:
    """Add classes, or values of text columns, to the schema. It cannot be undone.

    Each PATH is a device's .json schema, or data. All its classes and values are added.
    """
    with _changing(federation, certs, offline) as (known, draft):
        from bridge_flower.devices.fleet.growing import schema_in_force

        before, config = (
            schema_in_force(known.federation, known.roster),
            known.federation.plan.config,
        )
        schema = grown_by(before, paths or [], classes, values, config)
        if not offline:
            known.check_all_can_grow()
        draft.grow(schema)
        draft.sign(known.members)
        say_gains(before, schema)


@fleet.command()
def push(
    federation: File,
    to: Annotated[
        list[str] | None, typer.Option(metavar="NODE", help="Only to this peer. It passes it on.")
    ] = None,
    certs: Certs = _CERTS,
) -> None:
    """Give the peers the roster in the watcher's folder. It needs no authority."""
    from bridge_flower.devices.fleet.changes import require

    known = _open(federation, certs)
    if not known.roster.version:
        raise ConfigError(f"{certs} has no roster. `fleet add`, for one, makes it.")
    for name in to or []:
        require(known.members, name)
    if not _deliver(known, to):
        stop("Error: No peer took the roster.", FAILED)


@fleet.command()
def show(
    federation: File,
    certs: Certs = _CERTS,
    schema: Annotated[bool, typer.Option("--schema", help="Print only the grown schema.")] = False,
) -> None:
    """List the members and their neighbours, by the roster in the watcher's folder."""
    from bridge_flower.devices.fleet.growing import plan_in_force, schema_of

    known = _open(federation, certs)
    if schema:
        print(schema_of(plan_in_force(known.federation, known.roster)).text(indent=2))
        return
    members = known.members
    heard: dict[str, list[str]] = {name: [] for name in members.present}
    for sender, receiver in members.edges:
        heard[receiver].append(sender)
    print(f"Roster {known.roster.version}")
    for name, address in members.addresses.items():
        state = f"at {address} hears {', '.join(heard[name])}" if address else "was removed"
        print(name, state)


def _change_edge(
    federation: Path, node: str, other: str, certs: Path, offline: bool, wanted: bool
) -> None:
    with _changing(federation, certs, offline) as (known, draft):
        from bridge_flower.devices.fleet import changes

        plan = known.federation.plan
        members = changes.link(known.members, plan, node, other, wanted)
        # More edges never harm, and may be the first of several that a node lacks.
        warn([] if wanted else changes.check(members, plan, "Add others with `fleet link` first."))
        draft.sign(members)


@contextmanager
def _changing(federation: Path, certs: Path, offline: bool) -> Iterator[tuple["Fleet", "Draft"]]:
    """Let the block sign the next roster, and then hand that to the peers."""
    from bridge_flower.devices.fleet.signing import drafting
    from bridge_flower.devices.trust.roster import NAME

    with drafting(federation, certs.expanduser(), offline) as (known, draft):
        if known.federation.is_edited_since(known.roster):
            warn([f"{federation} was edited, so this roster starts from its nodes and edges."])
        yield known, draft
    known = _open(federation, certs)
    print(f"Signed roster {known.roster.version}, in {certs / NAME}.")
    if offline or not _deliver(known):
        print(
            "It is not in force yet. Copy it into one running peer's folder of certificates, "
            "or use `fleet push`."
        )


def _open(federation: Path, certs: Path) -> "Fleet":
    from bridge_flower.devices.fleet.operator import Fleet

    return Fleet.open(federation, str(certs))


def _deliver(known: "Fleet", only: list[str] | None = None) -> bool:
    answers = known.deliver(only)
    others = {name: reason for name, reason in answers.items() if reason}
    print(f"{len(answers) - len(others)} of {len(answers)} peers say that they have it.")
    for name, reason in list(others.items())[:10]:
        print(f"  {name}: {reason}")
    if known.certs and len(known.certs.signed.parts) > 1:
        warn([_SIGNED_APART])
    return len(others) < len(answers)


def _folder(certs: Path, node: str) -> Path:
    from bridge_flower.devices.trust.authority import folder_name

    return certs / folder_name(node)
