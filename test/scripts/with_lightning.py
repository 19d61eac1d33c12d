"""Lightning, for one epoch."""

import lightning
import recorder

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader


STEPS, BATCH, TOKENS, WORDS, WIDTH = 8, 8, 128, 256, 32


class LanguageModel(lightning.LightningModule):
    def __init__(self, checkpointing):
        super().__init__()
        self.checkpointing = checkpointing
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, 0.0, batch_first=True)
            for _ in range(8)
        )
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            if self.checkpointing and self.training:
                x = checkpoint(layer, x, use_reentrant=False)
            else:
                x = layer(x)
        return self.head(x)

    def training_step(self, tokens):
        loss = F.cross_entropy(self(tokens).flatten(0, 1), tokens.flip(1).flatten())
        self.log("loss", loss)
        return loss

    def validation_step(self, tokens):
        self.log("accuracy", (self(tokens).argmax(-1) == tokens.flip(1)).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


arguments = recorder.parser().parse_args()
record = recorder.Recorder(arguments.out, STEPS)

lightning.seed_everything(0)
data = torch.randint(WORDS, ((STEPS + 1) * BATCH, TOKENS))
trainer = lightning.Trainer(
    accelerator=recorder.DEVICE,
    precision="bf16-mixed" if recorder.ON_GPU else 32,
    max_epochs=1,
    default_root_dir=arguments.out,
)
trainer.fit(
    LanguageModel(arguments.checkpointing),
    DataLoader(data[BATCH:], BATCH),
    DataLoader(data[:BATCH], BATCH),
)
assert trainer.global_step == STEPS
record.save()
