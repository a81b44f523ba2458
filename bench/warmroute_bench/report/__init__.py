"""Results as tables, JSON, a page and a chart."""

from pathlib import Path

from warmroute_bench.report import terminal
from warmroute_bench.report.page import page, standalone_chart
from warmroute_bench.report.saved import Report, read_results

__all__ = ["Report", "present", "read_results"]


def present(
    report: Report, *, json: bool = False, html: Path | None = None, svg: Path | None = None
) -> None:
    if svg:
        svg.write_text(standalone_chart(report), encoding="utf-8")
    if json:
        print(report.as_json())
    else:
        terminal.print_report(report)
    if html:
        html.write_text(page(report), encoding="utf-8")
