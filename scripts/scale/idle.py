"""A real router that has nothing to do but watch stand-ins for idle workers."""

import asyncio
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

import aiohttp
import zmq
import zmq.asyncio
from aiohttp import web

from tests.support.command import ANY_PORTS, read_until, started
from warmroute.tasks import stop
from warmroute_bench.overhead.usage import cpu_seconds, family, resident_bytes
from warmroute_bench.worker import write_tokenizer

_LOOPBACK = "127.0.0.1"
_LABELS = 'engine="0",model_name="model"'
_OPTIONS = ",".join(f'option_{number}="None"' for number in range(38))
# The size of vLLM 0.36's page: 80 KB in about 940 lines, most of them buckets.
_METRICS = "\n".join(
    [
        "process_start_time_seconds 1.7e+09",
        f"vllm:kv_cache_usage_perc{{{_LABELS}}} 0.0",
        f"vllm:prompt_tokens_total{{{_LABELS}}} 0.0",
        f"vllm:generation_tokens_total{{{_LABELS}}} 0.0",
        *(
            f'vllm:request_time_{n // 20}_seconds_bucket{{{_LABELS},le="{n}.0"}} 0.0'
            for n in range(935)
        ),
        f'vllm:cache_config_info{{block_size="16",{_OPTIONS}}} 1.0\n',
    ]
)


async def _replay_nothing(socket: zmq.asyncio.Socket) -> None:
    while True:
        client, *_ = await socket.recv_multipart()
        await socket.send_multipart([client, b"", b"", b"\xff" * 8, b""])


async def _stand_in(stack: AsyncExitStack, context: zmq.asyncio.Context, tokenizer: Path) -> str:
    live, replay = (stack.enter_context(context.socket(kind)) for kind in (zmq.PUB, zmq.ROUTER))
    ports = [socket.bind_to_random_port(f"tcp://{_LOOPBACK}") for socket in (live, replay)]
    stack.push_async_callback(stop, [asyncio.create_task(_replay_nothing(replay))])
    source = {"endpoint": f"tcp://*:{ports[0]}", "replay_endpoint": f"tcp://*:{ports[1]}"}

    async def answer(request: web.BaseRequest) -> web.Response:
        match request.path:
            case "/health":
                return web.Response()
            case "/metrics":
                return web.Response(text=_METRICS)
            case "/v1/models":
                return web.json_response({"data": [{"id": "model", "root": str(tokenizer)}]})
            case "/kv_event_sources":
                return web.json_response({"0": source})
        return web.Response(status=404)

    await (runner := web.ServerRunner(web.Server(answer, access_log=None))).setup()
    stack.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, _LOOPBACK, 0).start()
    return f"http://{_LOOPBACK}:{runner.addresses[0][1]}"


async def idle(workers: int, seconds: float) -> dict[str, float]:
    """Counts the router and its embedded Valkey."""
    async with AsyncExitStack() as stack:
        tokenizer = write_tokenizer(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        stack.callback((context := zmq.asyncio.Context()).destroy, 0)
        flags = [f"--worker={await _stand_in(stack, context, tokenizer)}" for _ in range(workers)]
        router = await stack.enter_async_context(started("serve", *ANY_PORTS, *flags))
        admin = (await read_until(router, r"admin on (\S+)"))[1]
        assert router.stdout
        stack.callback(asyncio.create_task(router.stdout.read()).cancel)
        stack.push_async_callback(router.wait)
        stack.callback(router.terminate)
        # Past the first look at each worker's silence.
        await asyncio.sleep(4)
        pids = family(router.pid)
        before = cpu_seconds(pids)
        await asyncio.sleep(seconds)
        row = {"core": (cpu_seconds(pids) - before) / seconds, "memory": resident_bytes(pids)}
        async with aiohttp.ClientSession() as http, http.get(f"{admin}/api/workers") as reply:
            assert not any(worker["problem"] for worker in (await reply.json())["workers"])
    return row
