import json
from random import Random

import pytest

from warmroute.api import Api
from warmroute_bench.harness.accuracy import run_trials
from warmroute_bench.harness.session import Session, generated_history, read_history


@pytest.mark.parametrize("named", [True, False])
async def test_random_edits_to_generated_histories_are_named(named):
    histories = [generated_history(Random(seed), rounds=8) for seed in range(3)]
    trials = await run_trials(histories, 110, seed=0, named=named)
    wrong = [trial for trial in trials if trial.found != trial.injected]
    assert len(wrong) <= 2, wrong
    assert not any(trial.false_breaks for trial in trials)


def test_a_saved_history_reads_back(tmp_path):
    history = generated_history(Random(0))[1:]
    body = Session("sim", Api.CHAT, "Be brief.", [], messages=history).body()
    (path := tmp_path / "history.json").write_text(json.dumps({"history": body["messages"]}))
    assert read_history(path)[1:] == history
