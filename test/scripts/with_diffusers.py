"""Flux has two classes of block. A UNet's blocks differ in width, and are nested."""

import diffusers
import recorder

import torch
import torch.nn.functional as F


STEPS = 8


def flux():
    model = diffusers.FluxTransformer2DModel(
        in_channels=8,
        num_layers=2,
        num_single_layers=4,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 6, 6),
    )

    def predict(noisy):
        return model(
            hidden_states=noisy,
            encoder_hidden_states=torch.randn(4, 32, 32),
            pooled_projections=torch.randn(4, 32),
            timestep=torch.rand(4),
            img_ids=torch.cartesian_prod(*map(torch.arange, (1.0, 16.0, 16.0))),
            txt_ids=torch.zeros(32, 3),
        ).sample

    return model, predict, (4, 256, 8)


def unet():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(16, 32),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=16,
        attention_head_dim=2,
        norm_num_groups=4,
    )

    def predict(noisy):
        return model(noisy, torch.randint(1000, (4,)), torch.randn(4, 8, 16)).sample

    return model, predict, (4, 4, 24, 24)


MODELS = {"flux": flux, "unet": unet}

parser = recorder.parser()
parser.add_argument("--model", choices=MODELS, required=True)
arguments = parser.parse_args()
record = recorder.Recorder(arguments.out, STEPS)

torch.manual_seed(0)
torch.set_default_device(recorder.DEVICE)
model, predict, shape = MODELS[arguments.model]()
if arguments.checkpointing:
    model.enable_gradient_checkpointing()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
for _ in range(STEPS):
    noise = torch.randn(shape)
    with torch.autocast(recorder.DEVICE, torch.bfloat16, recorder.ON_GPU):
        loss = F.mse_loss(predict(torch.randn(shape) + noise), noise)
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
record.save()
