"""Gradients of a bf16 Llama through the Trainer with PEFT, against those in fp32.

Only a real GPU rounds as a GPU does. The embedding and the tied head are trained beside
the adapters, so that the head's tiles are judged too.
"""

import functools
import math
import tempfile
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch_overlay
from benchmarks.full_size import Machine
from benchmarks.tensor_bytes import start_afresh, take_peak
from torch import Tensor


Row = dict[str, Any]

_LAYERS, _BATCH, _STEPS = 12, 4, 4
_NO_ROOM = 1
_MOST_ERROR = 1.1  # of stock's


class _Size(NamedTuple):
    width: int
    words: int
    tokens: int


_SIZE, _EMULATED_SIZE = _Size(512, 32_000, 2048), _Size(32, 512, 128)


class _Outcome(NamedTuple):
    gradients: dict[str, Tensor]  # of the last step, on the CPU
    peak: int
    status: Any


def gradients(compiles: bool, machine: Machine) -> Iterator[Row]:
    """A way passes if it did its work, and is about as near to fp32 as stock is."""
    warnings.filterwarnings("ignore", "torch_overlay")
    size = _EMULATED_SIZE if machine.is_emulated else _SIZE
    train = functools.partial(_train, size)
    exact = train(torch.float32).gradients
    stock = _errors(train(torch.bfloat16).gradients, exact)

    def under(limit: int, offload: bool) -> _Outcome:
        with torch_overlay.applied(
            memory_limit=limit, compile=compiles, offload=offload
        ):
            return train(torch.bfloat16)

    def row(way: str, ours: _Outcome, has_worked: Any) -> Row:
        shares = {k: v / stock[k] for k, v in _errors(ours.gradients, exact).items()}
        has_worked = bool(has_worked) and bool(ours.status.graphs) == compiles
        return {
            "case": f"Trainer with PEFT, {'compiled' if compiles else 'eager'}, {way}",
            "passed": has_worked and all(v <= _MOST_ERROR for v in shares.values()),
            **{f"{k} error, over stock's": round(v, 3) for k, v in shares.items()},
        }

    replayed = under(_NO_ROOM, False)
    yield row("replays", replayed, replayed.status.work.recomputed)
    offloaded = under(_NO_ROOM, True)
    yield row("offloading", offloaded, offloaded.status.work.offloaded)
    inputs = 2 * _LAYERS * _BATCH * size.tokens * size.width
    spanned = under(replayed.peak - inputs // 2, False)
    yield row("spans", spanned, spanned.status.work.reruns)


def _train(size: _Size, dtype: torch.dtype) -> _Outcome:
    import transformers

    model, found = _adapted_llama(size, dtype), {}

    class KeepGradients(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
            weights = model.named_parameters()
            found.update({n: w.grad.cpu() for n, w in weights if w.grad is not None})

    # Words follow Zipf's law, so that a few rows of the embedding get many gradients.
    rows = (size.words ** torch.rand(_BATCH * _STEPS, size.tokens)).long() - 1
    data = [{"input_ids": each, "labels": each} for each in rows]
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=_BATCH,
            max_steps=_STEPS,
            learning_rate=0,
            max_grad_norm=0,
            bf16=dtype == torch.bfloat16,
            gradient_checkpointing=True,
            save_strategy="no",
            disable_tqdm=True,
        )
        arguments._n_gpu = 1  # with more, it would use DataParallel
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        trainer.add_callback(KeepGradients())
        start_afresh("cuda")
        trainer.train()
    return _Outcome(found, take_peak("cuda"), torch_overlay.status())


def _adapted_llama(size: _Size, dtype: torch.dtype) -> Any:
    import peft
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=size.words,
        hidden_size=size.width,
        intermediate_size=4 * size.width,
        num_hidden_layers=_LAYERS,
        num_attention_heads=max(size.width // 64, 2),
        tie_word_embeddings=True,
        use_cache=False,
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    # Adapters that start at zero would leave half of the gradients zero.
    lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(model, lora).bfloat16().to(dtype)
    model.get_input_embeddings().requires_grad_()
    peft.cast_mixed_precision_params(model, dtype)
    return model


def _errors(found: dict[str, Tensor], exact: dict[str, Tensor]) -> dict[str, float]:
    def distance(is_adapter: bool) -> float:
        names = (name for name in exact if ("lora_" in name) == is_adapter)
        return math.hypot(*(float((found[n] - exact[n]).norm()) for n in names))

    return {"adapters'": distance(True), "embedding's": distance(False)}
