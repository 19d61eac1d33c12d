"""The command line."""

import argparse
import sys

from ._errors import UnsupportedTorchError


def _status() -> None:
    import torch

    from ._hooks import seams

    seams.check()
    print(f"PyTorch {torch.__version__} is supported: every seam is as expected.")


def _demo() -> None:
    from ._hooks import seams

    seams.check()
    from . import _demo

    _demo.main()


def _main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m torch_overlay",
        description="Exact, safe activation-memory plans for torch.compile.",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("status", help="say whether this PyTorch is supported")
    commands.add_parser("demo", help="train a small model, stock beside overlay")
    arguments = parser.parse_args()
    try:
        {"status": _status, "demo": _demo}[arguments.command]()
    except UnsupportedTorchError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _main()
