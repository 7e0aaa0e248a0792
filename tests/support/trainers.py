"""Small models and data on which our Trainer is compared with transformers' own."""

import numpy as np
import torch
import transformers

from snuggrad.transformers import Trainer

VOCABULARY = 32


def sentences(count, seed=0, shortest=12):
    random = np.random.default_rng(seed)
    lengths = random.integers(shortest, 13, count)
    return [{"input_ids": random.integers(1, VOCABULARY, n).tolist()} for n in lengths]


def padded(examples):
    rows = [torch.tensor(x["input_ids"]) for x in examples]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "attention_mask": ids.sign(), "labels": ids.where(ids > 0, -100)}


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": VOCABULARY}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, **counts, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config)


class Tagger(torch.nn.Module):
    """It is quick to trace and compile. No loss reaches `unused`."""

    def __init__(self, width=8, dropout=0.0):
        super().__init__()
        self.table = torch.nn.Embedding(VOCABULARY, width)
        self.head, self.dropout = torch.nn.Linear(width, VOCABULARY), dropout
        self.unused = torch.nn.Parameter(torch.ones(2))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, input_ids, attention_mask, labels=None):
        self.calls += self.training
        hidden = torch.nn.functional.dropout(self.table(input_ids), self.dropout, self.training)
        logits = self.head(hidden)
        if labels is None:
            return {"logits": logits}
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return {"loss": loss, "logits": logits}


def trainer(kind, folder, model=Tagger, data=None, given=None, **options):
    """`options` are training arguments, and `given` are the constructor's."""
    defaults = {"per_device_train_batch_size": 4, "num_train_epochs": 2, "learning_rate": 0.01}
    defaults |= {"weight_decay": 0.1, "logging_steps": 1, "save_strategy": "no"}
    defaults |= {"disable_tqdm": True, "use_cpu": True}
    args = transformers.TrainingArguments(str(folder), **defaults | options)
    torch.manual_seed(0)
    data = data or (sentences(16), sentences(8, seed=1))  # one shape is the quickest to trace
    made = kind(model(), args, padded, *data, **given or {})
    made.remove_callback(transformers.PrinterCallback)
    return made


def logged(run, key):
    return [x[key] for x in run.state.log_history if key in x]


def assert_follows(ours, theirs, tolerance=1e-4):
    """The same logs, and the same weights in plain tensors."""
    assert logged(ours, "loss")
    for key in ("loss", "grad_norm", "learning_rate", "eval_loss", "eval_accuracy"):
        np.testing.assert_allclose(logged(ours, key), logged(theirs, key), tolerance, err_msg=key)
    assert {type(x) for x in ours.model.parameters()} == {torch.nn.Parameter}
    weights = ours.model.state_dict(), theirs.model.state_dict()
    torch.testing.assert_close(*weights, rtol=0, atol=10 * tolerance)


def compared(folder, mixin=object, tolerance=1e-4, given=dict, **options):
    """Trains with both trainers, each under `mixin`."""
    runs = []
    for kind in (Trainer, transformers.Trainer):
        own = kind if mixin is object else type("Mixed", (mixin, kind), {})
        runs.append(trainer(own, folder / kind.__module__, given=given(), **options))
        runs[-1].train()
    assert_follows(*runs, tolerance)
    return runs
