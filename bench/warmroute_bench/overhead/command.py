"""`warmroute bench overhead`."""

import shlex
import shutil
import sys
from pathlib import Path
from typing import Annotated

import msgspec
from typer import Exit, Option

from warmroute.api import Api
from warmroute.process import run_until_signal
from warmroute.settings import SettingsError
from warmroute_bench import options
from warmroute_bench.overhead.cases import Kind, select
from warmroute_bench.overhead.results import OURS, Run, targets

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_SIZE_KB = 8192
_PEERS = ("vllm-router", "smg")


def _cases(text: str, metavar: str) -> object:
    return Option(help=text, metavar=metavar, rich_help_panel="Cases")


def _routers(text: str, metavar: str) -> object:
    return Option(help=text, metavar=metavar, rich_help_panel="Routers")


def overhead(
    case: Annotated[str | None, _cases(f"Of {', '.join(Kind)}.", "all|NAME,...")] = None,
    api: Annotated[str | None, _cases(f"Of {', '.join(Api)}.", "all|NAME,...")] = None,
    size: Annotated[
        str | None, _cases("Of a request. By default 4, 128 and 512.", "KB,...")
    ] = None,
    chat_template: Annotated[
        list[str] | None, _cases("In place of the plain ChatML. Repeat for each.", "plain|FILE")
    ] = None,
    tokenizer: Annotated[str, _cases("Its own template is not used.", "ID_OR_FOLDER")] = TOKENIZER,
    router: Annotated[str, _routers(f"Of {OURS}, {', '.join(_PEERS)}.", "all|NAME,...")] = "all",
    vllm_router: Annotated[str | None, _routers("If it is not on PATH.", "PROGRAM")] = None,
    smg: Annotated[str | None, _routers("If it is not on PATH.", "PROGRAM")] = None,
    wrap: Annotated[
        str, _routers("Runs warmroute under this, such as a profiler.", "COMMAND")
    ] = "",
    rounds: Annotated[int, Option(min=1, help="CPU figures are their medians.")] = 3,
    scale: Annotated[
        float,
        Option(min=0, max=100, callback=options.finite, help="Multiplies a round's requests."),
    ] = 1.0,
    seed: Annotated[int, Option(help="Chooses the text.")] = 0,
    json: options.Json = False,
) -> None:
    """Measure the CPU, latency and memory of warmroute, vllm-router and smg. Needs Linux.

    Exits with 1 if a router fails a request, or a check that it did its job.
    """
    from warmroute_bench.overhead.run import Lineup, run_cases
    from warmroute_bench.overhead.tables import describe

    if sys.platform != "linux":
        raise SettingsError("it reads other processes' CPU clocks, which needs Linux")
    kinds = [Kind(name) for name in options.names("--case", case, tuple(Kind))] if case else []
    apis = [Api(name) for name in options.names("--api", api, tuple(Api))] if api else []
    sizes = options.numbers("--size", size, int, 2)
    if max(sizes, default=0) > MAX_SIZE_KB:
        raise SettingsError(f"--size takes at most {MAX_SIZE_KB}")
    templates = [_template(name) for name in dict.fromkeys(chat_template or ["plain"])]
    names = options.names("--router", router, (OURS, *_PEERS))
    given = dict(zip(_PEERS, (vllm_router, smg), strict=True))
    found = {name: _program(name, given[name]) for name in _PEERS if name in names}
    run = Run(rounds, seed, tokenizer, [name for name, path in found.items() if not path])
    for name in run.missing:
        print(f"{name} is not on PATH, so it is left out; see --{name}", file=sys.stderr)
    lineup = Lineup(OURS in names, _words(wrap), {n: path for n, path in found.items() if path})
    run_until_signal(run_cases(run, select(kinds, apis, sizes, templates), lineup, scale))
    run.targets = targets(run)
    print(msgspec.json.encode(run).decode() if json else describe(run))
    if run.problems:
        raise Exit(1)


def _template(name: str) -> Path | None:
    if name != "plain" and not Path(name).is_file():
        raise SettingsError(f"--chat-template: {name} is not a file")
    return None if name == "plain" else Path(name)


def _program(name: str, given: str | None) -> Path | None:
    path = shutil.which(given or name)
    if given and not path:
        raise SettingsError(f"--{name}: {given} is not a program")
    return Path(path) if path else None


def _words(command: str) -> list[str]:
    try:
        return shlex.split(command)
    except ValueError as error:
        raise SettingsError(f"--wrap: {error}") from None
