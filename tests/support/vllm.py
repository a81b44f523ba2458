"""Real vLLM servers on the CPU, for tests and benchmarks. `make vllm` installs the build."""

import json
import os
import random
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from scripts import processor

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SERVED = "smol"
HOME = Path(os.environ.get("TEST_VLLM_DIR") or Path(__file__).parents[2] / ".vllm").absolute()

_EXECUTABLE = HOME / "venv/bin/vllm"
_HOST = "127.0.0.1"
_MODEL_CONTEXT = 8192
_CACHED_VALUES_PER_TOKEN = 30 * 2 * 3 * 64  # Layers, key and value, KV heads, head size.
_START_SECONDS = 600
_STOP_SECONDS = 30
_ENV = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    # Send no usage reports, and keep vLLM's internal sockets on loopback.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": _HOST,
    "GLOO_SOCKET_IFNAME": "lo",
}
_SHARED_FLAGS = [
    f"--served-model-name={SERVED}",
    "--enable-auto-tool-choice",
    "--tool-call-parser=hermes",
]

# Below the range Linux gives to outgoing connections, so a port stays free across a restart.
_untried_ports = random.SystemRandom().sample(range(20000, 32000), 2000)


def require_vllm():
    """Skip the calling test if vLLM cannot run here; fail it if `make test-vllm` lacks vLLM."""
    import pytest  # Imported here so that benchmarks can use this module without pytest.

    if reason := processor.why_unsupported():
        pytest.skip(f"REAL vLLM NOT TESTED: {reason}")
    if not _EXECUTABLE.exists():
        reason = f"vLLM is not installed in {HOME}; `make vllm` installs it"
        if os.environ.get("TEST_REQUIRE_VLLM"):
            pytest.fail(reason, pytrace=False)
        pytest.skip(f"REAL vLLM NOT TESTED: {reason}")


def template_path(name):
    """Return a template from vLLM's source: qwen3, qwen3coder, glm4, glm5, llama3.2, mistral."""
    path = HOME / "templates" / f"{name}.jinja"
    if not path.exists():
        installed = sorted(other.stem for other in path.parent.glob("*.jinja"))
        raise FileNotFoundError(f"no template {name!r} in {path.parent}, which has {installed}")
    return path


class Server:
    """One vLLM server, reached at `url` and writing to the file `log`."""

    def __init__(self, arguments, env=None, core=None):
        self.port = free_port()
        self.url = f"http://{_HOST}:{self.port}"
        self._folder = Path(tempfile.mkdtemp(prefix="vllm-"))
        self.log = self._folder / "server.log"
        self._command = [] if core is None else ["taskset", "--cpu-list", str(core)]
        self._command += [_EXECUTABLE, *arguments, f"--host={_HOST}", f"--port={self.port}"]
        self._env = os.environ | _ENV | (env or {})
        self._guard = self._process = None

    def launch(self):
        """Start the server without waiting for it."""
        self._guard = start_guard()
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(
                self._command,
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=self._guard.pid,
            )

    def wait_until_healthy(self):
        deadline = time.monotonic() + _START_SECONDS
        while not self._is_healthy():
            if (status := self._process.poll()) is not None:
                raise self._start_error(f"exited with status {status}")
            if time.monotonic() > deadline:
                raise self._start_error(f"was not healthy after {_START_SECONDS} s")
            time.sleep(0.25)

    def stop(self):
        """Shut down as an operator would, with SIGTERM."""
        if self._process:
            self._process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_STOP_SECONDS)
        self.kill()

    def kill(self):
        """End all the server's processes at once, as a crash would."""
        if self._guard:
            os.killpg(self._guard.pid, signal.SIGKILL)
            self._guard.communicate()
        if self._process:
            self._process.wait()
            self._remove_host_cache()
        self._guard = self._process = None

    def restart(self):
        """Stop the server if it is running, then start it on the same ports and wait for it."""
        self.stop()
        self.launch()
        self.wait_until_healthy()

    def close(self):
        """Stop the server and delete its log and sockets."""
        try:
            self.stop()
        finally:
            self.kill()  # Reached with work to do when Ctrl-C cuts the shutdown short.
            shutil.rmtree(self._folder)

    def _remove_host_cache(self):
        # vLLM leaves the host tier's file in /dev/shm unless it shuts down in good order.
        log = self.log.read_text(errors="replace")
        for name in re.findall(r"Created mmap file /dev/shm/([\w.-]+)", log):
            for segment in Path("/dev/shm").glob(f"{name}*"):
                segment.unlink(missing_ok=True)

    def _is_healthy(self):
        with closing(HTTPConnection(_HOST, self.port, timeout=5)) as connection:
            try:
                connection.request("GET", "/health")
                return connection.getresponse().status == 200
            except (OSError, HTTPException):
                return False

    def _start_error(self, problem):
        # Long enough to reach the engine's traceback, which the API server's own follows.
        tail = self.log.read_text(errors="replace").splitlines()[-150:]
        return RuntimeError("\n".join([f"vLLM at {self.url} {problem}. Its log ends:", *tail]))


