"""A model in Hugging Face's layout. Its weights are read last, once all else is sound."""

from __future__ import annotations

from snuggrad.core.dtypes import DType
from snuggrad.core.errors import InputError
from snuggrad.core.settings import config
from snuggrad.models import hub
from snuggrad.models.gpt2 import GPT2, GPT2Config
from snuggrad.models.weights import read_weights


class Checkpoint:
    def __init__(self, model: str) -> None:
        """`model` is a folder, or an id on the Hugging Face Hub."""
        self.name, values = model, hub.read_config(model)
        if (architecture := values.get("model_type")) != "gpt2":
            raise InputError(
                f"{model} has the architecture {architecture!r}. Only 'gpt2' is supported."
            )
        self.config = GPT2Config.from_json(values)
        stop = values.get("eos_token_id")
        self.stop_tokens: list[int | None] = stop if isinstance(stop, list) else [stop]
        self.start_token: int | None = values.get("bos_token_id")

    def load(self, dtype: DType, device: str) -> GPT2:
        path = hub.model_file(self.name, "model.safetensors")
        with config(device=device):
            model = GPT2(self.config).to(dtype)  # lazy, so its first values are never computed
        shapes = {name: x.shape for name, x in model.named_parameters()}
        model.load_state_dict(read_weights(path, shapes, "transformer.", dtype, device))
        return model.eval()
