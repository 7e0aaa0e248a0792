"""Continuous batching, the prefix cache and the pool of pages, against a model's plain forward."""

import copy
import functools
import gc
import random
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import snuggrad as sg
from snuggrad.models.generation import engine as engines
from snuggrad.models.generation import programs, sizing
from snuggrad.models.generation.engine import Engine
from snuggrad.models.generation.pool import Pool, page_bytes
from snuggrad.models.sampling import Sampling
from snuggrad.runtime.registry import get_device

CONFIG = {"model_type": "llama", "vocab_size": 96, "hidden_size": 32, "intermediate_size": 64}
CONFIG |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
CONFIG |= {"max_position_embeddings": 120}
GREEDY = Sampling()


def new_model(device="cpu", **changes):
    model, draws = sg.models.blank(CONFIG | changes, device=device), np.random.default_rng(0)
    shapes = {name: x.shape for name, x in model.state_dict().items()}
    weights = {k: draws.normal(len(x) == 1, 0.3, x).astype(np.float32) for k, x in shapes.items()}
    model.load_state_dict(weights)
    return model


shared_model = functools.cache(new_model)


def prompt_of(length, seed=0):
    return random.Random(seed).choices(range(96), k=length)


def assert_greedy(prompt, reply, oracle=None):
    """Each token is the likeliest after those before it, by a forward pass with no cache."""
    oracle = oracle or shared_model("reference")
    with sg.no_grad():
        logits = oracle(sg.asarray([*prompt, *reply[:-1]], device=oracle.device)).numpy()
    own = logits[len(prompt) - 1 :]
    assert reply and (own[range(len(reply)), reply] >= own.max(-1) - 1e-4).all()


def run(engine, *requests):
    while not engine.is_idle:
        engine.step()
    assert engine.pages.used == 0
    return [[token.id for token in request.tokens] for request in requests]


def engine_with(model, pages, batch=4, ahead=1):
    small = programs.Programs(model, programs.Bounds(120, pages, batch, 32))
    with mock.patch.object(sizing, "for_serving", return_value=small):
        engine = Engine(model, batch)
    engine.ahead = ahead
    return engine


@pytest.mark.long("opencl")
@pytest.mark.parametrize("ahead", [1, 16])
def test_requests_come_and_go_in_a_pool_that_is_too_small_for_all(device, ahead, monkeypatch):
    engine, draws = engine_with(shared_model(device), 9, ahead=ahead), random.Random(1)
    preempted, preempt = [], engine._preempt
    monkeypatch.setattr(engine, "_preempt", lambda x: (preempted.append(x), preempt(x)))
    engine.reserve()
    compiles, requests = sg.counters().compiles, []
    for n in range(16):
        prompt = prompt_of(draws.choice([0, 16, 40])) + prompt_of(draws.randint(1, 18), n + 1)
        requests.append(engine.submit(prompt, draws.randint(1, 80), GREEDY))
        for _ in range(draws.randint(0, 2)):
            engine.step()
        if n % 5 == 4:
            engine.cancel(requests.pop(draws.choice([-1, -2])))
    for request, reply in zip(requests, run(engine, *requests), strict=True):
        assert len(reply) == request.max_tokens and request.tokens[-1].finish_reason == "length"
        assert_greedy(request.prompt, reply)
    assert preempted and any(request.cached_tokens for request in requests)
    assert sg.counters().compiles == compiles


def test_a_seed_gives_the_same_reply_alone_in_a_batch_and_when_preempted():
    options = [Sampling(1.5, seed=n, repetition_penalty=1.3) for n in range(4)]
    model, prompts = shared_model(), [prompt_of(5 + n, n) for n in range(4)]
    alone = [
        model.generate(x, 60, temperature=1.5, seed=n, repetition_penalty=1.3)
        for n, x in enumerate(prompts)
    ]
    engine = engine_with(model, 9, ahead=16)
    requests = [engine.submit(x, 60, y) for x, y in zip(prompts, options, strict=True)]
    assert run(engine, *requests) == alone


def test_a_list_of_prompts_gives_a_list():
    model, prompts = shared_model(), [prompt_of(n, n) for n in (1, 16, 17, 33, 120)]
    replies = model.generate(prompts, 20)
    assert list(map(len, replies)) == [20, 20, 20, 20, 1]
    assert replies == [model.generate(prompt, 20) for prompt in prompts]
    assert model.generate(np.array([prompts[1]] * 2), 20) == [replies[1]] * 2
    with pytest.raises(sg.SnuggradError, match="the id 96"):
        model.generate([[1], [96]])
    assert model._generator._engine.is_idle


