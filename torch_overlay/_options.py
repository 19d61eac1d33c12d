"""The overlay's options, checked."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    replace_dp: bool = True


def checked_options(replace_dp: bool = True) -> Options:
    if not isinstance(replace_dp, bool):
        raise TypeError(f"replace_dp must be True or False, got {replace_dp!r}")
    return Options(replace_dp)
