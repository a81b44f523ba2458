"""Conversations that grow, and now and then are cut or edited, made of the agents' requests."""

from random import Random

from tests.support.agent_requests import REQUESTS
from warmroute.api import Api


def turns_of(api, seed, count):
    """Request bodies. Each shares objects with the one before, as parsed ones do."""
    rng, name = Random(seed), "input" if api is Api.RESPONSES else "messages"
    bodies = [body for body in REQUESTS[api].values() if isinstance(body[name], list)]
    body = rng.choice(bodies)
    items = body[name]
    for _ in range(count):
        other = rng.choice(bodies)
        match rng.randrange(12):
            case 0:
                items = items[: rng.randint(1, len(items))]
            case 1:
                at = rng.randrange(len(items))
                items = [*items[:at], rng.choice(other[name]), *items[at + 1 :]]
            case 2:
                body = other
            case 3 if len(items) > 20:
                items = other[name]
            case _:
                items = items + other[name][-rng.randint(1, 3) :]
        yield body | {name: items}
