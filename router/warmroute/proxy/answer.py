"""Reads what the router needs from a worker's answer: first token, usage, id and a proper end."""

import re
from collections.abc import Callable
from typing import Annotated

import msgspec

from warmroute.api import Api
from warmroute.scheduling.request import Usage

# Quotes and line ends inside JSON strings are escaped, so generated text cannot match these.
_WORTH_READING = re.compile(rb'"(?:usage|error)": ?\{')
_IS_LAST = re.compile(
    rb'\n(?:data: ?(?:\[DONE\]|\{"error")'
    rb"|event: ?(?:message_stop|error|response\.(?:completed|incomplete|failed)))"
)
# A responses stream opens before the prefill, so its first token is its first output.
_HAS_OUTPUT = re.compile(rb"^event: ?response\.(?!created|in_progress|queued)", re.MULTILINE)
_EVENT_END = b"\n\n"
# Rates are learned from these, so an answer with an impossible count has no usage.
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]


class _Details(msgspec.Struct):
    cached_tokens: _Count | None = None


class _Usage(msgspec.Struct):
    """The usage fields of all four APIs."""

    prompt_tokens: _Count | None = None
    completion_tokens: _Count | None = None
    prompt_tokens_details: _Details | None = None
    input_tokens: _Count | None = None
    output_tokens: _Count | None = None
    input_tokens_details: _Details | None = None
    cache_read_input_tokens: _Count | None = None
    cache_creation_input_tokens: _Count | None = None


class Failure(msgspec.Struct):
    message: str = "the worker failed"
    code: int | str | None = None

    @property
    def status(self) -> int:
        return self.code if isinstance(self.code, int) and 400 <= self.code < 600 else 500


class _Payload(msgspec.Struct):
    id: str | None = None
    usage: _Usage | None = None
    error: Failure | None = None
    choices: list[msgspec.Raw] | None = None
    response: "_Payload | None" = None
    # Text in an error event of the responses API.
    message: "_Payload | str | None" = None


_decode = msgspec.json.Decoder(_Payload).decode


class Answer:
    """`hide_usage` drops the usage chunk that only the router asked for."""

    def __init__(self, api: Api | None, hide_usage: bool = False) -> None:
        # How many chunks held data, as opposed to keep-alive comments.
        self.data_chunks = 0
        self.has_token = False
        self.failure: Failure | None = None
        self.usage: Usage | None = None
        self.id: str | None = None
        self.on_id: Callable[[str], None] | None = None
        self._api = api
        self._hide_usage = hide_usage
        self._partial = bytearray()
        self._last = b""

    @property
    def complete(self) -> bool:
        """Whether the stream so far ends as its API ends streams."""
        return _IS_LAST.search(b"\n" + self._last) is not None

    def read_whole(self, body: bytes) -> None:
        self._read(body)

    def feed(self, chunk: bytes) -> bytes:
        """The bytes to pass on: whole events only, so that an error event can follow them."""
        if self._partial or not chunk.endswith(_EVENT_END):
            searched = max(len(self._partial) - 1, 0)
            self._partial += chunk
            if (end := self._partial.rfind(_EVENT_END, searched)) < 0:
                return b""
            chunk = bytes(self._partial[: end + 2])
            del self._partial[: end + 2]
        if b"data:" not in chunk:
            return chunk
        self.data_chunks += 1
        self._last = passed = chunk
        if _WORTH_READING.search(chunk):
            passed = self._read_events(chunk)
        if not (self.has_token or self.failure):
            self._read_opening(chunk)
        return passed

    def _read_opening(self, chunk: bytes) -> None:
        if self._api is not Api.RESPONSES:
            self.has_token = True
            return
        self.has_token = _HAS_OUTPUT.search(chunk) is not None
        if self.id is None:
            self._read(chunk.partition(b"data:")[2].partition(_EVENT_END)[0])

    def _read_events(self, chunk: bytes) -> bytes:
        """Reads those that are worth it, and returns the chunk without any that are hidden."""
        passed, start, end = [], 0, 0
        while found := _WORTH_READING.search(chunk, end):
            before = chunk.rfind(_EVENT_END, end, found.start())
            begin = end if before < 0 else before + 2
            end = chunk.index(_EVENT_END, found.end()) + 2
            payload = self._read(chunk[begin:end].partition(b"data:")[2])
            if self._hide_usage and payload and payload.choices == []:
                passed.append(chunk[start:begin])
                start = end
        return b"".join([*passed, chunk[start:]])

    def _read(self, text: bytes) -> _Payload | None:
        try:
            payload = _decode(text)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return None
        if isinstance(inner := payload.response or payload.message, _Payload):
            payload = inner
        if payload.id and not self.id:
            self.id = payload.id
            if self.on_id:
                self.on_id(self.id)
        self.failure = self.failure or payload.error
        if payload.usage:
            self.usage = _merge(payload.usage, self.usage)
        return payload


def _merge(usage: _Usage, earlier: Usage | None) -> Usage | None:
    output = usage.completion_tokens or usage.output_tokens or 0
    if usage.prompt_tokens is None and usage.input_tokens is None:
        return earlier._replace(output_tokens=output) if earlier else None
    details = usage.prompt_tokens_details or usage.input_tokens_details
    cached = details.cached_tokens if details else usage.cache_read_input_tokens
    # The messages API alone leaves cache reads and writes out of its input count.
    prompt = usage.prompt_tokens or (
        (usage.input_tokens or 0)
        + (usage.cache_read_input_tokens or 0)
        + (usage.cache_creation_input_tokens or 0)
    )
    return Usage(prompt, cached, output)
