"""A real Kubernetes control plane in a network namespace of its own. It has no nodes.

Every address of 10.77.0.0/16 and fd77::/64 is local in there, so a process can play a pod by
listening on one. Nothing outside can be reached from it. Linux only; root is not needed.
"""

import asyncio
import ctypes
import json
import multiprocessing
import os
import secrets
import shutil
import signal
import subprocess
import time
import traceback
from contextlib import contextmanager
from pathlib import Path

from tests.support.certificates import make_certificate
from tests.support.vllm import start_guard

API_HOST = "10.77.0.1"
API_PORT = 6443
API_URL = f"https://{API_HOST}:{API_PORT}"

_TOOLS = Path(__file__).parents[2] / ".tools/bin"
_ETCD_URL = "http://127.0.0.1:2379"
_START_SECONDS = 180
_NETWORK = f"""set -e
ip link set lo up
ip address add {API_HOST}/16 dev lo
ip -6 address add fd77::1/64 dev lo
ip -6 route add local fd77::/64 dev lo
echo 1 > /proc/sys/net/ipv6/ip_nonlocal_bind
echo ready
exec sleep infinity
"""
# /var/run is a link to /run, which a private tmpfs hides.
_POD = """set -e
mount -t tmpfs tmpfs /run
mkdir -p /run/secrets/kubernetes.io
ln -s "$0" /run/secrets/kubernetes.io/serviceaccount
exec "$@"
"""


def tool(name):
    """The path of a program, which may be in .tools/bin or on PATH."""
    if path := shutil.which(name, path=_search_path()):
        return path
    raise FileNotFoundError(
        f"{name} is not in .tools/bin or on PATH; docs/development.md says how to install it"
    )


