"""What tells conversations apart when they share a system prompt and send no session id."""

from xxhash import xxh3_64_intdigest

from warmroute.api import Api, Body
from warmroute.prompt.text import as_bytes, texts, turns


def opening(api: Api, body: Body) -> int:
    """A hash of the first message that is not an instruction, or 0 if there is none."""
    if api is Api.COMPLETIONS:
        return 0
    for message in turns(body):
        if not isinstance(message, dict) or message.get("role") in ("system", "developer"):
            continue
        if content := texts(message.get("content")):
            return xxh3_64_intdigest(as_bytes(content))
    return 0
