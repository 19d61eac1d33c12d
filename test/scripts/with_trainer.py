"""The transformers Trainer, with padded batches and evaluation."""

import recorder
import tiny_llama
import transformers


STEPS = 10

parser = recorder.parser()
parser.add_argument("--words", type=int, default=256)
arguments = parser.parse_args()
record = recorder.Recorder(arguments.out, STEPS)

tokenizer = tiny_llama.tokenizer(arguments.words)
split = STEPS * tiny_llama.BATCH
data = [tokenizer(text) for text in tiny_llama.texts(arguments.words, split + 12)]
settings = transformers.TrainingArguments(
    arguments.out,
    num_train_epochs=1,
    eval_strategy="steps",
    eval_steps=5,
    use_cpu=True,
    gradient_checkpointing=bool(arguments.checkpointing),
)
transformers.Trainer(
    tiny_llama.model(arguments.words),
    settings,
    transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    train_dataset=data[:split],
    eval_dataset=data[split:],
).train()
record.save()
