"""A turn that starts from the last one's memo must render exactly as Jinja does from nothing."""

import json
from random import Random

import pytest
from jinja2.ext import loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tests.support.growth import turns_of
from warmroute.api import Api
from warmroute.prompt.conversation import Conversation
from warmroute.prompt.errors import Unsupported
from warmroute.prompt.memo import Memo, same
from warmroute.prompt.renderer import Renderer
from warmroute.prompt.resume import FILTERS
from warmroute.prompt.template import ChatTemplate

LAST_USER = (
    "{% set ns = namespace(last=-1) %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% set ns.last = loop.index0 %}{% endif %}{% endfor %}"
)


def loop(body, before="", after=""):
    return before + "{% for m in messages %}{{ m.content|seen }}" + body + ";{% endfor %}" + after


# These skip old messages.
RESUMED = {
    "plain": loop("{{ m.role }}{{ loop.index }}{{ loop.first }}"),
    "last": loop("{% if loop.last %}!{% endif %}"),
    "neighbours": loop(
        "{{ loop.previtem.role if loop.previtem }}{{ loop.nextitem.role if not loop.last }}"
    ),
    "subscripts": loop(
        "{{ messages[0].role }}{% if not loop.last %}{{ messages[loop.index].role }}{% endif %}"
    ),
    "past the end": loop("{{ messages[loop.index0 + 2] is defined }}"),
    "length": loop("{{ loop.index0 == messages|length - 1 }}{{ messages|count > loop.index + 1 }}"),
    "top-level bound": loop("{{ loop.index0 < n }}", "{% set n = messages|length - 3 %}"),
    "last user": loop("{{ loop.index0 > ns.last }}", LAST_USER),
    "no length": loop("{{ tools and tools|length > 0 }}{{ nothing and 1 < nothing.n - 1 }}"),
    "run of a role": loop(
        "{% for j in range(loop.index0, messages|length) %}"
        "{% if messages[j].role != m.role %}{% break %}{% endif %}{{ j }}{% endfor %}"
    ),
    "counter": loop(
        "{% if m.role == 'user' %}{% set c.n = c.n + 1 %}{% continue %}{% endif %}{{ c.n }}",
        "{% set c = namespace(n=0) %}",
        "{{ c.n }}",
    ),
    "macro": loop(
        "{{ show(loop.index0) }}",
        "{% set c = namespace(odd=false) %}{% macro show(i) %}{% set c.odd = not c.odd %}"
        "{{ messages[i].role }}{{ c.odd }}{{ mood }}{% endmacro %}",
    ),
    "inner loop": loop("{% for c in m.role[:loop.index] %}{{ loop.revindex }}{% endfor %}"),
    "in a branch": "{% if tools %}{{ tools|length }}{% set messages = messages[1:] %}{% endif %}"
    + "{% if mood == 0 %}{% elif true %}" + loop("") + "{% endif %}",
}  # fmt: skip
# What these print for an old message can change with any new one.
REPEATED = {
    "revindex": loop("{{ loop.revindex }}"),
    "cycle": loop("{{ loop.cycle('a', 'b') }}{{ loop.changed(m.role) }}"),
    "printed length": loop("{{ messages|length }}"),
    "from the end": loop("{{ messages[-1].role }}{{ messages[loop.index0 - 2] is defined }}"),
    "slice": loop("{{ messages[loop.index0:]|map(attribute='role')|join }}"),
    "printed bound": loop("{{ ns.last }}", LAST_USER),
    "alias": loop("{% set a = ns %}{% set a.last = a.last + 1 %}{{ 9 > ns.last }}", LAST_USER),
    "gathered": loop(
        "{% set g.all = g.all + [m.role] %}", "{% set g = namespace(all=[]) %}", "{{ g.all }}"
    ),
    "inner namespace": loop(
        "{% if loop.first %}{% set g.box = namespace(n=0) %}{% endif %}"
        "{% set box = g.box %}{% set box.n = box.n + 1 %}{{ box.n }}",
        "{% set g = namespace() %}",
    ),
    "joiner": loop("{{ comma() }}", "{% set comma = joiner() %}", "{{ comma() }}"),
    "whole range": loop("{% for j in range(messages|length) %}{{ j }}{% endfor %}"),
    "range's length": loop(
        "{% for j in range(messages|length) %}{{ loop.length }}{% break %}{% endfor %}"
    ),
    "macro over all": loop(
        "{{ count() }}", "{% macro count() %}{% for x in messages %}.{% endfor %}{% endmacro %}"
    ),
    "chosen macro": loop(
        "{{ f() }}",
        "{% macro a() %}a{% endmacro %}{% macro b() %}b{% endmacro %}"
        "{% set f = a if messages|length is odd else b %}",
    ),
    "redefined macro": loop(
        "{{ f() }}",
        "{% if messages|length is odd %}{% macro f() %}a{% endmacro %}"
        "{% else %}{% macro f() %}b{% endmacro %}{% endif %}",
    ),
    "break": loop("{% if loop.index0 >= ns.last %}{% break %}{% endif %}", LAST_USER),
    "filtered": "{% for m in messages if m.role != 'tool' %}{{ loop.last }}{% else %}-{% endfor %}",
    "captured": "{% set all %}" + loop("") + "{% endset %}{{ all|reverse }}",
    "set later": loop("{{ mood }}", after="{% set mood = 5 %}{{ mood }}"),
}
ALL = RESUMED | REPEATED


