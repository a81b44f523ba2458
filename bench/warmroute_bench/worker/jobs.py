"""From a request body to a job: checked, tokenized, and with its reply already chosen."""

import re
from array import array
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Annotated, Any

import msgspec
from tokenizers import Tokenizer

from warmroute.api import Api, Body
from warmroute.prompt.encoder import Encoder
from warmroute.prompt.errors import Unsupported
from warmroute.prompt.keys import TOKEN_BYTES, chain_keys, pack_tokens, root_key
from warmroute_bench.engine import Request
from warmroute_bench.traffic.words import WORDS
from warmroute_bench.worker.config import WorkerConfig
from warmroute_bench.worker.errors import Refusal

DEFAULT_REPLY_TOKENS = 32
STORED_RESPONSES = 10_000
_SALT = re.compile(r"[^@/\\\0]{1,128}")
_REQUIRED = {
    Api.CHAT: ("messages",),
    Api.COMPLETIONS: ("prompt",),
    Api.RESPONSES: ("input",),
    Api.MESSAGES: ("messages", "model"),
}
_Positive = Annotated[int, msgspec.Meta(ge=1)]


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class Options(msgspec.Struct):
    """The fields that the worker reads. Like vLLM, it accepts any others."""

    model: str | None = None
    messages: list[Body] | None = None
    prompt: str | list[Any] | None = None
    input: str | list[Body] | None = None
    max_tokens: _Positive | None = None
    max_completion_tokens: _Positive | None = None
    max_output_tokens: _Positive | None = None
    n: int | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    cache_salt: str | None = None
    session_id: str | None = None
    previous_response_id: str | None = None
    store: bool | None = True
    kv_transfer_params: Body | None = None

    @property
    def max_load_tokens(self) -> int | None:
        """Like vLLM, this ignores anything but a whole number from 0 up."""
        limit = (self.kv_transfer_params or {}).get("max_load_tokens")
        return limit if type(limit) is int and limit >= 0 else None


@dataclass(slots=True, eq=False, kw_only=True)
class Job(Request):
    options: Options
    model: str
    adapter: str | None
    packed: bytes  # Prompt and reply.
    pieces: list[str]  # The text of each reply token.
    cut_short: bool  # The reply ends at the client's limit.

    def token_ids(self, start: int, stop: int) -> list[int]:
        return unpack_tokens(self.packed[start * TOKEN_BYTES : stop * TOKEN_BYTES])


def unpack_tokens(packed: bytes) -> list[int]:
    return array("I", packed).tolist()


class Frontend:
    def __init__(self, tokenizer: Path, config: WorkerConfig, max_model_len: int) -> None:
        self.max_model_len = max_model_len
        self._config = config
        self._encoder = Encoder.load(str(tokenizer))
        self._histories: OrderedDict[str, list[Body]] = OrderedDict()
        compiled = Tokenizer.from_file(str(tokenizer / "tokenizer.json")).compile()

        def single_tokens(prefix: str) -> list[tuple[int, str]]:
            texts = [prefix + word for word in WORDS]
            ids = [compiled.encode(text, add_special_tokens=False).ids for text in texts]
            return [(one[0], text) for one, text in zip(ids, texts, strict=True) if len(one) == 1]

        # Whole words only, so a reply that comes back in a prompt has the same ids again.
        self._first_words = single_tokens("")
        self._later_words = single_tokens(" ")

    def check(self, body: Body, api: Api | None = None) -> Options:
        try:
            options = msgspec.convert(body, Options, strict=False)
        except msgspec.ValidationError as error:
            raise Refusal(str(error)) from error
        for name in _REQUIRED[api] if api else ():
            if not getattr(options, name):
                raise Refusal(f"The field `{name}` is required and cannot be empty.", name)
        if options.stream_options and not options.stream and api in (Api.CHAT, Api.COMPLETIONS):
            raise Refusal("`stream_options` needs `stream` to be true.", "stream_options")
        if options.cache_salt is not None and not _SALT.fullmatch(options.cache_salt):
            raise Refusal("`cache_salt` is 1 to 128 characters, none of @ / \\ NUL.", "cache_salt")
        config = self._config
        if options.model and options.model not in (config.model, *config.aliases, *config.adapters):
            raise Refusal(f"The model `{options.model}` does not exist.", "model", 404)
        return options

    def tokenize(self, api: Api, body: Body) -> bytes:
        try:
            return self._encoder.encode(api, body).packed
        except Unsupported as error:
            raise Refusal(f"The simulated worker cannot render this request: {error}") from error

    def job(self, api: Api, body: Body) -> Job:
        options = self.check(body, api)
        if options.n not in (None, 1):
            raise Refusal("The simulated worker makes one choice per request.", "n")
        if api is Api.MESSAGES and options.max_tokens is None:
            raise Refusal("The field `max_tokens` is required.", "max_tokens")
        if api is Api.RESPONSES and options.previous_response_id:
            options.input = self._history(options.previous_response_id) + _input_items(options)
            body = {**body, "input": options.input, "previous_response_id": None}
        prompt = self.tokenize(api, body)
        prompt_tokens = len(prompt) // TOKEN_BYTES
        limit = options.max_completion_tokens or options.max_tokens or options.max_output_tokens
        room = self.max_model_len - prompt_tokens
        if (limit or 1) > room:
            raise Refusal(
                f"This model's maximum context length is {self.max_model_len} tokens, but the "
                f"request has {prompt_tokens} input tokens and asks for {limit or 1} more.",
                "input_tokens",
            )
        rng = Random(prompt)  # Equal prompts get equal replies, as at temperature 0.
        length = limit or min(DEFAULT_REPLY_TOKENS, room)
        reply = [rng.choice(self._first_words), *rng.choices(self._later_words, k=length - 1)]
        packed = prompt + pack_tokens(token for token, _ in reply)
        adapter = options.model if options.model in self._config.adapters else None
        # A root that no router uses keeps these hashes as opaque as vLLM's.
        root = root_key(f"simulated {self._config.model}", adapter, options.cache_salt)
        return Job(
            chain_keys(root, packed, self._config.block_size),
            prompt_tokens,
            length,
            options.max_load_tokens,
            options=options,
            model=adapter or self._config.model,
            adapter=adapter,
            packed=packed,
            pieces=[text for _, text in reply],
            cut_short=limit is not None,
        )

    def remember(self, response_id: str, job: Job) -> None:
        """Keep a finished response for `previous_response_id`, if the store is on."""
        if self._config.store_responses and job.options.store:
            reply = {"role": "assistant", "content": "".join(job.pieces)}
            self._histories[response_id] = [*_input_items(job.options), reply]
            if len(self._histories) > STORED_RESPONSES:
                self._histories.popitem(last=False)

    def _history(self, response_id: str) -> list[Body]:
        if response_id not in self._histories:
            raise Refusal(f"No stored response has the id '{response_id}'.", "response_id", 404)
        return self._histories[response_id]


def _input_items(options: Options) -> list[Body]:
    if isinstance(options.input, str):
        return [{"role": "user", "content": options.input}]
    return options.input or []
