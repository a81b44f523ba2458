"""Tokens for every request to one model: local if possible, else a worker's, else stand-ins."""

import asyncio
import logging
import math
import time
from collections import Counter, defaultdict
from concurrent.futures import Future
from dataclasses import dataclass, field
from threading import Thread

from warmroute.api import Api, Body
from warmroute.prompt import completions
from warmroute.prompt.encoder import Encoder
from warmroute.prompt.errors import TokenizerError, Unsupported
from warmroute.prompt.estimate import estimate
from warmroute.prompt.keys import shared_tokens
from warmroute.prompt.memo import Memo
from warmroute.prompt.prompt import Prompt
from warmroute.prompt.remote import LARGE_BODY_BYTES, Backoff, Clock, RemoteRenderer, Render, Tasks
from warmroute.prompt.segments import Split
from warmroute.prompt.text import turns

log = logging.getLogger(__name__)

# Work beyond these limits goes to a thread. Below them, the hand-over costs more than it saves.
INLINE_NEW_BYTES = 64 << 10
INLINE_MESSAGES = 1000
INLINE_RENDER_SECONDS = 0.01
# Shorter conversations say little about a template's cost per message, and always stay inline.
TIMED_MESSAGES = 100
FIRST_CHECK_WAIT_SECONDS = 0.25
SAMPLE_SECONDS = 30.0
RELOAD_SECONDS = 5.0
MAX_RELOAD_SECONDS = 600.0
AGREEMENTS_TO_RECOVER = 4
_SECONDS = "seconds to render"

# An API and the features that a request uses. There are few features, so the set is bounded.
Shape = tuple[Api, frozenset[str]]


@dataclass(slots=True)
class Trust:
    """What comparisons with a worker have shown about the local tokens of one shape."""

    checked: bool = False
    attempts: Backoff = field(default_factory=Backoff)
    relapses: int = 0
    agreements_owed: int = 0

    def record(self, agreed: bool) -> None:
        self.checked = True
        if agreed:
            self.agreements_owed = max(0, self.agreements_owed - 1)
            return
        # Each relapse takes longer to forgive, so a shape that is often wrong stays with workers.
        self.relapses += not self.agreements_owed
        self.agreements_owed = AGREEMENTS_TO_RECOVER ** min(self.relapses, 5)


