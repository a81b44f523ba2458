"""The `warmroute` command."""

import asyncio
import json
import logging
import os
import signal
import sys
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from importlib.metadata import entry_points, version
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from warmroute.api import Api
from warmroute.process import run_until_signal, set_up_logging, settle_heap
from warmroute.settings import Settings, SettingsError, load_settings

if TYPE_CHECKING:
    from warmroute.processes.parent import Parent
    from warmroute.router import Router

log = logging.getLogger(__name__)

# Local variables can hold keys and prompts, so tracebacks stay plain.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _option(name: str, metavar: str, text: str) -> typer.models.OptionInfo:
    """Flags default to None so that variables and the config file can show through."""
    default = Settings.model_fields[name].default
    shown = False if default is None or default == [] else str(default)
    option: typer.models.OptionInfo = typer.Option(metavar=metavar, help=text, show_default=shown)
    return option


Workers = Annotated[list[str] | None, _option("workers", "URL", "A vLLM server. Repeat for each.")]
Discover = Annotated[
    list[str] | None,
    _option("discover", "SOURCE", "kubernetes://NAMESPACE/SERVICE[:PORT] or dns://NAME:PORT."),
]
Tokenizer = Annotated[
    str | None,
    _option("tokenizer", "ID_OR_FOLDER", "Needed if the workers' model path is not readable here."),
]
Config = Annotated[
    Path | None,
    typer.Option(metavar="FILE", envvar="WARMROUTE_CONFIG", help="A YAML file of settings."),
]


def _show_version(asked: bool) -> None:
    if asked:
        print(f"warmroute {version('warmroute')}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """A prefix-aware load-balancing router for vLLM clusters."""
    set_up_logging("warning")


@app.command()
def serve(
    context: typer.Context,
    worker: Workers = None,
    discover: Discover = None,
    host: Annotated[str | None, _option("host", "ADDRESS", "Where clients connect.")] = None,
    port: Annotated[int | None, _option("port", "PORT", "The inference APIs.")] = None,
    admin_host: Annotated[
        str | None, _option("admin_host", "ADDRESS", "Where the admin port listens.")
    ] = None,
    admin_port: Annotated[
        int | None, _option("admin_port", "PORT", "The dashboard, metrics and the admin API.")
    ] = None,
    processes: Annotated[
        int | None, _option("processes", "N", "How many share the port, to use as many cores.")
    ] = None,
    redis: Annotated[
        str | None, _option("redis", "URL", "Keeps the index. Without it, Valkey is embedded.")
    ] = None,
    tokenizer: Tokenizer = None,
    policy: Annotated[
        str | None, _option("policy", "NAME", "warmroute, round-robin or least-requests.")
    ] = None,
    log_level: Annotated[
        str | None, _option("log_level", "LEVEL", "debug, info, warning or error.")
    ] = None,
    config: Config = None,
) -> None:
    """Route requests to the vLLM workers that will answer them soonest.

    Every setting is also a WARMROUTE_* variable and a key of the config file.
    SIGHUP reloads that file's workers, sources and tenants.
    """
    settings = _settings(context, config)
    set_up_logging(settings.log_level, settings.log_format)

    def reload(apply: Callable[[Settings], None]) -> None:
        try:
            apply(_settings(context, config))
            log.info("reloaded the workers and tenants")
        except SettingsError as error:
            log.error("not reloaded: %s", error)

    async def run() -> None:
        async with _server(settings) as server:
            asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reload, server.reload)
            settle_heap()
            log.info("serving on %s, admin on %s", server.url, server.admin_url)
            await asyncio.Event().wait()

    run_until_signal(run())


@app.command()
def doctor(
    context: typer.Context,
    worker: Workers = None,
    discover: Discover = None,
    tokenizer: Tokenizer = None,
    config: Config = None,
) -> None:
    """Check each worker and print the vLLM flags that it lacks. Exits with 1 if any does."""
    from warmroute.doctor.report import run_doctor

    if not asyncio.run(run_doctor(_settings(context, config))):
        raise typer.Exit(1)


@app.command()
def explain(
    before: Annotated[Path, typer.Argument(help="A request body, saved as JSON.")],
    after: Annotated[Path, typer.Argument(help="The request that followed it.")],
    tokenizer: Annotated[
        str,
        typer.Option(
            metavar="ID_OR_FOLDER", envvar="WARMROUTE_TOKENIZER", help="The model's tokenizer."
        ),
    ],
    api: Annotated[Api | None, typer.Option(help="By default, told from the bodies.")] = None,
    chat_template: Annotated[
        Path | None, typer.Option(metavar="FILE", help="If vLLM is given one.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Say whether a request breaks the cache of the one before, and why. Exits with 1 if so."""
    from warmroute.insights import explain as offline

    result = offline.explain((before, after), tokenizer, api, chat_template)
    print(json.dumps(result) if as_json else offline.describe(result))
    if result["cause"] != "none":
        raise typer.Exit(1)


def _server(settings: Settings) -> "AbstractAsyncContextManager[Router | Parent]":
    """Imported late, so that other commands start quickly and a parent stays small."""
    if settings.processes > 1:
        from warmroute.processes.parent import run_processes

        return run_processes(settings)
    from warmroute.router import run_router

    return run_router(settings)


def _settings(context: typer.Context, config: Path | None) -> Settings:
    flags = {name: value for name, value in context.params.items() if name != "config"}
    flags |= {name: list(flags[name] or ()) for name in ("worker", "discover")}
    return load_settings(flags, os.environ, config)


def main() -> None:
    for commands in entry_points(group="warmroute.commands"):
        commands.load()(app)
    try:
        app()
    except SettingsError as error:
        print(f"warmroute: {error}", file=sys.stderr)
        sys.exit(2)
