import threading

from prometheus_client.parser import text_string_to_metric_families

from tests.support.cluster import CHAT, chat, cluster, text, until
from tests.telemetry.receiver import attributes
from warmroute.telemetry import setup
from warmroute.telemetry.prometheus import render
from warmroute.telemetry.series import MAX_SERIES, Counter, Histogram

TENANTS = {"tenants": {"team": {"keys": ["key"]}}}
KEY = {"x-api-key": "key"}


def parse(page):
    families = text_string_to_metric_families(page)
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in families
        for sample in family.samples
    }


async def scrape(running):
    async with running.http.get(f"{running.admin_url}/metrics") as response:
        return parse(await response.text())


async def test_latencies_and_tenants_reach_prometheus_and_otlp_alike(tokenizer, receiver):
    async with cluster(tokenizer, 1, TENANTS | {"otlp_endpoint": receiver.url}) as running:
        body = chat(text(300), max_tokens=5)
        usage = (await running.post(body, headers=KEY)).json["usage"]
        streamed = body | {"stream": True}
        async with running.http.post(running.url + CHAT, json=streamed, headers=KEY) as response:
            await response.read()
        await running.post(b"{", headers=KEY)
        samples = await scrape(running)
        receiver.metrics.clear()
        tenants = "warmroute_tenant_requests"
        await until(
            lambda: tenants in receiver.metrics and receiver.metrics[tenants].sum.data_points[1:]
        )
    assert samples["gen_ai_server_time_to_first_token_seconds_count", "sim"] == 1
    assert samples["gen_ai_server_time_per_output_token_seconds_count", "sim"] == 1
    assert samples["warmroute_hold_seconds_count", "sim"] == 2
    assert samples["gen_ai_server_request_duration_seconds_count", "sim", "200", CHAT] == 2
    assert samples["gen_ai_server_request_duration_seconds_count", "", "400", CHAT] == 1
    assert samples["warmroute_tenant_requests_total", "200", "team"] == 2
    assert samples["warmroute_tenant_requests_total", "400", "team"] == 1
    assert samples["warmroute_tenant_tokens_total", "prompt", "team"] == 2 * usage["prompt_tokens"]
    assert samples["warmroute_tenant_tokens_total", "output", "team"] == 10
    assert 0 < samples["warmroute_tenant_tokens_total", "cached", "team"] < usage["prompt_tokens"]

    hold = receiver.metrics["warmroute_hold"]
    (point,) = hold.histogram.data_points
    assert (hold.unit, point.count, sum(point.bucket_counts)) == ("s", 2, 2)
    assert point.sum == samples["warmroute_hold_seconds_sum", "sim"]
    assert len(point.bucket_counts) == len(point.explicit_bounds) + 1
    (up,) = receiver.metrics["warmroute_worker_up"].gauge.data_points
    assert (attributes(up), up.as_double) == ({"worker": "worker-0"}, 1)
    assert receiver.metrics["warmroute_requests"].sum.data_points[0].as_double == 2


async def test_a_client_cannot_make_new_series(tokenizer):
    async with cluster(tokenizer, 1) as running:
        seen = []
        for number in range(3):
            await running.post(chat("Hi", model=f"model-{number}"))
            await running.post({}, f"/path-{number}")
            await running.post({}, f"/v1/responses/id-{number}/cancel")
            seen.append({key for key in await scrape(running) if "request" in key[0]})
    assert seen[0] == seen[1] == seen[2] != set()


async def test_otlp_reads_the_routers_state_only_on_the_loop(tokenizer, receiver, monkeypatch):
    threads, read_state = set(), setup.read_state

    def spy(*parts):
        threads.add(threading.current_thread())
        return read_state(*parts)

    monkeypatch.setattr(setup, "read_state", spy)
    async with cluster(tokenizer, 1, {"otlp_endpoint": receiver.url}):
        await until(lambda: receiver.metrics)
    assert threads == {threading.current_thread()}


def test_series_past_the_limit_are_counted_together():
    counter = Counter("things", "Things", ["name"])
    for number in [*range(MAX_SERIES + 50), 0]:
        counter.add((number,))
    samples = parse(render([counter.read()]).decode())
    assert len(samples) == MAX_SERIES + 1
    assert (samples["things_total", "0"], samples["things_total", "other"]) == (2, 50)


def test_a_bucket_includes_its_upper_bound_and_a_label_stays_text():
    histogram, name = Histogram("a.wait", "Waits", ["a.name"], (1, 2)), 'say "a\\b"\n'
    for seconds in (0.5, 1, 1.5, 9):
        histogram.add((name,), seconds)
    samples = parse(render([histogram.read()]).decode())
    assert [samples["a_wait_seconds_bucket", name, le] for le in ("1.0", "2.0", "+Inf")] == [
        2,
        3,
        4,
    ]
    assert samples["a_wait_seconds_sum", name] == 12
