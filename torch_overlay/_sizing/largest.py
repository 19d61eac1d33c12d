"""Finding the largest size whose peak is within a limit, in few tries."""

import math
from collections.abc import Callable


# Sizes have at most this many binary digits, which is within 1.6% of the truth.
_DIGITS = 7
# A try is at most this many times the largest that fits, since two may not show growth.
_MOST_GROWTH = 1024


def largest(peak: Callable[[int], float], limit: int, starts: list[int]) -> int:
    """Return 0 if even 1 is over. The peak must not fall as the size grows.

    Peaks are nearly linear, so a secant lands beside the answer.
    """
    tried = [(start, peak(start)) for start in dict.fromkeys(starts)]
    high = min((size for size, at in tried if at > limit), default=None)
    low = max((size for size, _ in tried if size < (high or math.inf)), default=0)
    while next_size(low) < (high or math.inf) and not _is_the_last(low, tried, limit):
        guess = 2 * low if high is None else (low + high) // 2
        (a, at_a), (b, at_b) = tried[-2:] if tried[1:] else 2 * tried
        # Every fourth try halves, so that a kink cannot stall the search.
        is_due = high is not None and len(tried) % 4 == 0
        if at_a != at_b and at_a + at_b < math.inf and not is_due:
            guess = int(b + (limit - at_b) * (b - a) / (at_b - at_a))
        most = _MOST_GROWTH * low if high is None else high - 1
        size = max(rounded_down(max(min(guess, most), 1)), next_size(low))
        tried.append((size, peak(size)))
        low, high = (size, high) if tried[-1][1] <= limit else (low, size)
    return low


def _is_the_last(size: int, tried: list[tuple[int, float]], limit: int) -> bool:
    """Peaks are convex, so the next size takes at least what a line from below says."""
    peaks = dict(tried)
    if size not in peaks or not (below := [each for each in peaks if each < size]):
        return False
    slope = (peaks[size] - peaks[max(below)]) / (size - max(below))
    return peaks[size] + slope * (next_size(size) - size) > limit


def rounded_down(size: int) -> int:
    return size - size % _grain(size)


def next_size(size: int) -> int:
    return rounded_down(size) + _grain(size)


def _grain(size: int) -> int:
    return 2 ** max(size.bit_length() - _DIGITS, 0)
