import json
import shlex
from dataclasses import replace

import pytest

from tests.support.cluster import INSTANT, sim_workers
from warmroute.doctor.report import run_doctor
from warmroute.settings import Settings


async def examine(tokenizer, capsys, faults=None, **config):
    async with sim_workers(tokenizer, replace(INSTANT, **config)) as (sim,):
        for name, value in (faults or {}).items():
            setattr(sim.faults, name, value)
        healthy = await run_doctor(Settings(workers=[sim.url]))
    output = capsys.readouterr().out
    flags = output.partition("command:\n")[2].partition("\n\n")[0]
    return healthy, output, shlex.split(flags.replace("\\\n", ""))


@pytest.mark.parametrize("events", ["bind", "connect"])
async def test_a_complete_worker_passes(tokenizer, capsys, events):
    healthy, output, flags = await examine(tokenizer, capsys, events=events)
    assert healthy and not flags
    assert "KV events arrive" in output and "local tokens equal the worker's" in output


@pytest.mark.parametrize(
    ("config", "flag"),
    [
        ({"prefix_caching": False}, "--enable-prefix-caching"),
        ({"usage_details": False}, "--enable-prompt-tokens-details"),
        ({"render": False}, "--enable-scale-out"),
    ],
)
async def test_only_the_missing_flag_is_printed(tokenizer, capsys, config, flag):
    healthy, _, flags = await examine(tokenizer, capsys, **config)
    assert (healthy, flags) == (False, [flag])


@pytest.mark.parametrize("config", [{"events": "off"}, {"replay_batches": 0}])
async def test_the_events_flag_survives_a_shell(tokenizer, capsys, config):
    _, _, (flag, value) = await examine(tokenizer, capsys, **config)
    assert flag == "--kv-events-config"
    assert json.loads(value).keys() >= {"enable_kv_cache_events", "endpoint", "replay_endpoint"}


async def test_events_that_never_arrive_are_reported(tokenizer, capsys):
    healthy, output, _ = await examine(tokenizer, capsys, {"drop_events": 1000})
    assert not healthy and "no KV event came" in output


async def test_a_missing_key_is_named(tokenizer, capsys):
    healthy, output, _ = await examine(tokenizer, capsys, api_key="secret")
    assert not healthy and "WARMROUTE_WORKER_API_KEY" in output


async def test_a_worker_that_is_down_does_not_hide_the_others(tokenizer, capsys):
    async with sim_workers(tokenizer, INSTANT, INSTANT) as sims:
        await sims[0].stop()
        assert not await run_doctor(Settings(workers=[sim.url for sim in sims]))
    output = capsys.readouterr().out
    assert "/health failed" in output and "KV events arrive" in output and "1 to fix" in output
