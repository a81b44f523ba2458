"""`helm test`: uses the release as a client would, then asks a router how its parts are wired."""

import json
import os
import secrets
import ssl
import sys
import time
from urllib.error import HTTPError
from urllib.request import Request, urlopen

URL, ADMIN_URL = os.environ["ROUTER_URL"], os.environ["ADMIN_URL"]
KEY = os.environ["API_KEYS"].replace(",", " ").split()[0]
ADMIN_TOKEN = os.environ["ADMIN_TOKEN"].strip()
# The names that the chart's own workers serve, those among them with a pool, and those to try.
OWN, POOLED, CHOSEN = (json.loads(os.environ[name]) for name in ("OWN", "POOLED", "CHOSEN"))
PATIENCE_SECONDS = float(os.environ.get("PATIENCE_SECONDS", 60))

TLS = None
if URL.startswith("https:"):
    # The certificate is for a public name, so trust it alone, under any name.
    TLS = ssl.create_default_context(cafile="/tls/tls.crt")
    TLS.verify_flags = ssl.VERIFY_X509_PARTIAL_CHAIN
    TLS.check_hostname = False


class Failure(Exception):
    pass


def call(url, token, body=None):
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
    request = Request(url, body and json.dumps(body).encode(), headers)
    try:
        with urlopen(request, timeout=120, context=TLS) as response:
            return response.status, response.read().decode()
    except HTTPError as error:
        return error.code, error.read().decode()
    except OSError as error:
        raise Failure(f"{url}: {error}") from None


def fetch(url, token, body=None):
    status, text = call(url, token, body)
    if status != 200:
        raise Failure(f"{url} answered {status}: {text}")
    return text


def served_models():
    return [card["id"] for card in json.loads(fetch(f"{URL}/v1/models", KEY))["data"]]


def listed_workers():
    found = json.loads(fetch(f"{ADMIN_URL}/api/workers", ADMIN_TOKEN))["workers"]
    return [worker for worker in found if not worker["draining"]]


def keys():
    for url in (f"{URL}/v1/models", f"{ADMIN_URL}/api/workers"):
        if (status := call(url, "wrong")[0]) != 401:
            raise Failure(f"{url} answered {status} to a wrong key")
    return "both ports refuse a wrong key"


def models():
    served = served_models()
    if missing := [name for name in OWN if name not in served]:
        raise Failure(f"no worker serves {', '.join(missing)}")
    if not served:
        raise Failure("the router has found no worker")
    return f"the router serves {', '.join(served)}"


def completion(model):
    # Longer than a block, so that the worker has a cache event to send.
    sizes = [worker["block_size"] for worker in listed_workers() if model in worker["models"]]
    prompt = secrets.token_hex(8) + " the" * max(sizes, default=0)
    body = {"model": model, "prompt": prompt, "max_tokens": 4}
    fetch(f"{URL}/v1/completions", KEY, body)
    streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
    *_, last, end = fetch(f"{URL}/v1/completions", KEY, streamed).strip().split("\n\n")
    usage = json.loads(last.removeprefix("data:")).get("usage")
    if end != "data: [DONE]" or not usage:
        raise Failure(f"the stream from {model} broke off: {last} {end}")
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    return f"{model} answers; a repeat had {cached} of {usage['prompt_tokens']} tokens cached"


def workers():
    found = listed_workers()
    for worker in found:
        name, names = worker["name"], set(worker["models"])
        if worker["health"] != "up":
            raise Failure(f"{name} is {worker['health']}: {worker['problem']}")
        if names & set(OWN) and worker["events"] is None:
            raise Failure(f"{name} offers no KV events")
        if names & set(POOLED) and not (worker["pool"] and worker["pool"]["up"]):
            raise Failure(f"{name} cannot reach the pool")
    publishing = [worker for worker in found if worker["events"] is not None]
    if OWN and not any(worker["events"].get("batches") for worker in publishing):
        raise Failure("no KV event has reached the router")
    return f"{len(found)} workers are up, and {len(publishing)} offer KV events"


def index():
    status, text = call(f"{ADMIN_URL}/api/insights", ADMIN_TOKEN)
    if status == 404:
        return "the index is not checked, since insights are off"
    if status != 200:
        raise Failure(f"the router cannot reach its index: {text}")
    return "the index answers"


def check(step, *arguments):
    """Pods that have just started may need a moment to find each other."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            return print("ok:", step(*arguments), flush=True)
        except Failure as failure:
            if time.monotonic() > deadline:
                sys.exit(f"FAILED: {failure}")
            time.sleep(1)


check(keys)
check(models)
for model in CHOSEN or served_models():
    check(completion, model)
check(workers)
check(index)
