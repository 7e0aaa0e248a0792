"""Writes tokens as OpenAI's completions: whole, or as the chunks of a stream."""

from __future__ import annotations

import secrets
import time
from dataclasses import dataclass
from typing import Any

from snuggrad.models.decoder import Decoder
from snuggrad.models.sampling import Token
from snuggrad.server.engine_thread import News
from snuggrad.server.parameters import Job
from snuggrad.server.tools import CallFinder

IMPOSSIBLE = -9999.0  # OpenAI's log-probability in place of -inf, which JSON lacks
Json = dict[str, Any]


@dataclass
class _Choice:
    finder: CallFinder | None
    offset: int = 0  # characters so far, for `text_offset`
    tokens: int = 0
    cached_tokens: int = 0
    finish_reason: str | None = None


class Reply:
    def __init__(self, job: Job, name: str, model: Decoder) -> None:
        self._job, self._model, self._is_chat = job, model, job.orders[0].is_chat
        self._choices = [_Choice(CallFinder(job.tools) if job.tools else None) for _ in job.orders]
        kind = "chat.completion.chunk" if job.streams else "chat.completion"
        self._head: Json = {
            "id": ("chatcmpl-" if self._is_chat else "cmpl-") + secrets.token_hex(12),
            "object": kind if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": name,
        }
        if job.streams and job.streams_usage:
            self._head["usage"] = None

    @property
    def is_done(self) -> bool:
        return all(choice.finish_reason for choice in self._choices)

    def whole(self, news: list[News]) -> Json:
        tokens: list[list[Token]] = [[] for _ in self._choices]
        for one in news:
            tokens[one.index] += one.tokens
        ends = sorted((one.index, one.cached_tokens) for one in news if one.is_done)
        choices = [self._advance(News(n, tokens[n], True, cached)) for n, cached in ends]
        return self._head | {"choices": choices, "usage": self._usage()}

    def first_chunks(self) -> list[Json]:
        if not self._is_chat:
            return []
        start = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        return [self._head | {"choices": [{"index": n} | start]} for n in range(len(self._choices))]

    def chunks(self, news: News) -> list[Json]:
        if not (news.tokens or news.is_done):
            return []
        return [self._head | {"choices": [self._advance(news)]}]

    def last_chunks(self) -> list[Json]:
        usage = self._head | {"choices": [], "usage": self._usage()}
        return [usage] if self._job.streams_usage else []

    def _advance(self, news: News) -> Json:
        """What `news` adds to its choice."""
        job, choice, tokens = self._job, self._choices[news.index], news.tokens
        logprobs = None if job.token_bytes is None else self._logprobs(tokens, choice)
        text = "".join(token.text for token in tokens)
        if job.echoes and not choice.tokens:
            text = job.echoes[news.index // job.n] + text
        choice.tokens += len(tokens)
        choice.cached_tokens = news.cached_tokens
        if news.is_done:
            choice.finish_reason = (tokens and tokens[-1].finish_reason) or "length"
        written: Json = {"index": news.index}
        if self._is_chat:
            written["delta" if job.streams else "message"] = self._message(choice, text)
        else:
            written["text"] = text
        if job.returns_ids:
            written["token_ids"] = [token.id for token in tokens]
        return written | {"logprobs": logprobs, "finish_reason": choice.finish_reason}

    def _message(self, choice: _Choice, text: str) -> Json:
        calls: list[Json] = []
        if choice.finder:
            text = choice.finder.add(text)
            if choice.finish_reason:
                rest, found = choice.finder.finish()
                text, calls = text + rest, [call.as_json() for call in found]
        if calls and choice.finish_reason == "stop":
            choice.finish_reason = "tool_calls"
        if self._job.streams:
            message: Json = {"content": text} if text else {}
            calls = [{"index": index} | call for index, call in enumerate(calls)]
        else:
            message = {"role": "assistant", "content": text or (None if calls else "")}
            message["refusal"] = None
        return message | ({"tool_calls": calls} if calls else {})

    def _logprobs(self, tokens: list[Token], choice: _Choice) -> Json:
        """A stop token is not part of the text, so it is left out."""
        said = [token for token in tokens if token.id not in self._model.stop_tokens]
        own = [self._scored(token.id, token.logprob) for token in said]
        tops = [[self._scored(*pair) for pair in token.top_logprobs] for token in said]
        if self._is_chat:
            content = [x | {"top_logprobs": top} for x, top in zip(own, tops, strict=True)]
            return {"content": content, "refusal": None}
        offsets = []
        for scored in own:  # by its own bytes, since a token's text may have been held back
            offsets.append(choice.offset)
            choice.offset += sum(byte >> 6 != 0b10 for byte in scored["bytes"])
        return {
            "tokens": [x["token"] for x in own],
            "token_logprobs": [x["logprob"] for x in own],
            "top_logprobs": [
                {x["token"]: x["logprob"] for x in (*top, chosen)}
                for chosen, top in zip(own, tops, strict=True)
            ],
            "text_offset": offsets,
        }

    def _scored(self, token: int, logprob: float | None) -> Json:
        assert self._job.token_bytes is not None and logprob is not None
        data = self._job.token_bytes.get(token, f"token_id:{token}".encode())
        try:
            text = data.decode()
        except UnicodeDecodeError:  # part of a character
            text = "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
        return {"token": text, "logprob": max(logprob, IMPOSSIBLE), "bytes": list(data)}

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        n = self._job.n
        prompt = sum(len(order.prompt) for order in self._job.orders[::n])
        new = sum(choice.tokens for choice in self._choices)
        cached = sum(choice.cached_tokens for choice in self._choices[::n])
        return {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
