"""The files in deploy/, read by the real Compose, systemd, Valkey, vLLM and router."""

import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp
import pytest
import redis
import yaml

from tests.k8s.images import ROOT, build, in_context, write_context
from tests.k8s.units import SOURCE, Node
from tests.support import vllm
from tests.support.cluster import CHAT, INSTANT, chat, sim_workers
from tests.support.command import ANY_PORTS, read_until, run, started
from tests.support.kubernetes import tool
from tests.support.pool import wait_for
from warmroute_pool import SUPPORTED_VLLM
from warmroute_pool.monitor import advice
from warmroute_pool.options import read_options

pytestmark = pytest.mark.k8s

DEPLOY = ROOT / "deploy"
GUIDE = (ROOT / "docs/gpu-nodes.md").read_text()
SECRETS = ["API_KEYS", "ADMIN_TOKEN", "WORKER_API_KEY", "INDEX_PASSWORD", "POOL_PASSWORD"]
ROUTER, WORKER = "warmroute.service", "warmroute-worker@1.service"
INDEX, POOL = "warmroute-valkey@index.service", "warmroute-valkey@pool.service"

# Run by vLLM's Python. It reads a list of command lines, and prints what vLLM made of each.
PARSE = """
import dataclasses, importlib, json, sys
from vllm.entrypoints.cli.serve import ServeSubcommand, validate_parsed_serve_args
from vllm.utils.argparse_utils import FlexibleArgumentParser

parser = FlexibleArgumentParser()
ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
results = []
for line in json.load(sys.stdin):
    validate_parsed_serve_args(args := parser.parse_args(line))
    extra = args.kv_transfer_config.kv_connector_extra_config
    getattr(importlib.import_module(extra["spec_module_path"]), extra["spec_name"])
    for tier in extra["secondary_tiers"]:
        getattr(importlib.import_module(tier["module_path"]), tier["type"])
    results.append(vars(args))
print(json.dumps(results, default=lambda v: vars(v) if dataclasses.is_dataclass(v) else None))
"""


@pytest.fixture(scope="module")
def context(tmp_path_factory):
    return write_context(tmp_path_factory.mktemp("context"))


@pytest.fixture(scope="module")
def image(context, tmp_path_factory):
    folder = tmp_path_factory.mktemp("router")
    (python := folder / "base").mkdir()
    (python / "python3").symlink_to(Path(sys.executable).resolve())
    (python / "valkey-server").symlink_to(tool("valkey-server"))
    return build(DEPLOY / "Dockerfile", context, folder / "image", python)


@pytest.fixture(scope="module")
def vllm_image(context, tmp_path_factory):
    """Its base is an environment that sees vLLM's packages, and takes what pip installs."""
    vllm.require_vllm()
    folder = tmp_path_factory.mktemp("vllm")
    subprocess.check_call([vllm.HOME / "venv/bin/python", "-m", "venv", folder / "base"])
    (ours,), (theirs,) = (
        home.glob("lib/python*/site-packages") for home in (folder / "base", vllm.HOME / "venv")
    )
    (ours / "vllm.pth").write_text(str(theirs))
    return build(DEPLOY / "Dockerfile.vllm", context, folder / "image", folder / "base/bin")


@pytest.fixture(scope="module")
def env_file(tmp_path_factory):
    """Made by the guide's own commands."""
    folder = tmp_path_factory.mktemp("compose")
    shutil.copy(DEPLOY / "compose.env.example", folder)
    commands = re.search(r"(?s)```sh\ncd deploy\n(.*?)```", GUIDE)[1]
    subprocess.check_call(["sh", "-ec", commands], cwd=folder)
    return folder / ".env"


def compose(env_file, *flags, **variables):
    command = [
        tool("docker-compose"),
        "-f",
        DEPLOY / "compose.yaml",
        *flags,
        "--env-file",
        env_file,
    ]
    env = {"HOME": str(env_file.parent), **variables}
    return subprocess.run([*command, "config", "--format=json"], env=env, capture_output=True)


