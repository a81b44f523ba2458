"""From an HTTP request to a call, the job that it is for the scheduler, and its workers."""

import asyncio
import time
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

import msgspec
from aiohttp import web
from aiohttp.typedefs import Middleware
from xxhash import xxh3_64_intdigest

from warmroute.api import Api, Body
from warmroute.fleet.fleet import Fleet
from warmroute.fleet.worker import usable
from warmroute.prompt.breakpoints import BadLifetime, breakpoints
from warmroute.prompt.estimate import estimate
from warmroute.prompt.keys import root_key
from warmroute.prompt.memo import Memo
from warmroute.prompt.opening import opening
from warmroute.prompt.prompt import Prompt
from warmroute.prompt.reader import PromptReader
from warmroute.proxy import headers
from warmroute.proxy.body import check_prompt, with_fields
from warmroute.proxy.call import Call
from warmroute.proxy.candidates import Candidates
from warmroute.proxy.errors import ApiError
from warmroute.proxy.front import REQUEST_ID, TENANT
from warmroute.proxy.gate import NO_WORKER
from warmroute.proxy.media import own_media_names
from warmroute.proxy.recent import Parsed, Recent, parse_turn
from warmroute.proxy.upload import read_body
from warmroute.scheduling.request import Job
from warmroute.settings import Settings, reveal

# With these a client could reach other hosts, jump queues, or corrupt the index.
_ENGINE_CONTROLS = ("kv_transfer_params", "ec_transfer_params", "vllm_xargs", "priority")
_HINTS = ("metadata", "prompt_cache_key", "previous_response_id")
_REPLY_LIMITS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
# As on the hosted APIs, a mark on a shorter prefix does nothing.
_MIN_RETAINED_TOKENS = 1024
_MAX_BREAKPOINTS = 4
# From this size every step runs in a thread, and a rough count first checks that the prompt is
# worth tokenizing.
_HUGE_BODY_BYTES = 4 << 20
_ESTIMATE_ERROR = 4

# Returns the top-level fields to replace before a prompt is tokenized and sent; usually none.
Editor = Callable[[Call, Body], Body]
Args = TypeVarTuple("Args")
Result = TypeVar("Result")


async def _step(raw: bytes, work: Callable[[*Args], Result], *args: *Args) -> Result:
    """For a huge body, a thread lets other requests in between the step's longest calls."""
    return await asyncio.to_thread(work, *args) if len(raw) > _HUGE_BODY_BYTES else work(*args)


