"""The full-size races. Ours gets the peak of its first peer as its limit."""

import asyncio
from collections.abc import Awaitable
from dataclasses import dataclass

from benchmarks.device_bench import Bench, peak_of
from benchmarks.full_size import Model, Way
from benchmarks.side_by_side import Row


LLAMA = Model("llama", 16, 4, 2048)
LONG_LORA = Model("llama", 16, 1, 32_768, adapters="LoRA")

DEFAULT, COMPILED = Way(), Way(compiled=True)
CHECKPOINTED = Way(checkpointed=True)
LIGER = CHECKPOINTED._replace(liger="Liger")
LIGERS_LOSS = CHECKPOINTED._replace(liger="Liger's loss")
OURS, OURS_COMPILED = Way(limit="auto"), Way(compiled=True, limit="auto")
OURS_WITH_LIGER = LIGER._replace(limit="auto")  # the peer's script, with our line
ALL_OURS = OURS_WITH_LIGER, OURS, OURS_COMPILED


@dataclass(frozen=True)
class Race:
    model: Model
    gib: float  # the most that a peer or ours takes of a GPU
    peers: tuple[Way, ...] = (LIGER,)
    ours: tuple[Way, ...] = (OURS, OURS_COMPILED)
    defaults: tuple[tuple[Way, float], ...] = ()  # that save no memory, with their GiB
    limit: int | str | None = None  # instead of the first peer's peak

    @property
    def needs(self) -> list[str]:
        wanted = {
            "transformers": True,
            "liger_kernel": any(each.liger for each in self.peers),
            "peft": self.model.adapters,
            "bitsandbytes": self.model.adapters == "QLoRA",
        }
        return [name for name, is_wanted in wanted.items() if is_wanted]

    def __call__(self, bench: Bench) -> Awaitable[None]:
        peers = [bench.run(self.model, way, self.gib) for way in self.peers]
        if self.limit is None:
            note, limit, ways = "at that peak", lambda: peak_of(peers[0]), self.ours
        else:
            note, limit = f"at {self.limit}", None
            ways = tuple(way._replace(limit=self.limit) for way in self.ours)
        ours = [bench.run(self.model, w, self.gib, note, limit=limit) for w in ways]
        defaults = [bench.run(self.model, *each) for each in self.defaults]

        async def judged() -> None:
            theirs, own = await asyncio.gather(*peers), await asyncio.gather(*ours)
            _compare(bench, [*theirs, *own, *await asyncio.gather(*defaults)], theirs)
            for row in own:
                bench.judge(row, {})

        return judged()


def _compare(bench: Bench, rows: list[Row], peers: list[Row]) -> None:
    if times := [row["seconds"] for row in peers if "seconds" in row]:
        for row in (each for each in rows if "seconds" in each):
            bench.report.amend(row["case"], {"ratio": row["seconds"] / min(times)})


def _in_24_gb(model: Model, gib: float) -> Race:
    """The peer has all that it needs. Our limit is what "auto" is on such a card."""
    return Race(model, gib, ours=(OURS_WITH_LIGER,), limit="19.9GiB")


RACES = {
    "llama": Race(LLAMA, 12, (LIGER, LIGERS_LOSS), ALL_OURS, defaults=((DEFAULT, 35),)),
    "lora": Race(LLAMA._replace(adapters="LoRA"), 6, ours=ALL_OURS),
    "qlora": Race(LLAMA._replace(adapters="QLoRA"), 5, ours=(OURS_WITH_LIGER, OURS)),
    "offloading": Race(
        LONG_LORA, 12, (LIGER._replace(offloads=True),), (OURS_COMPILED,)
    ),
    "long": Race(LONG_LORA, 14, ours=ALL_OURS),
    "torch_compile": Race(
        LLAMA, 13, (LIGER, LIGER._replace(compiled=True)), (), ((COMPILED, 26),)
    ),
    "experts": Race(Model("experts", 4, 4, 2048), 16, ours=ALL_OURS),
    "qlora_70b": _in_24_gb(Model("llama-70b", 80, 1, 8192, adapters="QLoRA"), 150),
    "lora_70b": _in_24_gb(Model("llama-70b", 80, 1, 16_384, adapters="LoRA"), 170),
    "full_8b": _in_24_gb(Model("llama-8b", 32, 8, 4096), 70),
    "gpt2": Race(Model("gpt2", 4, 16, 1024, is_fp32=True), 13, (CHECKPOINTED,)),
    "vit": Race(Model("vit", 6, 128, is_fp32=True), 3, (CHECKPOINTED,)),
}
# The others run when they are named.
USUAL = ["llama", "lora", "qlora", "offloading"]