def model(env_file, *flags, **variables):
    result = compose(env_file, *flags, **variables)
    assert (result.returncode, result.stderr) == (0, b"")
    # Compose prints a literal dollar sign as two.
    return json.loads(result.stdout.replace(b"$$", b"$"))


@pytest.fixture(scope="module")
def services(env_file):
    return model(env_file)["services"]


@pytest.fixture
def node():
    # pytest's own folders have names too long for a socket.
    with tempfile.TemporaryDirectory() as folder:
        yield Node(Path(folder))


@asynccontextmanager
async def valkey(command, env=None):
    path = {"PATH": f"{Path(tool('valkey-server')).parent}:{os.environ['PATH']}"}
    async with started(command=command, env=path | (env or {})) as process:
        await read_until(process, r"(?i)ready to accept connections")
        yield process


@asynccontextmanager
async def compose_valkey(service, url):
    """Yields `url` as it is on loopback, where the service's own command now listens."""
    port = vllm.free_port()
    command = [*service["entrypoint"], *service["command"], "--bind", "127.0.0.1", "--port", port]
    async with valkey(map(str, command), service["environment"]) as process:
        password = urlsplit(url).password
        assert password not in Path(f"/proc/{process.pid}/cmdline").read_text()
        with pytest.raises(redis.AuthenticationError), redis.Redis(port=port) as stranger:
            stranger.ping()
        _, program, *check = service["healthcheck"]["test"]
        probe = {"command": [tool(program), "-p", str(port), *check]}
        assert (await run(**probe, env=service["environment"]))[0] == 0
        yield f"redis://:{password}@127.0.0.1:{port}"


def assert_fit_for_the_pool(url):
    with redis.from_url(url, decode_responses=True) as store:
        config = store.config_get("maxmemory*", "save")
    sizes = int(config["maxmemory"]), int(config["maxmemory-samples"])
    assert config["save"] == "" and advice(config["maxmemory-policy"], *sizes) == []


async def ask(http, url, key=None):
    """Returns the status, once the router has a worker."""
    headers = {"x-api-key": key} if key else {}
    async with asyncio.timeout(60):
        while True:
            async with http.post(url + CHAT, json=chat("Hi"), headers=headers) as response:
                if response.status != 503:
                    return response.status
            await asyncio.sleep(0.1)


def seconds(span):
    """Of a time as Compose or systemd prints it."""
    return sum(int(n) * (60 if unit == "m" else 1) for n, unit in re.findall(r"(\d+)([ms])", span))


def test_the_build_context_holds_no_secret_and_no_environment(context):
    for path in ("deploy/.env", "router/.env", ".venv/bin/python", ".git/config", "models/x.bin"):
        assert not in_context(path)
    assert (context / "router/warmroute/admin/static/index.html").exists()
    assert not list(context.rglob("__pycache__"))


def test_the_router_image_installs_the_pinned_versions(image):
    assert (image.user, image.entrypoint) == ("10001:10001", ["warmroute"])
    (system,) = image.left_out
    assert "valkey-server" in system and "--uid 10001" in system
    frozen = subprocess.check_output(["pip", "freeze"], env=image.env, text=True).splitlines()
    pins = [line.split()[0] for line in (ROOT / "constraints.txt").read_text().splitlines()]
    installed = {line.lower().replace("_", "-") for line in frozen if "warmroute" not in line}
    assert len(installed) > 20 and installed <= set(pins)


