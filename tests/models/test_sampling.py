"""The sampler against oracles that sort, against transformers, and in batches."""

import functools
import math
import warnings

import ml_dtypes
import numpy as np
import pytest
from helpers import CUDA_TARGET

import snuggrad as sg
from snuggrad.core.errors import InputError
from snuggrad.models.sampling import Sampler, Sampling, Token
from snuggrad.models.sampling.programs import TURNS, Programs

VOCABULARY, BATCH = 4501, 24  # no chunk divides it
PROMPT = [3, 7, 7, 4500]
CUTOFFS = [
    {},
    {"top_k": 1},
    {"top_k": 50},
    {"top_k": 3000},
    {"top_k": 10**6},
    {"top_p": 0.0},
    {"top_p": 0.371},
    {"top_p": 0.953},
    {"min_p": 0.07},
    {"min_p": 1.0},
    {"top_k": 40, "top_p": 0.813},
    {"top_k": 900, "top_p": 0.913, "min_p": 0.3},
]
PENALTIES = {
    "repetition_penalty": 1.7,
    "presence_penalty": 0.6,
    "frequency_penalty": -0.2,
    "logit_bias": {7: 4.0, 11: -math.inf, 4500: -3.0},
}


@functools.cache
def sampler_on(device):
    return Sampler(VOCABULARY, device, BATCH)


def scores_of(kind, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=VOCABULARY)
    return {
        "peaked": 4 * x + 10,
        "flat": x / 100,
        "equal": 0 * x,  # with zeros of both signs
        "bfloat16": (2 * x - 90).astype(ml_dtypes.bfloat16),
        "whole": np.round(2 * x),
        "few": np.where(random.random(VOCABULARY) < 0.002, x, -np.inf),
        "ascending": np.linspace(-3, 3, VOCABULARY),
    }[kind].astype(np.float32)


KINDS = "peaked", "flat", "equal", "bfloat16", "whole", "few", "ascending"


def adjusted(scores, sampling, reply):
    scores = scores.copy()
    for token, bias in (sampling.logit_bias or {}).items():
        scores[token] += bias
    for token in {*PROMPT, *reply}:
        factor = np.float32(sampling.repetition_penalty)
        scores[token] = scores[token] * factor if scores[token] < 0 else scores[token] / factor
    for token in set(reply):
        scores[token] -= sampling.frequency_penalty * reply.count(token) + sampling.presence_penalty
    return scores


def distribution(scores, sampling):
    """The ids that may be drawn, in the order in which a seed meets them, and their chances."""
    if not sampling.temperature:
        return np.array([scores.argmax()]), np.ones(1)
    ids = np.lexsort((np.arange(len(scores)), -scores))
    if 0 < sampling.top_k < len(ids):
        ids = ids[scores[ids] >= scores[ids[sampling.top_k - 1]]]
    with np.errstate(over="ignore"):
        chances = np.exp((scores[ids].astype(np.float64) - scores.max()) / sampling.temperature)
    chances /= chances.sum()
    is_kept = (chances.cumsum() - chances < sampling.top_p) | (sampling.top_p == 1)
    is_kept &= (chances >= sampling.min_p * chances[0]) & (chances > 0)
    is_kept[0] = True
    ids, chances = ids[is_kept], chances[is_kept] / chances[is_kept].sum()
    order = np.argsort(ids) if sampling.top_p == 1 else slice(None)
    return ids[order], chances[order]


def assert_drawn(token, scores, sampling, uniform):
    ids, chances = distribution(scores, sampling)
    assert token in ids, sampling
    end = chances[: (place := ids.tolist().index(token)) + 1].sum()
    assert end - chances[place] - 1e-5 <= uniform <= end + 1e-5, sampling


