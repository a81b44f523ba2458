from tests.chaos.run import run_chaos


async def test_no_request_fails_needlessly_and_the_routers_end_up_right(tokenizer):
    report = await run_chaos(tokenizer, seed=0, seconds=25)
    assert report.problems == []
    assert len(report.faults) == 8
    assert report.requests["answered"] and report.hits