class PromptReader:
    def __init__(
        self,
        name: str,
        source: str,
        fingerprint: Body | None,
        render: Render,
        clock: Clock = time.monotonic,
    ) -> None:
        self.name = name
        self.encoder: Encoder | None = None
        self.counts = Counter(
            dict.fromkeys(("local", "worker", "estimate", "checked", "mismatch"), 0)
        )
        self._source = source
        self._fingerprint = fingerprint
        self._clock = clock
        self._tasks = Tasks()
        self._remote = RemoteRenderer(name, render, self._tasks, clock)
        self._trust: defaultdict[Shape, Trust] = defaultdict(Trust)
        self._next_sample = clock() + SAMPLE_SECONDS
        self._load_error = ""
        self._inline_messages: float = INLINE_MESSAGES

    @property
    def status(self) -> str:
        if self.encoder is None:
            state = self._load_error or f"loading the tokenizer of {self._source!r}"
        elif self.encoder.code_renderer:
            state = (
                f"workers tokenize: vLLM renders this model in code ({self.encoder.code_renderer})"
            )
        elif wrong := [shape for shape, trust in self._trust.items() if trust.agreements_owed]:
            state = f"local tokens differ from a worker's for {', '.join(map(_describe, wrong))}"
        elif self.counts["checked"]:
            state = "local tokens, checked against a worker"
        else:
            state = "local tokens, not yet checked against a worker"
        if apis := ", ".join(sorted(self._remote.unavailable)):
            state += f"; no render endpoint answers for {apis} (vLLM needs --enable-scale-out)"
        return state

    async def load(self) -> None:
        """Try once to load the tokenizer. After a failure, go on trying in the background."""
        if not await self._try_load():
            log.warning("model %s: %s", self.name, self._load_error)
            self._tasks.start(self._reload())

    async def read(
        self, api: Api, body: Body, raw: bytes, scope: int = 0, memo: Memo | None = None
    ) -> Prompt:
        """`raw` is the request as it arrived, and `body` the same parsed. Never raises."""
        if not (api is Api.COMPLETIONS and completions.is_batch(body)):
            shape, local = await self._local(api, body, raw, scope, memo or Memo())
            if shape and local and not self._trust[shape].agreements_owed:
                await self._check_if_due(shape, local, raw)
            if local and not (shape and self._trust[shape].agreements_owed):
                self.counts["local"] += 1
                return local
            if remote := await self._remote.tokens(api, raw):
                if shape and local:
                    self._compare(shape, local, remote)
                self.counts["worker"] += 1
                return remote
        self.counts["estimate"] += 1
        large = len(raw) > LARGE_BODY_BYTES or len(turns(body)) > INLINE_MESSAGES
        return await asyncio.to_thread(estimate, body) if large else estimate(body)

    async def prefix_tokens(
        self, api: Api, head: Body, prompt: Prompt, raw: bytes, scope: int, memo: Memo
    ) -> int:
        """How many of the prompt's tokens come from `head`, a request cut short."""
        local = None
        if prompt.exact:
            # A copy, so that the next turn finds the notes on the whole request.
            _, local = await self._local(api, head, raw, scope, Memo(memo.notes.copy()))
        if local is None:
            return min(estimate(head).token_count, prompt.token_count)
        return shared_tokens(local.packed, prompt.packed)

    async def close(self) -> None:
        await self._tasks.close()

    async def _local(
        self, api: Api, body: Body, raw: bytes, scope: int, memo: Memo
    ) -> tuple[Shape | None, Prompt | None]:
        """The local tokens, if there are any, and their shape unless they came as token ids."""
        try:
            if api is Api.COMPLETIONS and not isinstance(ids := completions.convert(body), str):
                return None, ids
            if (encoder := self.encoder) is None:
                return None, None
            # Most templates go through only the new messages, which the turn before will show.
            quick = memo.notes.get(_SECONDS, math.inf) < INLINE_RENDER_SECONDS
            many = len(turns(body)) > self._inline_messages
            if len(raw) > LARGE_BODY_BYTES or (many and not quick):
                work = asyncio.to_thread(self._render, encoder, api, body, scope, memo)
                traits, split = await work
            else:
                traits, split = self._render(encoder, api, body, scope, memo)
            shape = api, traits
            if split.new_bytes > INLINE_NEW_BYTES:
                return shape, await asyncio.to_thread(encoder.tokenize, split, memo)
            return shape, encoder.tokenize(split, memo)
        except Unsupported:
            return None, None

    def _render(
        self, encoder: Encoder, api: Api, body: Body, scope: int, memo: Memo
    ) -> tuple[frozenset[str], Split]:
        """Also learns how many messages can be rendered inline: templates differ thirtyfold."""
        timed = (count := len(turns(body))) > TIMED_MESSAGES
        started, afresh = time.thread_time() if timed else 0.0, not encoder.remembers(memo)
        rendered = encoder.render(api, body, memo)
        if timed:
            seconds = max(time.thread_time() - started, 1e-6)
            if afresh:
                affordable = count * INLINE_RENDER_SECONDS / seconds
                self._inline_messages = min(max(affordable, TIMED_MESSAGES), INLINE_MESSAGES)
            memo.notes[_SECONDS] = seconds
        return rendered.traits, encoder.split(rendered, scope, memo)

    async def _check_if_due(self, shape: Shape, local: Prompt, raw: bytes) -> None:
        trust, now = self._trust[shape], self._clock()
        if trust.checked:
            if now >= self._next_sample:
                self._next_sample = now + SAMPLE_SECONDS
                self._tasks.start(self._check(shape, local, raw))
            return
        first = trust.attempts == Backoff()
        if trust.attempts.attempt(now):
            check = self._tasks.start(self._check(shape, local, raw))
            if first:
                await asyncio.wait([check], timeout=FIRST_CHECK_WAIT_SECONDS)

    async def _check(self, shape: Shape, local: Prompt, raw: bytes) -> None:
        if remote := await self._remote.tokens(shape[0], raw):
            self._compare(shape, local, remote)

    def _compare(self, shape: Shape, local: Prompt, remote: Prompt) -> None:
        agreed = local.packed == remote.packed
        self._trust[shape].record(agreed)
        self.counts["checked"] += 1
        if agreed:
            return
        self.counts["mismatch"] += 1
        if self.counts["mismatch"] == 1:
            log.warning(
                "model %s: local tokens (%d) differ from a worker's (%d) for %s, so workers will"
                " tokenize such requests. Check that --tokenizer has the files that they use.",
                self.name,
                local.token_count,
                remote.token_count,
                _describe(shape),
            )

    async def _reload(self) -> None:
        delay = RELOAD_SECONDS
        while self.encoder is None:
            await asyncio.sleep(delay)
            await self._try_load()
            delay = min(2 * delay, MAX_RELOAD_SECONDS)
        log.info("model %s: loaded the tokenizer of %r", self.name, self._source)

    async def _try_load(self) -> bool:
        loaded: Future[Encoder] = Future()
        loaded.set_running_or_notify_cancel()

        def load() -> None:
            try:
                loaded.set_result(Encoder.load(self._source, self._fingerprint))
            except TokenizerError as error:
                loaded.set_exception(error)

        # A thread of the default pool would keep the process alive through a stalled download.
        Thread(target=load, name="load-tokenizer", daemon=True).start()
        try:
            self.encoder = await asyncio.wrap_future(loaded)
        except TokenizerError as error:
            cause = " ".join(str(error).split())
            self._load_error = f"{cause}; pass --tokenizer with a folder or a Hugging Face id"
        return self.encoder is not None


def _describe(shape: Shape) -> str:
    api, traits = shape
    return f"{api} ({', '.join(sorted(traits)) or 'plain text'})"
