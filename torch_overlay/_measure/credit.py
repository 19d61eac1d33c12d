"""How often passes may be measured, since that takes up to a second."""

from .._report import step as words


# Forwards that no backward follows would otherwise be recorded without end.
MOST_MARKS = 20_000
# This many passes may be measured in a row. After that, one in the second number is.
_MOST, _PASSES_FOR_ONE = 10, 32
_PASSES_BEFORE_A_WARNING = 8


class Credit:
    def __init__(self, warnings: list[str]) -> None:
        self._left: float = _MOST
        self._warnings, self.refusals = warnings, 0  # in a row

    def __bool__(self) -> bool:
        return self._left >= 1

    def add(self, amount: float) -> None:
        self._left = min(self._left + amount, _MOST)

    def note_pass(self) -> None:
        self.add(1 / _PASSES_FOR_ONE)

    def note_compile(self) -> None:
        """Its pass is checked, and the next is learned from."""
        self.add(2)

    def note_measured(self) -> None:
        self._left, self.refusals = self._left - 1, 0

    def note_refusal(self) -> None:
        """The script's own profiler was in the way."""
        self.refusals += 1
        if self.refusals == _PASSES_BEFORE_A_WARNING:
            self._warnings.append(words.CANNOT_MEASURE)