class Worker(Server):
    """A server that runs the model.

    `blocks` is the size of the KV cache; vLLM reserves one block, and `max_model_len` fits the
    rest. With `events="bind"` the worker binds `events_endpoint`, with "connect" the subscriber
    must, and with None there are no KV events. The worker always binds `replay_endpoint`.
    """

    def __init__(
        self, *flags, model=MODEL, blocks=64, block_size=128, events="bind", env=None, core=None
    ):
        if events not in ("bind", "connect", None):
            raise ValueError(f"events must be 'bind', 'connect' or None, not {events!r}")
        dtype, width = ("bfloat16", 2) if "avx512_bf16" in processor.features() else ("float32", 4)
        self.max_model_len = min(_MODEL_CONTEXT, (blocks - 1) * block_size)
        arguments = [
            "serve",
            model,
            *_SHARED_FLAGS,
            f"--dtype={dtype}",
            f"--block-size={block_size}",
            f"--kv-cache-memory-bytes={blocks * block_size * _CACHED_VALUES_PER_TOKEN * width}",
            f"--max-model-len={self.max_model_len}",
            "--enforce-eager",
            "--enable-prefix-caching",
            "--enable-prompt-tokens-details",
            "--enable-scale-out",  # Serves the render endpoints.
            *flags,
        ]
        super().__init__(arguments, {"VLLM_SERVER_DEV_MODE": "1"} | (env or {}), core)
        self.events_endpoint = self.replay_endpoint = None
        if events:
            self.events_endpoint = self._endpoint(events, "events")
            self.replay_endpoint = self._endpoint(events, "replay")
            config = {
                "enable_kv_cache_events": True,
                "endpoint": self.events_endpoint,
                "replay_endpoint": self.replay_endpoint,
            }
            self._command.append(f"--kv-events-config={json.dumps(config)}")

    def _endpoint(self, events, name):
        # vLLM publishes on a bound TCP socket only for a wildcard address; ipc:// stays local.
        return (
            f"ipc://{self._folder / name}" if events == "bind" else f"tcp://{_HOST}:{free_port()}"
        )


@contextmanager
def render_server(*flags):
    """Run a server that renders and tokenizes requests but loads no weights."""
    with running([Server(["launch", "render", MODEL, *_SHARED_FLAGS, *flags])]) as (server,):
        yield server


@contextmanager
def vllm_worker(*flags, **options):
    """Run one worker. `flags` go to `vllm serve` and win over ours; `Worker` lists the options."""
    with running([Worker(*flags, **options)]) as (worker,):
        yield worker


def vllm_workers(count, *flags, **options):
    """Run a list of `count` like workers, started together and pinned to a core each."""
    cores = sorted(os.sched_getaffinity(0))
    return running([Worker(*flags, core=cores[n % len(cores)], **options) for n in range(count)])


@contextmanager
def running(servers):
    """Start these servers together, and close them afterwards."""
    with ExitStack() as stack:
        for server in servers:
            stack.callback(server.close)
            server.launch()
        for server in servers:
            server.wait_until_healthy()
        yield servers


def start_guard():
    """Start a process group that ends however this process ends, SIGKILL included."""
    return subprocess.Popen(
        ["sh", "-c", "read -r line; kill -s KILL 0"], stdin=subprocess.PIPE, process_group=0
    )


def free_port():
    while True:
        port = _untried_ports.pop()
        with suppress(OSError), socket.socket() as probe:
            probe.bind((_HOST, port))
            return port