def test_a_second_turn_reads_only_what_is_new(monkeypatch):
    model, read, prefill = new_model(), [], programs.Programs.prefill
    counting = lambda self, ids, *rest: (read.append(len(ids)), prefill(self, ids, *rest))  # noqa: E731
    monkeypatch.setattr(programs.Programs, "prefill", counting)
    monkeypatch.setattr(engines, "FIRST_PAGES", 1)  # so the pool grows, with its contents
    first = prompt_of(20)
    second = first + model.generate(first, 30) + prompt_of(25, 1)
    assert_greedy(second, model.generate(second, 9))
    assert read == [19, 74 - 48]


@sg.jit
def scale_in_place(x):
    x *= -2


def assigned(model):
    weight = model.model.layers[0].self_attn.v_proj.weight
    weight[...] = weight * -2


def set_attribute(model):
    model.model.layers[0].self_attn.window = 3


@pytest.mark.parametrize(
    "change",
    [assigned, lambda x: scale_in_place(x.model.layers[0].self_attn.v_proj.weight), set_attribute],
)
def test_a_changed_model_does_not_find_its_old_keys(change):
    model, prompt = new_model(), prompt_of(50)
    before = model.generate(prompt, 8)
    with sg.no_grad():
        change(model)
    after = model.generate(prompt, 8)
    assert before != after == copy.deepcopy(model).generate(prompt, 8)


def test_pages_of_a_stream_whose_model_changed_are_not_found():
    model, prompt = new_model(), prompt_of(20)
    tokens = model.stream(prompt, 30)
    said = [next(tokens).id for _ in range(5)]
    with sg.no_grad():
        assigned(model)
    longer = prompt + said + [token.id for token in tokens]
    assert model.generate(longer, 8) == copy.deepcopy(model).generate(longer, 8)


def test_weights_that_another_library_writes_are_never_cached():
    model, prompt = new_model(), prompt_of(50)
    layer = model.model.layers[0].self_attn.v_proj
    shared = np.from_dlpack(layer.weight.requires_grad_(False), copy=False)
    before = model.generate(prompt, 8)
    shared *= -2
    assert before != model.generate(prompt, 8) == copy.deepcopy(model).generate(prompt, 8)


def test_an_idle_pool_is_free_for_others(monkeypatch):
    monkeypatch.setattr(engines, "FIRST_PAGES", 8)
    model, prompt = new_model(head_dim=64), prompt_of(50)
    expected, engine = model.generate(prompt, 8), model._generator._engine
    gc.collect()
    tokens = model.stream(prompt, 8)
    idle, first = sg.memory.stats("cpu").used_bytes, next(tokens)
    assert sg.memory.stats("cpu").used_bytes - idle >= 8 * page_bytes(model)
    assert engine.running[0].cached_tokens == 48
    del tokens
    assert engine.is_idle and sg.memory.stats("cpu").used_bytes <= idle
    sg.memory.release_cache("cpu")
    tokens = model.stream(prompt, 8)
    assert next(tokens) == first and engine.running[0].cached_tokens == 0
    assert [first.id, *(token.id for token in tokens)] == expected


def test_a_pool_that_cannot_be_copied_is_replaced(monkeypatch):
    grow_to = Pool.grow_to

    def with_room_for_one(pool, pages):
        if pool._pages:
            raise sg.OutOfMemoryError("full")
        grow_to(pool, pages)

    monkeypatch.setattr(Pool, "grow_to", with_room_for_one)
    monkeypatch.setattr(engines, "FIRST_PAGES", 1)
    reply = new_model().generate([5, 6], 70)
    assert len(reply) == 70
    assert_greedy([5, 6], reply)


def test_a_paused_stream_delays_no_other_call():
    model = new_model()
    paused = model.stream([1], 100)
    next(paused)
    (request,) = model._generator._engine.running
    assert_greedy([2, 3], model.generate([2, 3], 4))
    assert len(request.tokens) == 1
    assert len(list(paused)) == 99