def replies(sampler, samplings, steps):
    """The tokens of each row, for a matrix of scores at each step. All are read at the end."""
    rows = [sampler.start(x, PROMPT) for x in samplings]
    choices = [sampler.choose(sg.asarray(x, device=sampler.device), rows) for x in steps]
    found = [choice.read() for choice in choices]
    for choice, tokens in zip(choices, found, strict=True):
        assert choice.tokens.tolist() == [getattr(x, "id", 0) for x in tokens]
    for draws in rows:
        sampler.release(draws)
    return list(zip(*found, strict=True))


@pytest.mark.parametrize("kind", KINDS)
def test_each_seed_draws_the_token_that_sorting_gives(fast_device, kind):
    for temperatures in ((0.8, 1.5), (1e-300, 1e300)):
        pairs = enumerate((t, x) for t in temperatures for x in CUTOFFS)
        # At the extreme, weights differ by less than rounding, and min_p=1 keeps the best alone.
        samplings = [Sampling(t, seed=n, **x) for n, (t, x) in pairs]
        samplings = [x for x in samplings if x.temperature < 2 or x.min_p < 1]
        steps = [scores_of(kind, seed) for seed in range(4)]
        found = replies(sampler_on(fast_device), samplings, [[x] * len(samplings) for x in steps])
        for sampling, reply in zip(samplings, found, strict=True):
            random = np.random.default_rng(sampling.seed)
            for token, scores in zip(reply, steps, strict=True):
                assert_drawn(token.id, scores, sampling, random.random())


@pytest.mark.parametrize("cutoffs", [{"top_k": 5}, {"top_p": 0.6}, {"min_p": 0.2}], ids=str)
def test_frequencies_match_the_distribution(fast_compiled, cutoffs):
    scores = np.full(VOCABULARY, -20, np.float32)
    scores[[4000, 17, 18, 900, 2, 4500, 33]] = 3, 2, 2, 2, 1, 1, 0  # each cutoff falls in a tie
    samplings = [Sampling(1.1, seed=n, **cutoffs) for n in range(BATCH)]
    found = replies(
        sampler_on(fast_compiled), samplings, [np.tile(scores, (BATCH, 1))] * (TURNS + 9)
    )
    counts = np.bincount([x.id for reply in found for x in reply], minlength=VOCABULARY)
    ids, chances = distribution(scores, samplings[0])
    expected = chances * counts.sum()
    assert counts[ids].sum() == counts.sum()
    assert ((counts[ids] - expected) ** 2 / expected).sum() < 21  # chi-squared's 99.9% point


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_penalties_count_tokens_that_the_host_has_not_read(fast_device, temperature):
    scores = scores_of("peaked") - 22
    scores[[3, 7, 11, 4500]] = 2, -1, 50, 6
    base = {"temperature": temperature, "seed": 1}
    samplings = [Sampling(**base, **{name: x}) for name, x in PENALTIES.items()]
    samplings += [Sampling(**base), Sampling(**base, **PENALTIES)]
    found = replies(sampler_on(fast_device), samplings, [[scores] * len(samplings)] * 16)
    for sampling, reply in zip(samplings, found, strict=True):
        random, ids = np.random.default_rng(1), [x.id for x in reply]
        for n, token in enumerate(ids):
            assert_drawn(token, adjusted(scores, sampling, ids[:n]), sampling, random.random())


def test_a_reply_does_not_depend_on_its_batch_or_on_being_resumed(fast_compiled):
    sampler, sampling = sampler_on(fast_compiled), Sampling(0.9, 200, 5, **PENALTIES)
    steps = [scores_of("peaked", n % 3) for n in range(TURNS + 5)]
    (alone,) = replies(sampler, [sampling], [[x] for x in steps])
    own, found = sampler.start(sampling, PROMPT), []
    for n, scores in enumerate(steps):
        others = [sampler.start(Sampling(n % 2, presence_penalty=1), [n]) for _ in range(n % 3)]
        logits = sg.asarray(np.array([*[-scores] * len(others), scores]))
        found.append(sampler.choose(logits, [*others, own]).read()[-1])
        if n % 7 == 0:
            sampler.choose(logits, [*others, own])  # a step that is dropped
            others.append(own)
        for draws in others:
            sampler.release(draws)
    sampler.release(own)
    assert found == list(alone)


