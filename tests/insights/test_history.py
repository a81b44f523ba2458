"""Edits to histories in which the agent repeats itself, or which hold what no template renders."""

import pytest

from tests.support.cluster import chat, text
from warmroute.api import Api
from warmroute.insights.diagnosis import diagnose
from warmroute.insights.history import Alignment
from warmroute.insights.outline import outline

A, B, C, D, RESULT = (text(60, seed) for seed in range(5))
SUMMARY = "Summary of the conversation: all is well."


def finding(before, after):
    aligned = Alignment(outline(Api.CHAT, chat(*before)), outline(Api.CHAT, chat(*after)))
    return diagnose(aligned, 1000, None)[:2]


@pytest.mark.parametrize(
    ("before", "after", "cause", "at"),
    [
        ((A, B, RESULT, C, RESULT), (A, B, "[omitted]", C, RESULT, D, "ok"), "pruning", 2),
        ((A, B, RESULT, C, "ok"), (A, B, "[omitted]", C, "ok", D, RESULT), "pruning", 2),
        ((A, B, "ok", C, "ok", D, "ok"), (SUMMARY, D, "ok"), "compaction", 0),
        ((A, B, "ok", C, "ok", D, "ok"), (A, C, "ok", D, "ok", B, "ok"), "compaction", 1),
        ((A, B, "ok", C, "ok"), (A, B, "okay", C, "ok", D, "ok"), "history_edit", 2),
        ((A, B, f"{C}\nPlan mode."), (A, B, f"{C}\nBuild mode.", D, "ok"), "reminder", 2),
    ],
)
def test_repeats_do_not_mislead(before, after, cause, at):
    assert finding(before, after) == (cause, f"messages[{at}]")


def test_a_history_with_images_is_compared_too():
    def showing(name):
        return [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{name}"}}]

    before, after = (A, B, showing("aa"), C, "ok"), (A, B, "[image removed]", C, "ok", D, "ok")
    assert finding(before, after)[1] == "messages[2]"
