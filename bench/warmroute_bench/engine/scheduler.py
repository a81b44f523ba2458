"""First come, first served continuous batching, as in vLLM.

A step serves the running requests first and then admits waiting ones, within one token budget.
Blocks are stored when they are scheduled, so requests admitted in one step share a prefix.
When memory runs out, the newest running request loses its blocks and waits to compute again.
A request that loads from a tier holds the blocks for its whole prompt, outside the batch.
"""

from bisect import bisect_left
from collections import deque
from typing import NamedTuple

from warmroute_bench.engine.cache import BlockCache
from warmroute_bench.engine.records import Cleared, Event, Removed, Request, Step, Stored, Totals
from warmroute_bench.engine.tiers import Offload, SimPool
from warmroute_bench.profiles import Profile


class _Load(NamedTuple):
    end: float
    followers: list[Request]  # They need the same blocks, and wait instead of loading them too.


class Engine:
    """Call `start_step`, let time pass until the step's `end`, then call `end_step`.

    Requests may be added and aborted at any moment. With tiers, an engine that has no step to
    run has work again at `next_transfer`.
    """

    def __init__(
        self,
        profile: Profile,
        *,
        block_size: int = 64,
        capacity_tokens: int | None = None,
        token_budget: int = 8192,
        max_running: int = 1024,
        prefix_caching: bool = True,
        host_tokens: int = 0,
        pool: SimPool | None = None,
    ) -> None:
        self.profile = profile
        self.block_size = block_size
        self.token_budget = token_budget
        self.max_running = max_running
        self.prefix_caching = prefix_caching
        self.num_blocks = (capacity_tokens or profile.capacity_tokens) // block_size
        self.cache = BlockCache(self.num_blocks - 1)  # vLLM keeps one back as its null block.
        self.running: list[Request] = []
        self.waiting: deque[Request] = deque()
        self.loading: dict[Request, _Load] = {}
        self.loaded: deque[Request] = deque()  # They go before those that wait.
        self.offload = Offload(profile, block_size, host_tokens, pool)
        self.totals = Totals()
        self._events: list[Event] = []

    @property
    def max_request_tokens(self) -> int:
        return self.cache.total * self.block_size

    @property
    def queued(self) -> int:
        """Requests that are here and not running."""
        loading = sum(1 + len(load.followers) for load in self.loading.values())
        return len(self.waiting) + len(self.loaded) + loading

    @property
    def next_transfer(self) -> float:
        """When the next load or write ends; inf if there is none."""
        return min([self.offload.next_write, *(load.end for load in self.loading.values())])

    def add(self, request: Request) -> None:
        if request.prompt_tokens < 1 or request.output_tokens < 1:
            raise ValueError("a request needs at least one prompt token and one output token")
        tokens = request.prompt_tokens + request.output_tokens
        if tokens > self.max_request_tokens:
            raise ValueError(f"{tokens} tokens cannot fit a cache of {self.max_request_tokens}")
        if not self.prefix_caching:
            request.keys = ()
        self.waiting.append(request)

    def abort(self, request: Request) -> None:
        """Drop a request if it is still here. Its full blocks stay cached."""
        if request in self.running:
            self._retire(request)
        elif request in self.waiting:
            self.waiting.remove(request)
        elif request in self.loaded:
            self.loaded.remove(request)
            self.cache.release(request.lease)
        elif request in self.loading:
            self.waiting.extendleft(reversed(self.loading.pop(request).followers))
            self.cache.release(request.lease)
        elif load := next((x for x in self.loading.values() if request in x.followers), None):
            load.followers.remove(request)
        else:
            return
        self.totals.aborted += 1

    def reset_cache(self) -> bool:
        """Fails while blocks are in use. The event waits for the next step."""
        cleared = self.cache.clear()
        if cleared:
            self._events.append(Cleared())
        return cleared

    def settle(self, now: float) -> None:
        """Finish the transfers that are due. `start_step` does so too."""
        self._events += self.offload.settle(now)
        for request in [request for request, load in self.loading.items() if load.end <= now]:
            self.waiting.extendleft(reversed(self.loading.pop(request).followers))
            self._events += self.offload.keep_in_host(request, request.computed // self.block_size)
            self._extend(request, 0)
            self.loaded.append(request)

    def take_events(self) -> list[Event]:
        """The events that no step has carried yet."""
        events, self._events = self._events, []
        return events

    def quiet_time(self) -> float:
        """How long the batch will only decode if nothing arrives; 0 if it has other work.

        No request finishes sooner, so a virtual-time caller can leave the engine alone until
        then, or until an arrival, and catch up with one `start_step`.
        """
        held = sum(request.computed for request in self.running)
        return self.profile.decode_time(len(self.running), held, self._quiet_steps())

    def start_step(self, now: float, until: float = 0.0) -> Step | None:
        """Schedule a step; None if there is no work.

        While the batch only decodes, this covers all the steps that start before `until`.
        """
        self.settle(now)
        until = min(until, self.next_transfer)
        if until > now and (steps := self._quiet_steps()):
            return self._decode(now, until, steps)
        preemptions = self.totals.preemptions
        batch = self._schedule_running()
        if self.totals.preemptions == preemptions:
            self._admit(batch, now)
        return self._compute(now, batch) if batch else None

    def end_step(self, step: Step) -> list[Request]:
        """Hand out the step's tokens, and return the requests that it finished."""
        finished = []
        for request in step.sampled:
            if not request.lease.blocks:  # Aborted during the step.
                continue
            if not request.generated:
                request.first_token_at = step.end
                self._events += self.offload.write_through(request, step.end)
            request.generated += step.repeats
            self.totals.generated_tokens += step.repeats
            if request.generated == request.output_tokens:
                self._retire(request)
                finished.append(request)
        step.events += self.take_events()
        self.totals.finished += len(finished)
        return finished

    def _schedule_running(self) -> list[tuple[Request, int]]:
        batch = []
        budget = self.token_budget
        for request in self.running:  # Preemption shortens the list from its end.
            tokens = min(request.prompt_tokens + request.generated - request.computed, budget)
            if not tokens or not self._make_room(request, tokens):
                break
            self._extend(request, tokens)
            batch.append((request, tokens))
            budget -= tokens
        return batch

    def _make_room(self, request: Request, tokens: int) -> bool:
        """Preempt until the tokens fit; False if the request itself had to go."""
        needed = self._blocks(request.computed + tokens) - request.lease.blocks
        while needed > self.cache.free:
            victim = self.running[-1]
            self._retire(victim)
            self.waiting.appendleft(victim)
            self.totals.preemptions += 1
            if victim is request:
                return False
        return True

    def _admit(self, batch: list[tuple[Request, int]], now: float) -> None:
        budget = self.token_budget - sum(tokens for _, tokens in batch)
        while budget and (known := self._admissible_tokens()):
            if self.loaded:
                request = self.loaded.popleft()
            elif not self._take_blocks(request := self.waiting.popleft(), known, now):
                continue
            tokens = min(known - request.computed, budget)
            self._extend(request, tokens)
            self.running.append(request)
            batch.append((request, tokens))
            budget -= tokens

    def _take_blocks(self, request: Request, known: int, now: float) -> bool:
        """Give a request its cached prefix; False if it must wait for a load."""
        limit = (known - 1) // self.block_size
        match = self.cache.match(request.keys, limit)
        start = match.blocks
        found = self.offload.find(request, start, limit)
        loaded = sum(found) * self.block_size
        for other, load in self.loading.items() if loaded else ():
            covered = other.computed // self.block_size > start
            if covered and other.keys[start] == request.keys[start]:
                load.followers.append(request)
                return False
        request.lease = self.cache.acquire(match)
        request.computed = start * self.block_size + loaded
        if request.cached_tokens is None:
            request.cached_tokens, request.loaded_tokens = request.computed, loaded
            self.totals.prompt_tokens += request.prompt_tokens
            self.totals.cached_tokens += request.computed
            self.totals.loaded_tokens += loaded
        if loaded:
            self._allocate(request, known)
            self.loading[request] = _Load(self.offload.load(request, start, found, now), [])
        return not loaded

    def _admissible_tokens(self) -> int:
        """The length of the next request in line if all of it fits now, else 0."""
        line = self.loaded or self.waiting
        if not line or len(self.running) >= self.max_running:
            return 0
        request = line[0]
        known = request.prompt_tokens + request.generated
        needed = self._blocks(known) - request.lease.blocks
        if needed > self.cache.free:  # Blocks that running requests hold come at no cost.
            match = self.cache.match(request.keys, (known - 1) // self.block_size)
            needed -= match.blocks - match.idle_blocks
        return known if needed <= self.cache.free else 0

    def _extend(self, request: Request, tokens: int) -> None:
        """Allocate and store the blocks for a request's next tokens."""
        lease = request.lease
        request.computed += tokens
        if request.computed > lease.blocks * self.block_size:
            self._allocate(request, request.computed)
        full = request.computed // self.block_size
        if full > lease.keyed and (keys := request.keys[lease.keyed : full]):
            self._events.append(Stored(request, lease.keyed, keys))
            self.cache.store(lease, keys)

    def _allocate(self, request: Request, tokens: int) -> None:
        lease = request.lease
        if evicted := self.cache.allocate(lease, self._blocks(tokens) - lease.blocks):
            self._events.append(Removed(evicted))

    def _compute(self, now: float, batch: list[tuple[Request, int]]) -> Step:
        profile = self.profile
        sampled = []
        prefill_tokens = held = 0
        seconds = 0.0
        for request, tokens in batch:
            if request.computed == request.prompt_tokens + request.generated:
                sampled.append(request)
            if tokens == 1 and request.generated:
                held += request.computed - 1
            else:
                prefill_tokens += tokens
                seconds += profile.chunk_time(tokens, request.computed - tokens)
        # Prefill and decode share one pass over the weights, so its fixed cost is paid once.
        seconds += max(
            profile.prefill_base if prefill_tokens else 0.0, profile.decode_base if held else 0.0
        )
        seconds += held * profile.decode_per_held_token
        return self._step(now, seconds, 1, prefill_tokens, sampled)

    def _quiet_steps(self) -> int:
        """How many steps will pass with no prefill, admission or preemption.

        This overlooks one case: a waiting request whose prompt repeats what a running one is
        generating could share those blocks and fit a little sooner.
        """
        running = self.running
        if not 0 < len(running) <= self.token_budget:
            return 0
        newest = running[-1]  # The only one that can still be prefilling.
        if not newest.generated or newest.computed + 1 < newest.prompt_tokens + newest.generated:
            return 0
        if self._admissible_tokens():
            return 0
        steps = min(request.output_tokens - request.generated for request in running)
        if len(running) * self._blocks(steps) <= self.cache.free:
            return steps
        return bisect_left(range(1, steps + 1), True, key=self._overflows)

    def _overflows(self, steps: int) -> bool:
        needed = sum(self._blocks(r.computed + steps) - r.lease.blocks for r in self.running)
        return needed > self.cache.free

    def _decode(self, now: float, until: float, steps: int) -> Step:
        batch = self.running.copy()
        held = sum(request.computed for request in batch)

        def duration(count: int) -> float:
            return self.profile.decode_time(len(batch), held, count)

        steps = bisect_left(range(steps), until - now, key=duration)
        for request in batch:
            self._extend(request, steps)
        return self._step(now, duration(steps), steps, 0, batch)

    def _step(
        self, now: float, seconds: float, repeats: int, prefill_tokens: int, sampled: list[Request]
    ) -> Step:
        self.totals.prefill_tokens += prefill_tokens
        if prefill_tokens:
            self.totals.prefill_seconds += seconds
        else:
            self.totals.decode_seconds += seconds
        return Step(now, now + seconds, repeats, prefill_tokens, sampled, self.take_events())

    def _retire(self, request: Request) -> None:
        self.running.remove(request)
        self.cache.release(request.lease)

    def _blocks(self, tokens: int) -> int:
        return -(-tokens // self.block_size)
