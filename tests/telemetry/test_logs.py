import json
import logging

import aiohttp
import pytest
from aiohttp import web

from tests.support.cluster import CHAT, INSTANT, chat, cluster, sim_workers, text
from tests.support.command import ANY_PORTS, read_until, started
from tests.support.scripted import TOKEN, scripted_worker, stream
from warmroute.proxy import intake
from warmroute.telemetry.logs import JsonFormatter, TextFormatter

MARK = "hush"
KEY = f"{MARK}-tenant-key"
PROMPT = f"{MARK} prompt {text(200)}"
PATHS = (CHAT, "/v1/messages", "/v1/completions", "/v1/responses", "/v1/cache/warm")


def body_for(path, **fields):
    marked = {"cache_salt": f"{MARK}-salt", "prompt_cache_key": f"{MARK}-hint", "user": MARK}
    prompt = {"/v1/completions": {"prompt": PROMPT}, "/v1/responses": {"input": PROMPT}}
    return {"model": "sim"} | prompt.get(path, chat(PROMPT)) | marked | fields


def quoting(status):
    async def answer(request):
        message = f"{await request.text()} {request.headers['Authorization']}"
        error = {"error": {"message": message, "code": status}}
        if json.loads(await request.text()).get("stream"):
            return await stream(request, TOKEN, f"data: {json.dumps(error)}\n\n".encode())
        return web.json_response(error, status=status)

    return answer


async def test_no_secret_or_prompt_reaches_logs_spans_or_metrics(tokenizer, receiver):
    env = {
        "WARMROUTE_LOG_LEVEL": "debug",
        "WARMROUTE_LOG_FORMAT": "json",
        "WARMROUTE_OTLP_ENDPOINT": receiver.url,
        "WARMROUTE_API_KEYS": KEY,
        "WARMROUTE_WORKER_API_KEY": f"{MARK}-worker-key",
        "WARMROUTE_SALT_SECRET": f"{MARK}-salt-secret",
        "WARMROUTE_ADMIN_TOKEN": f"{MARK}-admin-token",
        "OTEL_EXPORTER_OTLP_HEADERS": f"key={MARK}-collector-key,Bearer {MARK}-mistyped",
    }
    statuses = []

    async def other_model(_):
        return web.json_response({"data": [{"id": "faulty", "root": str(tokenizer)}]})

    async def post(path, body, key=KEY):
        headers = {
            "Authorization": f"Bearer {key}",
            "Content-Type": "application/json",
            "Cookie": f"session={MARK}",
            "x-session-id": MARK,
            "x-request-id": f"request-{len(statuses)}",
            "traceparent": f"00-{len(statuses) + 1:032x}-{1:016x}-01",
            "tracestate": f"vendor={MARK},{MARK} !",
        }
        data = body if isinstance(body, str) else json.dumps(body)
        async with http.post(f"{url}{path}?key={MARK}", data=data, headers=headers) as response:
            statuses.append(response.status)
            return await response.text()

    async with (
        sim_workers(tokenizer, INSTANT) as (sim,),
        scripted_worker(tokenizer, models=other_model) as (faulty, routes),
        started("serve", "--worker", sim.url, "--worker", faulty, *ANY_PORTS, env=env) as process,
        aiohttp.ClientSession() as http,
    ):
        ready = await read_until(process, r'serving on (\S+), admin on ([^"]+)')
        url = ready[1]
        for path in PATHS:
            await post(path, body_for(path))
            await post(path, body_for(path, stream=True))
        await post("/v1/messages/count_tokens", body_for(CHAT))
        assert set(statuses) == {200}
        await post(CHAT, body_for(CHAT), key=f"{MARK}-wrong-key")
        await post(CHAT, body_for(CHAT, model=MARK))
        await post(CHAT, body_for(CHAT, messages=PROMPT))
        await post(CHAT, f'{{"{PROMPT}')
        await post(f"/{MARK}", {})
        await post(f"/v1/responses/{MARK}/cancel", {})
        for status in (400, 500):
            routes["completions"] = routes["tokenize"] = quoting(status)
            for streamed in (True, False):
                assert PROMPT[:20] in await post(
                    CHAT, body_for(CHAT, model="faulty", stream=streamed)
                )
        assert set(statuses) == {200, 400, 401, 404, 500}
        admin = {"Authorization": f"Bearer {env['WARMROUTE_ADMIN_TOKEN']}"}
        async with http.get(f"{ready[2]}/metrics", headers=admin) as response:
            metrics = await response.text()
        await receiver.requests(len(statuses))
        process.terminate()
        logs = ready.string + (await process.communicate())[0].decode()

    assert "warmroute_tenant_tokens_total" in metrics and receiver.metrics
    assert MARK not in logs.lower()
    assert MARK not in metrics
    assert not [body for body in receiver.bodies if MARK.encode() in body]
    lines = [json.loads(line) for line in logs.splitlines()]
    ends = [line for line in lines if "status" in line]
    assert [(line["request_id"], int(line["trace_id"], 16)) for line in ends] == [
        (f"request-{at}", at + 1) for at in range(len(statuses))
    ]
    assert (ends[0]["message"], ends[0]["worker"]) == (f"POST {CHAT}", "worker-0")
    *_, failure = [line for line in lines if "failed on" in line["message"]]
    assert failure["request_id"] == ends[-1]["request_id"]


@pytest.mark.parametrize("formatter", [JsonFormatter, TextFormatter])
async def test_a_crash_is_logged_with_its_request_but_not_its_message(
    tokenizer, monkeypatch, caplog, formatter
):
    def crash(raw, *_):
        try:
            raise KeyError(raw)
        except KeyError as error:
            raise ValueError(raw) from error

    monkeypatch.setattr(intake, "parse_turn", crash)
    monkeypatch.setattr(caplog.handler, "formatter", formatter())
    async with cluster(tokenizer, 1) as running:
        headers = {"x-request-id": "mine"}
        async with running.http.post(running.url + CHAT, data=PROMPT, headers=headers) as response:
            assert response.status == 500
        logging.getLogger("warmroute").error("afterwards")
    assert all(part in caplog.text for part in ("mine", "ValueError", "KeyError", "in crash"))
    assert MARK not in caplog.text
    assert "mine" not in caplog.text.partition("afterwards")[2]
