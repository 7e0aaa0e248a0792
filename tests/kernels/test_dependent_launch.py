"""The kernels of a decoding step on a GPU, and how each overlaps with those before it."""

import pytest
from helpers import CUDA_TARGET, plan_of

import snuggrad as sg
from snuggrad.generators.families import build_function, default_configs
from snuggrad.models.kv_cache import TokenCache

LLAMA = {"model_type": "llama", "vocab_size": 256, "hidden_size": 4096, "intermediate_size": 14336}
LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}


def functions_of(function, *arguments):
    kernels = [x.kernel for x in plan_of(function, *arguments, target=CUDA_TARGET).calls]
    return [build_function(x, default_configs(x, CUDA_TARGET)[0], CUDA_TARGET) for x in kernels]


def decoding(layers, quantize):
    config = LLAMA | {"num_hidden_layers": layers}
    model = sg.models.blank(config, sg.bfloat16, quantize, device="meta")
    return functions_of(
        sg.no_grad()(lambda x, pool, table: model.hidden(x, TokenCache(pool, table, 8191, 3))),
        sg.zeros((1, 1), dtype=sg.int64, device="meta"),
        sg.zeros(model.pool_shape(512), dtype=sg.bfloat16, device="meta"),
        sg.zeros((1, 512), dtype=sg.int32, device="meta"),
    )


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_a_layer_is_nine_dependent_launches(quantize):
    one, two = decoding(1, quantize), decoding(2, quantize)
    assert len(two) - len(one) == 9
    assert all(x.is_dependent_launch for x in two)


@pytest.mark.parametrize("shape", [(37, 200), (4099, 4104), (128256, 4096)])
def test_prefetches_stay_within_their_operands(shape):
    matrix, vector = (sg.zeros(x, dtype=sg.bfloat16, device="meta") for x in (shape, shape[1:]))
    (call,) = plan_of(sg.matmul, matrix, vector, target=CUDA_TARGET).calls
    (function,) = functions_of(sg.matmul, matrix, vector)
    assert function.prefetched
    for number, share in function.prefetched.items():
        end = (share.groups - 1) * share.stride + share.nbytes
        assert end <= 2 * call.kernel.operands[number].size


def test_a_long_softmax_waits_for_its_turn():
    (function,) = functions_of(sg.nn.functional.softmax, sg.zeros((16384, 4096), device="meta"))
    assert not function.is_dependent_launch
