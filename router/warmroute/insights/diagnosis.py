"""Why a prompt's tokens differ from those of the turn before.

Two requests can differ in many ways, some of which no token shows. So each difference is applied
to the earlier request alone and rendered. The cause is the one that changes the text where it
really first changed. If appending the new messages does that already, it is the template.
"""

from contextlib import suppress
from dataclasses import replace

from warmroute.api import Api, Body
from warmroute.insights.causes import NO_BREAK, Cause, Finding
from warmroute.insights.head import Suspect, head_suspects
from warmroute.insights.history import Alignment
from warmroute.insights.outline import Item, Outline, same_json
from warmroute.insights.wording import common_length
from warmroute.prompt.encoder import MALFORMED, Encoder
from warmroute.prompt.errors import Unsupported
from warmroute.prompt.memo import Memo
from warmroute.prompt.text import turns

# The most that a generation prompt is taken to have. The next turn may spell it otherwise.
ENDING_TOKENS = 32
_SNIPPET_CHARS = 48
_MARKUP_CHARS = 1000


def diagnose(aligned: Alignment, lost: int, encoder: Encoder | None) -> Finding:
    """`lost` counts the earlier prompt's tokens from the first changed one on."""
    if not lost:
        return NO_BREAK
    if encoder:
        with suppress(Unsupported, *MALFORMED):
            return _by_rendering(aligned, lost, encoder)
    return _by_order(aligned, lost)


def _by_rendering(aligned: Alignment, lost: int, encoder: Encoder) -> Finding:
    before, after = aligned.before, aligned.after
    old = encoder.render(before.api, before.body, memo := Memo()).text

    def agreement(api: Api, body: Body) -> int:
        """Only what differs from the earlier request is rendered again."""
        return common_length(old, encoder.render(api, body, Memo(dict(memo.notes))).text)

    at = agreement(after.api, after.body)
    if len(old) - at < _MARKUP_CHARS or lost <= ENDING_TOKENS:
        old = _without_generation_prompt(old, before, encoder)
        at = min(at, len(old))
    if at == len(old):
        if lost <= ENDING_TOKENS:
            return NO_BREAK
        # Rendered now, the two agree. So the earlier one came out differently at its own time.
        if any("strftime_now" in t.source for t in encoder.renderer.templates.values()):
            return Finding(Cause.DATE, "", "the chat template prints the date, which changed")
        return Finding(Cause.TEMPLATE, "", "the same messages were rendered differently")
    if before.api is not after.api:
        return _by_order(aligned, lost)

    def reproduces(body: Body) -> bool:
        with suppress(Unsupported):
            return same_json(body, after.body) or agreement(before.api, body) <= at
        return False

    item = _item_at(before, old, at)
    if aligned.grown and before.api is not Api.COMPLETIONS:
        added = turns(after.body)[after.history[(aligned.end or 0) - 1].at + 1 :]
        if reproduces(before.body | {before.list_name: turns(before.body) + added}):
            return _template(aligned, item)
    for suspect in (*head_suspects(before, after), *_reasoning_suspects(aligned, item)):
        if reproduces(suspect.body):
            return suspect.finding
    if _rewound(aligned):
        return NO_BREAK
    if aligned.edited:
        return aligned.first_edit()
    where = before.where(item) if item else ""
    return Finding(Cause.HISTORY_EDIT, where, "a message's spacing, name or ids changed")


def _by_order(aligned: Alignment, lost: int) -> Finding:
    """Without the template, changes count in the order that most templates print them in."""
    suspects = [*head_suspects(aligned.before, aligned.after), *_reasoning_suspects(aligned, None)]
    if lost <= ENDING_TOKENS and not aligned.edited:
        return NO_BREAK
    if likely := next((suspect for suspect in suspects if suspect.likely), None):
        return likely.finding
    if _rewound(aligned):
        return NO_BREAK
    if aligned.edited:
        return aligned.first_edit()
    return suspects[0].finding if suspects else _template(aligned, None)


def _rewound(aligned: Alignment) -> bool:
    """A request that only stops earlier finds all of its prompt cached."""
    return aligned.edited and aligned.same == len(aligned.after.history)


def _without_generation_prompt(whole: str, request: Outline, encoder: Encoder) -> str:
    if request.api is Api.COMPLETIONS or encoder.code_renderer:
        return whole
    conversation = encoder.renderer.convert(request.api, request.body)
    bare = encoder.renderer.render(replace(conversation, add_generation_prompt=False)).text
    return whole[: common_length(whole, bare)]


def _item_at(request: Outline, text: str, at: int) -> Item | None:
    """The first item that ends after this place in the rendered text."""
    cursor, reach = 0, len(text)
    for item in (*request.system, *request.history):
        for piece in filter(None, (item.reasoning, item.text)):
            # Past the head, each piece lies soon after the last. One that is hidden costs little.
            reach += 2 * len(piece) + _MARKUP_CHARS
            if (found := text.find(piece[:_SNIPPET_CHARS], cursor, reach)) >= 0:
                if item.role == "assistant":
                    reach = found + 2 * len(piece) + _MARKUP_CHARS
                whole = text.startswith(piece, found)
                cursor = found + (len(piece) if whole else min(len(piece), _SNIPPET_CHARS))
                if cursor > at:
                    return item
    return None


def _reasoning_suspects(aligned: Alignment, near: Item | None) -> list[Suspect]:
    before, after, same = aligned.before, aligned.after, aligned.same
    pairs = zip(before.history[:same], after.history, strict=False)
    if not (changed := [(old, new) for old, new in pairs if old.reasoning != new.reasoning]):
        return []
    # Templates may hide the older reasoning, so the first change is not always the visible one.
    old, new = next((pair for pair in changed if pair[0] is near), changed[0])
    if new.reasoning:
        finding = Finding(Cause.HISTORY_EDIT, before.where(old), "earlier reasoning changed")
    else:
        finding = Finding(Cause.REASONING_DROPPED, before.where(old), "reasoning was left out")
    taken = turns(after.body)[after.start(0) : after.history[same - 1].at + 1]
    messages = turns(before.body)
    messages = messages[: before.start(0)] + taken + messages[before.history[same - 1].at + 1 :]
    return [Suspect(finding, before.body | {before.list_name: messages})]


def _template(aligned: Alignment, item: Item | None) -> Finding:
    before, after = aligned.before, aligned.after
    late = next((i for i in after.history[aligned.end or 0 :] if i.role == "system"), None)
    if item and item.reasoning:
        return Finding(Cause.TEMPLATE, before.where(item), "the template removed earlier reasoning")
    if late:
        return Finding(Cause.TEMPLATE, after.where(late), "a system message was moved to the top")
    where = before.where(item) if item else ""
    return Finding(Cause.TEMPLATE, where, "the template rewrote an earlier message")