class Intake:
    def __init__(self, fleet: Fleet, settings: Settings) -> None:
        self._max_body = settings.max_body_bytes
        self.max_messages = settings.max_messages
        self.hooks: list[Callable[[Call], None]] = []
        self.middlewares: list[Middleware] = []
        self._trusted = settings.trust_clients
        self._worker_key = reveal(settings.worker_api_key)
        self.editor: Editor | None = None
        self._fleet = fleet
        self._recent = Recent(settings.prompt_memory_bytes)

    async def read(self, request: web.Request) -> bytes:
        return await read_body(request, self._max_body)

    async def parse(self, request: web.Request, api: Api, raw: bytes) -> Parsed:
        tenant = request.get(TENANT)
        scope = f"{api} {tenant.name if tenant else ''}"
        earlier = self._recent.find(raw, scope)

        def examine() -> Parsed:
            parsed = parse_turn(raw, api.history, earlier)
            check_prompt(parsed.body, api, self.max_messages, parsed.known)
            if tenant:
                # `call` then finds this in the memo.
                own_media_names(parsed.body, tenant, parsed.memo)
            return parsed

        parsed = await _step(raw, examine)
        self._recent.keep(parsed, earlier, scope, time.monotonic())
        return parsed

    def call(
        self, request: web.Request, api: Api | None, raw: bytes, body: Body, memo: Memo
    ) -> Call:
        tenant = request.get(TENANT)
        call = Call(
            request=request,
            api=api,
            path=api.path if api else request.path,
            headers=headers.for_worker(request.headers, request[REQUEST_ID], self._trusted),
            raw=raw,
            names=frozenset(body),
            transfer=(self._trusted and body.get("kv_transfer_params")) or {},
            tenant=tenant,
            hints={name: body[name] for name in _HINTS if name in body},
        )
        if not self._trusted:
            # At once, since a worker's render endpoint may be sent these bytes too.
            if controls := call.names.intersection(_ENGINE_CONTROLS):
                call.raw = with_fields(raw, call.names, dict.fromkeys(controls, msgspec.UNSET))
                call.names -= controls
        elif (body.get("vllm_xargs") or {}).get("kv_cache_report_mode") == "full":
            reason = "kv_cache_report_mode is not allowed: it would corrupt the router's index"
            raise ApiError(400, reason, "vllm_xargs")
        if tenant:
            headers.replace_key(call.headers, self._worker_key)
            if renamed := own_media_names(body, tenant, memo):
                call.raw = with_fields(call.raw, call.names, renamed)
            # Embeddings are cached by prefix too. Token counts never reach the engine.
            if raw and not call.path.endswith("count_tokens"):
                call.fields["cache_salt"] = tenant.salt(body.get("cache_salt"))
                if tenant.priority and api is not Api.MESSAGES:
                    call.fields["priority"] = tenant.priority
        for hook in self.hooks:
            hook(call)
        return call

    def candidates(self, body: Body) -> Candidates:
        fleet = self._fleet
        model = body.get("model")
        if not model:
            # As on vLLM itself, the model may be left out where there is only one.
            defaults = {worker.models.default for worker in fleet.workers if worker.models}
            if len(defaults) > 1:
                raise ApiError(400, "`model` is required, since several are served", "model")
            model = min(defaults, default="")
        if (candidates := Candidates(fleet.workers, model)).serving:
            return candidates
        if not (served := fleet.cards()) or fleet.expects(model):
            raise ApiError(503, "no worker is up")
        message = f"The model `{model[:200]}` does not exist. Served: {', '.join(served)}."
        raise ApiError(404, message, "model")

    async def job(self, call: Call, body: Body, memo: Memo, candidates: Candidates) -> Job | None:
        """Also notes in the call what the worker will be asked for on the router's behalf.

        None for a prompt that no worker can take. One of them will refuse it in its own words.
        """
        api, workers = call.api, candidates.serving
        first = (usable(workers[:1]) or usable(workers) or workers)[0]
        assert api
        if not (first.reader and first.models):
            # It stores the response that the call follows, and has not been up since we started.
            raise ApiError(503, NO_WORKER)
        if huge := len(call.raw) > _HUGE_BODY_BYTES:
            rough = await asyncio.to_thread(estimate, body)
            longest = max(worker.models.max_tokens for worker in workers if worker.models)
            if rough.token_count > _ESTIMATE_ERROR * longest:
                return None
        if self.editor and call.tenant:
            body = body | own_media_names(body, call.tenant, memo)
        if self.editor and (edits := self.editor(call, body)):
            call.unedited, call.raw = call.raw, with_fields(call.raw, call.names, edits)
            call.names, body = call.names.union(edits), body | edits
        salt = call.fields.get("cache_salt") or body.get("cache_salt")
        # Timing and placement can be seen, so neither cached tokens nor hints cross salts.
        scope = xxh3_64_intdigest(salt.encode()) if salt else 0
        prompt = await first.reader.read(api, body, call.raw, scope, memo)
        if prompt.exact:
            reply = next((body[name] for name in _REPLY_LIMITS if type(body.get(name)) is int), 1)
            candidates.context_tokens = prompt.token_count + reply
        if "warmroute" in [worker.metrics.pool_kind for worker in workers]:
            call.retain = await _retained(first.reader, api, body, call.raw, prompt, scope, memo)
        streamed = bool(body.get("stream"))
        options = body.get("stream_options") or {}
        if streamed and api in (Api.CHAT, Api.COMPLETIONS) and not options.get("include_usage"):
            # Rates are learned from usage, which these two APIs stream only on request.
            call.fields["stream_options"] = wanted = {**options, "include_usage": True}
            # vLLM ignores this option without `include_usage`, and must go on ignoring it.
            wanted.pop("continuous_usage_stats", None)
            call.hide_usage = True
        model, hint = body.get("model"), body.get("prompt_cache_key")
        adapter = model if model in first.models.adapters else None
        if huge:
            # The keys are cached, so the scheduler's step on the event loop is then short.
            root = root_key(first.models.root, adapter, salt)
            await asyncio.to_thread(prompt.keys, root, first.target.cache.block_size)
        first_message = await _step(call.raw, opening, api, body)
        first_message ^= headers.session_hint(call.request.headers)
        return Job(
            model=first.models.root,
            prompt=prompt,
            adapter=adapter,
            salt=salt,
            opening=first_message and first_message ^ scope,
            streamed=streamed,
            hint=xxh3_64_intdigest(hint.encode(), scope) if hint else 0,
            tenant=call.tenant.name if call.tenant else "",
            priority=call.tenant.priority if call.tenant else 0,
        )


async def _retained(
    reader: PromptReader, api: Api, body: Body, raw: bytes, prompt: Prompt, scope: int, memo: Memo
) -> list[tuple[int, int]]:
    try:
        marks = await _step(raw, breakpoints, api, body, memo)
    except BadLifetime as error:
        raise ApiError(400, str(error)) from None
    retain = []
    # Each costs a render, so their number has the limit that the hosted APIs set.
    if len(marks) > _MAX_BREAKPOINTS:
        raise ApiError(400, f"cache marks may have at most {_MAX_BREAKPOINTS} different lifetimes")
    for head, seconds in marks:
        tokens = (
            await reader.prefix_tokens(api, head, prompt, raw, scope, memo)
            if head
            else prompt.token_count
        )
        if tokens >= _MIN_RETAINED_TOKENS:
            retain.append((tokens, seconds))
    return retain