class Kubernetes:
    """`kubeconfig` is an administrator's file, and `env` points commands at it."""

    def __init__(self, folder):
        self.folder = folder
        self.ca = folder / "cert.pem"
        self.kubeconfig = folder / "kubeconfig"
        self.env = os.environ | {"PATH": _search_path(), "KUBECONFIG": str(self.kubeconfig)}
        for kind in ("CACHE", "CONFIG", "DATA"):
            self.env[f"HELM_{kind}_HOME"] = str(folder / "helm")
        self.env["KUBECACHEDIR"] = str(folder / "kubectl")
        self._guard = self._network = self._controllers = None
        self._processes = []

    def command(self, *command):
        """The same command line, made to run inside the namespace."""
        enter = [tool("nsenter"), f"--target={self._network.pid}", "--user", "--net"]
        return [*enter, "--preserve-credentials", *map(str, command)]

    def run(self, *command, input=None, check=True, env=None):
        """Returns the CompletedProcess, whose output is text."""
        result = subprocess.run(
            self.command(*command),
            input=input or "",
            env=self.env | (env or {}),
            capture_output=True,
            text=True,
        )
        if check and result.returncode:
            raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{result.stderr}")
        return result

    def kubectl(self, *arguments, **options):
        return self.run(tool("kubectl"), *arguments, **options)

    def helm(self, *arguments, **options):
        return self.run(tool("helm"), *arguments, **options)

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output=json").stdout)

    def apply(self, *objects):
        everything = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        return self.kubectl("apply", "--validate=false", "--filename=-", input=everything)

    def namespace(self, pod_security=None):
        """Makes a namespace that enforces this Pod Security level, and returns its name."""
        name = f"test-{secrets.token_hex(4)}"
        labels = {
            f"pod-security.kubernetes.io/{mode}": pod_security for mode in ("enforce", "warn")
        }
        metadata = {"name": name, "labels": labels if pod_security else {}}
        self.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        return name

    def token(self, namespace, account):
        return self.kubectl("create", "token", account, "-n", namespace).stdout.strip()

    def as_pod(self, namespace, account, folder):
        """A command prefix that gives what the kubelet would: a token, and the API's address.

        The token's file is in `folder`.
        """
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "token").write_text(self.token(namespace, account))
        (folder / "namespace").write_text(namespace)
        shutil.copy(self.ca, folder / "ca.crt")
        address = [f"KUBERNETES_SERVICE_HOST={API_HOST}", f"KUBERNETES_SERVICE_PORT={API_PORT}"]
        mount = [tool("unshare"), "--mount", "sh", "-c", _POD, str(folder)]
        return [*mount, "env", "--unset=KUBECONFIG", *address]

    def start(self, *command, log):
        """Runs a server inside, until the cluster ends at the latest. Returns its Popen."""
        return self._spawn(self.command(*command), log)

    def inside(self, scenario):
        """Runs an async function in a forked process inside, and raises what it raised."""
        context = multiprocessing.get_context("fork")
        reader, writer = context.Pipe(duplex=False)

        def play():
            try:
                os.setpgid(0, self._guard.pid)
                for kind in ("user", "net"):
                    with open(f"/proc/{self._network.pid}/ns/{kind}") as namespace:
                        if ctypes.CDLL(None).setns(namespace.fileno(), 0):
                            raise OSError(f"cannot enter the cluster's {kind} namespace")
                # `nsenter` would refuse to enter a user namespace twice.
                self.command = lambda *command: list(map(str, command))
                asyncio.run(scenario())
                writer.send(None)
            except BaseException:
                writer.send(traceback.format_exc())

        child = context.Process(target=play)
        child.start()
        writer.close()
        try:
            failure = reader.recv()
        finally:
            child.kill()
            child.join()
        if failure:
            raise AssertionError(failure)

    def stop_api_server(self):
        """As a crash would. etcd keeps the objects. This works from `inside` too."""
        os.kill(int((self.folder / "api-server.pid").read_text()), signal.SIGKILL)

    def start_api_server(self):
        key, log = self.folder / "key.pem", self.folder / "api-server.log"
        server = self.start(
            tool("kube-apiserver"),
            f"--etcd-servers={_ETCD_URL}",
            f"--bind-address={API_HOST}",
            f"--advertise-address={API_HOST}",
            f"--secure-port={API_PORT}",
            f"--tls-cert-file={self.ca}",
            f"--tls-private-key-file={key}",
            f"--token-auth-file={self.folder / 'tokens.csv'}",
            "--authorization-mode=RBAC",
            f"--service-account-issuer={API_URL}",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-cluster-ip-range=10.96.0.0/16,fd96::/112",
            "--allow-privileged",
            log=log,
        )
        (self.folder / "api-server.pid").write_text(str(server.pid))
        deadline = time.monotonic() + _START_SECONDS
        while self.kubectl("get", "--raw=/readyz", check=False).returncode:
            if server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"kube-apiserver did not start:\n{log.read_text()[-4000:]}")
            time.sleep(0.5)

    def restart_api_server(self):
        self.stop_api_server()
        self.start_api_server()

    @contextmanager
    def controllers_frozen(self):
        os.kill(self._controllers.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(self._controllers.pid, signal.SIGCONT)

    def _spawn(self, command, log):
        with log.open("ab") as file:
            process = subprocess.Popen(
                command,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                process_group=self._guard.pid,
            )
        self._processes.append(process)
        return process

    def _open(self):
        for name in ("ip", "etcd", "kube-apiserver", "kube-controller-manager", "kubectl"):
            tool(name)
        self._guard = start_guard()
        self._make_network()
        self._write_credentials()
        self.start(
            tool("etcd"),
            f"--data-dir={self.folder / 'etcd'}",
            f"--listen-client-urls={_ETCD_URL}",
            f"--advertise-client-urls={_ETCD_URL}",
            log=self.folder / "etcd.log",
        )
        self.start_api_server()
        # It makes pods from workloads, and EndpointSlices from pods.
        self._controllers = self.start(
            tool("kube-controller-manager"),
            f"--kubeconfig={self.kubeconfig}",
            f"--root-ca-file={self.ca}",
            "--leader-elect=false",
            "--secure-port=0",
            "--controllers=*,-node-lifecycle-controller,-pod-garbage-collector-controller",
            log=self.folder / "controllers.log",
        )

    def _make_network(self):
        log = self.folder / "network.log"
        command = [tool("unshare"), "--map-root-user", "--net", "sh", "-c", _NETWORK]
        self._network = self._spawn(command, log)
        while "ready" not in log.read_text():
            if self._network.poll() is not None:
                raise RuntimeError(
                    f"cannot make a network namespace; see docs/development.md\n{log.read_text()}"
                )
            time.sleep(0.02)

    def _write_credentials(self):
        make_certificate(self.folder, f"IP:{API_HOST}")
        token = secrets.token_hex(16)
        (self.folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        server = {"server": API_URL, "certificate-authority": str(self.ca)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "admin", "user": {"token": token}}],
        }
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(json.dumps(config))

    def _close(self):
        if self._guard:
            os.killpg(self._guard.pid, signal.SIGKILL)
            self._guard.communicate()
        for process in self._processes:
            process.wait()
        shutil.rmtree(self.folder / "etcd", ignore_errors=True)


@contextmanager
def kubernetes(folder):
    """Runs etcd, the API server and the controllers, with their files and logs in `folder`."""
    cluster = Kubernetes(folder)
    try:
        cluster._open()
        yield cluster
    finally:
        cluster._close()


def _search_path():
    # Debian keeps `ip` in sbin, which is not on an ordinary user's PATH.
    return os.pathsep.join([str(_TOOLS), os.environ["PATH"], "/usr/sbin"])
