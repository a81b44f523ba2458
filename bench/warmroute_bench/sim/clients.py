"""Plays conversations against a simulation, in a closed or an open loop."""

from collections.abc import Callable, Iterator
from functools import partial

from warmroute_bench.sim.simulation import Simulation
from warmroute_bench.workloads import Conversation


class Clients:
    def __init__(self, simulation: Simulation) -> None:
        self.busy = 0  # Conversations under way, and arrivals that are due.
        self._simulation = simulation
        self._clock = simulation.clock

    def closed_loop(
        self, conversations: Iterator[Conversation], sessions: int, ramp_seconds: float
    ) -> None:
        def play_next() -> None:
            self._play(next(conversations), play_next)

        self.busy += sessions
        for session in range(sessions):
            self._clock.after(ramp_seconds * session / sessions, play_next)

    def open_loop(self, arrivals: Iterator[tuple[float, Conversation]]) -> None:
        def leave() -> None:
            self.busy -= 1

        def arrive(conversation: Conversation) -> None:
            self.open_loop(arrivals)
            self._play(conversation, leave)

        if arrival := next(arrivals, None):
            self.busy += 1
            self._clock.at(arrival[0], arrive, arrival[1])

    def _play(self, conversation: Conversation, then: Callable[[], None], at: int = 0) -> None:
        if at < len(conversation.turns):
            turn = conversation.turns[at]
            next_turn = partial(self._play, conversation, then, at + 1)
            delegate = partial(self._play_all, turn.agents, next_turn)
            self._clock.after(turn.think, self._simulation.send, conversation, turn, delegate)
            return
        if conversation.final:
            self._simulation.router.end_session(conversation.id)
        then()

    def _play_all(self, agents: tuple[Conversation, ...], then: Callable[[], None]) -> None:
        left = len(agents) + 1

        def one_done() -> None:
            nonlocal left
            if not (left := left - 1):
                then()

        for agent in agents:
            self._play(agent, one_done)
        one_done()
