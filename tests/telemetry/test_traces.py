import asyncio

from aiohttp import web
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from tests.support.cluster import CHAT, chat, cluster, router_for, text, until
from tests.support.scripted import DONE, TOKEN, scripted_worker, stream
from tests.telemetry.receiver import attributes

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
SAMPLED, UNSAMPLED = f"00-{TRACE}-{PARENT}-01", f"00-{TRACE}-{PARENT}-00"
STATUS = "http.response.status_code"


def sent(running):
    return {name.lower(): value for name, value in running.last_received().headers.items()}


async def test_a_trace_joins_client_router_and_worker_and_holds_the_decision(tokenizer, receiver):
    async with cluster(tokenizer, 2, {"otlp_endpoint": receiver.url}) as running:
        await running.post(chat(text(600)))
        await running.settle()
        headers = {"traceparent": SAMPLED, "tracestate": "vendor=1", "x-request-id": "mine"}
        result = await running.post(chat(text(600), "Yes", "Go on"), headers=headers)
        first, server = await receiver.requests(2)
        attempt = receiver.attempts[1]
        told = running.sims[result.worker].received[-1].headers
    assert first.trace_id.hex() != TRACE and not first.parent_span_id
    assert (server.trace_id.hex(), server.parent_span_id.hex()) == (TRACE, PARENT)
    assert (attempt.trace_id, attempt.parent_span_id) == (server.trace_id, server.span_id)
    assert told["traceparent"] == f"00-{TRACE}-{attempt.span_id.hex()}-01"
    assert told["tracestate"] == "vendor=1"
    assert (server.name, attempt.name) == (f"POST {CHAT}", "chat sim")
    assert attributes(server)["warmroute.request_id"] == "mine"
    assert server.start_time_unix_nano < attempt.start_time_unix_nano < attempt.end_time_unix_nano
    decision = attributes(attempt)
    assert decision["warmroute.policy"] == "warmroute"
    assert decision["warmroute.worker"] == f"worker-{result.worker}"
    assert decision["warmroute.runner_up.worker"] == f"worker-{1 - result.worker}"
    assert decision["warmroute.cost"] < decision["warmroute.runner_up.cost"]
    assert decision["warmroute.predicted_cached_tokens"] == result.predicted > 0
    assert decision["gen_ai.usage.cache_read.input_tokens"] == result.cached
    assert decision["warmroute.transfer"] == "none"
    assert decision["warmroute.hold_seconds"] > 0
    assert receiver.resource["service.name"] == "warmroute"


async def test_an_unsampled_trace_is_passed_on_and_a_malformed_one_replaced(tokenizer, receiver):
    malformed = ["nonsense", f"00-{'0' * 32}-{PARENT}-01", f"ff-{TRACE}-{PARENT}-01", "é" * 999]
    async with cluster(tokenizer, 1, {"otlp_endpoint": receiver.url}) as running:
        await running.post(chat("Hi"), headers={"traceparent": UNSAMPLED})
        _, trace, _, flags = sent(running)["traceparent"].split("-")
        assert (trace, flags) == (TRACE, "00")
        traces = []
        for header in malformed:
            await running.post(chat("Hi"), headers={"traceparent": header, "tracestate": "a=1"})
            assert "tracestate" not in sent(running)
            traces.append(sent(running)["traceparent"].split("-")[1])
        servers = await receiver.requests(len(malformed))
    assert [span.trace_id.hex() for span in servers] == traces
    assert TRACE not in traces and not any(span.parent_span_id for span in servers)


async def test_with_tracing_off_the_clients_header_is_untouched(tokenizer):
    async with cluster(tokenizer, 1) as running:
        for header in (SAMPLED, "nonsense"):
            await running.post(chat("Hi"), headers={"traceparent": header})
            assert sent(running)["traceparent"] == header
        await running.post(chat("Hi"))
        assert "traceparent" not in sent(running)


async def test_each_attempt_has_its_own_span(tokenizer, receiver):
    parents = []

    async def busy_once(request):
        parents.append(request.headers["traceparent"].split("-")[2])
        return await stream(request, TOKEN, DONE) if parents[1:] else web.Response(status=503)

    async with (
        scripted_worker(tokenizer, completions=busy_once) as (one, _),
        scripted_worker(tokenizer, completions=busy_once) as (two, _),
        router_for([one, two], otlp_endpoint=receiver.url) as running,
    ):
        await until(lambda: all(worker.models for worker in running.workers))
        async with running.stream(chat("Hi")) as response:
            await response.read()
        (server,) = await receiver.requests(1)
    failed, answered = receiver.attempts
    assert [failed.span_id.hex(), answered.span_id.hex()] == parents
    assert [attributes(span)[STATUS] for span in (failed, answered, server)] == [503, 200, 200]
    assert failed.status.code == Status.STATUS_CODE_ERROR != server.status.code
    assert attributes(answered)["gen_ai.response.time_to_first_chunk"] > 0


async def test_broken_and_abandoned_streams_do_not_count_as_successes(tokenizer, receiver):
    async def breaks(request):
        return await stream(request, TOKEN)

    async def stalls(request):
        await stream(request, TOKEN)
        await asyncio.Event().wait()

    async with (
        scripted_worker(tokenizer, completions=breaks) as (url, routes),
        router_for([url], otlp_endpoint=receiver.url) as running,
    ):
        async with running.stream(chat("Hi")) as response:
            await response.read()
        routes["completions"] = stalls
        async with running.stream(chat("Hi")) as response:
            await response.content.readany()
            response.close()
        servers = await receiver.requests(2)
    assert [attributes(span)[STATUS] for span in servers] == [502, 499]


async def test_refusals_and_calls_by_load_are_traced_and_probes_are_not(tokenizer, receiver):
    count = "/v1/messages/count_tokens"
    async with cluster(tokenizer, 1, {"otlp_endpoint": receiver.url}) as running:
        (await running.http.get(f"{running.url}/health")).release()
        await running.post(b"{")
        await running.post({}, "/anything")
        await running.post(chat("Hi"), count)
        servers = await receiver.requests(3)
        told = running.last_received(count).headers["traceparent"]
    assert [(span.name, attributes(span)[STATUS]) for span in servers] == [
        (f"POST {CHAT}", 400),
        ("POST unknown", 404),
        (f"POST {count}", 200),
    ]
    (forward,) = receiver.attempts
    assert forward.span_id.hex() in told and forward.parent_span_id == servers[2].span_id
