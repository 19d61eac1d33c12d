"""TRL's DPOTrainer or GRPOTrainer, with LoRA."""

import datasets
import peft
import recorder
import tiny_llama
import trl


STEPS, WORDS, WIDTH = 6, 256, 64

parser = recorder.parser()
parser.add_argument("--trainer", choices=["dpo", "grpo"], required=True)
arguments = parser.parse_args()
record = recorder.Recorder(arguments.out, STEPS)

settings = {"max_steps": STEPS, "learning_rate": 1e-4, **recorder.PRECISION}
if arguments.checkpointing is False:
    settings["gradient_checkpointing"] = False
texts = tiny_llama.texts(WORDS, 3 * STEPS * tiny_llama.BATCH, shortest=120)
given = {
    "processing_class": tiny_llama.tokenizer(WORDS),
    "peft_config": peft.LoraConfig(task_type="CAUSAL_LM"),
}
model = tiny_llama.model(WORDS, WIDTH)
if arguments.trainer == "dpo":
    chosen, rejected = ([f" {text}" for text in texts[n::3]] for n in (1, 2))
    columns = {
        "prompt": ["w5 w6"] * len(chosen),
        "chosen": chosen,
        "rejected": rejected,
    }
    trainer = trl.DPOTrainer(
        model,
        args=trl.DPOConfig(arguments.out, per_device_train_batch_size=1, **settings),
        train_dataset=datasets.Dataset.from_dict(columns),
        **given,
    )
else:
    trainer = trl.GRPOTrainer(
        model,
        lambda completions, **_: [float(text.count("1")) for text in completions],
        trl.GRPOConfig(arguments.out, max_completion_length=8, **settings),
        datasets.Dataset.from_dict({"prompt": texts}),
        **given,
    )
trainer.train()
record.save()
