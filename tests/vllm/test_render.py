"""The local encoder gives the token ids of vLLM's own render endpoints."""

import copy
import json
from contextlib import suppress
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest

from tests.support.agent_requests import REQUESTS
from tests.support.growth import turns_of
from tests.support.vllm import MODEL, SERVED, render_server, template_path
from warmroute.api import Api
from warmroute.prompt.encoder import Encoder
from warmroute.prompt.errors import Unsupported
from warmroute.prompt.keys import pack_tokens
from warmroute.prompt.memo import Memo
from warmroute.prompt.remote import PROBES

# Prints all that it is given, so it shows differences that a real template would hide.
ECHO = (
    "{{ messages | tojson }}<|im_end|>{{ tools | tojson }}{{ add_generation_prompt }}"
    "{{ reasoning_effort }} {{ enable_thinking }} {{ house_style }} {{ bos_token }}"
    "{{ messages[-1].content }}"
)
SYSTEM_FIRST = (
    "{% for m in messages[1:] if m.role == 'system' and not add_generation_prompt %}"
    "{{ raise_exception('system goes first') }}{% endfor %}{# 'developer' #}"
)
FLAGS = [
    "--chat-template-content-format=openai",
    "--exclude-tools-when-tool-choice-none",
    '--default-chat-template-kwargs={"enable_thinking": true, "house_style": "terse"}',
    '--reasoning-effort-map={"high": "max"}',
]
OWN_FLAGS = {
    "own": [],
    "echo": [f"--chat-template={ECHO}"],
    "echo with flags": [f"--chat-template={SYSTEM_FIRST}{ECHO}", *FLAGS],
}


def fetch(url, body=None):
    data = None if body is None else json.dumps(body).encode()
    with urlopen(Request(url, data, {"content-type": "application/json"}), timeout=120) as reply:
        return json.load(reply)


@pytest.mark.parametrize("name", [*OWN_FLAGS, "qwen3", "qwen3coder", "glm4", "glm5", "llama3.2"])
def test_local_tokens_equal_the_render_endpoints(name):
    flags = OWN_FLAGS[name] if name in OWN_FLAGS else [f"--chat-template={template_path(name)}"]
    cases = [(api, case, body) for api in Api for case, body in REQUESTS[api].items()]
    cases += [(api, "probe", body) for api, body in PROBES.items()]
    rejected, different = {}, []
    with render_server(*flags) as server:
        encoder = Encoder.load(MODEL, fetch(f"{server.url}/inference/v1/render_fingerprint"))
        for api, case, body in cases:
            try:
                reply = fetch(f"{server.url}{api.path}/render", {"model": SERVED, **body})
            except HTTPError as error:
                rejected[f"{api}: {case}"] = error.read()[:300]
                continue
            expected = pack_tokens((reply[0] if api is Api.COMPLETIONS else reply)["token_ids"])
            before = copy.deepcopy(body)
            # The second call finds the first one's segments in the cache.
            if [encoder.encode(api, body).packed for _ in range(2)] != [expected] * 2:
                different.append(f"{api}: {case}")
            assert body == before

        compared = 0
        for api in (Api.CHAT, Api.MESSAGES, Api.RESPONSES):
            memo = Memo()
            for turn, body in enumerate(turns_of(api, seed=2, count=40)):
                # Random histories are not always valid, and a few redefine a tool.
                with suppress(HTTPError, Unsupported):
                    reply = fetch(f"{server.url}{api.path}/render", {"model": SERVED, **body})
                    if encoder.encode(api, body, memo).packed != pack_tokens(reply["token_ids"]):
                        different.append(f"{api}: turn {turn}")
                    compared += 1
        assert compared > 40

    assert different == []
    # Llama's template refuses parallel tool calls, which each of three APIs tries once.
    assert len(rejected) <= 3, rejected
