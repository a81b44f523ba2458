"""Names the changes to what precedes the history: effort, tools and system prompt."""

import re
from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple

from warmroute.api import Body
from warmroute.insights import wording
from warmroute.insights.causes import Cause, Finding
from warmroute.insights.dates import date_changed
from warmroute.insights.outline import SYSTEM_FIELDS, Outline
from warmroute.prompt.text import turns

_EFFORT_FIELDS = ("reasoning_effort", "reasoning", "thinking", "output_config")
_ARGUMENTS = "chat_template_kwargs"
_ABOUT_EFFORT = re.compile("think|reason|effort", re.I)
_BILLING = "the billing line changed; CLAUDE_CODE_ATTRIBUTION_HEADER=0 turns it off"


class Suspect(NamedTuple):
    finding: Finding
    # The earlier request with this change alone.
    body: Body
    # Whether most templates show it. This decides where the template is not at hand.
    likely: bool = True


def head_suspects(before: Outline, after: Outline) -> Iterator[Suspect]:
    def taking(*names: str) -> Body:
        kept = {name: value for name, value in before.body.items() if name not in names}
        return kept | {name: after.body[name] for name in names if name in after.body}

    if finding := _settings(before.body, after.body):
        yield Suspect(finding, taking(*_EFFORT_FIELDS, _ARGUMENTS))
    if before.tools != after.tools:
        yield Suspect(_tools(before, after), taking("tools", "tool_choice"))
    elif any(before.body.get(name) != after.body.get(name) for name in ("tools", "tool_choice")):
        finding = Finding(Cause.TOOLS, "tools", "tool_choice or a tool's options changed the list")
        yield Suspect(finding, taking("tools", "tool_choice"), likely=False)
    if before.system_text != after.system_text:
        messages = turns(after.body)[: after.start(0)] + turns(before.body)[before.start(0) :]
        finding = _system(before, after)
        body = taking(*SYSTEM_FIELDS) | {before.list_name: messages}
        yield Suspect(finding, body, likely=finding.detail != _BILLING)


def _settings(old: Body, new: Body) -> Finding | None:
    for name in _EFFORT_FIELDS:
        if old.get(name) != new.get(name):
            return Finding(Cause.EFFORT, name, "the reasoning effort or thinking switch changed")
    first, second = old.get(_ARGUMENTS) or {}, new.get(_ARGUMENTS) or {}
    changed = [name for name in first | second if first.get(name) != second.get(name)]
    if any(map(_ABOUT_EFFORT.search, changed)):
        return Finding(Cause.EFFORT, _ARGUMENTS, "the reasoning effort or thinking switch changed")
    if any(date_changed(str(first.get(name)), str(second.get(name))) for name in changed):
        return Finding(Cause.DATE, _ARGUMENTS, "a date or time changed")
    if changed:
        return Finding(Cause.SYSTEM_PROMPT, _ARGUMENTS, "a template argument changed")
    return None


def _tools(before: Outline, after: Outline) -> Finding:
    pairs = enumerate(zip_longest(before.tools, after.tools))
    at, (old, new) = next((at, pair) for at, pair in pairs if pair[0] != pair[1])
    where = f"tools[{at}]"
    if old and (not new or old.name not in {tool.name for tool in after.tools}):
        return Finding(Cause.TOOLS, where, f"tool removed: {old.name}")
    if not old or new.name not in {tool.name for tool in before.tools}:
        return Finding(Cause.TOOLS, where, f"tool added: {new.name}")
    if old.name != new.name:
        return Finding(Cause.TOOLS, where, f"tools reordered: {new.name} now precedes {old.name}")
    if date_changed(old.definition, new.definition):
        return Finding(Cause.DATE, where, f"a date or time changed in tool {old.name}")
    return Finding(Cause.TOOLS, where, f"tool changed: {old.name}")


def _system(before: Outline, after: Outline) -> Finding:
    pairs = zip_longest(before.system, after.system)
    item = next(a or b for a, b in pairs if not (a and b and a.text == b.text))
    where = before.where(item)
    old, new = (wording.BILLING_LINE.sub("", side.system_text) for side in (before, after))
    if old == new:
        return Finding(Cause.SYSTEM_PROMPT, where, _BILLING)
    if date_changed(old, new):
        return Finding(Cause.DATE, where, "a date or time changed")
    if wording.resembles(old, new) and wording.reminder_changed(old, new):
        return Finding(Cause.REMINDER, where, "a reminder in the system prompt changed")
    return Finding(Cause.SYSTEM_PROMPT, where, "the system prompt changed")
