"""Relayed devices that do not learn what the others do. They never meet, so the server tells."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence

from bridge_flower.common import ConfigError
from bridge_flower.devices.direct.profile import Profile, other_base
from bridge_flower.devices.local.settings import DATA_MEND
from bridge_flower.flower.grid import logger, printable
from bridge_flower.flower.protocol import DeviceReport


class Misfits:
    """Up to b are left out of the run, or one Byzantine node could stop it. More are an error."""

    def __init__(self, names: Sequence[Hashable], faults: int) -> None:
        self._names, self._faults = names, faults
        self._profiles: dict[int, Profile] = {}
        self._left_out: set[int] = set()

    def __contains__(self, node: int) -> bool:
        return node in self._left_out

    def without(self, reports: Mapping[int, DeviceReport]) -> dict[int, DeviceReport]:
        claims = {node: _profile(report) for node, report in reports.items() if report.parameters}
        is_news = not claims.items() <= self._profiles.items()
        self._profiles |= claims
        # Of fewer than 2b + 1 answers, most may be Byzantine.
        can_judge = is_news and len(self._profiles) > 2 * self._faults
        for node, cause in self._causes() if can_judge else ():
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
        """Hold each against the others, as a device of the direct overlay holds itself."""
        [(base, _)] = Counter(profile.base for profile in self._profiles.values()).most_common(1)
        for node, profile in self._profiles.items():
            others = [each for other, each in self._profiles.items() if other != node]
            try:
                profile.check_fits(others, len(others), self._faults)
            except ConfigError as error:
                yield node, str(error)
            if profile.base != base:
                theirs, usual = (printable(digest)[:16] for digest in (profile.base, base))
                yield node, f"It has {other_base(theirs, usual)}."


def _profile(report: DeviceReport) -> Profile:
    mend = DATA_MEND * (report.own_data is False)
    size = report.parameters or 0
    return Profile(report.base or "", bool(report.own_data), mend, size, report.encoding)
