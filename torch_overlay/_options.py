"""The overlay's options, checked, and their form as environment variables."""

import os
from dataclasses import asdict, dataclass


_FLAGS = {"1": True, "true": True, "yes": True, "on": True}
_FLAGS |= {"0": False, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class Options:
    replace_dp: bool = True

    def as_environment(self) -> dict[str, str]:
        given = {k: v for k, v in asdict(self).items() if v is not None}
        return {f"TORCH_OVERLAY_{k.upper()}": str(v) for k, v in given.items()}


def checked_options(replace_dp: bool = True) -> Options:
    if not isinstance(replace_dp, bool):
        raise TypeError(f"replace_dp must be True or False, got {replace_dp!r}")
    return Options(replace_dp)


def environment_flag(name: str, default: bool = False) -> bool:
    text = os.environ.get(name, "").strip().lower()
    if text and text not in _FLAGS:
        raise ValueError(f"{name} must be 1 or 0, got {os.environ[name]!r}")
    return _FLAGS.get(text, default)


def options_from_environment() -> Options:
    return checked_options(environment_flag("TORCH_OVERLAY_REPLACE_DP", True))
