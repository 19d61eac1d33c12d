"""A pretrained model with LoRA. It is downloaded on first use."""

import random

import peft
import recorder
import transformers

import torch


NAME, STEPS = "HuggingFaceTB/SmolLM2-135M", 6
SENTENCE = "the river runs past an old mill where children play until evening comes"

arguments = recorder.parser().parse_args()
record = recorder.Recorder(arguments.out, STEPS)

transformers.set_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
tokenizer.pad_token = tokenizer.eos_token
model = transformers.AutoModelForCausalLM.from_pretrained(
    NAME, num_hidden_layers=4, dtype=torch.float32, use_cache=False, use_kernels=False
)
words = SENTENCE.split()
texts = [" ".join(random.choices(words, k=random.randint(8, 96))) for _ in range(56)]

settings = {
    "output_dir": arguments.out,
    "per_device_train_batch_size": 4,
    "per_device_eval_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "max_steps": STEPS,
    "eval_strategy": "steps",
    "eval_steps": 5,
    "save_strategy": "no",
    "adam_epsilon": 1e-4,
    **recorder.PRECISION,
    "report_to": "none",
    "gradient_checkpointing": bool(arguments.checkpointing),
}
lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"])
data = [tokenizer(text) for text in texts]
trainer = transformers.Trainer(
    peft.get_peft_model(model, lora),
    transformers.TrainingArguments(**settings),
    transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    train_dataset=data[:48],
    eval_dataset=data[48:],
)
trainer.train()
record.save()
