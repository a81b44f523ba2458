"""Turns this router's state into news, and other replicas' news into its state. No I/O."""

import secrets
from array import array
from collections import defaultdict, deque

from warmroute.control import Control
from warmroute.fleet.fleet import Fleet
from warmroute.fleet.worker import Worker
from warmroute.index.pool import sketch
from warmroute.replicas.news import Event, News, Order, Rested, Woke, WorkerLoad
from warmroute.scheduling.conversations import Conversation
from warmroute.scheduling.request import Ticket
from warmroute.tenants import Tenants

# A replica that has been silent this long is dead, and its load with it.
SILENCE_SECONDS = 5.0
# While Redis is down, the oldest unsent events are dropped.
_MAX_UNSENT = 5000


class Books:
    def __init__(self, fleet: Fleet, tenants: Tenants, control: Control) -> None:
        self.name = secrets.token_hex(6)
        self.unsent: deque[Event] = deque(maxlen=_MAX_UNSENT)
        # The last news of each live replica, and when it came.
        self.peers: dict[str, tuple[News, float]] = {}
        self._loaded: set[str] = set()
        self._fleet = fleet
        self._tenants = tenants
        self._control = control
        fleet.scheduler.on_wake = self._woke
        fleet.scheduler.on_rest = self._rested

    def news(self, now: float) -> News:
        loads = {}
        for worker in self._fleet.workers:
            load = worker.target.load
            if requests := load.requests - load.others[0]:
                loads[worker.id] = WorkerLoad(
                    requests,
                    load.tokens - load.others[1],
                    load.queue.own_backlog(now),
                    load.link.own_backlog(now),
                )
        tenants = {
            name: (tenant.in_flight, tenant.requests)
            for name, tenant in self._tenants.by_name.items()
            if tenant.requests and tenant.limited
        }
        events = list(self.unsent)
        self.unsent.clear()
        return News(self.name, loads, self._fleet.scheduler.held, tenants, events)

    def hear(self, news: News, sent: float) -> None:
        """`sent` is on our own clock. Follow a run of these with `settle`."""
        if news.replica == self.name:
            return
        if last := self.peers.get(news.replica):
            for name, (_, requests) in news.tenants.items():
                # The first count heard may go back to before there was a limit.
                if (tenant := self._tenants.by_name.get(name)) and name in last[0].tenants:
                    tenant.charge(requests - last[0].tenants[name][1], sent)
        self.peers[news.replica] = news, sent
        for event in news.events:
            self.apply(event, sent)

    def settle(self, now: float) -> None:
        """Add the live replicas' counts to ours."""
        self.peers = {name: p for name, p in self.peers.items() if now - p[1] < SILENCE_SECONDS}
        peers = self.peers.values()
        # Only workers that others use, or did last time: this runs for every message.
        loaded: defaultdict[str, list[tuple[WorkerLoad, float]]] = defaultdict(list)
        for news, sent in peers:
            for worker_id, share in news.loads.items():
                loaded[worker_id].append((share, now - sent))
        changed, self._loaded = self._loaded | loaded.keys(), set(loaded)
        for worker in filter(None, map(self._fleet.by_id.get, changed)):
            load, shares = worker.target.load, loaded[worker.id]
            load.set_others(sum(s.requests for s, _ in shares), sum(s.tokens for s, _ in shares))
            load.queue.others_done_at = now + sum(
                max(s.prefill_seconds - age, 0) for s, age in shares
            )
            load.link.others_done_at = now + sum(max(s.link_seconds - age, 0) for s, age in shares)
        self._fleet.scheduler.held_elsewhere = sum(news.held for news, _ in peers)
        for name, tenant in self._tenants.by_name.items():
            tenant.elsewhere = sum(news.tenants.get(name, (0, 0))[0] for news, _ in peers)

    def apply(self, event: Event, at: float) -> None:
        fleet = self._fleet
        match event:
            case Woke(model, mark):
                fleet.scheduler.conversations[model].resume(mark, at)
            case Rested() if worker := fleet.by_id.get(event.worker):
                self._rest(event, worker, at)
            case Order():
                self._control.obey(event)

    def _woke(self, model: str, conversation: Conversation) -> None:
        self.unsent.append(Woke(model, conversation.marks[0]))

    def _rested(self, ticket: Ticket) -> None:
        conversation, worker = ticket.conversation, self._fleet.by_target[ticket.target]
        modelled = not (worker.follower and ticket.job.prompt.exact)
        pooled = ticket.target.pool and ticket.job.adapter is None
        self.unsent.append(
            Rested(
                ticket.job.model,
                worker.id,
                conversation.marks,
                conversation.length,
                conversation.shared_tokens,
                conversation.turn_seconds,
                array("Q", ticket.match.keys if modelled else ()).tobytes(),
                sketch(ticket.match.keys) if pooled else None,
            )
        )

    def _rest(self, event: Rested, worker: Worker, at: float) -> None:
        conversation = Conversation(
            event.shared_tokens,
            family=None,
            home=worker.target.load,
            length=event.length,
            turn_seconds=event.turn_seconds,
            marks=event.marks,
        )
        conversation.tokens = conversation.own(event.length)
        self._fleet.scheduler.conversations[event.model].put_to_rest(conversation, at)
        if event.keys:
            cache = worker.target.cache
            cache.fulfil(cache.claim(array("Q", event.keys)))
        if event.pooled and worker.target.pool:
            worker.target.pool.record(event.pooled, worker.target.cache.block_size, at)
