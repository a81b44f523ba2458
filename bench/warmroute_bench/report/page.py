"""The HTML report, and the chart that stands alone. Neither has a script or loads anything."""

from pathlib import PurePath

from jinja2 import Environment, PackageLoader, StrictUndefined

from warmroute.settings import SettingsError
from warmroute_bench.options import Statistic
from warmroute_bench.report.chart import lay_out
from warmroute_bench.report.curves import Curves, group, ttft, turns_per_minute
from warmroute_bench.report.saved import Report, Target
from warmroute_bench.report.table import notes, tables
from warmroute_bench.results import Result, describe_load

_TEMPLATES = Environment(
    loader=PackageLoader(__package__, "."),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TURNS = "Turns completed a minute"


def page(report: Report) -> str:
    return _TEMPLATES.get_template("page.html").render(
        sections=[_section(curves, report.ttft_target) for curves in group(report.results)],
        target=report.ttft_target,
        describe_load=describe_load,
        ink="currentColor",
        captions=[],
    )


def standalone_chart(report: Report) -> str:
    curves, *others = group(report.results)
    if others:
        raise SettingsError(
            "--svg draws one fleet and workload, and these results have several; "
            "pass fewer files, or choose with --pool-bandwidth"
        )
    cell = curves.cell
    workload = cell.workload().replace(cell.trace, PurePath(cell.trace).name, 1)
    captions = [f"{cell.fleet()}. Workload: {workload}.", _runs(curves)]
    if any(result.label != result.policy for result in curves.results if cell.kind == "simulated"):
        captions[1] += " Other routers' rules are reimplemented."
    chart = lay_out(curves, f"{_TURNS} ({cell.kind})", turns_per_minute, size=(720, 380))
    return _TEMPLATES.get_template("chart.svg").render(
        chart=chart, ink="#7a828c", captions=captions
    )


def _section(curves: Curves, target: Target | None) -> dict[str, object]:
    statistic = target.statistic if target else "p90"
    limit = target.seconds if target else None
    other: Statistic = "mean" if statistic != "mean" else "p90"
    charts = [
        lay_out(curves, _TURNS, turns_per_minute),
        lay_out(curves, f"TTFT {statistic}, seconds", ttft(statistic), log=True, target=limit),
        lay_out(curves, f"TTFT {other}, seconds", ttft(other), log=True),
        lay_out(curves, "Prompt recomputed, %", _recomputed),
    ]
    return {
        "cell": curves.cell,
        "runs": _runs(curves),
        "sustained": target
        and [curves.sustained(name, target.seconds, statistic) for name in curves.policies],
        "charts": [chart for chart in charts if chart],
        "tables": list(tables(curves.results)),
        "notes": notes(curves.results),
    }


def _runs(curves: Curves) -> str:
    seeds = len({result.seed for result in curves.results})
    minutes = max(result.seconds for result in curves.results) / 60
    return f"Runs of {minutes:.3g} min, {f'mean of {seeds} seeds' if seeds > 1 else 'one seed'}."


def _recomputed(result: Result) -> float | None:
    return None if result.recomputed_share is None else 100 * result.recomputed_share
