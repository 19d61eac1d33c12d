"""Run by test_patched_torch.py. Writes what each case saves under each limit."""

import json
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
from support import chain, chain_inputs

import torch
import torch.nn.functional as F
import torch_overlay
from torch._functorch import config, partitioners
from torch_overlay._cli.models import build


def noisy(x, *weights):
    for weight in weights:
        x = F.dropout(x @ weight, 0.2)
    return x.sum()


def cases():
    for limit in (1, 7_000_000, 2**30):
        yield *build("llama", 2), limit, {"backend": "aot_eager"}
    yield noisy, chain_inputs(rows=1024), 400_000, {"backend": "aot_eager"}
    yield chain, chain_inputs(), 220_000, {"backend": "aot_eager", "dynamic": True}
    yield chain, chain_inputs(), 200_000, {"backend": "inductor"}


def saved_by(function, inputs, settings):
    """Return the names of the backward's inputs. A dry run's come before the last."""
    name = "reordering_to_mimic_autograd_engine"
    torch.compiler.reset()
    with mock.patch.object(
        partitioners, name, wraps=getattr(partitioners, name)
    ) as spy:
        torch.compile(function, **settings)(*inputs)
    return [n.name for n in spy.call_args.args[0].graph.find_nodes(op="placeholder")]


def choices(limited_to):
    found = []
    for function, inputs, limit, settings in cases():
        with limited_to(limit):
            found.append(saved_by(function, inputs, settings))
    return found


def by_pytorch(limit):
    return config.patch(activation_memory_peak_limit=limit)


@contextmanager
def by_overlay(limit):
    """The patches never tile."""
    untiled = mock.patch("torch_overlay._patching.peak_choice.may_tile", lambda: False)
    with torch_overlay.applied(peak_limit=limit), untiled:
        yield


def by_pytorch_under_the_overlay():
    inputs, settings = chain_inputs(), {"backend": "aot_eager"}
    with by_pytorch(200_000):
        alone = saved_by(chain, inputs, settings)
        with torch_overlay.applied():
            assert saved_by(chain, inputs, settings) == alone
            assert len(torch_overlay.explain(chain, *inputs).points) > 1
        with by_overlay(1), pytest.raises(Exception, match="plans the peak too"):
            saved_by(chain, inputs, settings)
    with config.patch(activation_memory_budget=0), torch_overlay.applied():
        return saved_by(noisy, chain_inputs(rows=1024), settings)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    config.enable_autograd_cache = False
    results = {"overlay": choices(by_overlay)}
    if hasattr(config, "activation_memory_peak_limit"):
        results["pytorch"] = choices(by_pytorch)
        results["budget 0"] = by_pytorch_under_the_overlay()
    Path(sys.argv[1]).write_text(json.dumps(results))
