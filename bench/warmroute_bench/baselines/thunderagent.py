"""ThunderAgent's rule: conversations stick, and some are paused when a worker's do not fit."""

from dataclasses import dataclass
from random import Random

from warmroute.scheduling.policies import lowest
from warmroute.scheduling.request import Usage
from warmroute_bench.engine import SimPool
from warmroute_bench.sim.routing import Call, Router
from warmroute_bench.sim.setup import Setup


@dataclass(slots=True, eq=False)
class _Program:
    tokens: int = 0
    worker: int | None = None  # Where it last ran.
    paused: bool = True
    running: int = 0
    marked: bool = False  # To be paused when its reply ends.


class ThunderAgent(Router):
    tick_seconds = 0.1
    INTERVAL_SECONDS = 5.0
    # Shares of a worker's KV capacity.
    PAUSE_ABOVE, PAUSE_TO = 0.95, 0.80
    # Dynamo's port resumes up to the lower share. With a pool, the higher completes more turns.
    RESUME_TO, RESUME_TO_WITH_POOL = 0.85, 0.95

    def __init__(self, setup: Setup, rng: Random, pool: SimPool | None) -> None:
        self._rng = rng
        self._capacity = setup.profile.capacity_tokens
        self._ceiling = self._capacity * (self.RESUME_TO_WITH_POOL if pool else self.RESUME_TO)
        self._max_hold = setup.max_hold
        self._used = [0] * setup.workers
        self._programs: dict[str, _Program] = {}
        self._waiting: dict[Call, tuple[_Program, float]] = {}
        self._next_round = self.INTERVAL_SECONDS

    @property
    def held(self) -> int:
        return len(self._waiting)

    def submit(self, call: Call, now: float) -> None:
        program = self._programs.setdefault(call.session, _Program())
        self._resize(program, call.tokens)
        if program.paused and not self._waiting:
            self._resume(program)
        if program.paused:
            self._waiting[call] = program, now
        else:
            self._send(call, program)

    def admit(self, now: float) -> list[Call]:
        if now >= self._next_round:
            self._next_round = (now // self.INTERVAL_SECONDS + 1) * self.INTERVAL_SECONDS
            self._resume_waiting()
            for worker in range(len(self._used)):
                self._relieve(worker)
        admitted = []
        for call, (program, since) in self._waiting.items():
            if program.paused and now - since >= self._max_hold - self.tick_seconds:
                self._resume(program, force=True)
            if not program.paused:
                self._send(call, program)
                admitted.append(call)
        for call in admitted:
            del self._waiting[call]
        return admitted

    def release(self, call: Call, usage: Usage, now: float) -> None:
        if program := self._programs.get(call.session):
            program.running -= 1
            self._resize(program, usage.prompt_tokens + usage.output_tokens)
            if program.marked and not program.running:
                self._pause(program)

    def end_session(self, session: str) -> None:
        if session in self._programs and not self._programs[session].running:
            self._pause(self._programs.pop(session))

    def _send(self, call: Call, program: _Program) -> None:
        call.worker = program.worker
        program.running += 1

    def _resize(self, program: _Program, tokens: int) -> None:
        if not program.paused and program.worker is not None:
            self._used[program.worker] += tokens - program.tokens
        program.tokens = tokens

    def _pause(self, program: _Program) -> None:
        if not program.paused and program.worker is not None:
            self._used[program.worker] -= program.tokens
        program.paused, program.marked = True, False

    def _resume(self, program: _Program, force: bool = False) -> None:
        worker = lowest(self._used, self._rng)
        limit = self._ceiling - program.tokens
        if program.worker is not None and self._used[program.worker] <= limit:
            worker = program.worker
        if force or self._used[worker] <= max(limit, 0):
            program.worker, program.paused = worker, False
            self._used[worker] += program.tokens

    def _resume_waiting(self) -> None:
        """Choose as many as fit, those under way first, and pack the largest first."""
        room = sum(max(self._ceiling - used, 0) for used in self._used)
        waiting = dict.fromkeys(program for program, _ in self._waiting.values())
        chosen = []
        for program in sorted(waiting, key=lambda one: (one.worker is None, one.tokens)):
            if program.paused and program.tokens <= room:
                room -= program.tokens
                chosen.append(program)
        for program in sorted(chosen, key=lambda one: -one.tokens):
            self._resume(program)

    def _relieve(self, worker: int) -> None:
        if self._used[worker] <= self.PAUSE_ABOVE * self._capacity:
            return
        resumed = {program for program, _ in self._waiting.values()}
        here = [
            program
            for program in self._programs.values()
            if program.worker == worker and not program.paused and program not in resumed
        ]
        excess = self._used[worker] - self.PAUSE_TO * self._capacity
        for program in sorted(here, key=lambda one: (not one.marked, one.running > 0, one.tokens)):
            if excess <= 0:
                return
            excess -= program.tokens
            if program.running:
                program.marked = True
            else:
                self._pause(program)
