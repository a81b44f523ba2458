"""A run as text."""

from collections.abc import Callable, Iterator

from warmroute_bench.overhead.cases import Kind
from warmroute_bench.overhead.results import Figures, Result, Run

_STREAMS = (Kind.BURST, Kind.PACED)


def describe(run: Run) -> str:
    timed = [result for result in run.results if result.kind not in (*_STREAMS, Kind.LOAD)]
    streams = [result for result in run.results if result.kind in _STREAMS]
    loads = [result for result in run.results if result.kind is Kind.LOAD]
    later = [r for r in run.results if any(f.hit_share for f in r.contenders.values())]
    tables = [
        _by_case("CPU ms per request", timed, lambda f: _number(f.cpu_ms, ".2f"), ratios=True),
        _by_case(
            "CPU µs per chunk", streams, lambda f: _number(f.chunk_cpu_us, ".1f"), ratios=True
        ),
        _by_case("Added ms, p50 / p99", timed, _latency),
        _by_case("Requests/s per core (in all)", loads, _rates),
        _by_case("History found in cache", later, lambda f: _number(f.hit_share, ".0%")),
        _table(list(_processes(run))),
        _table(list(_targets(run))),
        "\n".join(_notes(run)),
    ]
    return "\n\n".join(filter(None, tables))


def _number(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _latency(figures: Figures) -> str:
    return "" if figures.p50_ms is None else f"{figures.p50_ms:.2f} / {figures.p99_ms:.2f}"


def _rates(figures: Figures) -> str:
    if figures.requests_per_second is None:
        return ""
    return f"{_number(figures.requests_per_core_second, '.0f')} ({figures.requests_per_second:.0f})"


def _by_case(
    title: str, results: list[Result], cell: Callable[[Figures], str], ratios: bool = False
) -> str:
    names = list({n: None for r in results for n, f in r.contenders.items() if cell(f)})
    peers = list({peer: None for result in results for peer in result.ratios if ratios})
    rows = [[title, *names, *(f"ours / {peer}" for peer in peers)]]
    for result in results:
        row = [result.title]
        for figures in map(result.contenders.__getitem__, names):
            mark = "!" if figures.problems else "*" if figures.caveat else ""
            row.append(mark + cell(figures))
        rows.append([*row, *(_number(result.ratios.get(peer), ".2f") for peer in peers)])
    return _table(rows)


def _processes(run: Run) -> Iterator[list[str]]:
    yield ["Processes", "start s", "idle CPU ms/s", "idle MB", "most MB"]
    for name, idle in run.idle.items():
        most = max([idle.rss_mb, *(r.contenders[name].rss_mb or 0 for r in run.results)])
        times = f"{idle.start_seconds:.1f}", f"{idle.cpu_ms_per_second:.1f}"
        yield [name, *times, f"{idle.rss_mb:.0f}", f"{most:.0f}"]


def _targets(run: Run) -> Iterator[list[str]]:
    yield ["Targets", "", "measured", "at most", ""]
    for target in run.targets:
        verdict = "met" if target.met else "MISSED"
        yield [target.case, target.measure, f"{target.value:.2f}", f"{target.limit:g}", verdict]


def _notes(run: Run) -> Iterator[str]:
    yield f"Measured in {run.rounds} rounds. The direct connection's times are absolute."
    yield from {
        f"* {name} {figures.caveat}.": None
        for result in run.results
        for name, figures in result.contenders.items()
        if figures.caveat
    }
    yield from (f"{name} was not found, and is left out." for name in run.missing)
    yield from (f"! {problem}" for problem in run.problems)


def _table(rows: list[list[str]]) -> str:
    if len(rows) < 2:
        return ""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip()
        for name, *cells in rows
    )
