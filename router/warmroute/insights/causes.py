"""Why a turn could not reuse the one before it, and what to do about that."""

from enum import StrEnum
from typing import NamedTuple


class Cause(StrEnum):
    """Stored totals have columns in this order, so a new cause goes at the end."""

    NONE = "none"
    DATE = "date"
    SYSTEM_PROMPT = "system_prompt"
    TOOLS = "tools"
    EFFORT = "effort"
    REMINDER = "reminder"
    PRUNING = "pruning"
    COMPACTION = "compaction"
    REASONING_DROPPED = "reasoning_dropped"
    HISTORY_EDIT = "history_edit"
    MODEL = "model"
    TEMPLATE = "template"
    EVICTION = "eviction"
    MIGRATION = "migration"
    WORKER_RESTART = "worker_restart"
    UNKNOWN = "unknown"

    @property
    def side(self) -> str | None:
        """Who can fix it."""
        if self in (Cause.NONE, Cause.UNKNOWN):
            return None
        server = (Cause.TEMPLATE, Cause.EVICTION, Cause.MIGRATION, Cause.WORKER_RESTART)
        return "server" if self in server else "client"


class Finding(NamedTuple):
    """It is stored and shown, so it quotes nothing from a prompt but a tool's name."""

    cause: Cause
    # A path into the request, such as `messages[3]` or `tools[0]`.
    where: str = ""
    detail: str = ""


NO_BREAK = Finding(Cause.NONE)

ADVICE = {
    Cause.NONE: "Nothing to fix.",
    Cause.DATE: (
        "Fix the date when the conversation starts. Put the current time, and other facts that "
        "change, in the newest message."
    ),
    Cause.SYSTEM_PROMPT: (
        "Keep the system prompt the same for the whole conversation. Append facts that change, "
        "such as git status or memory, as a new message at the end."
    ),
    Cause.TOOLS: (
        "Send one fixed tool list, sorted by name, from the first turn on. Narrow it with "
        "tool_choice instead of adding or removing tools."
    ),
    Cause.EFFORT: (
        "Use one reasoning effort and thinking setting throughout: this template writes it near "
        "the start of the prompt. Give work that needs another to a sub-agent."
    ),
    Cause.REMINDER: (
        "Append each reminder as part of the newest message, and leave it there. To end a mode, "
        "append another reminder."
    ),
    Cause.PRUNING: (
        "Shorten a result before it is first sent, never afterwards. If old results must go, "
        "clear many at once and rarely."
    ),
    Cause.COMPACTION: (
        "Compact rarely, and keep the system prompt and tools as they are. Ask for the summary by "
        "appending a message, so that this request reuses the prefix too."
    ),
    Cause.REASONING_DROPPED: (
        "Send each assistant message back as it arrived, with its reasoning or thinking blocks."
    ),
    Cause.HISTORY_EDIT: (
        "Treat the history as an append-only log: resend earlier messages unchanged, and add a "
        "correction as a new message."
    ),
    Cause.MODEL: (
        "Keep one model, adapter and cache_salt for a conversation, since each has its own cache. "
        "Give work for another model to a sub-agent."
    ),
    Cause.TEMPLATE: (
        "The chat template rewrites earlier turns. Serve one that keeps them as they were "
        "(--chat-template), or set its option to keep reasoning. Send late instructions as user "
        "messages, since system messages may be moved to the top."
    ),
    Cause.EVICTION: (
        "The worker ran out of cache between turns. Add KV memory, workers, host offload or the "
        "shared pool."
    ),
    Cause.MIGRATION: (
        "The turn ran on a worker without the prefix. With the shared pool, a conversation that "
        "moves loads its cache instead of recomputing it."
    ),
    Cause.WORKER_RESTART: (
        "A restart empties a worker's cache. Use the shared pool, which outlives workers, and "
        "look into restarts that were not planned."
    ),
    Cause.UNKNOWN: (
        "The prompt changed, but the previous request was no longer in memory to compare with. "
        "Raise insights_memory_bytes."
    ),
}

SHARING_ADVICE = (
    "Conversations differ early in the prompt and agree again after that. Move per-session facts, "
    "such as the working directory, behind the tools and fixed instructions."
)
