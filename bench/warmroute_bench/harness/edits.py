"""The edits that harnesses make between two turns, each under the name of its cause.

An edit runs up to its `yield` before one turn is sent, and the rest before the next.
"""

from collections.abc import Callable, Iterator
from datetime import timedelta
from random import Random

from warmroute_bench.harness.session import SCHEMA, Message, Session
from warmroute_bench.traffic.dialects import Tool
from warmroute_bench.traffic.words import filler

ADAPTER = "tuned"

Edit = Callable[[Random, Session], Iterator[None]]

_REMINDERS = (
    "<system-reminder>Plan mode is active. Do not edit any file.</system-reminder>",
    "<system_reminder>\nYour todo list is empty.\n</system_reminder>",
    "Reminder: you are in read-only mode.",
    "[Build mode is on: you may now change files.]",
)
_PLACEHOLDERS = (
    "[Old tool result content cleared]",
    "Old environment output: (40 lines omitted)",
    "<output pruned to save space>",
)
_SUMMARIES = (
    "This session continues an earlier conversation, which is summarized below.\n",
    "Summary of the work so far:\n",
    "[Context was compacted]\n",
)


def date(rng: Random, session: Session) -> Iterator[None]:
    yield
    session.now += timedelta(days=rng.choice((1, 1, 3, 40)), minutes=rng.randrange(1, 600))


def system_prompt(rng: Random, session: Session) -> Iterator[None]:
    yield
    if rng.random() < 0.5:
        session.system = _reworded(rng, session.system)
    else:
        session.system += f"\ngit status: {rng.randrange(2, 90)} files changed in {filler(rng, 1)}"


def tools(rng: Random, session: Session) -> Iterator[None]:
    yield
    listed = session.tools
    first, second = rng.sample(range(len(listed)), 2)
    match rng.randrange(4):
        case 0:
            name = f"mcp_{filler(rng, 2).replace(' ', '_')}"
            listed.insert(rng.randrange(len(listed) + 1), Tool(name, filler(rng, 30), SCHEMA))
        case 1 if len(listed) > 2:
            del listed[first]
        case 2:
            listed[first] = listed[first]._replace(description=filler(rng, 30))
        case _:
            listed[first], listed[second] = listed[second], listed[first]


def effort(_: Random, session: Session) -> Iterator[None]:
    yield
    session.thinking = not session.thinking


def reminder(rng: Random, session: Session) -> Iterator[None]:
    messages, text = session.messages, rng.choice(_REMINDERS)
    last, count = messages[-1], len(messages)
    match rng.randrange(4):
        case 0:  # On the newest message, for one turn.
            plain, last.text = last.text, f"{last.text}\n\n{text}"
            yield
            last.text = plain
        case 1:  # As a message of its own, for one turn.
            messages.append(Message("user", text))
            yield
            del messages[count]
        case 2:
            yield
            message = rng.choice([m for m in messages[:count] if m.role == "user"])
            message.text = f"{text}\n{message.text}"
        case _:
            yield
            replies = [at for at in range(count) if messages[at].role == "assistant"]
            messages.insert(rng.choice(replies), Message("user", text))


def pruning(rng: Random, session: Session) -> Iterator[None]:
    replied = next(at for at, m in enumerate(session.messages) if m.role == "assistant")
    results = [m for m in session.messages[replied:] if m.role != "assistant" and len(m.text) > 80]
    yield
    for result in rng.sample(results, min(len(results), rng.choice((1, 1, 3)))):
        shortened = f"{result.text[: len(result.text) // 4]}\n[truncated]"
        result.text = rng.choice((*_PLACEHOLDERS, shortened))


def compaction(rng: Random, session: Session) -> Iterator[None]:
    """Keeps the newest one or two rounds, or none, and perhaps the task."""
    yield
    messages = session.messages
    replies = [at for at, message in enumerate(messages) if message.role == "assistant"]
    task = messages[: replies[0]] if rng.random() < 0.5 else []
    kept = messages[rng.choice((len(messages), replies[-2], replies[-3])) :]
    messages[:] = [*task, Message("user", rng.choice(_SUMMARIES) + filler(rng, 20)), *kept]


def reasoning_dropped(rng: Random, session: Session) -> Iterator[None]:
    thinkers = [message for message in session.messages if message.reasoning]
    yield
    for message in thinkers if rng.random() < 0.5 else rng.sample(thinkers, len(thinkers[:1])):
        message.reasoning = ""


def history_edit(rng: Random, session: Session) -> Iterator[None]:
    message = rng.choice([message for message in session.messages if message.role != "tool"])
    yield
    message.text = _reworded(rng, message.text)


def model(_: Random, session: Session) -> Iterator[None]:
    yield
    session.model = ADAPTER


def none(rng: Random, session: Session) -> Iterator[None]:
    yield
    session.fields |= rng.choice(({}, {"temperature": 0.5}, {"top_p": 0.9}))


def _reworded(rng: Random, text: str) -> str:
    words = text.split(" ")
    at = rng.randrange(len(words))
    words[at : at + rng.randrange(3)] = [f"un{filler(rng, rng.randint(1, 6))}"]
    return " ".join(words)


EDITS: dict[str, Edit] = {
    edit.__name__: edit
    for edit in (
        *(date, system_prompt, tools, effort, reminder, pruning, compaction),
        *(reasoning_dropped, history_edit, model, none),
    )
}
