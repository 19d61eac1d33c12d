"""Real trainers on models that are larger than their limit, beside stock's bits."""

import pytest
import tiny_llama
from larger import (
    beside_stock,
    MIB,
    needs_the_swap,
    strictly,  # noqa: F401
    values_of,
)

import torch
import torch.nn.functional as F


pytestmark = [needs_the_swap, pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
WORDS, STEPS = 64, 3


@pytest.fixture(autouse=True)
def one_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)


def assert_fits(script, room, in_place=0.2):
    """The peak is the allocator's, from before the model is loaded."""
    run = beside_stock(script, room)
    assert run.peak <= run.limit + MIB, run.status
    assert not run.counts or run.counts.mapped < in_place * run.counts.to_device


def test_trls_qlora(tmp_path):
    datasets, peft, trl = map(pytest.importorskip, ("datasets", "peft", "trl"))
    texts = [" ".join(each.split()[:8]) for each in tiny_llama.texts(WORDS, STEPS)]

    def script():
        trainer = trl.SFTTrainer(
            tiny_llama.variant("4-bit", WORDS, 512, tmp_path, "auto"),
            trl.SFTConfig(tmp_path, num_train_epochs=1, per_device_train_batch_size=1),
            train_dataset=datasets.Dataset.from_dict({"text": texts}),
            processing_class=tiny_llama.tokenizer(WORDS),
            peft_config=peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]),
        )
        return trainer.train().training_loss, values_of(trainer.model)

    assert_fits(script, 14 * MIB)


def test_a_diffusers_transformer_with_lora(tmp_path):
    diffusers, peft = map(pytest.importorskip, ("diffusers", "peft"))
    kind = diffusers.FluxTransformer2DModel
    sizes = {"joint_attention_dim": 32, "pooled_projection_dim": 32}
    kind(
        num_layers=3, num_single_layers=6, num_attention_heads=2, **sizes
    ).save_pretrained(tmp_path)

    def script():
        model = kind.from_pretrained(tmp_path).requires_grad_(False).to("cuda")
        model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "to_v"]))
        model.enable_gradient_checkpointing()
        optimizer = torch.optim.AdamW(e for e in model.parameters() if e.requires_grad)
        for length in (8, 16, 12):
            with torch.device("cuda"):
                noise, text = torch.randn(1, length, 64), torch.randn(1, 4, 32)
                places = {
                    "img_ids": torch.rand(length, 3),
                    "txt_ids": torch.zeros(4, 3),
                }
                found = model(noise, text, text[:, 0], torch.rand(1), **places).sample
            F.mse_loss(found, noise).backward()
            optimizer.step()
            optimizer.zero_grad()
        return values_of(model)

    assert_fits(script, 24 * MIB)


def test_the_trainer_tunes_all_weights_and_resumes(tmp_path):
    transformers = pytest.importorskip("transformers")
    data = [
        {"input_ids": each, "labels": each} for each in torch.randint(WORDS, (4, 8))
    ]

    def trained(**resuming):
        settings = {"max_steps": STEPS, "save_steps": 2, "bf16": True}
        arguments = transformers.TrainingArguments(
            tmp_path, per_device_train_batch_size=2, **settings
        )
        trainer = transformers.Trainer(
            tiny_llama.model(WORDS, 192), arguments, train_dataset=data
        )
        trainer.train(**resuming)
        return values_of(trainer.model)

    def script():
        first = trained()
        return first, trained(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))

    assert_fits(script, 16 * MIB, in_place=0.7)


def test_lightning_whose_pass_is_in_a_closure(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = tiny_llama.model(WORDS, 192)

        def training_step(self, tokens):
            return self.model(input_ids=tokens, labels=tokens).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    def script():
        quiet = {"logger": False, "enable_checkpointing": False, "devices": 1}
        trainer = lightning.Trainer(max_epochs=1, gradient_clip_val=0.1, **quiet)
        trainer.fit(
            module := Module(),
            torch.utils.data.DataLoader(torch.randint(WORDS, (STEPS, 8))),
        )
        return values_of(module)

    assert_fits(script, 18 * MIB, in_place=0.7)
