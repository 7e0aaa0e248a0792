"""A script for transformers' Trainer, in which one line has changed.

It teaches DistilGPT-2 Python's manual, in less memory than the weights and Adam's moments take.
"""

import argparse
from pydoc_data.topics import topics

import transformers

from snuggrad.transformers import Trainer  # in place of: from transformers import Trainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--memory", default="500MB")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--resume", action="store_true")
options = parser.parse_args()

tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
texts = [x for x in "\n\n".join(topics.values()).split("\n\n") if len(x) > 100]
examples = [tokenizer(x, truncation=True, max_length=128) for x in texts]

args = transformers.TrainingArguments(
    "trainer_output",
    max_steps=options.steps,
    per_device_train_batch_size=4,
    logging_steps=1,
    eval_strategy="steps",
    eval_steps=10,
    save_steps=10,
    save_total_limit=1,
)
collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
trainer = Trainer(model, args, collator, examples[16:], examples[:16], memory=options.memory)
trainer.train(resume_from_checkpoint=options.resume)

prompt = tokenizer("The assert statement", return_tensors="pt")
print(tokenizer.decode(model.eval().generate(**prompt, max_new_tokens=30)[0]))  # in PyTorch
