"""Whether Dynamo holds compiled code, which no later patch can change."""

import sys


def exists() -> bool:
    # The module may be absent or half imported, and then nothing has been compiled.
    convert_frame = sys.modules.get("torch._dynamo.convert_frame")
    tracker = getattr(convert_frame, "output_codes", None)
    return any(code() is not None for code in getattr(tracker, "seen", ()))
