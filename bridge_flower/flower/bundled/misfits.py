"""Relayed devices that do not learn what the others do. They never meet, so the server tells."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

from bridge_flower.common import ConfigError
from bridge_flower.devices.direct.profile import (
    lacks_data,
    other_base,
    other_encoding,
    other_size,
    outvote,
)
from bridge_flower.devices.local.settings import DATA_MEND
from bridge_flower.flower.grid import logger, printable
from bridge_flower.flower.protocol import DeviceReport


class Misfits:
    """Up to b are left out of the run, or one Byzantine node could stop it. More are an error."""

    def __init__(self, names: Sequence[Hashable], faults: int) -> None:
        self._names, self._faults = names, faults
        self._claims: dict[int, DeviceReport] = {}
        self._left_out: set[int] = set()

    def __contains__(self, node: int) -> bool:
        return node in self._left_out

    def without(self, reports: Mapping[int, DeviceReport]) -> dict[int, DeviceReport]:
        for node, report in reports.items():
            if report.parameters is not None:
                self._claims[node] = replace(report, packet=None, rows=None, model=None)
        # Of fewer than 2b + 1 answers, most may be Byzantine.
        for node, cause in self._causes() if len(self._claims) > 2 * self._faults else ():
            if node not in self._left_out:
                self._left_out.add(node)
                logger.error("Node %s is left out. %s", self._names[node], cause)
                if len(self._left_out) > self._faults:
                    raise ConfigError(
                        f"More than {self._faults} of the nodes cannot take part. "
                        f"Node {self._names[node]}: {cause}"
                    )
        return {node: report for node, report in reports.items() if node not in self}

    def _causes(self) -> Iterator[tuple[int, str]]:
        claims = self._claims
        [(size, alike)] = Counter(claim.parameters for claim in claims.values()).most_common(1)
        bases = Counter(claim.base for claim in claims.values() if claim.base is not None)
        encodings = Counter(claim.encoding for claim in claims.values())
        [(encoding, same)] = encodings.most_common(1)
        have = [bool(claim.own_data) for claim in claims.values()]
        for node, claim in claims.items():
            if claim.own_data is False and outvote(have, len(claims), self._faults):
                yield node, lacks_data(sum(have), DATA_MEND)
            elif claim.parameters != size:
                yield node, other_size(alike)
            elif encoding and claim.encoding not in ("", encoding):
                yield node, other_encoding(same)
            elif claim.base is not None and claim.base != (base := bases.most_common(1)[0][0]):
                theirs, usual = (printable(digest)[:16] for digest in (claim.base, base))
                yield node, f"It has {other_base(theirs, usual)}."
