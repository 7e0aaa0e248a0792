"""`Module`, its containers and the initialisers."""

import copy
import math
import pickle

import numpy as np
import pytest
from helpers import assert_close, sample

import snuggrad as sg
from snuggrad import nn


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(5, 3)
        self.body = nn.Sequential(nn.Linear(3, 3), nn.ReLU(), nn.BatchNorm1d(3))
        self.head = nn.Linear(3, 5, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("scratch", sg.zeros(2), persistent=False)

    def forward(self, ids):
        return self.head(self.body(self.embed(ids)))


def test_names_are_pytorchs():
    model = Tied()
    parameters = ["embed.weight", "body.0.weight", "body.0.bias", "body.2.weight", "body.2.bias"]
    buffers = [f"body.2.{x}" for x in ("running_mean", "running_var", "num_batches_tracked")]
    assert [name for name, _ in model.named_parameters()] == parameters
    assert [name for name, _ in model.named_buffers()] == ["scratch", *buffers]
    assert list(model.state_dict()) == [*parameters, *buffers, "head.weight"]
    assert [name for name, _ in model.named_modules()][:4] == ["", "embed", "body", "body.0"]
    assert "(0): Linear(in_features=3, out_features=3)" in repr(model)


def test_containers():
    shared = nn.Linear(2, 2)
    chain = nn.Sequential(shared, nn.Tanh(), shared)
    x = sg.asarray(sample(1, 2))
    assert_close(chain(x), chain[-1](chain[:2](x)).numpy())
    assert (len(chain), len(list(chain.parameters())), len(chain.state_dict())) == (3, 2, 4)
    holder = nn.Module()
    holder.named = nn.ModuleDict({"a": nn.ModuleList([nn.Tanh()]).append(nn.RMSNorm(2))})
    holder.plain = [nn.RMSNorm(2), nn.Parameter(sg.ones(1))]
    assert list(holder.state_dict()) == ["plain.1", "named.a.1.weight", "plain.0.weight"]
    assert list(holder.named) == ["a"] and "b" not in holder.named
    with pytest.raises(TypeError, match="must be a Module"):
        nn.Sequential(sg.tanh)


def test_a_layer_can_be_subclassed():
    class Twice(nn.LeakyReLU):
        def forward(self, x):
            return 2 * super().forward(x)

    assert Twice(0.25, inplace=True)(sg.asarray([-4]).to(sg.float32)).item() == -2


def test_ties_hold_through_moves_copies_and_loads():
    model = Tied()
    weight = model.embed.weight
    model.to("reference").to(sg.float64).load_state_dict(Tied().state_dict())
    assert (model.head.weight is weight, weight.dtype, weight.device) == (
        True,
        sg.float64,
        "reference",
    )
    assert model.body[2].num_batches_tracked.dtype is sg.int64
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert twin.head.weight is twin.embed.weight is not weight
        twin(sg.asarray([1, 2], device="reference"))[0, 0].backward()
        assert twin.embed.weight.grad is not None and weight.grad is None


def test_a_state_dict_is_a_snapshot_and_loads_whole_or_not_at_all():
    model = Tied()
    state = model.state_dict()
    before = state["body.0.bias"].numpy()
    nn.init.zeros_(model.body[0].bias)
    assert_close(state["body.0.bias"], before)
    wrong = state | {"extra": sg.ones(1), "body.2.bias": np.ones(4)}
    del wrong["body.0.weight"], wrong["head.weight"]
    message = r"missing: body.0.weight; unexpected: extra; body.2.bias has the shape \(4,\), not"
    with pytest.raises(sg.SnuggradError, match=message):
        model.load_state_dict(wrong)
    assert model.body[0].bias.tolist() == [0, 0, 0]
    del wrong["body.2.bias"]
    assert model.load_state_dict(wrong, strict=False) == (
        ["body.0.weight", "body.2.bias"],
        ["extra"],
    )
    assert_close(model.body[0].bias, before)


def test_modes_freezing_and_apply():
    model, seen = Tied().eval(), []
    assert not any(module.training for module in model.modules())
    model.body.requires_grad_(False).apply(lambda module: seen.append(type(module).__name__))
    assert seen == ["Linear", "ReLU", "BatchNorm1d", "Sequential"]
    model(sg.asarray([1, 2])).sum().backward()
    assert [x.grad is not None for x in model.parameters()] == [True, False, False, False, False]


def test_building_a_model_computes_and_allocates_nothing():
    before = sg.counters(), sg.memory.stats().used_bytes
    model = sg.models.ResNet(50).to(sg.bfloat16)
    assert sg.counters() == before[0] and sg.memory.stats().used_bytes <= before[1]
    assert sum(x.size for x in model.parameters()) == 25_557_032  # as torchvision's


@pytest.mark.parametrize(
    "fill, std, bound",
    [
        (nn.init.xavier_uniform_, math.sqrt(2 / 312), math.sqrt(6 / 312)),
        (nn.init.xavier_normal_, math.sqrt(2 / 312), math.inf),
        (nn.init.kaiming_uniform_, 0.1, 0.1 * math.sqrt(3)),
        (lambda x: nn.init.kaiming_normal_(x, mode="fan_out"), math.sqrt(2 / 112), math.inf),
        (nn.init.trunc_normal_, 0.8796, 2),
        (lambda x: nn.init.trunc_normal_(x, std=0.02), 0.02, 0.12),
    ],
)
def test_initialisers(fill, std, bound):
    sg.random.seed(0)
    values = fill(nn.Parameter(sg.zeros((28, 50, 2, 2)))).numpy()
    assert values.std() == pytest.approx(std, rel=0.03)
    assert abs(values.mean()) < std / 20 and np.abs(values).max() <= bound
