import os

import pytest

from tests.telemetry.receiver import otlp_receiver


@pytest.fixture(autouse=True)
def quick_exports(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
    monkeypatch.setenv("OTEL_METRIC_EXPORT_INTERVAL", "100")


@pytest.fixture
async def receiver():
    async with otlp_receiver() as running:
        yield running
