"""The flags that the `bench` commands share."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from typer import BadParameter, Option

from warmroute.settings import SettingsError

T = TypeVar("T", int, float)
Statistic = Literal["mean", "p50", "p90", "p99", "worst"]


def finite(value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise BadParameter("it must be a finite number")
    return value


def writable(path: Path | None) -> Path | None:
    """Checked before a run, whose results would otherwise be lost at its end."""
    if path and (path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK)):
        raise BadParameter(f"cannot write {path}")
    return path


def _workload(text: str, metavar: str | None = None, **limits: float) -> object:
    return Option(
        help=text,
        metavar=metavar,
        min=limits.get("min"),
        max=limits.get("max"),
        callback=finite if limits else None,
        rich_help_panel="Workload",
    )


def _file(text: str) -> object:
    return Option(help=text, metavar="FILE", callback=writable, rich_help_panel="Results")


Trace = Annotated[
    str, _workload("A file, folder or .tar.xz, or agents, shared-prefix or no-sharing.")
]
Sessions = Annotated[
    str | None, _workload("Conversations at once; 64 unless the trace has times.", "N,...")
]
Rate = Annotated[str | None, _workload("New conversations a second, instead.", "N,...")]
Minutes = Annotated[float, _workload("The length of each run.", min=0.01)]
Seed = Annotated[str, _workload("One run for each.", "N,...")]
Half = Annotated[Literal["all", "tuning", "held-out"], _workload("Which conversations to play.")]
Scale = Annotated[float, _workload("Shrinks prompts and replies to this share.", min=0.001, max=1)]
MaxThink = Annotated[float, _workload("The longest pause, in seconds.", min=0)]
MaxContext = Annotated[int, _workload("Conversations end at this length.", min=2)]

Json = Annotated[
    bool, Option("--json", help="Print JSON instead of tables.", rich_help_panel="Results")
]
Html = Annotated[Path | None, _file("Also write a report with load curves.")]
Svg = Annotated[Path | None, _file("Also write a chart of turns completed against load.")]
TtftTarget = Annotated[
    float | None,
    Option(
        metavar="SECONDS",
        min=0,
        callback=finite,
        help="Report the load that each policy sustains within this time to first token.",
        rich_help_panel="Results",
    ),
]
TtftStatistic = Annotated[
    Statistic, Option(help="What must meet the target.", rich_help_panel="Results")
]


def numbers(flag: str, text: str | None, kind: Callable[[str], T], least: float) -> list[T]:
    problem = SettingsError(f"{flag} takes numbers from {least:g} up, with commas, not {text!r}")
    try:
        values = [] if text is None else [kind(part) for part in text.split(",")]
    except ValueError:
        raise problem from None
    if not all(least <= value < math.inf for value in values):
        raise problem
    return list(dict.fromkeys(values))


def names(flag: str, text: str, known: tuple[str, ...]) -> list[str]:
    given = known if text == "all" else [name.strip() for name in text.split(",")]
    for name in given:
        if name not in known:
            raise SettingsError(f"{flag}: {name!r} is none of {', '.join(known)}")
    return list(dict.fromkeys(given))
