"""What needs no vLLM. tests/vllm/test_render.py compares the tokens themselves."""

import copy

import pytest
from jinja2.exceptions import SecurityError

from tests.prompt.tiny import added, write_model
from tests.support.agent_requests import ASK, REQUESTS, say
from warmroute.api import Api
from warmroute.prompt.content_format import takes_parts
from warmroute.prompt.encoder import Encoder
from warmroute.prompt.errors import TokenizerError, Unsupported
from warmroute.prompt.keys import pack_tokens
from warmroute.prompt.sandbox import Sandbox

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def text_of(encoder, **fields):
    return encoder.render(Api.CHAT, {"messages": [ASK], **fields}).text


@pytest.mark.parametrize("api", Api)
def test_agent_requests_are_encoded_locally_and_left_unchanged(encoder, api):
    for body in REQUESTS[api].values():
        before = copy.deepcopy(body)
        assert encoder.encode(api, body).token_count > 0
        assert body == before


def test_the_three_conversation_apis_agree_on_a_plain_request(encoder):
    chat = encoder.encode(Api.CHAT, {"messages": [say("system", "Be brief."), ASK]})
    messages = encoder.encode(Api.MESSAGES, {"system": "Be brief.", "messages": [ASK]})
    responses = encoder.encode(Api.RESPONSES, {"instructions": "Be brief.", "input": [ASK]})
    assert chat.packed == messages.packed == responses.packed


def test_completions_add_special_tokens_by_default(encoder):
    bare = encoder.encode(Api.COMPLETIONS, {"prompt": "ab", "add_special_tokens": False})
    assert (
        encoder.encode(Api.COMPLETIONS, {"prompt": "ab"}).packed == pack_tokens([0]) + bare.packed
    )


@pytest.mark.parametrize(
    ("api", "body", "reason"),
    [
        (Api.CHAT, {"messages": [say("user", [IMAGE])]}, "image_url"),
        (Api.CHAT, {"messages": [ASK], "chat_template": "x"}, "chat_template"),
        (Api.CHAT, {"messages": [ASK], "chat_template_kwargs": {"tools": []}}, "tools"),
        (Api.CHAT, {"messages": [ASK], "truncate_prompt_tokens": 5}, "truncate"),
        (Api.CHAT, {"messages": []}, "no messages"),
        (Api.CHAT, {"messages": [3]}, "malformed"),
        (Api.CHAT, {"messages": [say("user", "\ud800")]}, "Unicode"),
        (Api.MESSAGES, {"messages": [say("user", [{"type": "image"}])]}, "image"),
        (Api.RESPONSES, {"input": "a", "previous_response_id": "r"}, "previous_response_id"),
        (Api.RESPONSES, {"input": "a", "truncation": "auto"}, "truncation"),
        (Api.COMPLETIONS, {"prompt": ["a", "b"]}, "several"),
        (Api.COMPLETIONS, {"prompt": [-1]}, "token id"),
    ],
)
def test_what_cannot_be_exact_is_refused_with_its_reason(encoder, api, body, reason):
    with pytest.raises(Unsupported, match=reason):
        encoder.encode(api, body)


def test_a_fingerprint_supplies_the_served_template_and_its_defaults(model):
    flags = {
        "chat_template": "{{ bos_token }}{{ style }} {{ reasoning_effort }}",
        "default_chat_template_kwargs": {"style": "terse"},
        "reasoning_effort_map": {"high": "max"},
    }
    encoder = Encoder.load(model, {"manifest": {"flags": flags}})
    assert text_of(encoder, reasoning_effort="high") == "<s>terse max"
    assert text_of(encoder, chat_template_kwargs={"style": "long"}) == "<s>long "


def test_a_renderer_written_in_code_is_left_to_workers(model):
    tag = "rf1:00:vllm-py/0.36.0;renderer=harmony;tokenizer=tokenizers/0.23.3"
    with pytest.raises(Unsupported, match="harmony"):
        text_of(Encoder.load(model, {"render_fingerprint": tag}))


def test_named_templates_are_chosen_by_the_presence_of_tools(tmp_path):
    named = [{"name": name, "template": name} for name in ("default", "tool_use")]
    encoder = Encoder.load(write_model(tmp_path, chat_template=named))
    assert text_of(encoder) == "default"
    assert text_of(encoder, tools=[{"function": {"name": "f"}}]) == "tool_use"


def test_a_template_file_wins_and_may_have_a_bom_and_crlf(model, tmp_path):
    source = b"\xef\xbb\xbfa\r\n{% generation %}b{% endgeneration %}"
    (tmp_path / "chat_template.jinja").write_bytes(source)
    assert text_of(Encoder.load(model)) == "a\nb"


def test_tokens_added_only_in_the_configuration_count(tmp_path):
    encoder = Encoder.load(write_model(tmp_path, added_tokens_decoder={"267": added("<think>")}))
    assert encoder.encode(Api.COMPLETIONS, {"prompt": "<think>"}).packed == pack_tokens([0, 267])


def test_load_errors_name_the_cause(tmp_path):
    with pytest.raises(TokenizerError, match="not a folder on this machine"):
        Encoder.load(str(tmp_path / "missing"))
    with pytest.raises(TokenizerError, match=r"tokenizer\.json"):
        Encoder.load(str(tmp_path))


@pytest.mark.parametrize(
    "expression",
    ["m.__class__.x", "m.clear()", "m.list.append(1)", "'a'.__len__()", "namespace().__class__.x"],
)
def test_the_sandbox_keeps_templates_from_internals_and_from_changing_requests(expression):
    with pytest.raises(SecurityError):
        Sandbox().from_string("{{ " + expression + " }}").render(m={"list": []})


@pytest.mark.parametrize(
    ("inner", "expected"),
    [
        ("{{ m.content }}", False),
        ("{% for call in m.tool_calls %}{% endfor %}", False),
        ("{% for part in m['content'] | list %}{% endfor %}", True),
        ("{% set content = m.content %}{% for part in content %}{% endfor %}", True),
        ("{{ show(m.content) }}", True),
        ("{{ show(m.tool_calls) }}", False),
    ],
)
def test_content_format_detection(inner, expected):
    source = (
        "{% macro show(content) %}{% for part in content %}{% endfor %}{% endmacro %}"
        "{% set ns = namespace(rest=messages[1:]) %}{% for m in ns.rest %}" + inner + "{% endfor %}"
    )
    assert takes_parts(Sandbox().parse(source)) is expected
