"""What the decision is given, and what it returns.

Sizes are in bytes. Times are the FLOPs that a large matmul would do meanwhile.
"""

import enum
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple


class Way(enum.Enum):
    KEEP = "it keeps all that it saves"
    CHECKPOINT = "the script's own checkpoint runs it again"
    REPLAY = "its tape makes again some or all of what it saved"
    COMPILED = "it runs a compiled plan"


class Option(NamedTuple):
    """One way for one call, at a batch's sizes. Bytes are beyond the call's input."""

    way: Way
    held: int  # between its forward and backward; negative if its input leaves too
    forward: int  # at its fullest
    backward: int  # at its fullest, with all that it saved
    device_time: float
    host_time: float
    cover: float = 0  # the device's time in a forward, behind which a copy hides
    link_bytes: int = 0  # that wait off the device
    dropped: float = 0  # the share of what it saves that it makes again
    is_spanned: bool = False  # its input is made again, from an earlier call's
    plan: Hashable = None  # stands for a compiled one


class Slot(NamedTuple):
    """One call of a pass, with the bytes that are live apart from what calls hold.

    Backwards come in the reverse order, so the earlier slots hold throughout.
    """

    options: Sequence[Option]  # the first is the script as it is written
    forward: int  # as that begins
    backward: int
    after: int  # at the most, while it is the latest to hold


class Machine(NamedTuple):
    launch_time: float  # the host's, for the least op
    link_time: float = math.inf  # for a byte, in one direction
    is_asynchronous: bool = False  # the host runs ahead of the device
    hides_copies: bool = False  # they run beside kernels
    link_room: float = 0  # the bytes that may wait off the device
    least_copy: int = 1
    fetched: int = 0  # the bytes of resting weights, before each half of each call


class Limit(NamedTuple):
    bytes: int
    slack: int = 0  # is kept free, unless that takes offloading or spans, and time
    rest: int = 0  # the peak of the parts of the step in which no call holds
    reached: int = 0  # the highest peak so far, which no schedule can take back
    card: float = math.inf  # the peak at which the device runs out


class Choice(NamedTuple):
    option: Option
    is_hidden: bool = False  # its copies overlap the next call, and take room there


class Schedule(NamedTuple):
    choices: tuple[Choice, ...]
    levels: tuple[int, ...]  # as each call runs, and while it is the last to hold
    peak: int
    aim: int  # the limit, or the lowest peak if that is out of reach
    time: float
    bound_by: str  # "device", "host" or "link"
