import json
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from tests.support.command import run
from warmroute_bench.report import Report
from warmroute_bench.report.page import page, standalone_chart
from warmroute_bench.results import Cell, Record, summarize

ODD = '<script>alert(1)</script> & "quotes" [bold] {{ 7 * 7 }}'


def result(policy, sessions, ttft, seed=0, error=None, **cell):
    cell = {"kind": "simulated", "trace": "agents", "profile": "gpu", "workers": 2} | cell
    records = [Record(0, 100, 5, first_token=ttft, finished=ttft) for _ in range(sessions)]
    records += [Record(0, error=error)] if error else []
    return summarize(Cell(**cell, sessions=sessions, seed=seed), policy, policy, records, 60)


def test_the_load_sustained_is_the_last_before_the_first_miss():
    curves = {"ok": (1, 1, 2), "bends": (1, 2, 9), "dips": (1, 9, 1), "slow": (3, 4, 5)}
    results = [
        result(policy, sessions, ttft)
        for policy, ttfts in curves.items()
        for sessions, ttft in zip((8, 16, 32), ttfts, strict=True)
    ]
    results += [result("seeds", 8, 1), result("seeds", 8, 2.5, 1), result("fails", 8, 1, error="x")]
    texts = {one.policy: one.text() for one in Report.of(results[::-1], 2).ttft_target.sustained}
    assert texts == {
        "ok": "at least 32 conversations (32 turns a minute)",
        "bends": "16 conversations (16 turns a minute)",
        "dips": "8 conversations (8 turns a minute)",
        "slow": "none of the loads tried",
        "seeds": "at least 8 conversations (8 turns a minute)",
        "fails": "none of the loads tried",
    }


def test_the_page_loads_nothing_and_keeps_names_as_text():
    results = [result(ODD, count, 1, error=ODD, trace=ODD, profile=ODD) for count in (1, 2)]
    tags, attributes, texts = set(), set(), []

    class Reader(HTMLParser):
        def handle_starttag(self, tag, pairs):
            tags.add(tag)
            attributes.update(name for name, _ in pairs)

        def handle_data(self, text):
            texts.append(text)

    Reader().feed(page(Report.of(results, 2)))
    assert {"svg", "polyline", "table"} <= tags
    assert not tags & {"script", "link", "img"} and not attributes & {"src", "href"}
    assert ODD in texts
    assert ODD in ElementTree.fromstring(standalone_chart(Report(results))).itertext()


def test_the_chart_draws_more_turns_higher_and_says_that_it_is_simulated():
    results = [result("warmroute", count, 1, trace="/home/me/mine") for count in (8, 16, 32)]
    chart = ElementTree.fromstring(standalone_chart(Report(results)))
    points = [(float(c.get("cx")), -float(c.get("cy"))) for c in chart.findall(".//{*}circle")]
    for first, second, third in zip(*points, strict=True):
        assert third - second == pytest.approx(2 * (second - first), abs=0.5) and second > first
    text = " ".join(chart.itertext())
    assert "Simulated: 2 x gpu" in text and "mine" in text and "/home" not in text


async def test_a_sweep_in_processes_is_saved_and_shown_again(tmp_path):
    sweep = "bench", "sim", "--minutes", 1, "--sessions", "2,4", "--pool-bandwidth", "0,3"
    sweep += "--ttft-target", 100, "--json"
    _, alone = await run(*sweep, "--html", tmp_path / "first.html")
    assert await run(*sweep, "--jobs", 2) == (0, alone)
    assert [one["sessions"] for one in json.loads(alone)["ttft_target"]["sustained"]] == [4] * 4

    (saved := tmp_path / "saved.json").write_text(alone, encoding="utf-8-sig", newline="\r\n")
    status, output = await run("bench", "report", saved, "--html", tmp_path / "again.html")
    assert status == 0 and "warmroute: at least 4 conversations" in output
    assert (tmp_path / "again.html").read_text() == (tmp_path / "first.html").read_text()
    chart = "bench", "report", saved, "--svg", tmp_path / "chart.svg"
    status, output = await run(*chart)
    assert status == 2 and "--pool-bandwidth" in output
    assert (await run(*chart, "--pool-bandwidth", 3))[0] == 0
    assert "pool at 3 GB/s" in (tmp_path / "chart.svg").read_text()


@pytest.mark.parametrize("command", ["report", "sim --profile"])
async def test_a_file_of_another_kind_is_named(tmp_path, command):
    (path := tmp_path / "other.json").write_text('{"name": "x"}')
    status, output = await run("bench", *command.split(), path)
    assert status == 2
    assert str(path) in output and "missing required field" in output
