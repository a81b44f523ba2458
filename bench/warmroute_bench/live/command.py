"""`warmroute bench live` and `warmroute bench fit`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from warmroute.cli import Tokenizer, Workers
from warmroute.process import run_until_signal
from warmroute.settings import SettingsError
from warmroute_bench import options

_INTERRUPTED = 130


def live(
    worker: Workers = None,
    policy: Annotated[
        str | None,
        Option(metavar="all|NAME,...", help="With --worker.", show_default="warmroute,round-robin"),
    ] = None,
    tokenizer: Tokenizer = None,
    url: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME=]URL",
            help="An OpenAI-compatible endpoint to measure as it is, with OPENAI_API_KEY as its "
            "key. Repeat for each.",
        ),
    ] = None,
    model: Annotated[str | None, Option(help="By default, the first that is listed.")] = None,
    session_header: Annotated[
        str | None, Option(metavar="NAME", help="Name each conversation in this header.")
    ] = None,
    trace: options.Trace = "agents",
    sessions: options.Sessions = None,
    rate: options.Rate = None,
    minutes: options.Minutes = 5.0,
    seed: options.Seed = "0",
    half: options.Half = "all",
    scale: options.Scale = 1.0,
    max_think: options.MaxThink = 60.0,
    max_context: options.MaxContext = 200_000,
    json: options.Json = False,
    html: options.Html = None,
    ttft_target: options.TtftTarget = None,
    ttft_statistic: options.TtftStatistic = "p90",
) -> None:
    """Compare policies on your workers, or measure endpoints. Exits with 1 if a turn fails."""
    from warmroute.scheduling.scheduler import POLICIES
    from warmroute_bench.live.contenders import Contender, compare, endpoints, policies
    from warmroute_bench.report import Report, present
    from warmroute_bench.results import Cell, Result
    from warmroute_bench.sweep import Sweep

    if url and not worker and (policy or tokenizer):
        raise SettingsError("--policy and --tokenizer need --worker; a --url is measured as it is")
    contenders: list[Contender] = []
    workers = None
    if worker or not url:
        names = options.names("--policy", policy or "warmroute,round-robin", tuple(POLICIES))
        contenders, workers = policies(names, worker, tokenizer, model, session_header)
    contenders += endpoints(url or [], model, os.environ.get("OPENAI_API_KEY"), session_header)
    sweep = Sweep(trace, half, scale, max_think, max_context)
    cells = sweep.cells(Cell(kind="measured", trace=trace, workers=workers), sessions, rate, seed)
    results: list[Result] = []
    try:
        run_until_signal(compare(contenders, sweep, cells, minutes * 60, results.append))
    finally:
        # The runs that were completed are worth having, whatever ended the sweep.
        if results:
            present(Report.of(results, ttft_target, ttft_statistic), json=json, html=html)
    if len(results) < len(cells) * len(contenders):
        raise Exit(_INTERRUPTED)
    if any(result.failures for result in results):
        raise Exit(1)


def fit(
    worker: Annotated[str, Option(metavar="URL", help="An idle vLLM server.")],
    out: Annotated[Path, Option(metavar="FILE", callback=options.writable, help="The profile.")],
    seconds: Annotated[
        float,
        Option(min=0, callback=options.finite, help="Prompts grow until one takes this long."),
    ] = 5.0,
    kv_bytes_per_token: Annotated[
        int, Option(min=1, help="Sets the speed of tiers. vLLM does not report it.")
    ] = 131_072,
    gpus: Annotated[int, Option(min=1, help="The worker's, for the energy model.")] = 1,
) -> None:
    """Time a worker, and write a profile of it for `bench sim --profile`."""
    import asyncio
    from dataclasses import replace

    import msgspec

    from warmroute.settings import load_settings, reveal
    from warmroute_bench.live.endpoint import Endpoint
    from warmroute_bench.live.fit import describe, fit_worker

    settings = load_settings({"worker": [worker]}, os.environ, None)
    endpoint = Endpoint(settings.workers[0], api_key=reveal(settings.worker_api_key))
    profile, error = asyncio.run(fit_worker(endpoint, seconds))
    profile = replace(profile, kv_bytes_per_token=kv_bytes_per_token, gpus=gpus)
    out.write_bytes(msgspec.json.format(msgspec.json.encode(profile)) + b"\n")
    print(describe(profile, error))