def test_a_stream_refuses_bad_options_at_once():
    for options, message in [({"logit_bias": {96: 1}}, "token 96"), ({"stop": "a"}, "tokenizer")]:
        with pytest.raises(sg.SnuggradError, match=message):
            shared_model().stream([1], **options)
    assert shared_model().generate(np.zeros((0, 3), int)) == []


def test_an_engine_that_no_longer_fits_is_planned_again(monkeypatch):
    model = shared_model()
    expected, old = model.generate([5, 6], 3), model._generator._engine

    def refused(*_):
        raise sg.OutOfMemoryError("full")

    monkeypatch.setattr(old.programs, "prefill", refused)
    assert model.generate([5, 6], 3) == expected
    monkeypatch.setattr(programs.Programs, "prefill", refused)
    with pytest.raises(sg.OutOfMemoryError):
        model.generate([5, 6], 3)


def test_the_pool_of_a_model_that_is_gone_is_reused():
    allocator = get_device("cpu").allocator
    gc.collect()
    allocator.stats()
    before = set(allocator._parked)
    new_model().generate([5, 6], 3)
    gc.collect()
    allocator.stats()
    assert set(allocator._parked) <= before


def test_streams_and_threads_share_a_model():
    model, prompts = shared_model(), [prompt_of(20, n) for n in range(4)]
    expected = [model.generate(x, 12) for x in prompts]
    rows = zip(*(model.stream(x, 12) for x in prompts), strict=True)
    assert np.transpose([[token.id for token in row] for row in rows]).tolist() == expected
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda x: model.generate(x, 12), prompts)) == expected


@pytest.mark.parametrize("method", ["prefill", "upload"])
def test_an_interrupt_leaves_the_model_usable(method, monkeypatch):
    model, prompt = shared_model(), prompt_of(40, method)

    def interrupted(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(programs.Programs, method, interrupted)
        model.generate(prompt, 5)
    assert model._generator._engine.pages.used == 0
    assert_greedy(prompt, model.generate(prompt, 5))


def test_a_sequence_that_overflows_spoils_no_other(device):
    model = new_model(device)
    with sg.no_grad():
        model.model.embed_tokens.weight[95] = np.nan
    engine = engine_with(model, 8)
    prompts = [[95] * 100, [3, 4], [95, 1], [7] * 20, [9]]
    requests = [engine.submit(x, 20, GREEDY) for x in prompts]
    for request, reply in zip(requests, run(engine, *requests), strict=True):
        if 95 in request.prompt + reply[:-1] or request.error:
            assert "not finite" in str(request.error) and 95 in request.prompt + reply
        else:
            assert_greedy(request.prompt, reply)


def test_short_chunks_have_programs_of_their_own_as_on_hopper(monkeypatch):
    monkeypatch.setattr(programs, "_chunk_bounds", lambda model, chunk: (32, chunk))
    model = new_model()
    for length in (33, 110):
        assert_greedy(prompt := prompt_of(length, length), model.generate(prompt, 4))


def test_the_plan_sizes_the_pool_and_the_budget_holds():
    model = new_model(head_dim=64, max_position_embeddings=4096)
    sg.realize(list(model.parameters()))
    gc.collect()
    sg.memory.release_cache("cpu")
    budget = sg.memory.stats("cpu").used_bytes + sg.memory.stats("cpu").cached_bytes + (6 << 20)
    sg.memory.set_limit(budget, "cpu")
    try:
        engine = Engine(model, 4, memory=budget)
        assert 3 << 20 < engine.programs.bounds.pages * page_bytes(model) < 6 << 20
        assert sizing.LEAST_CONTEXT <= engine.context < 4096
        requests = [engine.submit(prompt_of(engine.context - 4, n), 9, GREEDY) for n in range(3)]
        assert list(map(len, run(engine, *requests))) == [5] * 3
        del engine
        with pytest.raises(sg.OutOfMemoryError, match="KV cache of 4096 tokens takes 8"):
            Engine(model, 4, 4096, budget)
    finally:
        sg.memory.set_limit(None, "cpu")


def test_no_program_copies_the_pool():
    model = sg.models.blank(CONFIG | {"max_position_embeddings": 8192}, device="meta")
    for function, arguments in programs.Programs(model, programs.Bounds(8192, 512, 2, 16)).calls():
        for target in (None, "h100"):
            plan = function.plan(*arguments, target=target)
            assert plan.arena_bytes < 512 * page_bytes(model) / 8
