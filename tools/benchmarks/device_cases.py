"""The cases of ``check_device.py``, with those that only a real GPU can tell first.

A case submits all of its jobs when it is called, so they start in the cases' order.
"""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from benchmarks import (
    device_checks,
    device_copies,
    device_mapping,
    device_trainer,
    device_uses,
    full_size_runs,
    races,
)
from benchmarks.device_bench import Bench
from benchmarks.full_size import GIB


_CAP = 14 * GIB
_FOR_THE_TRAINER = ["transformers", "accelerate", "peft"]


class Case(NamedTuple):
    start: Callable[[Bench], Awaitable[Any]]
    needs: list[str]  # modules


def _trainer(compiles: bool, bench: Bench) -> Awaitable[Any]:
    run = functools.partial(device_trainer.gradients, compiles, bench.machine)
    return bench.check(
        f"Trainer with PEFT, {'compiled' if compiles else 'eager'}", 6, run
    )


def _mapped(bench: Bench) -> Awaitable[Any]:
    run = functools.partial(device_mapping.checks, bench.machine)
    return bench.check("mapped memory", 2, run)


def _copies(bench: Bench) -> Awaitable[Any]:
    return asyncio.gather(
        bench.check("sanitizer", 1, device_copies.under_the_sanitizer),
        bench.check("link", 2, functools.partial(device_copies.rates, bench.machine)),
        _as_on_stock(["offloading"], bench),
    )


def _as_on_stock(lines: list[str], bench: Bench) -> Awaitable[Any]:
    run = functools.partial(device_uses.as_on_stock, machine=bench.machine)
    works = {f"as on stock, {line}": functools.partial(run, line) for line in lines}
    return asyncio.gather(*[bench.check(name, 6, work) for name, work in works.items()])


def _capped(bench: Bench) -> Awaitable[None]:
    measure = functools.partial(full_size_runs.changing_lengths, cap=_CAP)
    ways = races.OURS, races.OURS_COMPILED, races.LIGER, races.DEFAULT
    runs = [bench.run(races.LLAMA, w, _CAP / GIB + 1, "capped", measure) for w in ways]

    async def judged() -> None:
        *ours, peer, default = await asyncio.gather(*runs)
        fair = {
            "under a cap that the peer fits": "out of memory" not in peer,
            "under a cap that the default exceeds": "out of memory" in default,
        }
        for row in ours:
            bench.judge(row, {"through every step": "out of memory" not in row} | fair)

    return judged()


def _graphs(check: device_checks.Check, bench: Bench) -> Awaitable[Any]:
    is_emulated, name = bench.machine.is_emulated, check.__name__
    captures = check in device_checks.WITH_CUDA_GRAPHS and not is_emulated

    def start(graphs: bool) -> Awaitable[None]:
        setup = device_checks.setup_for(is_emulated, graphs)
        work = functools.partial(device_checks.run, name, setup)
        gib, facts = device_checks.gib_of(check), {"CUDA graphs": graphs}
        return bench.check(name, gib, work, **facts)

    return asyncio.gather(*map(start, [True, False] if captures else [False]))


_RACES = {name: Case(race, race.needs) for name, race in races.RACES.items()}
_USUAL = {
    "mapped": Case(_mapped, []),
    "trainer": Case(functools.partial(_trainer, False), _FOR_THE_TRAINER),
    "copies": Case(_copies, []),
    "trainer_compiled": Case(functools.partial(_trainer, True), _FOR_THE_TRAINER),
    **{name: _RACES[name] for name in races.USUAL},
    "as_on_stock": Case(functools.partial(_as_on_stock, ["replays", "spans"]), []),
}
USUAL = list(_USUAL)
CASES = {
    **_USUAL,
    "as_on_stock_compiled": Case(functools.partial(_as_on_stock, ["compile"]), []),
    **_RACES,
    "capped": Case(_capped, ["transformers", "liger_kernel"]),
    **{
        c.__name__: Case(functools.partial(_graphs, c), []) for c in device_checks.CASES
    },
}
