"""What two versions of a text have in common, and the phrases by which harnesses mark edits."""

import re
from itertools import pairwise

from warmroute.prompt.conversation import BILLING_HEADER

BILLING_LINE = re.compile(rf"^{BILLING_HEADER}:[^\n]*\n?", re.M)

_SAMPLE_CHARS = 4000
_OPENING_CHARS = 300
_REMINDER_CHARS = 2000

_TAG = re.compile(r"<((?:[\w-]{0,20}[_-])?(?:reminder|mode)s?|environment_details)>", re.I)
_REMINDS = re.compile(
    r"\breminder\b|\bmode(?: is(?: now)?|:) (?:plan|build|act|read)|\b(?:plan|planning|build|act"
    r"|ask|edit|auto|agent|code|read-only|architect|debug|review)[ _-]mode\b",
    re.I,
)
_PLACEHOLDER = re.compile(
    r"omitted|truncated|cleared|pruned|elided|removed|redacted|compacted|snipped|\.\.\.\]|…", re.I
)
_SUMMARY = re.compile(
    r"summar(?:y|i[sz]ed)|compact|continued from|hand-?off|checkpoint|recap|zusammenfassung"
    r"|résumé|resum(?:en|o)\b|riassunto|摘要|总结|要約|요약",
    re.I,
)
_OF_HISTORY = re.compile(
    r"conversation|context|session|history|so far|earlier|previous|prior|对话|会話|대화", re.I
)


def common_length(first: str, second: str) -> int:
    """By halving, so that the comparing is done in C."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if second.startswith(first[low:middle], low):
            low = middle
        else:
            high = middle - 1
    return low


def changed_spans(old: str, new: str) -> tuple[str, str]:
    """What is left of each without their common start and end."""
    start = common_length(old, new)
    end = common_length(old[start:][::-1], new[start:][::-1])
    return old[start : len(old) - end], new[start : len(new) - end]


def resembles(old: str, new: str) -> bool:
    """Whether one is plausibly an edit of the other."""
    shorter = min(len(old), len(new))
    if shorter and 2 * (len(old) - len(changed_spans(old, new)[0])) >= shorter:
        return True
    first, second = _word_pairs(old), _word_pairs(new)
    return 2 * len(first & second) > min(len(first), len(second))


def _word_pairs(text: str) -> set[tuple[str, str]]:
    return set(pairwise(text[:_SAMPLE_CHARS].split()))


def without_reminders(text: str) -> str:
    kept, at = [], 0
    while (tag := _TAG.search(text, at)) and (end := text.find(f"</{tag[1]}>", tag.end())) >= 0:
        kept.append(text[at : tag.start()].strip())
        at = end + len(tag[1]) + 3
    return "".join([*kept, text[at:].strip()])


def is_reminder(text: str) -> bool:
    if _TAG.search(text):
        return not without_reminders(text)
    return len(text) <= _REMINDER_CHARS and bool(_REMINDS.search(text[:_OPENING_CHARS]))


def reminder_changed(old: str, new: str) -> bool:
    if without_reminders(old) == without_reminders(new):
        return True
    # Whole lines, since "plan mode" and "build mode" differ in one word only.
    old_lines, new_lines = old.splitlines(), new.splitlines()
    kept = set(old_lines) & set(new_lines)
    lines = ["\n".join(x for x in side if x not in kept).strip() for side in (old_lines, new_lines)]
    return any(
        any(sides) and all(is_reminder(side) for side in sides if side)
        for sides in (lines, changed_spans(old, new))
    )


def is_placeholder(text: str) -> bool:
    return len(text) <= _OPENING_CHARS and bool(_PLACEHOLDER.search(text))


def is_summary(text: str, certainly: bool = False) -> bool:
    """A task can open with the word too, so `certainly` asks that it speak of the history."""
    opening = text[:_OPENING_CHARS]
    return bool(_SUMMARY.search(opening) and (not certainly or _OF_HISTORY.search(opening)))