@pytest.mark.parametrize("kind", KINDS)
def test_logprobs_are_those_of_the_model(fast_device, kind):
    scores, samplings = scores_of(kind), [Sampling(2.0, logprobs=n) for n in (20, 3, 0, None)]
    samplings.append(Sampling(logprobs=2, **PENALTIES))
    exact = scores - np.logaddexp.reduce(scores.astype(np.float64))
    likeliest = [x for x in np.argsort(-scores, kind="stable") if scores[x] > -np.inf]
    found = replies(sampler_on(fast_device), samplings, [[scores] * len(samplings)])
    for sampling, (token,) in zip(samplings, found, strict=True):
        wanted = likeliest[: sampling.logprobs or 0]
        assert token.top_logprobs == tuple((x, pytest.approx(exact[x], abs=1e-5)) for x in wanted)
        is_wanted = sampling.logprobs is not None
        assert token.logprob == (pytest.approx(exact[token.id], abs=1e-5) if is_wanted else None)


@pytest.mark.parametrize("options", [{}, {"temperature": 1, "top_p": 0.9, "logprobs": 2}], ids=str)
def test_scores_that_are_not_finite_spoil_only_their_row(fast_device, options):
    scores, sampling = np.array([scores_of("peaked")] * 5), Sampling(seed=1, **options)
    scores[0, -1], scores[2, 40], scores[3] = np.nan, np.inf, -np.inf
    (alone,) = replies(sampler_on(fast_device), [sampling], [scores[1:2]])
    found = replies(sampler_on(fast_device), [sampling] * 5, [scores])
    assert found[1] == found[4] == alone
    assert all("not finite" in str(found[n][0]) for n in (0, 2, 3))


def test_a_vocabulary_may_be_smaller_than_the_alternatives():
    sampler = Sampler(3, "reference")
    draws = sampler.start(Sampling(1.0, top_k=1, logprobs=20), [0])
    (token,) = sampler.choose(sg.asarray([[0.0, 2, 1]], device="reference"), [draws]).read()
    assert (token.id, [x for x, _ in token.top_logprobs]) == (1, [1, 2, 0])


def test_options_and_rows_compile_nothing_and_stay_within_nbytes(fast_compiled):
    sampler = sampler_on(fast_compiled)
    sampler.compile()
    vars(sampler).pop("_history", None)
    logits = sg.asarray(np.array([scores_of("flat")] * BATCH))
    fewer = logits[:3].copy()
    sg.realize(fewer)
    sg.memory.release_cache()
    before, used, most = sg.counters().compiles, sg.memory.stats().used_bytes, 0
    for scores, options in ((logits, CUTOFFS[-1]), (fewer, CUTOFFS[2])):
        sampling = Sampling(len(scores) / 9, logprobs=len(scores) % 20, **options, **PENALTIES)
        rows, choices = [sampler.start(sampling, PROMPT) for _ in range(len(scores))], []
        for _ in range(16):
            choices.append(sampler.choose(scores, rows))
            most = max(most, sg.memory.stats().used_bytes - used)
        assert all(isinstance(x, Token) for choice in choices for x in choice.read())
        for draws in rows:
            sampler.release(draws)
    assert sg.counters().compiles == before
    assert most + 2 * logits.size * 4 <= sampler.nbytes  # with the two that a call frees again


