"""Lines up two requests' histories, and names the first edit to them."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

from warmroute.insights import wording
from warmroute.insights.causes import Cause, Finding
from warmroute.insights.dates import date_changed
from warmroute.insights.outline import Item, Outline

# Removing this many messages, or two from the start, is a way of making room.
_COMPACTED_ITEMS = 4
_RESULT_CHARS = 200


class Alignment:
    def __init__(self, before: Outline, after: Outline) -> None:
        self.before, self.after = before, after
        old, new = ([(i.role, i.text) for i in side.history] for side in (before, after))
        # How many leading items are the same, reasoning aside.
        self.same = same = next(
            (n for n, (a, b) in enumerate(zip(old, new, strict=False)) if a != b),
            min(len(old), len(new)),
        )
        # For each old item after the first edit that is still there, its new index.
        self.moved = dict(_matches(old, new, same))
        # The first edit replaced these old items with those new ones.
        old_end, new_end = next(iter(self.moved.items()), (len(old), len(new)))
        self.removed = before.history[same:old_end]
        self.inserted = after.history[same:new_end]
        self.end = self._end()

    @property
    def edited(self) -> bool:
        return self.same < len(self.before.history)

    @property
    def grown(self) -> bool:
        return self.end is not None and self.end < len(self.after.history)

    @property
    def kept(self) -> list[Item]:
        """The old items that survive after the first edit."""
        return [self.before.history[at] for at in self.moved]

    def _end(self) -> int | None:
        """Where the old history ends in the new one, or None if its last message is gone."""
        old, new = self.before.history, self.after.history
        last = len(old) - 1
        while last > 0 and last >= self.same and last not in self.moved and _reminds(old[last]):
            last -= 1
        if last < self.same:
            return last + 1
        if last in self.moved:
            return self.moved[last] + 1
        known = max(self.moved, default=self.same - 1)
        at = self.moved.get(known, known) + last - known
        # A new last message with no reply after it is another try, not an edit to the past.
        return at + 1 if at + 1 < len(new) and is_version(old[last], new[at]) else None

    def first_edit(self) -> Finding:
        """Call only if `edited`."""
        removed, inserted, old = self.removed, self.inserted, self.before.history
        where = self.before.where(old[self.same])
        if self._summarised():
            return Finding(Cause.COMPACTION, where, "messages were replaced by a summary")
        paired = bool(removed and inserted and removed[0].role == inserted[0].role)
        if paired and is_version(removed[0], inserted[0]) and len(removed) <= len(inserted):
            return _rewritten(removed[0], inserted[0], where)
        if removed and _reminds(removed[0]) and len(removed) < _COMPACTED_ITEMS:
            return Finding(Cause.REMINDER, where, "a reminder was removed or replaced")
        if inserted and not removed and _reminds(inserted[0]):
            return Finding(Cause.REMINDER, where, "a reminder was inserted")
        if self._compacted():
            detail = f"{len(removed)} messages were {'replaced' if inserted else 'dropped'}"
            return Finding(Cause.COMPACTION, where, detail)
        if paired:
            return _rewritten(removed[0], inserted[0], where)
        if removed and not inserted and all(item.role == "tool" for item in removed):
            return Finding(Cause.PRUNING, where, "a result was removed")
        change = "replaced" if removed and inserted else "removed" if removed else "inserted"
        return Finding(Cause.HISTORY_EDIT, where, f"a message was {change}")

    def _summarised(self) -> bool:
        if len(self.after.history) >= len(self.before.history) or not self.inserted:
            return False
        new = self.inserted[0]
        if self.removed and wording.resembles(self.removed[0].text, new.text):
            return False
        return new.role != "tool" and wording.is_summary(new.text, certainly=True)

    def _compacted(self) -> bool:
        removed, inserted = self.removed, self.inserted
        if len(removed) < 2 or size(inserted) >= size(removed):
            return False
        if any(wording.is_summary(item.text) for item in inserted[:2]):
            return True
        fewer = len(removed) - len(inserted)
        return fewer >= _COMPACTED_ITEMS or (fewer > 0 and self.same <= 1)


def _matches(
    old: Sequence[Hashable], new: Sequence[Hashable], start: int
) -> Iterator[tuple[int, int]]:
    """Pairs of equal items, in order and in linear time.

    After a difference it resumes at the nearest item that the old history has only once, since
    agents repeat themselves.
    """
    counts = Counter(old[start:])
    places = {new[at]: at for at in reversed(range(start, len(new))) if counts[new[at]] == 1}
    i = j = start
    while True:
        distance, found = len(old) + len(new), None
        for at in range(i, len(old)):
            if at - i >= distance:
                break
            if (place := places.get(old[at], -1)) >= j and max(at - i, place - j) < distance:
                distance, found = max(at - i, place - j), (at, place)
        if found is None:
            return
        a, b = found
        while a > i and b > j and old[a - 1] == new[b - 1]:
            a, b = a - 1, b - 1
        i, j = a, b
        while i < len(old) and j < len(new) and old[i] == new[j]:
            yield i, j
            i, j = i + 1, j + 1


def size(items: list[Item]) -> int:
    return sum([len(item.text) for item in items])


def is_version(old: Item, new: Item) -> bool:
    return old.role == new.role and (
        (bool(old.call_id) and old.call_id == new.call_id)
        or wording.is_placeholder(new.text)
        or wording.resembles(*(wording.without_reminders(item.text) for item in (old, new)))
    )


def _reminds(item: Item) -> bool:
    return item.role == "system" or (item.role == "user" and wording.is_reminder(item.text))


def _rewritten(old: Item, new: Item, where: str) -> Finding:
    if date_changed(old.text, new.text):
        return Finding(Cause.DATE, where, "a date or time changed")
    if old.role == "system" or (
        old.role != "assistant" and wording.reminder_changed(old.text, new.text)
    ):
        return Finding(Cause.REMINDER, where, "a reminder was inserted, removed or changed")
    gone, added = wording.changed_spans(old.text, new.text)
    marked = wording.is_placeholder(added) or wording.is_placeholder(new.text)
    if old.role == "tool":
        shortened = len(new.text) < 0.9 * len(old.text) or (marked and len(gone) > len(added))
        if shortened or not wording.resembles(old.text, new.text):
            return Finding(Cause.PRUNING, where, "a result was shortened or replaced")
    # Harnesses without tool calls send results as user messages.
    elif old.role == "user":
        halved = len(old.text) >= _RESULT_CHARS and 2 * len(new.text) < len(old.text)
        if (marked and len(gone) > len(added)) or (halved and new.text in old.text):
            return Finding(Cause.PRUNING, where, "a result was shortened or replaced")
    if old.role == "prompt":
        if 2 * len(added) < len(gone) and wording.is_summary(added):
            return Finding(Cause.COMPACTION, where, "text was replaced by a summary")
        return Finding(Cause.HISTORY_EDIT, where, "earlier text changed")
    return Finding(Cause.HISTORY_EDIT, where, f"an earlier {old.role} message changed")
