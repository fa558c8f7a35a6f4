"""Simulated hosts that swap their packets through Ray's object store."""

import asyncio
import sys
from dataclasses import dataclass
from types import SimpleNamespace

from bridge_flower.flower.bundled.store_relay import _Barrier, can_use_store
from bridge_flower.flower.client import _slots
from bridge_flower.flower.protocol import Introduction


def test_a_host_that_is_a_round_ahead_does_not_change_what_the_others_get():
    async def host(barrier, number):
        heard = []
        for round in range(3):
            await asyncio.sleep(0.001 * ((number + round) % 3))
            heard.append(await barrier.swap(number, 3, [(number, round)]))
        return heard

    async def hosts(barrier):
        return await asyncio.gather(*(host(barrier, number) for number in range(3)))

    expected = [{number: (number, round) for number in range(3)} for round in range(3)]
    assert asyncio.run(hosts(_Barrier())) == [expected] * 3


def test_an_abort_frees_the_hosts_that_wait_and_those_that_come_later():
    async def hosts(barrier):
        early = asyncio.create_task(barrier.swap(0, 3, ["early"]))
        await asyncio.sleep(0)
        assert not early.done()
        await barrier.abort()
        return await asyncio.wait_for(asyncio.gather(early, barrier.swap(1, 3, ["late"])), 60)

    assert asyncio.run(hosts(_Barrier())) == [None, None]


def test_cores_that_are_left_over_on_several_machines_make_no_slot(monkeypatch):
    machines = [{"Alive": alive, "Resources": {"CPU": 3}} for alive in (True, True, False)]
    context = SimpleNamespace(get_assigned_resources=lambda: {"CPU": 2})
    ray = SimpleNamespace(
        is_initialized=lambda: True, nodes=lambda: machines, get_runtime_context=lambda: context
    )
    monkeypatch.setitem(sys.modules, "ray", ray)
    assert _slots() == 2


def test_hosts_beyond_the_threads_of_the_starting_machine_use_messages(monkeypatch):
    @dataclass
    class LargeCluster:
        ids: range
        timeout: float = 1

        def ask(self, read):
            return {id: read(id, Introduction(None, slots=100)) for id in self.ids}

    monkeypatch.setattr("os.cpu_count", lambda: 2)
    assert [can_use_store(LargeCluster(range(hosts))) for hosts in (6, 7)] == [True, False]
