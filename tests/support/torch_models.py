"""Small, unmodified PyTorch models, each with inputs for it. Importing this needs torch."""

import torch
import transformers as hf

TEXT = {"vocab_size": 50, "use_cache": False}
ENCODER = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 24,
}


def tokens(batch=2, length=6):
    """Token ids, of which the first row ends in padding."""
    ids = torch.randint(1, 50, (batch, length))
    mask = torch.ones_like(ids)
    mask[0, -2:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def pictures():
    return {"pixel_values": torch.randn(3, 3, 16, 16), "labels": torch.tensor([0, 2, 1])}


def gpt2():
    ends = {"bos_token_id": 0, "eos_token_id": 0}
    config = hf.GPT2Config(n_embd=16, n_layer=1, n_head=2, n_positions=16, **ends, **TEXT)
    return hf.GPT2LMHeadModel(config).eval(), tokens()


def bert():
    return hf.BertForMaskedLM(hf.BertConfig(**ENCODER, **TEXT)).eval(), tokens()


def llama():
    config = hf.LlamaConfig(num_key_value_heads=1, **ENCODER, **TEXT)
    return hf.LlamaForCausalLM(config).eval(), tokens()


def vit():
    config = hf.ViTConfig(image_size=16, patch_size=8, num_labels=3, **ENCODER)
    return hf.ViTForImageClassification(config).eval(), pictures()


def resnet():
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[8, 16], depths=[1, 1], num_labels=3)
    return hf.ResNetForImageClassification(config).train(), pictures()


def t5():
    config = hf.T5Config(
        d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2, decoder_start_token_id=0, **TEXT
    )
    return hf.T5ForConditionalGeneration(config).eval(), tokens()


def encoder():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 24, dropout=0.0, batch_first=True)
    inputs = {"src": torch.randn(2, 6, 16), "src_key_padding_mask": tokens()["attention_mask"] == 0}
    return torch.nn.TransformerEncoder(layer, 2), inputs
