"""Record what a script's scheduler last decided on, with the optimum from a MILP.

    tools/emulator/python tools/record_schedule.py NAME script.py [arguments]

The script must call ``apply(memory_limit=...)``. This needs scipy, and writes
``test/schedule/recorded/NAME.json``, which the tests hold the decision to.
"""

import json
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp

from torch_overlay._schedule.decision import IDLE_WEIGHT
from torch_overlay._schedule.terms import Machine, Slot
from torch_overlay._state import state


FOLDER = Path(__file__).parents[1] / "test/schedule/recorded"
# The script's own limit, and looser ones, as shares of the room above its first call.
MORE_ROOM = (1, 1.3, 2)
MIB, MILLISECOND = 2**20, 10**12  # roughly, so that the solver's numbers are near 1


def optimum(slots: Sequence[Slot], machine: Machine, limit: int) -> float:
    """There is a variable for each call, option and timing of copies, then the time."""
    columns = [
        (place, option, is_hidden)
        for place, slot in enumerate(slots)
        for option in slot.options
        for is_hidden in range(1 + bool(option.link_bytes and machine.hides_copies))
    ]
    count = len(slots)
    picks, running, resting = np.zeros((3, count, len(columns) + 1))
    device, host = np.zeros((2, len(columns) + 1))
    for column, (place, option, is_hidden) in enumerate(columns):
        slot, lingers = slots[place], is_hidden * option.link_bytes
        picks[place, column] = 1
        peaks = slot.forward + option.forward, slot.backward + option.backward
        running[place, column] = max(peaks)
        running[place + 1 :, column] = resting[place:, column] = option.held
        running[place + 1 : place + 2, column] += lingers
        resting[place, column] += lingers + slot.after
        copy = option.link_bytes * machine.link_time
        waits = (max(copy - is_hidden * n * option.cover, 0) for n in (1, 2))
        device[column], host[column] = option.device_time + sum(waits), option.host_time
    times = np.array([device + IDLE_WEIGHT * host, host + IDLE_WEIGHT * device])
    times /= MILLISECOND
    times[:, -1], cost = -1, np.eye(len(columns) + 1)[-1]
    rules = [
        LinearConstraint(picks, 1, 1),
        LinearConstraint(np.vstack([running, resting]) / MIB, ub=limit / MIB),
        LinearConstraint(times, ub=0),
    ]
    bounds, options = Bounds(0, np.where(cost, np.inf, 1)), {"mip_rel_gap": 1e-3}
    found = milp(
        cost, integrality=1 - cost, bounds=bounds, constraints=rules, options=options
    )
    return found.mip_dual_bound * MILLISECOND


def main(name: str, *command: str) -> None:
    sys.argv = list(command)
    runpy.run_path(command[0], run_name="__main__")
    agenda = state.regions.training.all_schedulers[0].finished.agenda
    slots, machine = agenda.slots(agenda.sweeps), agenda.menus.machine
    menus = list(dict.fromkeys(each.options for each in slots))
    limits = [
        int(agenda.start + n * (agenda.schedule.aim - agenda.start)) for n in MORE_ROOM
    ]
    record: dict[str, Any] = {
        "machine": machine,
        "menus": [[[o.way.name, *map(round, o[1:8])] for o in each] for each in menus],
        "slots": [[menus.index(each.options), *each[1:]] for each in slots],
        "lower bounds": [[each, optimum(slots, machine, each)] for each in limits],
    }
    (FOLDER / f"{name}.json").write_text(
        json.dumps(record, separators=(",", ":")) + "\n"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
