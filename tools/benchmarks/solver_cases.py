"""The knapsacks that the solver benchmark runs."""

import json
import math
import random
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


# The stock solvers round sizes to steps of 1/GRID.
GRID = 10_000
MODELS = Path(__file__).with_name("instances")


class Case(NamedTuple):
    suite: str
    name: str
    memory: list[float]
    runtime: list[float]
    budget: float
    to_integer: float  # the factor that makes sizes whole, for OR-Tools
    optimum: float | None = None


def model_cases(instances: Path) -> Iterator[Case]:
    given = sorted((instances / "models").glob("*.json"))
    for path in given or sorted(MODELS.glob("*.json")):
        model = json.loads(path.read_text())
        memory, runtime = model["memory"], model["runtime"]
        unit = model["bytes"][0] / memory[0]
        for budget, best in model["optimum"].items():
            yield Case("models", path.stem, memory, runtime, float(budget), unit, best)


def public_cases(instances: Path) -> Iterator[Case]:
    for path in sorted((instances / "public").glob("*.json")):
        problem = json.loads(path.read_text())
        yield Case(
            "public",
            path.stem,
            [weight / GRID for weight in problem["weights"]],
            problem["values"],
            problem["capacity"] / GRID,
            GRID
            if all(weight % 1 == 0 for weight in problem["weights"])
            else GRID * 1e6,
            problem["optimum"],
        )


def random_cases(_: Path) -> Iterator[Case]:
    """Items that total about twice a capacity of 3.8e8 grid steps."""
    for count in (100, 2_000, 20_000):
        rng = random.Random(count)
        largest = 4 * 38_000 * GRID // count
        memory = [rng.randint(1, largest) / GRID for _ in range(count)]
        runtime = [float(rng.randint(1, 10**6)) for _ in range(count)]
        yield Case("random", f"{count} items", memory, runtime, 38_000, GRID)


def large_cases(_: Path) -> Iterator[Case]:
    """100,000 items from Pisinger's families, most of which defeat bounds."""
    rng, largest = random.Random(0), 10**5
    sizes = [rng.randint(1, largest) for _ in range(100_000)]
    families = {
        "uncorrelated": [rng.randint(1, largest) for _ in sizes],
        "strongly correlated": [size + largest // 10 for size in sizes],
        "subset sum": sizes,
        "profit ceiling": [3 * math.ceil(size / 3) for size in sizes],
        "circle": [math.isqrt(size * (4 * largest - size)) for size in sizes],
    }
    memory, budget = [size / GRID for size in sizes], (sum(sizes) // 2 | 1) / GRID
    for name, values in families.items():
        yield Case("large", name, memory, list(map(float, values)), budget, GRID)


SUITES = {
    "models": model_cases,
    "public": public_cases,
    "random": random_cases,
    "large": large_cases,
}
