"""Credentials from a kubeconfig. tests/k8s tries a pod's on a real API server."""

import asyncio
import base64
import json
import os
import ssl
import sys
import time

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.support.certificates import make_certificate
from warmroute.discovery import kubernetes
from warmroute.discovery.access import load_access
from warmroute.discovery.scout import look_once
from warmroute.discovery.source import DiscoveryError, parse_source

SOURCE = parse_source("kubernetes://llm/vllm")
PLUGIN = f"""#!{sys.executable}
import json, os, sys
assert json.loads(os.environ["KUBERNETES_EXEC_INFO"])["kind"] == "ExecCredential"
token = sys.argv[1] + os.environ["END"]
print(json.dumps({{"status": {{"token": token, "expirationTimestamp": "2100-01-01T00:00:00Z"}}}}))
"""


def kubeconfig(path, user=None, **cluster):
    config = {
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "k", "user": "u"}}],
        "clusters": [{"name": "k", "cluster": {"server": "https://127.0.0.1:1/"} | cluster}],
        "users": [] if user is None else [{"name": "u", "user": user}],
    }
    path.write_text(json.dumps(config))
    return {"KUBECONFIG": str(path)}


def test_files_merge_and_their_paths_are_relative_to_them(tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/token").write_text("secret\n")
    kubeconfig(first := tmp_path / "first", server="https://first")
    kubeconfig(second := tmp_path / "inner/second", {"tokenFile": "token"})
    first.write_bytes(b"\xef\xbb\xbf" + first.read_bytes() + b"\r\n")
    paths = os.pathsep.join(map(str, [tmp_path / "absent", first, second]))
    access = load_access({"KUBECONFIG": paths, "KUBERNETES_SERVICE_HOST": "ignored"})
    assert (access.server, access.headers) == ("https://first", {"Authorization": "Bearer secret"})
    assert access.good_until < time.time()


def test_a_plug_in_gives_a_token_that_is_kept_until_it_expires(tmp_path):
    (tmp_path / "login").write_text(PLUGIN)
    (tmp_path / "login").chmod(0o700)
    plugin = {"apiVersion": "v1", "command": "./login", "args": ["se"]}
    plugin["env"] = [{"name": "END", "value": "cret"}]
    access = load_access(kubeconfig(tmp_path / "config", {"exec": plugin}))
    assert access.headers == {"Authorization": "Bearer secret"}
    assert access.good_until > time.time()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "this is not a pod, and there is no kubeconfig at"),
        ("", "has no current context"),
        ("users: [{token: hunter2", "is malformed"),
        ("- hunter2", "is malformed"),
        ({"tokenFile": "absent"}, "No such file"),
        ({"client-key-data": "aHVudGVyMg=="}, "cannot use the credentials"),
        ({"auth-provider": {}}, "`auth-provider`, which is not supported"),
        ({"exec": {"apiVersion": "v1", "command": "false"}}, "false gave no credentials"),
        ({"exec": {"apiVersion": "v1", "command": "echo", "args": ["hunter2"]}}, "is malformed"),
    ],
)
def test_a_fault_is_named_without_quoting_a_secret(tmp_path, content, message):
    path = tmp_path / "config"
    if isinstance(content, dict):
        kubeconfig(path, content)
    elif content is not None:
        path.write_text(content)
    with pytest.raises(DiscoveryError, match=message) as caught:
        load_access({"KUBECONFIG": str(path)})
    assert "hunter2" not in str(caught.value)


async def test_a_client_certificate_is_presented_and_the_servers_is_checked(tmp_path, monkeypatch):
    cert, key = make_certificate(tmp_path)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=cert)
    tls.load_cert_chain(cert, key)
    tls.verify_mode = ssl.CERT_REQUIRED
    user = {"client-certificate": "cert.pem"}
    user["client-key-data"] = base64.b64encode(key.read_bytes()).decode()
    server = TestServer(web.Application(), host="127.0.0.1")
    await server.start_server(ssl=tls)
    async with server:
        url, path = str(server.make_url("")), tmp_path / "config"
        monkeypatch.setenv("KUBECONFIG", str(path))
        kubeconfig(path, user, server=url, **{"certificate-authority": "cert.pem"})
        with pytest.raises(DiscoveryError, match=r"answered 404\. The server's address is wrong"):
            await look_once(SOURCE)
        kubeconfig(path, user, server=url)
        with pytest.raises(DiscoveryError, match="certificate verify failed"):
            await look_once(SOURCE)


async def test_a_watch_on_a_dead_connection_is_given_up(tmp_path, monkeypatch):
    async def answer(request):
        if "watch" in request.query:
            await web.StreamResponse().prepare(request)
            await asyncio.Event().wait()
        return web.json_response({"metadata": {"resourceVersion": "1"}, "items": []})

    app = web.Application()
    app.router.add_get("/{path:.*}", answer)
    async with TestServer(app, host="127.0.0.1") as server:
        config = kubeconfig(tmp_path / "config", server=str(server.make_url("")))
        monkeypatch.setenv("KUBECONFIG", config["KUBECONFIG"])
        listings = kubernetes.listings(SOURCE)
        await anext(listings)
        monkeypatch.setattr(kubernetes, "_WATCH_SECONDS", 0)
        monkeypatch.setattr(kubernetes, "_ANSWER_SECONDS", 0.3)
        with pytest.raises(DiscoveryError, match="does not answer"):
            await anext(listings)
