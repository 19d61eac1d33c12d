"""What a training script is measured with, from the hooks of its optimizer.

A script takes a folder, and may be told to turn its checkpointing on or off. At its end
it writes each step's peak, as CUDA's allocator or the preloaded counter saw it, the
FLOPs of its last steps and some of its weights, before and after.
"""

import argparse
import dataclasses
import json
import math
import os
import sys
from pathlib import Path

from benchmarks.tensor_bytes import take_peak

import torch
from torch._dynamo.utils import counters
from torch.optim import optimizer as optimizers
from torch.profiler import profile, ProfilerActivity


PROFILED_STEPS = 2
# Scripts train in bf16 on a GPU, if there is one.
ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
PRECISION = {"use_cpu": not ON_GPU, "bf16": ON_GPU}


def parser():
    parser = argparse.ArgumentParser()
    parser.add_argument("out", type=Path)
    parser.add_argument("--checkpointing", action=argparse.BooleanOptionalAction)
    return parser


class Recorder:
    def __init__(self, out, steps):
        self._out, self._steps = out, steps
        self._found = {"peaks": [], "compiles": []}
        self._profiler = profile(activities=[ProfilerActivity.CPU], record_shapes=True)
        optimizers.register_optimizer_step_pre_hook(self._before_update)
        optimizers.register_optimizer_step_post_hook(self._after_update)

    def save(self):
        """The last peak is of whatever followed the last step."""
        peaks = self._found["peaks"]
        assert len(peaks) == self._steps
        peaks.append(take_peak(DEVICE))
        # The profiler would count the ops that a compile traces.
        compiles = self._found["compiles"]
        if compiles[-1] == compiles[-1 - PROFILED_STEPS]:
            events = self._profiler.profiler.kineto_results.events()
            self._found["flops"] = sum(map(_flops, events))
        if overlay := sys.modules.get("torch_overlay"):
            status = overlay.status()
            self._found["status"] = str(status)
            self._found["models"] = len(status.models)
            self._found["graphs"] = len(status.graphs)
            self._found["work"] = status.work and dataclasses.asdict(status.work)
            self._found["reported"] = status.step and status.step.peak
        name = f"{os.environ.get('RANK', 0)}.json"
        (self._out / name).write_text(json.dumps(self._found))

    def _before_update(self, optimizer, args, kwargs):
        if "before" not in self._found:
            self._found["before"] = _some_weights(optimizer)

    def _after_update(self, optimizer, args, kwargs):
        peaks = self._found["peaks"]
        peaks.append(take_peak(DEVICE))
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
    if (
        op.startswith("_scaled_dot_product_")
        and "backward" not in op
        and "math" not in op
    ):
        return 4 * math.prod(shapes[0]) * shapes[1][-2]
    if op == "convolution":
        image, weight = shapes[:2]
        positions = math.prod(image[2:]) // math.prod(event.concrete_inputs()[3])
        return 2 * image[0] * positions * math.prod(weight)
    return 0
