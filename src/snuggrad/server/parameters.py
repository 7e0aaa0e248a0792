"""Reads the body of a request into a job: OpenAI's parameters, each honoured or refused by name."""

from __future__ import annotations

import dataclasses
import functools
import json
from dataclasses import dataclass
from typing import Any

from snuggrad.models.decoder import Decoder
from snuggrad.models.generation.request import checked_prompt
from snuggrad.models.sampling import Sampler, Sampling
from snuggrad.models.sampling.options import MAX_LOGPROBS
from snuggrad.models.sampling.schema import Constraint
from snuggrad.models.tokenizer import NOT_TEMPLATE_OPTIONS, Tokenizer
from snuggrad.server.engine_thread import Order
from snuggrad.server.errors import ApiError, blaming, quoted
from snuggrad.server.fields import Fields, parse_json
from snuggrad.server.options import ServerOptions
from snuggrad.server.token_bytes import token_bytes
from snuggrad.server.tools import Tools, read_tools

COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions
SLICE = 1 << 13  # characters
# For a provider's records and routing, so they change no reply.
_LABELS = "user", "metadata", "safety_identifier", "prompt_cache_key"


@dataclass(frozen=True)
class Job:
    orders: list[Order]  # `n` for the first prompt, then `n` for the next
    n: int
    streams: bool
    streams_usage: bool
    returns_ids: bool
    echoes: list[str] | None = None  # the text of each prompt
    tools: Tools | None = None
    token_bytes: dict[int, bytes] | None = None  # if there are log-probabilities
    constraint: Constraint | None = None  # while it lives, the engine finds the schema compiled