@pytest.mark.parametrize(("vocabulary", "batch"), [(32_000, 1), (262_144, 64)])
def test_nbytes_covers_every_plan_for_a_gpu(vocabulary, batch):
    programs, scores = Programs(vocabulary, "meta", batch), 4 * vocabulary * batch
    plans = {
        name: program.plan(*programs.largest_arguments(program), target=CUDA_TARGET)
        for name, program in vars(programs).items()
        if not name.startswith("_")
    }
    assert len(plans["draw"].kernels) <= 4
    assert all(x.output_bytes <= scores + 256 for x in plans.values())
    arena = max(x.arena_bytes for x in plans.values())
    assert 4 * scores + arena <= Sampler(vocabulary, "meta", batch).nbytes * 8 / 9


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"temprature": 1}, "Did you mean temperature"),
        ({"topk": 1}, "Did you mean top_k"),
        ({"max_new_tokens": 1}, "Did you mean max_tokens"),
        ({"num_beams": 2}, "no option 'num_beams'. The options"),
        ({"min_p": 0.1}, "min_p has no effect without a temperature"),
        ({"temperature": "hot"}, "temperature must be a number"),
        ({"temperature": 10**400}, "temperature must be a number"),
        ({"temperature": math.nan}, "must be finite"),
        ({"temperature": 1, "min_p": 2}, "min_p must be from 0 to 1"),
        ({"top_k": 1.5}, "top_k must be an integer"),
        ({"seed": -1}, "seed must be an integer"),
        ({"repetition_penalty": 0}, "1 changes nothing"),
        ({"presence_penalty": 3}, "from -2 to 2"),
        ({"logprobs": 21}, "from 0 to 20"),
        ({"logprobs": True}, "number of alternatives"),
        ({"stop": [""]}, "none empty"),
        ({"stop": ["a"] * 65}, "up to 64 strings"),
        ({"stop": "}", "json_schema": {}}, "cut the JSON short"),
        ({"json_schema": "{}"}, "must be a dict"),
        ({"logit_bias": {"a": 1}}, "are token ids"),
        ({"logit_bias": {1: math.inf}}, "from -100 to 100"),
        ({"logit_bias": {"4501": 1}}, "ids go from 0 to 4500"),
        ({"stop": "a"}, "stop needs a tokenizer"),
    ],
)
def test_bad_options_are_refused_by_name(options, words):
    with pytest.raises(InputError, match=words):
        sampler_on("reference").start(Sampling.of(**options), PROMPT)


def test_released_options_without_a_temperature_only_warn():
    with pytest.warns(UserWarning, match="top_k and seed have no effect") as caught:
        assert Sampling.of(top_k=5, seed=0) == Sampling(0, 5, 0)
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        Sampling.of(top_k=0, top_p=1.0, seed=None, min_p=0, repetition_penalty=1.2)


@pytest.mark.peers
@pytest.mark.parametrize("kind", KINDS)
def test_the_oracle_of_these_tests_agrees_with_transformers(kind):
    torch, peer = pytest.importorskip("torch"), pytest.importorskip("transformers")
    scores, reply = scores_of(kind), [5, 5, 900]
    for cutoffs in CUTOFFS:
        own = Sampling(0.8, repetition_penalty=1.3, logit_bias={7: 0.5}, **cutoffs)
        theirs = peer.LogitsProcessorList(
            [
                peer.SequenceBiasLogitsProcessor([[[7], 0.5]]),
                peer.RepetitionPenaltyLogitsProcessor(1.3),
                peer.TemperatureLogitsWarper(0.8),
                peer.TopKLogitsWarper(own.top_k or VOCABULARY),
                peer.TopPLogitsWarper(own.top_p),
                peer.MinPLogitsWarper(own.min_p),
            ]
        )(torch.tensor([PROMPT + reply]), torch.tensor(scores[None], dtype=torch.float64))[0]
        final = adjusted(scores, own, reply)
        ids, chances = distribution(final, own)
        # Which of the tokens that tie at top-p's edge stay is left to an unstable sort there.
        assert sorted(final[ids]) == sorted(final[theirs.isfinite().numpy()]), cutoffs
        expected = theirs.softmax(0).sort().values[-len(ids) :]
        np.testing.assert_allclose(np.sort(chances), expected, rtol=1e-4)
