"""A vision-language model with LoRA on both towers, under the Trainer."""

import peft
import recorder
import tiny_llama
import transformers

import torch


STEPS, WORDS, IMAGE_TOKEN, PATCHES = 8, 256, 3, 64

arguments = recorder.parser().parse_args()
record = recorder.Recorder(arguments.out, STEPS)

sizes = {"hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 2}
vision = transformers.CLIPVisionConfig(
    num_hidden_layers=6, image_size=32, patch_size=4, **sizes
)
config = transformers.LlavaConfig(
    vision_config=vision,
    text_config=tiny_llama.model(WORDS).config,
    image_token_index=IMAGE_TOKEN,
    image_seq_length=PATCHES,
)
model = transformers.LlavaForConditionalGeneration(config)
model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
tokens = torch.randint(4, WORDS, (STEPS * tiny_llama.BATCH, 2 * PATCHES))
tokens[:, :PATCHES] = IMAGE_TOKEN
data = [
    {"input_ids": ids, "labels": ids, "pixel_values": torch.randn(3, 32, 32)}
    for ids in tokens
]
settings = transformers.TrainingArguments(
    arguments.out,
    max_steps=STEPS,
    gradient_checkpointing=arguments.checkpointing is not False,
    remove_unused_columns=False,
    **recorder.PRECISION,
)
transformers.Trainer(model, settings, train_dataset=data).train()
record.save()
