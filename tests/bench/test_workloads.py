import json
import tarfile
from itertools import islice, pairwise

import pytest

from warmroute_bench.workloads import TraceError, Workload, open_source


def request(blocks, first=1, **fields):
    ids = list(range(first, first + blocks))
    return {"type": "n", "in": blocks * 64 + 5, "out": 10, "hash_ids": ids, **fields}


def write(folder, name, *requests, **options):
    path = folder / name
    path.write_text(json.dumps({"block_size": 64, "requests": requests}, **options))
    return path


def line(timestamp, tokens, ids):
    fields = {"timestamp": timestamp, "input_length": tokens, "output_length": 5, "hash_ids": ids}
    return json.dumps(fields) + "\n"


def take(trace, count, half="all", **options):
    return list(islice(Workload(open_source(str(trace), half), **options).conversations(), count))


def shared(one, other):
    return len(set(one.blocks.tolist()) & set(other.blocks.tolist()))


def test_a_claude_code_conversation_with_sub_agents(tmp_path):
    agent = {"type": "subagent", "duration_ms": 90_000, "requests": [request(2, first=50)]}
    later = [request(4, think_time=98), request(5, think_time=500), request(6, think_time=None)]
    path = write(tmp_path, "a.json", request(3), agent, agent, *later, request(99), request(2))
    first, again = take(path, 2, max_context=1000)
    assert [len(turn.blocks) for turn in first.turns] == [3, 4, 5, 6]
    assert [turn.think for turn in first.turns] == [0, 8, 60, 0]
    one, other = first.turns[0].agents
    assert len({first.id, one.id, other.id, again.id}) == 4
    assert shared(one.turns[0], other.turns[0]) == 2
    assert shared(first.turns[0], first.turns[1]) == 3
    assert shared(first.turns[0], again.turns[0]) == 0


def test_a_folder_and_its_archive_play_alike_and_split_in_halves(tmp_path):
    (folder := tmp_path / "traces").mkdir()
    for number in range(1, 21):
        write(folder, f"{number}.json", request(number))
    with tarfile.open(archive := tmp_path / "t.tar.xz", "w:xz") as tar:
        tar.add(folder, "traces")

    def sizes(trace, **options):
        return [len(one.turns[0].blocks) for one in take(trace, 20, **options)]

    assert sizes(folder) == sizes(archive) != sizes(folder, seed=1)
    tuning, held_out = (
        set(sizes(folder, half="tuning")),
        set(sizes(archive, half="held-out", seed=3)),
    )
    assert sorted([*tuning, *held_out]) == list(range(1, 21))


def test_mooncake_keeps_its_times_and_links_its_conversations(tmp_path):
    text = line(1000, 1100, [0, 1, 2]) + line(1000, 600, [0, 3]) + line(7000, 2000, [0, 1, 4, 5])
    (path := tmp_path / "m.jsonl").write_bytes(
        b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode()
    )
    workload = Workload(open_source(str(path)))
    times, (a, b, c) = zip(*workload.arrivals(), strict=True)
    assert times == (0, 0, 6)
    assert [time for time, _ in workload.arrivals(rate=1)] == [0, 0, 3]
    assert a.id == c.id != b.id
    assert (a.final, b.final, c.final) == (False, True, True)
    assert (shared(a.turns[0], b.turns[0]), shared(a.turns[0], c.turns[0])) == (8, 16)
    assert len(c.turns[0].blocks) == 2000 // 64


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("m.jsonl", line(0, 5, [1]) + "\n{oops\n", "m.jsonl, line 3: "),
        ("m.jsonl", line(0, 5, [1]) + '{"timestamp": 1}', "line 2: .*input_length"),
        ("m.jsonl", line(0, 5000, [1]), "line 1: hash_ids"),
        ("m.jsonl", "", "no request"),
        ("c.json", '{"requests": [\n\n{oops}]}', "c.json, line 3: "),
        ("c.json", '{"requests": [\n{"in": "many"}]}', "line 2: .*in"),
        ("c.json", '{"requests": [\n\n{"in": 4}]}', "line 3: .*hash_ids"),
        ("c.json", '{"requests": [{"in": 400, "out": 1, "hash_ids": [1]}]}', "too short"),
        ("c.json", '{"requests": []}', "no conversation"),
        ("t.tar.xz", "not an archive", "t.tar.xz: "),
    ],
)
def test_a_malformed_trace_is_named(tmp_path, name, text, message):
    (path := tmp_path / name).write_text(text)
    with pytest.raises(TraceError, match=message):
        take(path, 1)


@pytest.mark.parametrize("trace", ["agents", "shared-prefix:prefixes=3", "no-sharing"])
def test_generators_are_seeded_and_their_ids_are_chained(trace):
    def prompts(conversations):
        for conversation in conversations:
            for turn in conversation.turns:
                assert len(turn.blocks) == turn.prompt_tokens // 64
                yield turn.blocks.tolist()
                yield from prompts(turn.agents)

    played = list(prompts(take(trace, 10)))
    assert played == list(prompts(take(trace, 10)))
    assert played != list(prompts(take(trace, 10, seed=1)))
    assert played != list(prompts(take(trace, 10, half="held-out")))
    parents = {}
    for blocks in played:
        assert all(parents.setdefault(b, a) == a for a, b in pairwise([None, *blocks]))
    assert (len(parents) == sum(map(len, played))) == (trace == "no-sharing")


def test_agents_mostly_append_but_also_break_and_delegate():
    pairs = [pair for one in take("agents", 20) for pair in pairwise(one.turns)]
    breaks = sum(shared(before, after) < len(before.blocks) for before, after in pairs)
    assert 0.02 < breaks / len(pairs) < 0.15
    assert any(before.agents for before, _ in pairs)


def test_an_open_loop_has_the_rate_asked_for():
    *_, (last, _) = islice(Workload(open_source("no-sharing")).arrivals(rate=10), 1000)
    assert last == pytest.approx(100, rel=0.1)
