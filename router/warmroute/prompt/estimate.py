"""Stand-in tokens, for when neither the router nor a worker can tokenize a request.

Each is four bytes of the request's own text, which is near the size of a real token. They grow at
the end as a conversation does, so a modelled cache still finds the shared prefix.
"""

from warmroute.api import Body
from warmroute.prompt.keys import TOKEN_BYTES
from warmroute.prompt.prompt import WholePrompt
from warmroute.prompt.text import as_bytes, texts, turns


def estimate(body: Body) -> WholePrompt:
    head = [body.get(name) for name in ("system", "instructions", "tools", "prompt")]
    data = as_bytes(texts([head, turns(body)]))
    return WholePrompt(data[: len(data) - len(data) % TOKEN_BYTES], exact=False)
