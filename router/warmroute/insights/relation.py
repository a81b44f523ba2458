"""Whether a request that does not extend an earlier one still continues it.

Only a continuation can break. Forks, sub-agents and side requests leave the earlier line behind.
"""

from warmroute.insights import wording
from warmroute.insights.causes import Cause
from warmroute.insights.dates import date_changed
from warmroute.insights.history import Alignment, is_version, size
from warmroute.insights.identity import Identity
from warmroute.insights.outline import Outline

# Less than this, such as "Done.", turns up in unrelated conversations.
_TELLING_CHARS = 40


def carried(aligned: Alignment) -> int:
    """How much of the earlier history is still there, in characters."""
    return size(aligned.before.history[: aligned.same]) + size(aligned.kept)


def shares_a_past(aligned: Alignment) -> bool:
    return any(item.role == "assistant" for item in aligned.before.history[: aligned.same])


def continues(aligned: Alignment, identity: Identity) -> bool:
    """Both requests have this identity. A name in it lowers the evidence that is needed."""
    before, after, named = aligned.before, aligned.after, bool(identity.name)
    if not before.history:
        return False
    if before.history[0].role == "prompt":
        return _continues_text(
            before.history[0].text, after.history[0].text if after.history else ""
        )
    if aligned.end is None:
        return _is_compaction(aligned, named)
    answered = any(item.role == "assistant" for item in after.history)
    if not answered:
        # Two first turns. With other instructions, they are two conversations on one subject.
        old, new = (wording.BILLING_LINE.sub("", side.system_text) for side in (before, after))
        alike = old == new or date_changed(old, new) or (named and wording.resembles(old, new))
        return alike and (not aligned.edited or _date_or_reminder(aligned))
    if before.tools and not after.tools and not same_instructions(aligned):
        # A title or summary of the history, asked for under instructions of its own.
        return False
    if not aligned.edited or identity.exclusive:
        return True
    removed, inserted = aligned.removed, aligned.inserted
    if removed and inserted and is_version(removed[0], inserted[0]):
        return True
    if not (aligned.same or same_instructions(aligned)):
        return False
    most_is_there = 2 * carried(aligned) >= size(before.history)
    return most_is_there or _keeps_a_reply(aligned) or (named and aligned.grown)


def opens_with_summary(request: Outline) -> bool:
    return any(wording.is_summary(item.text, certainly=True) for item in request.history[:2])


def could_be_summarised(aligned: Alignment) -> bool:
    before, after = aligned.before, aligned.after
    same_head = before.system_text == after.system_text and before.tools == after.tools
    return same_head and aligned.edited and aligned.first_edit().cause is Cause.COMPACTION


def _date_or_reminder(aligned: Alignment) -> bool:
    return aligned.first_edit().cause in (Cause.DATE, Cause.REMINDER)


def _keeps_a_reply(aligned: Alignment) -> bool:
    return size([item for item in aligned.kept if item.role == "assistant"]) >= _TELLING_CHARS


def same_instructions(aligned: Alignment) -> bool:
    old, new = aligned.before.system_text, aligned.after.system_text
    return old == new or wording.resembles(old, new)


def _is_compaction(aligned: Alignment, named: bool) -> bool:
    if not aligned.inserted or aligned.first_edit().cause is not Cause.COMPACTION:
        return False
    if not same_instructions(aligned):
        return False
    summarised = any(wording.is_summary(item.text, not named) for item in aligned.inserted[:2])
    if not named:
        return summarised and (aligned.same > 0 or _keeps_a_reply(aligned))
    afresh = aligned.same == 0 and aligned.before.tools == aligned.after.tools
    return summarised or (afresh and any(i.role == "assistant" for i in aligned.after.history))


def _continues_text(old: str, new: str) -> bool:
    """A completions prompt has no messages, so its last quarter stands for its last one."""
    if new.startswith(old):
        return True
    at = new.rfind(ending := old[-max(min(len(old) // 4, 2000), _TELLING_CHARS) :])
    grown = at + len(ending) < len(new)
    return at >= 0 and (date_changed(old, new) or (grown and wording.resembles(old, new)))