@dataclass(frozen=True)
class Reader:
    """It changes nothing of the engine's sequences, so any thread may use it."""

    model: Decoder
    sampler: Sampler
    context: int
    capacity: int  # the most sequences that the server holds
    options: ServerOptions

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.options.name):
            message = f"This server has the model {self.options.name!r}, not {quoted(name)}."
            raise ApiError(message, "model", status=404, code="model_not_found")

    def completion(self, data: bytes) -> Job:
        body = self._opened(data)
        given = _prompts(body)
        job = self._job(body, len(given))
        sampling = self._sampling(body, body.count("logprobs", 0, MAX_LOGPROBS))
        max_tokens = _first(body.count("max_tokens", 0), self.options.max_tokens, COMPLETION_TOKENS)
        body.only("suffix", "")
        body.only("best_of", 1, job.n)
        if (echoes := body.take("echo", bool)) and sampling.logprobs is not None:
            raise body.error("echo", "cannot go with logprobs: a prompt's tokens are not scored.")
        body.finish()
        with blaming("prompt"):
            for prompt in given:
                ids = self._encoded(prompt) if isinstance(prompt, str) else prompt
                job.orders.extend(self._orders(ids, "prompt", job.n, max_tokens, sampling))
        if echoes:
            texts = [x if isinstance(x, str) else self._tokenizer("echo").decode(x) for x in given]
            job = dataclasses.replace(job, echoes=texts)
        return self._prepared(job)

    def chat(self, data: bytes) -> Job:
        body = self._opened(data)
        if not (messages := [_message(message) for message in body.each("messages")]):
            raise body.error("messages", "is required, and must hold at least one message.")
        job, tools = self._job(body, 1), read_tools(body)
        sampling = self._sampling(body, _chat_logprobs(body), tools)
        limits = body.count("max_completion_tokens", 0), body.count("max_tokens", 0)
        if None not in limits and limits[0] != limits[1]:
            raise body.error("max_tokens", "differs from max_completion_tokens. Give only one.")
        max_tokens = _first(*limits, self.options.max_tokens, self.context)
        template = body.inner("chat_template_kwargs")
        for name in NOT_TEMPLATE_OPTIONS:
            template.only(name)
        body.only("modalities", ["text"])
        body.only("store", False)
        body.only("service_tier", "auto", "default")
        body.finish()
        options = {**self.options.template_options, **template.rest}
        declared = tools.declared if tools else None
        with blaming("messages"):
            tokenizer = self._tokenizer("messages")
            said = json.dumps([messages, declared, options], ensure_ascii=False)
            self._refuse_if_huge(said, "messages")
            ids = tokenizer.encode_chat(messages, tools=declared, **options)
        job.orders.extend(self._orders(ids, "messages", job.n, max_tokens, sampling))
        return self._prepared(dataclasses.replace(job, tools=tools))

    def _opened(self, data: bytes) -> Fields:
        try:
            body = Fields(parse_json(data))
        except ValueError as error:
            raise ApiError(f"The request cannot be read as JSON: {error}.") from None
        self.check_name(body.take("model", str))
        for name in _LABELS:
            body.rest.pop(name, None)
        return body

    def _job(self, body: Fields, prompts: int) -> Job:
        """With no orders yet."""
        if (count := (n := body.count("n", 1) or 1) * prompts) > self.capacity:
            raise body.error(
                "n" if n > 1 else "prompt",
                f"asks for {quoted(count)} sequences, but this server holds {self.capacity}.",
            )
        stream = body.inner("stream_options")
        streams_usage = bool(stream.take("include_usage", bool))
        stream.only("include_obfuscation", False)
        stream.finish()
        returns_ids = bool(body.take("return_token_ids", bool)) or self.model.tokenizer is None
        return Job([], n, bool(body.take("stream", bool)), streams_usage, returns_ids)

    def _sampling(self, body: Fields, logprobs: int | None, tools: Tools | None = None) -> Sampling:
        top_k, seed = body.count("top_k", -1), body.count("seed", -(1 << 63), (1 << 64) - 1)
        given = {
            "temperature": body.number("temperature", 0),
            "top_p": body.number("top_p", 0, 1),
            "top_k": top_k and max(top_k, 0),  # some clients write -1 for all
            "min_p": body.number("min_p", 0, 1),
            "seed": seed and seed % (1 << 64),
            "repetition_penalty": body.number("repetition_penalty", 0),
            "presence_penalty": body.number("presence_penalty", -2, 2),
            "frequency_penalty": body.number("frequency_penalty", -2, 2),
            "logit_bias": self._logit_bias(body),
            "logprobs": logprobs,
            "stop": _stop(body),
        }
        values = {"temperature": 1.0, **self.options.sampling}
        values |= {name: value for name, value in given.items() if value is not None}
        if "response_format" in body.rest:
            values["json_schema"] = _schema(body.inner("response_format"))
        if tools and tools.schema:
            values["json_schema"] = tools.schema
        elif tools and values.get("json_schema") is not None:
            raise body.error("response_format", 'leaves no room for tool_choice "auto" to call.')
        if given["stop"] is None and values.get("json_schema") is not None:
            values.pop("stop", None)  # the server's own are for free text
        for name, value in values.items():
            with blaming("response_format" if name == "json_schema" else name):
                Sampling(**{name: value})
        with blaming(None):
            return Sampling(**values)

    def _logit_bias(self, body: Fields) -> dict[int, float] | None:
        biases, last = body.inner("logit_bias"), self.model.vocabulary - 1
        for key in biases.rest:
            if not (key.isascii() and key.isdigit() and len(key) < 10 and int(key) <= last):
                raise body.error("logit_bias", f"takes ids from 0 to {last}, not {quoted(key)}.")
        return {int(x): biases.number(x, -100, 100) or 0.0 for x in list(biases.rest)} or None

    def _encoded(self, prompt: str) -> list[int]:
        self._refuse_if_huge(prompt, "prompt")
        return self._tokenizer("prompt").encode(prompt)

    def _refuse_if_huge(self, text: str, param: str) -> None:
        """Counts in slices, since megabytes at once take a gigabyte, and the GIL for seconds.

        The bound is loose, because a template may drop text, such as earlier turns' reasoning.
        """
        bound, count = 4 * self.context + (1 << 16), 0
        for start in range(0, len(text), SLICE) if len(text) > bound // 4 else ():
            count += len(self._tokenizer(param).encode(text[start : start + SLICE]))
            if count > bound:
                raise self._too_long(f"over {bound}", param)

    def _too_long(self, tokens: int | str, param: str) -> ApiError:
        message = f"The prompt has {tokens} tokens, but the context holds {self.context}."
        return ApiError(message, param, code="context_length_exceeded")

    def _orders(
        self, ids: list[int], param: str, n: int, max_tokens: int, sampling: Sampling
    ) -> list[Order]:
        if len(ids) > self.context:
            raise self._too_long(len(ids), param)
        with blaming(param):
            ids = checked_prompt(ids, self.model.vocabulary, self.context)
        samplings = [sampling] * n
        if sampling.seed is not None:  # or all choices would be the same
            seeds = ((sampling.seed + index) % (1 << 64) for index in range(1, n))
            samplings[1:] = (dataclasses.replace(sampling, seed=seed) for seed in seeds)
        return [
            Order(ids, min(max_tokens, self.context), x, param == "messages") for x in samplings
        ]

    def _prepared(self, job: Job) -> Job:
        """Does here the slow work that would stall every stream on the engine's thread."""
        model, sampling = self.model, job.orders[0].sampling
        with blaming("tools" if job.tools else "response_format" if sampling.json_schema else None):
            draws = self.sampler.start(sampling, (), model.tokenizer, model.stop_tokens)
        spelled = None if sampling.logprobs is None else self._token_bytes
        return dataclasses.replace(job, token_bytes=spelled, constraint=draws.constraint)

    @functools.cached_property
    def _token_bytes(self) -> dict[int, bytes]:
        return token_bytes(self.model.tokenizer) if self.model.tokenizer else {}

    def _tokenizer(self, param: str) -> Tokenizer:
        if self.model.tokenizer is None:
            raise ApiError("This model has no tokenizer, so it takes only token ids.", param)
        return self.model.tokenizer


