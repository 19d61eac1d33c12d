"""What one patch is made from."""

from collections.abc import Callable
from typing import NamedTuple

from .tree import Tree


FOLDER = "torch/_functorch/_activation_checkpointing"
PARTITIONERS = "torch/_functorch/partitioners.py"
CONFIG = "torch/_functorch/config.py"
CACHE = "torch/_functorch/_aot_autograd/autograd_cache.py"

# Stands for whichever patch gives the tree our solver.
ANY_SOLVER = "solver"


class NotNeeded(Exception):
    """The tree already has a patch, lacks the fault that it mends, or is too old."""


class Recipe(NamedTuple):
    slug: str
    subject: str
    why: str
    edit: Callable[[Tree], None]
    test: str
    needs: tuple[str, ...] = ()
    # How its tests' names start, where several patches add to one file.
    test_prefix: str = "test_"
    context: int = 3  # lines around each change
    test_helpers: tuple[str, ...] = ()  # files that its tests import
