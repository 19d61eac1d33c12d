"""Running a script or a module as ``python`` itself would."""

import builtins
import os
import pkgutil
import runpy
import sys
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from importlib.util import MAGIC_NUMBER
from types import ModuleType, TracebackType


def run_as_main(target: str, arguments: list[str], is_module: bool) -> None:
    # runpy.run_path would restore __main__ when the script's last line has run, while
    # its threads and exit handlers may still pickle names from it.
    main = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    sys.modules["__main__"] = main
    sys.argv[:] = ["-m" if is_module else target, *arguments]
    try:
        if is_module:
            runpy._run_module_as_main(target)  # type: ignore[attr-defined]
        elif target == "-":
            _put_first_on_path("", always=False)
            main.__file__ = "<stdin>"
            exec(compile(sys.stdin.buffer.read(), "<stdin>", "exec"), vars(main))
        elif pkgutil.get_importer(target) is not None:
            _put_first_on_path(os.path.abspath(target), always=True)
            runpy._run_module_as_main("__main__", False)  # type: ignore[attr-defined]
        else:
            path = os.path.join(os.getcwd(), target)
            _put_first_on_path(os.path.dirname(os.path.realpath(path)), always=False)
            main.__file__ = path
            content = _read_script(path)
            if path.endswith(".pyc") or content.startswith(MAGIC_NUMBER):
                main.__loader__ = loader = SourcelessFileLoader("__main__", path)
                exec(loader.get_code("__main__") or "", vars(main))
            else:
                main.__loader__ = SourceFileLoader("__main__", path)
                exec(compile(content, path, "exec"), vars(main))
    except SystemExit:
        raise
    except BaseException as error:
        _hide_own_frames(error)
        raise


def _put_first_on_path(folder: str, always: bool) -> None:
    # Unless -P or -I is given, "python -m" has put the working directory there.
    if not (getattr(sys.flags, "safe_path", False) or sys.flags.isolated):
        sys.path[0] = folder
    elif always:
        sys.path.insert(0, folder)


def _read_script(path: str) -> bytes:
    try:
        with open(path, "rb") as script:
            return script.read()
    except OSError as error:
        cause = f"[Errno {error.errno}] {error.strerror}"
        print(f"{sys.executable}: can't open file {path!r}: {cause}", file=sys.stderr)
        sys.exit(2)


def _hide_own_frames(error: BaseException) -> None:
    frames = error.__traceback__ and error.__traceback__.tb_next
    report = sys.excepthook

    def report_script_frames(
        kind: type[BaseException], value: BaseException, _: TracebackType | None
    ) -> None:
        report(kind, value.with_traceback(frames), frames)

    sys.excepthook = report_script_frames
