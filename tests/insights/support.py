"""An agent that talks to a running router, and reads back what the insights made of its turns."""

import asyncio
import json
from random import Random

from warmroute.api import Api
from warmroute_bench.harness.session import Message, new_session, tool_round
from warmroute_bench.traffic.words import filler
from warmroute_bench.worker import write_tokenizer

BLOCK = 64
CHAT_LIKE = [Api.CHAT, Api.MESSAGES, Api.RESPONSES]

# Like Qwen3's, it keeps reasoning only after the last user message, and opens a reply with a tag
# that the history lacks. It also puts the system prompt before the tools, and hoists later ones.
REWRITING_TEMPLATE = """
{%- for m in messages if m.role == 'system' %}{{ m.content }}
{% endfor %}{{ tools | tojson }}
{%- set ns = namespace(last=0) %}
{%- for m in messages %}
{%- if m.role == 'user' %}{% set ns.last = loop.index0 %}{% endif %}
{%- endfor %}
{%- for m in messages %}{% if m.role != 'system' %}<|im_start|>{{ m.role }}
{% if m.reasoning and loop.index0 > ns.last %}<think>{{ m.reasoning }}</think>{% endif %}
{{- m.content }}<|im_end|>{% endif %}{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
<think> well</think>{% endif %}
"""


def tokenizer_with(folder, template):
    config = write_tokenizer(folder) / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"chat_template": template}))
    return folder


async def admin(router, path):
    async with router.http.get(f"{router.admin_url}/api/{path}") as response:
        assert response.status == 200, await response.text()
        return await response.json()


async def recorded(router):
    """Waits until every answered request has its record."""
    async with asyncio.timeout(60):
        while True:
            overview = await admin(router, "insights")
            replica = overview["replica"]
            assert not replica["failed"]
            if replica["recorded"] + replica["dropped"] >= router.sent:
                return overview


async def send(router, body, api=Api.CHAT, headers=None):
    """The turn's record, with its conversation's summary under "conversation"."""
    result = await router.post(body, api.path, headers)
    assert result.status == 200, result.json
    router.sent = getattr(router, "sent", 0) + 1
    await recorded(router)
    (latest,) = (await admin(router, "conversations?limit=1"))["conversations"]
    conversation = await admin(router, f"conversations/{latest['id']}")
    return conversation.pop("history")[-1] | {"conversation": conversation, "result": result}


class Agent:
    def __init__(self, router, seed=0, api=Api.CHAT, headers=None, rounds=3):
        self.router, self.headers, self.rng = router, headers, Random(seed)
        self.session = new_session(self.rng, "sim", api, filler(Random("system"), 200))
        self.messages = self.session.messages
        self.messages.append(Message("user", filler(self.rng, 100)))
        self.work(rounds)

    def work(self, rounds=1):
        for _ in range(rounds):
            self.messages += tool_round(self.rng, 150)

    async def send(self, **fields):
        return await send(self.router, self.session.body() | fields, self.session.api, self.headers)

    async def step(self, **fields):
        self.work()
        return await self.send(**fields)
