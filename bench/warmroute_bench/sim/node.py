"""One engine on the virtual clock."""

import math
from collections.abc import Callable

from warmroute_bench.engine import Engine, Event, Request, Step
from warmroute_bench.sim.clock import Clock


class Node:
    """While its batch only decodes, the engine is left alone, and caught up when it matters."""

    def __init__(
        self,
        engine: Engine,
        clock: Clock,
        on_events: Callable[[list[Event]], None],
        on_first_token: Callable[[Request], None],
        on_finish: Callable[[Request], None],
    ) -> None:
        self.engine = engine
        self._clock = clock
        self._on_events = on_events
        self._on_first_token = on_first_token
        self._on_finish = on_finish
        self._stepping = False
        self._quiet_since: float | None = None
        self._alarms: set[float] = set()

    def add(self, request: Request) -> None:
        self.catch_up()
        self.engine.add(request)
        self._go_on()

    def catch_up(self) -> None:
        """Run the decode steps that have begun by now."""
        since, self._quiet_since = self._quiet_since, None
        if since is not None and since < self._clock.now:
            self._begin(self.engine.start_step(since, until=self._clock.now))

    def joules(self, seconds: float) -> float:
        profile, totals = self.engine.profile, self.engine.totals
        idle = max(seconds - totals.prefill_seconds - totals.decode_seconds, 0.0)
        return profile.gpus * (
            totals.prefill_seconds * profile.prefill_watts
            + totals.decode_seconds * profile.decode_watts
            + idle * profile.idle_watts
        )

    def _go_on(self) -> None:
        engine, now = self.engine, self._clock.now
        engine.settle(now)
        if not self._stepping:
            if quiet := engine.quiet_time():
                self._quiet_since = now
                self._clock.after(quiet, self._end_quiet, now)
            else:
                self._begin(engine.start_step(now))
        if not self._stepping and (events := engine.take_events()):
            self._on_events(events)
        if (due := engine.next_transfer) < math.inf and due not in self._alarms:
            self._alarms.add(due)
            self._clock.at(due, self._end_transfer, due)

    def _begin(self, step: Step | None) -> None:
        if step:
            self._stepping = True
            self._clock.at(step.end, self._end_step, step)

    def _end_quiet(self, since: float) -> None:
        if self._quiet_since == since:
            self.catch_up()

    def _end_transfer(self, due: float) -> None:
        self._alarms.remove(due)
        self.catch_up()
        self._go_on()

    def _end_step(self, step: Step) -> None:
        starting = [request for request in step.sampled if not request.generated]
        finished = self.engine.end_step(step)
        if step.events:
            self._on_events(step.events)
        self._stepping = False
        self._go_on()  # The next step begins before anyone can react to this one.
        for request in starting:
            self._on_first_token(request)
        for request in finished:
            self._on_finish(request)
