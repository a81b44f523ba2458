"""Log lines as text or JSON, marked with the request that caused them."""

import logging
import traceback
from collections.abc import Callable
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

import msgspec

# Gives the ids of the request being handled. A function, since they are seldom asked for.
request_ids: ContextVar[Callable[[], dict[str, str]]] = ContextVar("request_ids", default=dict)


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    """A caller adds its own with `extra={"fields": ...}`."""
    return {**request_ids.get()(), **getattr(record, "fields", {})}


def _trace(record: logging.LogRecord) -> str:
    """Types and frames only: an exception's message may quote a prompt or a key."""
    error = record.exc_info[1] if record.exc_info else None
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return "caused by ".join(
        f"{type(each).__qualname__}\n{''.join(traceback.format_tb(each.__traceback__))}"
        for each in chain
    ).rstrip()


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = "".join(f" {name}={value}" for name, value in _fields(record).items())
        line = f"{self.formatTime(record)} {record.levelname} {record.getMessage()}{fields}"
        return f"{line}\n{trace}" if (trace := _trace(record)) else line


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "logger": record.name,
            # A file name can hold lone surrogates, which JSON cannot.
            "message": record.getMessage().encode(errors="backslashreplace").decode(),
            **_fields(record),
        }
        if trace := _trace(record):
            line["exception"] = trace
        return msgspec.json.encode(line).decode()
