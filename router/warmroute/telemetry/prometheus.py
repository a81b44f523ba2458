"""Metrics in Prometheus's text format."""

import asyncio
from collections.abc import Iterator, Sequence
from itertools import accumulate

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest

from warmroute.telemetry.series import Distribution, Family, Labels, Numbers


class _Scrape:
    def __init__(self, families: Sequence[Family]) -> None:
        self._families = families

    def collect(self) -> Iterator[Metric]:
        for family in self._families:
            if family.samples:
                yield _numbers(family) if isinstance(family, Numbers) else _histogram(family)


def render(families: Sequence[Family]) -> bytes:
    return generate_latest(_Scrape(families))


async def scrape_response(families: Sequence[Family]) -> web.Response:
    """In a thread, since the text for a large fleet would hold up every stream."""
    text = await asyncio.to_thread(render, families)
    return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_LATEST})


def _numbers(family: Numbers) -> Metric:
    metric = Metric(family.name, family.text, "gauge" if family.gauge else "counter")
    for value, labels in family.samples:
        metric.add_sample(family.name if family.gauge else f"{family.name}_total", labels, value)
    return metric


def _histogram(family: Distribution) -> Metric:
    name = f"{family.name.replace('.', '_')}_seconds"
    metric = Metric(name, family.text, "histogram")
    edges = [*(str(float(bound)) for bound in family.bounds), "+Inf"]
    for counts, total, dotted in family.samples:
        labels: Labels = {label.replace(".", "_"): value for label, value in dotted.items()}
        for edge, count in zip(edges, accumulate(counts), strict=True):
            metric.add_sample(f"{name}_bucket", labels | {"le": edge}, count)
        metric.add_sample(f"{name}_count", labels, sum(counts))
        metric.add_sample(f"{name}_sum", labels, total)
    return metric