async def test_the_router_image_serves_from_its_own_simulated_worker_on_a_read_only_root(image):
    status, output = await run(**image.container(["sh", "-c", "id -u; touch opt/x"]))
    assert status and "10001" in output and "Read-only file system" in output
    simulator = image.container(["python", "-m", "warmroute_bench.worker"])
    ports = ("--port=0", *(f"--{name}-port={vllm.free_port()}" for name in ("events", "replay")))
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        worker = await enter(started(image.path("/tmp/model"), *ports, **simulator))
        url = (await read_until(worker, r"simulating sim on (\S+)"))[1]
        router = await enter(started("serve", "--worker", url, *ANY_PORTS, **image.container()))
        http = await enter(aiohttp.ClientSession())
        match = await read_until(router, r"serving on (\S+), admin on (\S+)")
        assert "started an embedded valkey-server" in match.string
        assert await ask(http, match[1]) == 200
        async with http.get(match[2]) as dashboard:
            assert dashboard.status == 200
        router.terminate()
        assert await router.wait() == 0


def test_the_vllm_image_adds_the_pool_and_replaces_nothing_of_vllms(vllm_image):
    assert vllm_image.base.startswith(f"vllm/vllm-openai:v{SUPPORTED_VLLM}.")
    assert (vllm_image.user, vllm_image.entrypoint) == ("2000:0", ["vllm", "serve"])
    listing = ["python3", "-m", "pip", "list", "--local", "--format=json"]
    added = {p["name"] for p in json.loads(subprocess.check_output(listing, env=vllm_image.env))}
    assert "warmroute-pool" in added
    assert added <= {"warmroute-pool", "hiredis", "redis", "xxhash", "pip", "setuptools"}


def test_compose_names_the_images_that_the_guide_builds(services):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    for service, file in (("router", "Dockerfile"), ("worker-0", "Dockerfile.vllm")):
        assert services[service]["image"].endswith(f":{version}")
        assert f"-f deploy/{file} -t {services[service]['image']} ." in GUIDE


def test_the_guide_makes_private_and_distinct_secrets(env_file):
    values = dict(re.findall(r"(?m)^(\w+)=(.*)", env_file.read_text()))
    assert len({values[name] for name in SECRETS if len(values[name]) >= 32}) == len(SECRETS)
    assert env_file.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("name", SECRETS)
def test_compose_refuses_to_start_without_a_secret(env_file, name):
    assert re.search(rf"(?m)^{name}=$", (DEPLOY / "compose.env.example").read_text())
    result = compose(env_file, **{name: ""})
    assert result.returncode and f"set {name} in deploy/.env".encode() in result.stderr


@pytest.mark.parametrize("gpus", [1, 2, 4, 8])
def test_compose_gives_each_gpu_a_worker_and_publishes_only_the_router(env_file, gpus):
    whole = model(env_file, COMPOSE_PROFILES=f"{gpus}-gpus" if gpus > 1 else "")
    services = whole["services"]
    for service in services.values():
        assert service["read_only"] and service["cap_drop"] == ["ALL"]
        assert not service.keys() & {"network_mode", "ipc", "privileged"}
    published = [
        (name, port["host_ip"], port["target"])
        for name, service in services.items()
        for port in service.get("ports", ())
    ]
    assert published == [("router", "127.0.0.1", 8000), ("router", "127.0.0.1", 8001)]

    router, workers = services["router"], [services[f"worker-{n}"] for n in range(gpus)]
    assert len(services) == gpus + 3
    name = urlsplit(router["environment"]["WARMROUTE_DISCOVER"]).hostname
    for gpu, worker in enumerate(workers):
        (device,) = worker["deploy"]["resources"]["reservations"]["devices"]
        assert device["device_ids"] == [str(gpu)]
        (shared,) = worker["networks"].keys() & router["networks"].keys()
        assert name in worker["networks"][shared]["aliases"]

    # Each store is on a closed network, with those who use it and nobody else.
    for user, variable, other in (
        (router, "WARMROUTE_REDIS", workers[0]),
        (workers[0], "WARMROUTE_POOL_URL", router),
    ):
        (network,) = services[urlsplit(user["environment"][variable]).hostname]["networks"]
        assert whole["networks"][network]["internal"]
        assert network in user["networks"] and network not in other["networks"]


