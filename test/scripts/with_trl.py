"""TRL's SFTTrainer with LoRA. By default it checkpoints, under autocast to bf16."""

import datasets
import peft
import recorder
import tiny_llama
import trl


STEPS, BATCH, WORDS = 8, 2, 256
WIDTH = 128  # its loss takes 64 KiB a token at any size, and the layers must count too

parser = recorder.parser()
parser.add_argument("--model", choices=["dense", "4-bit", "experts"], default="dense")
arguments = parser.parse_args()
record = recorder.Recorder(arguments.out, STEPS)

asked = {"gradient_checkpointing": False} if arguments.checkpointing is False else {}
settings = trl.SFTConfig(
    arguments.out,
    num_train_epochs=1,
    per_device_train_batch_size=BATCH,
    use_cpu=not recorder.ON_GPU,
    **asked,
)
# Its loss would set the peak, and vary with the padding, in batches as small as these.
texts = tiny_llama.texts(WORDS, STEPS * BATCH, shortest=112)
trl.SFTTrainer(
    tiny_llama.variant(arguments.model, WORDS, WIDTH, arguments.out, recorder.DEVICE),
    settings,
    train_dataset=datasets.Dataset.from_dict({"text": texts}),
    processing_class=tiny_llama.tokenizer(WORDS),
    peft_config=peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"]
    ),
).train()
record.save()
