"""Record the knapsacks that PyTorch's partitioner makes for full-size models.

The models are traced with fake bf16 tensors on the CPU, so this needs little memory.
"""

import argparse
import bisect
import itertools
import json
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import transformers
from benchmarks.solver_cases import MODELS
from benchmarks.transformers_models import Loss

import torch
from torch import Tensor
from torch._functorch import partitioners
from torch_overlay._graphs.graph.joint import JointGraph
from torch_overlay._graphs.policy.budget import StockChoice
from torch_overlay._sizing.explain import tracing


BUDGETS = (0.02, 0.05, 0.1, 0.2, 0.3, 0.4)


class Model(NamedTuple):
    shape: str
    build: Callable[[], Any]
    batch: Callable[[], tuple[Tensor, Tensor]]


def _tokens(rows: int, length: int, labels: int = 0) -> tuple[Tensor, Tensor]:
    inputs, targets = (torch.ones(rows, n).long() for n in (length, labels or length))
    return inputs, targets


def _images() -> tuple[Tensor, Tensor]:
    return torch.ones(64, 3, 224, 224).bfloat16(), torch.ones(64).long()


def _llama(layers: int, width: int, hidden: int) -> Model:
    config = transformers.LlamaConfig(
        vocab_size=128_256,
        hidden_size=width,
        intermediate_size=hidden,
        num_hidden_layers=layers,
        num_attention_heads=width // 128,
        num_key_value_heads=8,
        use_cache=False,
    )
    return Model(
        f"L{layers} d{width} B1 S8192",
        lambda: transformers.LlamaForCausalLM(config),
        lambda: _tokens(1, 8192),
    )


def _classifier(family: str) -> Model:
    def build() -> Any:
        config = getattr(transformers, f"{family}Config")(num_labels=1000)
        return getattr(transformers, f"{family}ForImageClassification")(config)

    return Model("B64 224px", build, _images)


def _models() -> dict[str, Model]:
    t = transformers
    t5 = t.T5Config(decoder_start_token_id=0, use_cache=False)
    return {
        "bert_base": Model(
            "B32 S512",
            lambda: t.BertForMaskedLM(t.BertConfig()),
            lambda: _tokens(32, 512),
        ),
        "convnext_tiny": _classifier("ConvNext"),
        "gpt2": Model(
            "B8 S1024",
            lambda: t.GPT2LMHeadModel(t.GPT2Config(use_cache=False)),
            lambda: _tokens(8, 1024),
        ),
        "llama_8b": _llama(32, 4096, 14_336),
        "llama_70b": _llama(80, 8192, 28_672),
        "llama_405b": _llama(126, 16_384, 53_248),
        "resnet50": _classifier("ResNet"),
        "t5_small": Model(
            "B16 enc512 dec128",
            lambda: t.T5ForConditionalGeneration(t5),
            lambda: _tokens(16, 512, 128),
        ),
        "vit_base": _classifier("ViT"),
    }


class _Recorded(Exception):
    """Holds the solver's arguments, and ends the partitioning."""


def _knapsack(stock: StockChoice, joint: JointGraph) -> dict[str, list[Any]]:
    def record(*arguments: Any) -> None:
        raise _Recorded(*arguments)

    try:
        with mock.patch.object(
            partitioners, "_optimize_runtime_with_given_memory", record
        ):
            stock(joint.graph, joint.node_info, BUDGETS[0])
    except _Recorded as recorded:
        _, memory, runtime, _, _, nodes = recorded.args
        return {
            "memory": memory,
            "runtime": runtime,
            "bytes": list(map(partitioners._size_of, nodes)),
            "op": [str(node.target) for node in nodes],
        }
    raise RuntimeError("the partitioner met the budget without its solver")


def optima(sizes: list[int], values: list[int], capacities: list[float]) -> list[int]:
    """A plain table of undominated plans, which shares nothing with our solver."""
    costly = Counter(item for item in zip(sizes, values) if item[1] > 1)
    plans = [(0, 0)]
    for (size, value), copies in costly.items():
        while copies:
            taken = (copies + 1) // 2
            more = [(s + taken * size, v + taken * value) for s, v in plans]
            merged, plans, copies = plans + more, [], copies - taken
            for plan in sorted(merged, key=lambda plan: (plan[0], -plan[1])):
                if plan[0] <= max(capacities) and (not plans or plan[1] > plans[-1][1]):
                    plans.append(plan)
    # Of the items that are worth 1, the smallest are best.
    cheap = list(
        itertools.accumulate(sorted(s for s, v in zip(sizes, values) if v == 1))
    )
    return [
        max(v + bisect.bisect(cheap, capacity - s) for s, v in plans if s <= capacity)
        for capacity in capacities
    ]


def record(name: str, model: Model) -> dict[str, Any]:
    with torch.device("meta"):
        module, batch = model.build().train().bfloat16(), model.batch()
    module.loss_type = module.loss_type or "ForCausalLM"
    traced = tracing.Traced(backend="aot_eager_decomp_partition")
    items = tracing.study(Loss(module), batch, {}, _knapsack, traced)
    unit = items["bytes"][0] / items["memory"][0] * (1 + 1e-12)
    best = optima(items["bytes"], items["runtime"], [unit * each for each in BUDGETS])
    return {
        "model": name,
        "shape": f"{model.shape} bf16 fake-cpu, inductor decomps",
        "torch": torch.__version__,
        "optimum": dict(zip(map(str, BUDGETS), best)),
        **items,
    }


def main() -> None:
    models = _models()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=models, default=list(models))
    parser.add_argument("--out", type=Path, default=MODELS)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name in arguments.models:
        text = json.dumps(record(name, models[name]), separators=(",", ":"))
        (arguments.out / f"{name}.json").write_text(text + "\n")
        print(f"wrote {arguments.out / name}.json", flush=True)


if __name__ == "__main__":
    main()
