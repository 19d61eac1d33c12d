"""What a training script is measured with, from the hooks of its optimizer.

A script takes a folder, and may be told to turn its checkpointing on or off. At its end
it writes each step's peak, as the preloaded counter saw it, the FLOPs of its last steps
and some of its weights, before and after.
"""

import argparse
import ctypes
import json
import math
import os
import sys
from pathlib import Path

from torch._dynamo.utils import counters
from torch.optim import optimizer as optimizers
from torch.profiler import profile, ProfilerActivity


PROFILED_STEPS = 2


def parser():
    parser = argparse.ArgumentParser()
    parser.add_argument("out", type=Path)
    parser.add_argument("--checkpointing", action=argparse.BooleanOptionalAction)
    return parser


class Recorder:
    def __init__(self, out, steps):
        self._out, self._steps = out, steps
        self._found = {"peaks": [], "compiles": []}
        self._take_peak = ctypes.CDLL(None).take_peak_tensor_bytes
        self._take_peak.restype = ctypes.c_long
        self._profiler = profile(activities=[ProfilerActivity.CPU], record_shapes=True)
        optimizers.register_optimizer_step_pre_hook(self._before_update)
        optimizers.register_optimizer_step_post_hook(self._after_update)

    def save(self):
        """The last peak is of whatever followed the last step."""
        peaks = self._found["peaks"]
        assert len(peaks) == self._steps
        peaks.append(self._take_peak())
        # The profiler would count the ops that a compile traces.
        compiles = self._found["compiles"]
        assert compiles[-1] == compiles[-1 - PROFILED_STEPS], f"not settled: {compiles}"
        events = self._profiler.profiler.kineto_results.events()
        self._found["flops"] = sum(map(_flops, events))
        if overlay := sys.modules.get("torch_overlay"):
            status = overlay.status()
            self._found["status"] = str(status)
            self._found["models"] = len(status.models)
            self._found["graphs"] = len(status.graphs)
        name = f"{os.environ.get('RANK', 0)}.json"
        (self._out / name).write_text(json.dumps(self._found))

    def _before_update(self, optimizer, args, kwargs):
        if "before" not in self._found:
            self._found["before"] = _some_weights(optimizer)

    def _after_update(self, optimizer, args, kwargs):
        peaks = self._found["peaks"]
        peaks.append(self._take_peak())
        self._found["compiles"].append(counters["aot_autograd"]["total"])
        if len(peaks) == self._steps - PROFILED_STEPS:
            self._profiler.start()
        elif len(peaks) == self._steps:
            self._profiler.stop()
            self._found["after"] = _some_weights(optimizer)


def _some_weights(optimizer):
    """As a list, so that it takes no tensor bytes."""
    values = []
    for group in optimizer.param_groups:
        for weight in group["params"]:
            local = getattr(weight, "_local_tensor", weight).detach().flatten()
            values += local[:: local.numel() // 97 + 1].tolist()
    return values


def _flops(event):
    """Count the ops that a forward runs, so that running them again shows."""
    op, shapes = event.name().removeprefix("aten::"), event.shapes()
    if op in ("mm", "bmm"):
        return 2 * math.prod(shapes[0]) * shapes[1][-1]
    if op in ("addmm", "addmm_", "baddbmm", "baddbmm_"):
        return 2 * math.prod(shapes[1]) * shapes[2][-1]
    if op == "_scaled_dot_product_flash_attention_for_cpu":
        return 4 * math.prod(shapes[0]) * shapes[1][-2]
    if op == "convolution":
        image, weight = shapes[:2]
        positions = math.prod(image[2:]) // math.prod(event.concrete_inputs()[3])
        return 2 * image[0] * positions * math.prod(weight)
    return 0
