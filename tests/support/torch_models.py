"""Small, unmodified PyTorch models, each with inputs for it. Importing this needs torch."""

import torch
import transformers as hf
from torch import nn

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


def mixtral():
    config = hf.MixtralConfig(
        num_key_value_heads=1, num_local_experts=4, output_router_logits=True, **ENCODER, **TEXT
    )
    return hf.MixtralForCausalLM(config).train(), tokens()


def qwen3_moe():
    experts = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    config = hf.Qwen3MoeConfig(num_key_value_heads=1, **experts, **ENCODER, **TEXT)
    return hf.Qwen3MoeForCausalLM(config).eval(), tokens()


def llava():
    vision = hf.CLIPVisionConfig(image_size=16, patch_size=8, **ENCODER | {"num_hidden_layers": 2})
    text = hf.LlamaConfig(num_key_value_heads=1, vocab_size=51, **ENCODER)
    config = hf.LlavaConfig(vision_config=vision, text_config=text, image_token_index=50)
    inputs = tokens(length=9) | {"pixel_values": torch.randn(2, 3, 16, 16)}
    inputs["input_ids"][0, :4] = inputs["input_ids"][1, 2:6] = 50
    return hf.LlavaForConditionalGeneration(config).eval(), inputs


def bloom():
    config = hf.BloomConfig(vocab_size=50, hidden_size=16, n_layer=1, n_head=2)
    return hf.BloomForCausalLM(config).train(), tokens()


def deberta_v2():
    relative = {"relative_attention": True, "position_buckets": 4, "pos_att_type": ["p2c", "c2p"]}
    config = hf.DebertaV2Config(
        vocab_size=50, pooler_hidden_size=16, num_labels=3, **relative, **ENCODER
    )
    inputs = tokens(batch=3) | {"labels": torch.tensor([2, -100, 0])}
    return hf.DebertaV2ForSequenceClassification(config).eval(), inputs


def wav2vec2():
    front = {"conv_dim": (8, 8), "conv_stride": (3, 2), "conv_kernel": (5, 3)}
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    config = hf.Wav2Vec2Config(vocab_size=9, **front, **positions, **ENCODER)
    inputs = {
        "input_values": torch.randn(2, 80),
        "attention_mask": (torch.arange(80) < torch.tensor([[60], [80]])).long(),
        "labels": torch.tensor([[3, 3, -100, -100], [1, 8, 2, 5]]),
    }
    return hf.Wav2Vec2ForCTC(config).eval(), inputs


class UNet3d(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv3d(1, 4, 3, padding=1), nn.BatchNorm3d(4), nn.ReLU())
        self.middle = nn.Sequential(
            nn.MaxPool3d(2), nn.Conv3d(4, 6, 3, padding=1), nn.InstanceNorm3d(6), nn.LeakyReLU()
        )
        self.up, self.head = nn.ConvTranspose3d(6, 4, 2, 2), nn.Conv3d(14, 2, 1)

    def forward(self, x):
        middle = self.middle(skip := self.down(x))
        smooth = nn.functional.interpolate(middle, scale_factor=2, mode="trilinear")
        return self.head(torch.cat([skip, self.up(middle), smooth], 1))


def unet_3d():
    return UNet3d(), {"x": torch.randn(2, 1, 4, 6, 4)}


class GraphNetwork(nn.Module):
    """Attention over each node's edges, a maximum of its neighbours, and a mean over each graph."""

    def __init__(self):
        super().__init__()
        self.node, self.score, self.head = nn.Linear(5, 8), nn.Linear(16, 1), nn.Linear(16, 4)

    def forward(self, x, edges, graph):
        if edges.max() >= len(x):
            raise IndexError("An edge names a node that does not exist.")
        source, target = edges[:, edges[0] != edges[1]]
        x = self.node(x)
        weights = self.score(torch.cat([x[source], x[target]], 1)).tanh().exp()
        totals = x.new_zeros(len(x), 1).index_add_(0, target, weights)
        attended = torch.zeros_like(x).index_add_(0, target, x[source] * weights / totals[target])
        places = edges[1, :, None].expand(-1, 8)
        best = torch.zeros_like(x).scatter_reduce(
            0, places, x[edges[0]], "amax", include_self=False
        )
        x, places = torch.cat([attended, best], 1).relu(), graph[:, None].expand(-1, 16)
        return self.head(
            x.new_zeros(2, 16).scatter_reduce(0, places, x, "mean", include_self=False)
        )


def graph_network():
    edges = torch.tensor([[0, 1, 2, 2, 3, 4, 5, 5, 0], [1, 2, 0, 2, 4, 5, 3, 4, 2]])
    return GraphNetwork(), {"x": torch.randn(7, 5), "edges": edges, "graph": torch.arange(7) // 4}
