"""Train full-size models under our line, beside checkpointing with Liger.

    tools/emulator/python tools/race.py
    tools/emulator/python tools/race.py --races long --out /tmp
    tools/emulator/python tools/race.py --model llama-8b:32 --adapters QLoRA --out /tmp

On the emulator, large tensors have no values, and times leave out the host's.
"""

import argparse
import time

from benchmarks import device_session
from benchmarks.device_cases import Case
from benchmarks.device_session import positive
from benchmarks.full_size import FAMILIES, Model
from benchmarks.races import CHECKPOINTED, LIGER, Race, RACES, USUAL

import torch


_PREFACE = (
    "# The full-size races\n\nWritten by `tools/race.py`; "
    "[the method](../benchmarks.md#the-emulated-gpu)."
)


def family_and_layers(text: str) -> tuple[str, int]:
    family, _, layers = text.partition(":")
    if family not in FAMILIES or not layers:
        raise argparse.ArgumentTypeError(
            f"give {'|'.join(FAMILIES)}, a colon and layers"
        )
    return family, positive(layers)


def own_race(flags: argparse.Namespace) -> Race:
    family, layers = flags.model
    tokens = 0 if family == "vit" else flags.tokens
    model = Model(family, layers, flags.batch, tokens, adapters=flags.adapters)
    peer = CHECKPOINTED if family in ("gpt2", "vit") else LIGER
    return Race(model, torch.cuda.mem_get_info()[0] / 2**30, (peer,), limit=flags.limit)


def main() -> None:
    style = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=style)
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--races", nargs="+", choices=RACES, default=USUAL)
    what.add_argument("--model", type=family_and_layers, metavar="FAMILY:LAYERS")
    add = parser.add_argument_group("with --model").add_argument
    own = [
        add("--batch", type=positive, default=4),
        add("--tokens", type=positive, default=2048),
        add("--adapters", choices=["LoRA", "QLoRA"], default=""),
        add("--limit", help="ours; by default, the peer's peak"),
    ]
    device_session.add_flags(parser, minutes=60)
    flags = parser.parse_args()
    for each in (e for e in own if getattr(flags, e.dest) != e.default):
        if not flags.model:
            parser.error(f"--{each.dest} needs --model")
    if not torch.cuda.is_available():
        parser.error("there is no GPU; start this with tools/emulator/python")
    races = (
        {"own": own_race(flags)} if flags.model else {n: RACES[n] for n in flags.races}
    )
    cases = {name: Case(race, race.needs) for name, race in races.items()}
    device_session.run(cases, flags, "race", _PREFACE, time.monotonic())


if __name__ == "__main__":
    main()