def test_the_guides_override_gives_each_worker_two_gpus(env_file, tmp_path):
    (override := tmp_path / "override.yaml").write_text(re.search(r"(?s)```yaml(.*?)```", GUIDE)[1])
    services = model(env_file, "-f", override)["services"]
    for name, gpus in (("worker-0", ["0", "1"]), ("worker-1", ["2", "3"])):
        (device,) = services[name]["deploy"]["resources"]["reservations"]["devices"]
        assert device["device_ids"] == gpus


async def test_composes_pool_is_fit_for_its_workers(services):
    url = services["worker-0"]["environment"]["WARMROUTE_POOL_URL"]
    async with compose_valkey(services["pool"], read_options({"url": url}).url) as local:
        assert_fit_for_the_pool(local)


async def test_composes_router_serves_only_those_with_its_keys(image, services, tokenizer):
    service, worker = services["router"], services["worker-0"]
    env = dict(service["environment"])
    assert int(env["WARMROUTE_SHUTDOWN_TIMEOUT"]) < seconds(service["stop_grace_period"])
    config = replace(INSTANT, api_key=worker["environment"]["VLLM_API_KEY"])
    loopback = ("--host", "127.0.0.1", "--admin-host", "127.0.0.1", *ANY_PORTS)
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        (sim,) = await enter(sim_workers(tokenizer, config))
        index = await enter(compose_valkey(services["index"], env["WARMROUTE_REDIS"]))
        here = f"localhost:{urlsplit(sim.url).port}"
        env["WARMROUTE_DISCOVER"] = env["WARMROUTE_DISCOVER"].replace("workers:8000", here)
        env["WARMROUTE_REDIS"] = index
        router = await enter(started(*service["command"], *loopback, env=env, **image.container()))
        http = await enter(aiohttp.ClientSession())
        match = await read_until(router, r"serving on (\S+), admin on (\S+)")
        assert "is not a setting" not in match.string

        assert await ask(http, match[1]) == 401
        assert await ask(http, match[1], env["WARMROUTE_API_KEYS"]) == 200
        for token, status in (("wrong", 401), (env["WARMROUTE_ADMIN_TOKEN"], 200)):
            headers = {"Authorization": f"Bearer {token}"}
            async with http.get(f"{match[2]}/api/workers", headers=headers) as response:
                assert response.status == status
        port = str(urlsplit(match[1]).port)
        check = [word.replace("8000", port) for word in service["healthcheck"]["test"][1:]]
        assert (await run(**image.container(check)))[0] == 0
        with redis.from_url(index) as store:
            await asyncio.to_thread(wait_for, lambda: store.keys("warmroute:*"))
        router.terminate()
        assert await router.wait() == 0
        assert (await run(**image.container(check)))[0] != 0


@pytest.mark.parametrize(
    ("name", "exposure"), [(ROUTER, 20), (INDEX, 20), (POOL, 20), (WORKER, 50)]
)
def test_systemd_accepts_each_unit_and_finds_it_hardened(node, name, exposure):
    result = node.analyze("verify", "--man=no", "--recursive-errors=no", name)
    assert result.returncode == 0 and "warmroute" not in result.stderr, result.stderr
    result = node.analyze("security", "--offline=true", f"--threshold={exposure}", name)
    assert result.returncode == 0, result.stdout


def test_each_units_user_exists_and_may_open_only_the_sockets_it_needs(node):
    create = [tool("systemd-sysusers"), f"--root={node.root}", SOURCE / "users.conf"]
    subprocess.check_call([tool("unshare"), "--map-root-user", *create])
    groups = [line.split(":") for line in (node.root / "etc/group").read_text().splitlines()]
    members = {name: users for name, _, _, users in groups}
    user = {name: node.unit(name).settings["User"] for name in (ROUTER, WORKER, INDEX, POOL)}
    assert members == {
        user[ROUTER]: "",
        user[INDEX]: user[ROUTER],
        user[WORKER]: user[ROUTER],
        user[POOL]: user[WORKER],
    }


