"""Six stock models of transformers, each with a batch, in three sizes."""

import torch
import transformers


def _tokens(config, *shape):
    return torch.randint(1, config.vocab_size, shape)


def _padding_mask(batch, length):
    return (torch.arange(length) < torch.linspace(length // 2, length, batch)[:, None]).long()


def _encoder(size):
    layers, width, heads = {"tiny": (1, 16, 2), "cpu": (4, 256, 4), "full": (12, 768, 12)}[size]
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "intermediate_size": 4 * width,
    }


def bert(size):
    words, shape = {"tiny": (64, (2, 16)), "cpu": (4096, (8, 128)), "full": (30522, (32, 512))}[
        size
    ]
    config = transformers.BertConfig(vocab_size=words, **_encoder(size))
    ids, mask = _tokens(config, *shape), _padding_mask(*shape)
    batch = {"input_ids": ids * mask, "attention_mask": mask, "labels": ids.where(mask > 0, -100)}
    return transformers.BertForMaskedLM(config), batch


def gpt2(size):
    words, shape = {"tiny": (64, (2, 16)), "cpu": (4096, (4, 256)), "full": (50257, (8, 1024))}[
        size
    ]
    sizes = _encoder(size)
    del sizes["intermediate_size"]
    config = transformers.GPT2Config(
        vocab_size=words, use_cache=False, bos_token_id=0, eos_token_id=0, **sizes
    )
    ids = _tokens(config, *shape)
    model = transformers.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # or transformers logs a warning, which breaks the graph
    return model, {"input_ids": ids, "labels": ids.clone()}


def t5(size):
    words, layers, width, (batch, length) = {
        "tiny": (64, 1, 16, (2, 16)),
        "cpu": (4096, 2, 256, (8, 128)),
        "full": (32128, 6, 512, (32, 256)),
    }[size]
    config = transformers.T5Config(
        vocab_size=words,
        num_layers=layers,
        d_model=width,
        d_kv=width // 8,
        d_ff=4 * width,
        decoder_start_token_id=0,
        use_cache=False,
    )
    ids, labels = _tokens(config, batch, length), _tokens(config, batch, length // 2)
    return transformers.T5ForConditionalGeneration(config), {"input_ids": ids, "labels": labels}


def resnet(size):
    sizes, batch, side = {
        "tiny": ({"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}, 2, 32),
        "cpu": ({"depths": [1, 1, 1, 1]}, 4, 128),
        "full": ({}, 64, 224),
    }[size]
    config = transformers.ResNetConfig(num_labels=10 if size == "tiny" else 1000, **sizes)
    model = transformers.ResNetForImageClassification(config)
    images = torch.randn(batch, 3, side, side).to(memory_format=torch.channels_last)
    given = {"pixel_values": images, "labels": torch.randint(config.num_labels, (batch,))}
    return model.to(memory_format=torch.channels_last), given


def qwen(size):
    words, layers, width, inner, heads, shape = {
        "tiny": (64, 1, 32, 48, 4, (2, 16)),
        "cpu": (4096, 4, 256, 1024, 4, (4, 256)),
        "full": (151936, 24, 896, 4864, 14, (4, 1024)),
    }[size]
    config = transformers.Qwen2Config(
        vocab_size=words,
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=inner,
        num_attention_heads=heads,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        use_cache=False,
    )
    ids = _tokens(config, *shape)
    return transformers.Qwen2ForCausalLM(config), {"input_ids": ids, "labels": ids.clone()}


def vit(size):
    batch, side = {"tiny": (2, 64), "cpu": (8, 224), "full": (64, 224)}[size]
    labels = 10 if size == "tiny" else 1000
    config = transformers.ViTConfig(image_size=side, num_labels=labels, **_encoder(size))
    images = torch.randn(batch, 3, side, side).to(memory_format=torch.channels_last)
    given = {"pixel_values": images, "labels": torch.randint(labels, (batch,))}
    return transformers.ViTForImageClassification(config).to(
        memory_format=torch.channels_last
    ), given


MODELS = {make.__name__: make for make in (bert, gpt2, t5, resnet, qwen, vit)}
