"""The transformers Trainer, with padded batches and evaluation."""

import recorder
import tiny_llama
import transformers


STEPS, WORDS = 10, 256

arguments = recorder.parser().parse_args()
record = recorder.Recorder(arguments.out, STEPS)

tokenizer = tiny_llama.tokenizer(WORDS)
split = STEPS * tiny_llama.BATCH
data = [tokenizer(text) for text in tiny_llama.texts(WORDS, split + 12)]
settings = transformers.TrainingArguments(
    arguments.out,
    num_train_epochs=1,
    eval_strategy="steps",
    eval_steps=5,
    gradient_checkpointing=bool(arguments.checkpointing),
    **recorder.PRECISION,
)
transformers.Trainer(
    tiny_llama.model(WORDS),
    settings,
    transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    train_dataset=data[:split],
    eval_dataset=data[split:],
).train()
record.save()
