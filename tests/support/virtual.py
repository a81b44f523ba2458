"""The scheduler on a clock that the test moves. Its workers are named A, B and so on."""

from itertools import count
from random import Random

from tests.support.events import prompt
from warmroute.scheduling.request import Job
from warmroute.scheduling.scheduler import POLICIES, Scheduler

_fresh = count(1)


def text(tokens):
    return [next(_fresh)] * tokens


class Fleet:
    def __init__(self, workers=2, policy="warmroute", capacity=1_000_000, **limits):
        self.scheduler = Scheduler(POLICIES[policy](), Random(0), **limits)
        self.targets = [self.scheduler.add_target(chr(ord("A") + n)) for n in range(workers)]
        for target in self.targets:
            self.scheduler.reset_target(target, "m", 64, capacity)
        self.now = 0.0

    def start(self, tokens, on=None, **fields):
        return self.submit(tokens, on, **fields).ticket

    def submit(self, tokens, on=None, **fields):
        targets = [t for t in self.targets if on in (None, t.name)]
        return self.scheduler.submit(Job("m", prompt(tokens), **fields), targets, self.now)

    def decoding(self, tokens, on=None):
        ticket = self.start(tokens, on)
        self.now += ticket.prefill.expected_wait
        self.scheduler.first_token(ticket, self.now)
        return ticket

    def turn(self, tokens, on=None):
        ticket = self.decoding(tokens, on)
        self.scheduler.release(ticket, True, None, self.now)
        return ticket.target.name