async def test_the_pools_unit_is_fit_for_its_workers(node):
    url = read_options({"url": node.unit(WORKER).env["WARMROUTE_POOL_URL"]}).url
    async with valkey(node.unit(POOL).start):
        assert_fit_for_the_pool(url)
        with redis.from_url(url, decode_responses=True) as store:
            assert store.config_get("port") == {"port": "0"}


async def test_the_routers_unit_serves_reloads_and_stops(node, image, tokenizer):
    unit, file = node.unit(ROUTER), node.config / "router.yaml"
    settings = yaml.safe_load(file.read_text())
    assert settings["shutdown_timeout"] < seconds(unit.settings["TimeoutStopSec"])
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        sims = await enter(sim_workers(tokenizer, INSTANT, INSTANT))
        for example, sim in zip(settings["workers"], sims, strict=True):
            file.write_text(file.read_text().replace(example, sim.url))
        await enter(valkey(node.unit(INDEX).start))
        # The guide installs the router where the image has it.
        command = [image.path(unit.start[0]), *unit.start[1:]]
        router = await enter(started(*ANY_PORTS, command=command, env=unit.env))
        http = await enter(aiohttp.ClientSession())
        url = (await read_until(router, r"serving on (\S+),"))[1]
        assert await ask(http, url) == 200
        with redis.from_url(settings["redis"]) as store:
            await asyncio.to_thread(wait_for, lambda: store.keys("warmroute:*"))

        file.write_text(file.read_text() + "api_keys: [new]\n")
        assert (await run(command=unit.reload, env={"MAINPID": str(router.pid)}))[0] == 0
        await read_until(router, "reloaded")
        assert (await ask(http, url), await ask(http, url, "new")) == (401, 200)
        router.terminate()
        assert await router.wait() == 0

    file.write_text("wrokers: []\n")
    status, _ = await run(command=command, env=unit.env)
    assert f"RestartPreventExitStatus={status}\n" in (SOURCE / ROUTER).read_text()


def test_vllm_accepts_both_workers_command_lines(vllm_image, services, node):
    service, unit = services["worker-1"], node.unit(WORKER)
    lines = [[*vllm_image.entrypoint[1:], *service["command"]], unit.start[1:]]
    output = subprocess.check_output(
        ["python3", "-c", PARSE],
        input=json.dumps(lines),
        env=vllm_image.env | vllm._ENV | {"HF_HUB_OFFLINE": "1"},
        cwd=vllm_image.root,
        text=True,
    )
    contained, native = json.loads(output.splitlines()[-1])
    stops = (service["stop_grace_period"], unit.settings["TimeoutStopSec"])
    for args, stop in zip((contained, native), stops, strict=True):
        assert args["enable_prefix_caching"] and args["enable_prompt_tokens_details"]
        assert args["enable_scale_out"] and args["enable_auto_tool_choice"]
        assert (args["served_model_name"], args["max_model_len"]) == (["coder"], 131072)
        assert 0 < args["shutdown_timeout"] < seconds(stop)
        assert args["kv_events_config"]["enable_kv_cache_events"]
        assert args["kv_events_config"]["replay_endpoint"]
        transfer = args["kv_transfer_config"]
        assert transfer["kv_load_failure_policy"] == "recompute"
        assert transfer["kv_connector_extra_config"]["self_describing_kv_events"]
        assert transfer["kv_connector_extra_config"]["cpu_bytes_to_use"] == 16 * 2**30

    assert services["router"]["environment"]["WARMROUTE_DISCOVER"].endswith(f":{contained['port']}")
    workers = yaml.safe_load((node.config / "router.yaml").read_text())["workers"]
    assert workers[1] == f"http://{native['host']}:{native['port']}"
    assert native["kv_events_config"]["endpoint"].startswith("ipc://")
    assert unit.env["CUDA_VISIBLE_DEVICES"] == "1"