def reference(source):
    jinja = ImmutableSandboxedEnvironment(extensions=[loopcontrols])
    return jinja.from_string(source.replace("|seen", ""))


def message(rng):
    return {"role": rng.choice(["user", "assistant", "tool"]), "content": f"語{rng.random()}"}


@pytest.mark.parametrize("name", ALL)
def test_any_change_between_turns_renders_as_from_nothing(name):
    expected, rng = reference(ALL[name]), Random(name)
    template, memo = ChatTemplate(ALL[name].replace("|seen", ""), "string"), Memo()
    messages, tools, mood = [message(rng)], None, 1
    for _ in range(300):
        match rng.randrange(12):
            case 0:
                messages = messages[: rng.randint(1, len(messages))]
            case 1:
                at = rng.randrange(len(messages))
                messages = [*messages[:at], message(rng), *messages[at + 1 :]]
            case 2:
                tools = rng.choice([None, [{"a": 1}], [{"a": 1}, {"b": 2}]])
            case 3:
                mood = rng.choice([0, 1, True, 1.0, "1"])
            case _:
                messages = messages + [message(rng) for _ in range(rng.randrange(3))]
        data, _ = template.render(Conversation(messages, tools), {"mood": mood}, memo)
        assert data.decode() == expected.render(messages=messages, tools=tools, mood=mood)


@pytest.mark.parametrize("name", RESUMED)
def test_a_later_turn_runs_only_the_last_rounds(name, monkeypatch):
    seen, rng, memo = [], Random(0), Memo()
    note = lambda text: seen.append(text) or text  # noqa: E731
    monkeypatch.setattr("warmroute.prompt.resume.FILTERS", FILTERS | {"seen": note})
    template = ChatTemplate(RESUMED[name], "string")
    messages = [message(rng) for _ in range(200)]
    template.render(Conversation(messages[:198]), {}, memo)
    assert len(seen) == 198
    template.render(Conversation(messages), {}, memo)
    assert 2 <= len(seen) - 198 < 20


def test_the_clock_is_read_again():
    template, memo = ChatTemplate(loop("{{ strftime_now('%s.%f') }}").replace("|seen", "")), Memo()
    conversation = Conversation([message(Random(0))] * 3)
    first, second = (template.render(conversation, {}, memo)[0].split(b";") for _ in range(2))
    assert first[0] != second[0]


@pytest.mark.parametrize("api", [Api.CHAT, Api.MESSAGES, Api.RESPONSES])
@pytest.mark.parametrize("reads", ["{{ m.content[0] is defined }}", "{{ m.role == 'developer' }}"])
def test_each_api_converts_a_later_turn_as_from_nothing(api, reads):
    source = "{{ tools|tojson }}{% for m in messages %}{{ m|tojson }}" + reads + "{% endfor %}"
    renderer, memo, rendered = Renderer({"default": source}, {}, {}), Memo(), 0

    def render(body, memo):
        try:
            return renderer.render(renderer.convert(api, body, memo), memo=memo)
        except Unsupported as error:
            return str(error)

    for body in turns_of(api, seed=1, count=400):
        sent = json.dumps(body)
        result = render(body, memo)
        assert result == render(json.loads(sent), None)
        assert json.dumps(body) == sent
        rendered += not isinstance(result, str)
    assert rendered > 300


def test_sameness_is_what_a_template_could_tell():
    assert same({"a": [1, "x", None]}, {"a": [1, "x", None]})
    for first, second in [(1, True), (1, 1.0), (0.0, -0.0), ({"a": 1, "b": 2}, {"b": 2, "a": 1})]:
        assert first == second and not same([first], [second])
