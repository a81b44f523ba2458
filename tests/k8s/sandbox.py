"""A pod's containers as processes, with its own address, volumes and a read-only root.

This checkout's programs stand in for the images. It runs inside the cluster's namespaces.
"""

import asyncio
import json
import os
import re
import shlex
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE

from tests.support import vllm
from tests.support.kubernetes import API_HOST, API_PORT, tool

ROOT = Path(__file__).parents[2]

_SYSTEM_PATH = "/usr/bin:/bin:/usr/sbin:/sbin"
_WITH_PARENT = ("setpriv", "--pdeathsig=KILL")
_OFFLINE = {"HF_HUB_CACHE": HF_HUB_CACHE, "HF_HUB_OFFLINE": "1"}
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc", "/var", "/sys", "/dev")


def _image(name):
    """Its entrypoint, the folder of its programs, and its variables."""
    match re.split("[:@]", name.rpartition("/")[2])[0]:
        case "warmroute":
            return ["warmroute"], Path(sys.executable).parent, {"HOME": "/tmp", **_OFFLINE}
        case "warmroute-vllm":
            env = vllm._ENV | _OFFLINE | {"PYTHONPATH": str(ROOT / "pool")}
            return ["vllm", "serve"], vllm.HOME / "venv/bin", env
        case "valkey":
            return [], Path(tool("valkey-server")).parent, {}
    raise ValueError(f"nothing stands in for the image {name}")


def expand(text, env):
    """As the kubelet does: $(NAME) is a variable if there is one, and $$ is $."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda m: env.get(m[1], m[0]) if m[1] else "$", text)


async def shell(script, *prefix):
    process = await asyncio.create_subprocess_exec(*prefix, "sh", "-ec", script)
    if await process.wait():
        raise RuntimeError(f"failed: {script}")


class Sandbox:
    """`volumes` gives a folder for each volume's name, and `mounts` more by their path inside."""

    def __init__(self, folder, spec, volumes, mounts):
        self.folder, self._spec, self._volumes, self._mounts = folder, spec, volumes, mounts
        self._network = self._process = self._env = None

    async def connect(self, bridge, subnet, number):
        self._network = await asyncio.create_subprocess_exec(
            *_WITH_PARENT,
            *("unshare", "--net", "sh", "-c", "echo; exec sleep infinity"),
            stdout=asyncio.subprocess.PIPE,
        )
        await self._network.stdout.readline()
        self._link = f"pod{self._network.pid}"
        await shell(f"""
            ip link add name {self._link} type veth peer name eth0 netns {self._network.pid}
            ip link set {self._link} master {bridge} up""")
        # An address that is used again keeps its MAC, so that no neighbour holds a stale one.
        inside = f"""
            ip link set lo up
            ip link set eth0 address 02:00:00:00:{subnet:02x}:{number:02x} up
            ip address add 10.78.{subnet}.{number}/24 dev eth0
            ip address add fd78:{subnet}::{number}/64 dev eth0 nodad
            ip route add default via 10.78.{subnet}.1"""
        await shell(inside, "nsenter", f"--target={self._network.pid}", "--net")

    async def start(self, container, variables):
        entrypoint, programs, env = _image(container["image"])
        command = [*container.get("command", entrypoint), *container.get("args", [])]
        api = {"KUBERNETES_SERVICE_HOST": API_HOST, "KUBERNETES_SERVICE_PORT": str(API_PORT)}
        self._env = env | api | {"PATH": f"{programs}:{_SYSTEM_PATH}"} | variables
        (self.folder / "env.json").write_text(json.dumps(self._env))
        with (self.folder / "log").open("ab") as log:
            self._process = await asyncio.create_subprocess_exec(
                *_WITH_PARENT,
                *("nsenter", f"--target={self._network.pid}", "--net"),
                *("unshare", "--mount", "--pid", "--fork", "--kill-child"),
                *("sh", "-ec", self._set_up(container, programs), "sh"),
                *(expand(word, variables) for word in command),
                env=self._env,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        return self._process

    async def succeeds(self, command):
        """Runs a probe's command in the container."""
        process = await asyncio.create_subprocess_exec(
            *enter(self.folder),
            *command,
            env=self._env,
            stdout=asyncio.subprocess.DEVNULL,
            stderr=asyncio.subprocess.DEVNULL,
        )
        return await process.wait() == 0

    def terminate(self):
        with suppress(ProcessLookupError):
            os.kill(main_process(self.folder), signal.SIGTERM)

    async def close(self):
        await shell(f"ip link delete {self._link}")
        for process in filter(None, (self._process, self._network)):
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()
        shutil.rmtree(self.folder / "volumes", ignore_errors=True)

    def _set_up(self, container, programs):
        (root := self.folder / "root").mkdir(exist_ok=True)
        (self.folder / "pid").write_text("0")
        volumes = {m["mountPath"]: self._volumes[m["name"]] for m in container["volumeMounts"]}
        read_only = {m["mountPath"] for m in container["volumeMounts"] if m.get("readOnly")}
        needed = (ROOT, programs, programs.resolve(), sys.base_prefix, HF_HUB_CACHE)
        # Whole top folders, since programs link to others. The pod has a /tmp of its own.
        host = {Path(*p.parts[: 3 if p.parts[1] == "tmp" else 2]) for p in map(Path, needed)}
        host = {str(path): path for path in (*map(Path, _SYSTEM), *host) if path.exists()}
        lines = [
            f"read -r pid rest < /proc/self/stat; echo $pid > {self.folder}/pid",
            f"mount -t tmpfs root {root}; cd {root}; mkdir proc run; mount -t proc proc proc",
        ]
        for path, source in sorted((host | volumes | self._mounts).items()):
            place = shlex.quote(f".{path}")
            mode = "rw" if path in volumes.keys() - read_only or path == "/dev" else "ro"
            make = f"mkdir -p {place}; " if source.is_dir() else ""
            lines.append(f"{make}mount --rbind -o {mode} {shlex.quote(str(source))} {place}")
        lines.append("pivot_root . .; umount --lazy .")
        if container["securityContext"]["readOnlyRootFilesystem"]:
            lines.append("mount -o remount,bind,ro /")
        user = self._spec["securityContext"]
        identity = f"--map-user={user['runAsUser']} --map-group={user['runAsGroup']}"
        lines.append(f'cd {container.get("workingDir", "/")}; exec unshare {identity} "$@"')
        return "\n".join(lines)


def main_process(folder):
    """The id, outside, of the container's process 1."""
    if not (pid := int((folder / "pid").read_text() or 0)):
        raise ProcessLookupError("the container has not started")
    return pid


def enter(folder):
    """A command prefix like `kubectl exec`, but for the variables."""
    return ["nsenter", f"--target={main_process(folder)}", "--net", "--mount", "--pid"]