def _first(*counts: int | None) -> int:
    return next(count for count in counts if count is not None)


def _prompts(body: Fields) -> list[str | list[int]]:
    def is_prompt(value: Any) -> bool:
        is_ids = isinstance(value, list) and all(type(x) is int for x in value)
        return is_ids or isinstance(value, str)

    if (given := body.rest.pop("prompt", None)) is None:
        raise body.error("prompt", "is required.")
    if is_prompt(given):
        return [given]
    if isinstance(given, list) and all(map(is_prompt, given)):
        return given
    raise body.error("prompt", "must be a string, a list of token ids, or a list of either.")


def _message(message: Fields) -> dict[str, Any]:
    """The members that are not named here, such as `tool_call_id`, are the template's to use."""
    role = message.one_of("role", "system", "developer", "user", "assistant", "tool")
    if isinstance(parts := message.rest.get("content"), list):
        for index, part in enumerate(parts):  # before an image is taken for a long text
            Fields(part, f"{message.path}.content[{index}]").one_of("type", "text")
    message.only("audio")
    message.only("function_call")
    return {"role": "system" if role == "developer" else role} | message.rest


def _chat_logprobs(body: Fields) -> int | None:
    is_wanted, top = body.take("logprobs", bool), body.count("top_logprobs", 0, MAX_LOGPROBS)
    if top and not is_wanted:
        raise body.error("top_logprobs", "needs logprobs to be true.")
    return top or 0 if is_wanted else None


def _stop(body: Fields) -> tuple[str, ...] | None:
    if (given := body.rest.pop("stop", None)) is None:
        return None
    texts = given if isinstance(given, list) else [given]
    if not all(isinstance(text, str) for text in texts):
        raise body.error("stop", f"must be a string or a list of strings, not {quoted(given)}.")
    return tuple(filter(None, texts))


def _schema(wanted: Fields) -> dict[str, Any] | None:
    schema = None
    if (kind := wanted.one_of("type", "text", "json_object", "json_schema")) == "json_object":
        schema = {"type": "object"}
    elif kind == "json_schema":
        described = wanted.inner("json_schema")
        schema = described.require("schema", dict)
        described.take("name", str)
        described.take("description", str)
        described.take("strict", bool)  # the schema is always enforced
        described.finish()
    wanted.finish()
    return schema
