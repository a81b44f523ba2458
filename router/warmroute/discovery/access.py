"""Where the Kubernetes API is and who we are to it: a pod's service account, or a kubeconfig."""

import base64
import math
import os
import ssl
import subprocess
import tempfile
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import yaml
from yarl import URL

from warmroute.discovery.source import DiscoveryError

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_PLUGIN_SECONDS = 60
_EXPIRY_MARGIN_SECONDS = 60
_FILE_KEYS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")

_Entry = dict[str, Any]


class Access(NamedTuple):
    server: str
    tls: ssl.SSLContext
    headers: dict[str, str]
    # Until this Unix time it need not be loaded again. Files may rotate at any moment.
    good_until: float
    server_name: str | None
    proxy: str | None


def load_access(environ: Mapping[str, str]) -> Access:
    """Reads files and may run a credential plug-in, so call it in a thread."""
    try:
        if not environ.get("KUBECONFIG") and (host := environ.get("KUBERNETES_SERVICE_HOST")):
            return _in_pod(host, int(environ.get("KUBERNETES_SERVICE_PORT") or 443))
        listed = environ.get("KUBECONFIG") or str(Path.home() / ".kube/config")
        return _access(*_current_context(listed), environ)
    except OSError as error:
        raise DiscoveryError(f"cannot use the credentials for Kubernetes: {error}") from None
    except (yaml.YAMLError, ValueError, TypeError, AttributeError, KeyError) as error:
        # Their messages can quote the file.
        reason = f"lacks {error}" if isinstance(error, KeyError) else "is malformed"
        raise DiscoveryError(f"the kubeconfig, or its plug-in's answer, {reason}") from None


def _in_pod(host: str, port: int) -> Access:
    if not (_ACCOUNT / "token").exists():
        raise DiscoveryError("this pod has no token; set automountServiceAccountToken to true")
    server = str(URL.build(scheme="https", host=host, port=port))
    cluster = {"server": server, "certificate-authority": _ACCOUNT / "ca.crt"}
    return _access(cluster, {"tokenFile": _ACCOUNT / "token"}, {})


def _current_context(listed: str) -> tuple[_Entry, _Entry]:
    """Its cluster and user. As for kubectl, the first file that defines a name wins."""
    paths = [path for path in map(Path, listed.split(os.pathsep)) if path.is_file()]
    if not paths:
        raise DiscoveryError(f"this is not a pod, and there is no kubeconfig at {listed}")
    current, named = None, dict[tuple[str, str], _Entry]()
    for path in paths:
        config = yaml.safe_load(path.read_bytes()) or {}
        current = current or config.get("current-context")
        for kind in ("context", "cluster", "user"):
            for item in config.get(f"{kind}s") or ():
                entry = _anchored(item.get(kind) or {}, path.absolute().parent)
                named.setdefault((kind, item["name"]), entry)
    if (context := named.get(("context", current or ""))) is None:
        raise DiscoveryError(f"{listed} has no current context; run `kubectl config use-context`")
    return named["cluster", context["cluster"]], named.get(("user", context.get("user", "")), {})


def _anchored(entry: _Entry, folder: Path) -> _Entry:
    """Paths are relative to the file that holds them."""
    if (plugin := entry.get("exec")) and "/" in plugin["command"]:
        plugin["command"] = folder / plugin["command"]
    return entry | {key: folder / entry[key] for key in _FILE_KEYS if entry.get(key)}


def _access(cluster: _Entry, user: _Entry, environ: Mapping[str, str]) -> Access:
    if unknown := {"auth-provider", "username", "as"} & user.keys():
        raise DiscoveryError(f"the kubeconfig's user has `{min(unknown)}`, which is not supported")
    token = user["tokenFile"].read_text() if user.get("tokenFile") else user.get("token")
    identity = _pem(user, "client-certificate") + _pem(user, "client-key")
    good_until = 0.0
    if plugin := user.get("exec"):
        given = _run_plugin(plugin, cluster, environ)
        token = given.get("token")
        identity = "\n".join(
            filter(None, map(given.get, ("clientCertificateData", "clientKeyData")))
        )
        expiry = given.get("expirationTimestamp")
        expires = datetime.fromisoformat(expiry).timestamp() if expiry else math.inf
        good_until = expires - _EXPIRY_MARGIN_SECONDS
    return Access(
        cluster["server"].rstrip("/"),
        _context(cluster, identity),
        {"Authorization": f"Bearer {token.strip()}"} if token else {},
        good_until,
        cluster.get("tls-server-name"),
        cluster.get("proxy-url"),
    )


def _pem(entry: _Entry, key: str) -> str:
    if data := entry.get(f"{key}-data"):
        return base64.b64decode(data).decode() + "\n"
    return f"{entry[key].read_text()}\n" if entry.get(key) else ""


def _context(cluster: _Entry, identity: str) -> ssl.SSLContext:
    # Not `create_default_context`, which from Python 3.13 rejects older clusters' authorities.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if cluster.get("insecure-skip-tls-verify"):
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    elif authority := _pem(cluster, "certificate-authority"):
        context.load_verify_locations(cadata=authority)
    else:
        context.load_default_certs()
    if identity:
        # `ssl` reads keys only from files. This one is for our user alone.
        with tempfile.NamedTemporaryFile("w") as file:
            print(identity, file=file, flush=True)
            context.load_cert_chain(file.name, password="")
    return context


def _run_plugin(plugin: _Entry, cluster: _Entry, environ: Mapping[str, str]) -> _Entry:
    """Managed clusters give their users credentials through such a program."""
    spec: _Entry = {"interactive": False}
    if plugin.get("provideClusterInfo"):
        authority = base64.b64encode(_pem(cluster, "certificate-authority").encode()).decode()
        spec["cluster"] = {"server": cluster["server"], "certificate-authority-data": authority}
    request = {"apiVersion": plugin["apiVersion"], "kind": "ExecCredential", "spec": spec}
    variables = {item["name"]: item["value"] for item in plugin.get("env") or ()}
    variables["KUBERNETES_EXEC_INFO"] = msgspec.json.encode(request).decode()
    try:
        result = subprocess.run(
            [plugin["command"], *(plugin.get("args") or ())],
            env={**environ, **variables},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PLUGIN_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise DiscoveryError(f"{plugin['command']} gave no credentials in time") from None
    if result.returncode:
        reason = result.stderr.decode(errors="replace").strip()[-300:]
        raise DiscoveryError(f"{plugin['command']} gave no credentials: {reason}")
    status: _Entry = msgspec.json.decode(result.stdout)["status"]
    return status
