"""Offloading to a file with no name, which only its owner reads and a kill frees."""

import ctypes
import math
import os
import queue
import tempfile
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor

from .store import CopyFailed, Space


# A GPU's tensor passes through the host in pieces of this size.
_PIECE = 2**26
_FORKED = "it belongs to the process that this one was forked from"


class FileStore:
    """One thread copies, as a stream would."""

    def __init__(self, folder: str, is_staged: bool) -> None:
        """``is_staged`` says that the device's memory is not the host's."""
        self.name, self.space, self._is_staged = folder, Space(math.inf), is_staged
        self._file = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._process = os.getpid()
        given = self._jobs, self._file
        threading.Thread(None, _serve, "torch_overlay", given, daemon=True).start()
        weakref.finalize(self, self._jobs.put, None)

    def write(self, source: Tensor, start: int) -> "_Transfer":
        if not self._is_staged:
            return self._begin(source, start, self._file.write)
        for place, piece in enumerate(source.split(_PIECE)):
            staged = piece.to("cpu", copy=True)
            self._begin(staged, start + place * _PIECE, self._file.write).finish()
        return _Transfer(source, None)

    def read(self, target: Tensor, start: int) -> "_Transfer":
        if not self._is_staged:
            return self._begin(target, start, self._file.readinto)
        for place, piece in enumerate(target.split(_PIECE)):
            staged = torch.empty_like(piece, device="cpu")
            self._begin(staged, start + place * _PIECE, self._file.readinto).finish()
            piece.copy_(staged)
        return _Transfer(target, None)

    def _begin(self, tensor: Tensor, start: int, move: Any) -> "_Transfer":
        if self._process != os.getpid():
            raise CopyFailed(_FORKED)
        transfer = _Transfer(tensor, done := Future[None]())
        self._jobs.put((done, [tensor], start, move))
        return transfer


class _Transfer:
    def __init__(self, tensor: Tensor, done: Future[None] | None) -> None:
        self._tensor, self._done, self._process = tensor, done, os.getpid()

    def finish(self) -> Tensor:
        if self._process != os.getpid():
            raise CopyFailed(_FORKED)
        if self._done is not None and (error := self._done.exception()):
            raise CopyFailed(str(error))
        return vars(self).pop("_tensor")


def _serve(jobs: queue.SimpleQueue[Any], file: Any) -> None:
    """It lets go of a tensor before it reports, so the caller frees the memory."""
    with file:
        for done, held, start, move in iter(jobs.get, None):
            try:
                file.seek(start)
                _move_all(move, held[0].untyped_storage().data_ptr(), len(held[0]))
                fault = None
            except Exception as error:
                fault = getattr(error, "strerror", None) or repr(error)
            held.clear()
            if fault is None:
                done.set_result(None)
            else:
                done.set_exception(CopyFailed(fault))


def _move_all(move: Callable[[Any], int], address: int, size: int) -> None:
    rest = memoryview((ctypes.c_char * size).from_address(address))
    while rest:
        if not (count := move(rest)):
            raise EOFError("the file is shorter than what was written")
        rest = rest[count:]
