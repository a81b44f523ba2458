"""Follows a Dockerfile without a container engine. This machine stands in for the base image."""

import json
import os
import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from string import Template

from tests.support.kubernetes import tool

ROOT = Path(__file__).parents[2]

# The folders that the Dockerfiles fill. Each is moved under the image's root.
_OWN = re.compile(r"(?<![\w/])/(?:opt|usr/src|home|tmp)\b")
# How pip reaches its index, which a container engine would also have to be told.
_PASSED_ON = re.compile(r"PIP_|SSL_|.*_proxy$", re.IGNORECASE)
_READ_ONLY = """set -e
mount --bind "$0" "$0"
mount -o remount,bind,ro /
mount --bind -o ro "$0/../opt" "$0/../opt"
exec "$@"
"""


def in_context(path):
    """Docker's rule: the last pattern that matches a path, or a folder above it, decides."""
    included = True
    for line in (ROOT / ".dockerignore").read_text().splitlines():
        if line and not line.startswith("#"):
            pattern = re.escape(line.removeprefix("!")).replace(r"\*\*/", "(.*/)?")
            if re.fullmatch(pattern.replace(r"\*", "[^/]*") + "(/.*)?", path):
                included = line.startswith("!")
    return included


def write_context(folder):
    for parent, folders, files in os.walk(ROOT):
        relative = Path(parent).relative_to(ROOT)
        folders[:] = [name for name in folders if in_context(str(relative / name))]
        for path in (relative / name for name in files if in_context(str(relative / name))):
            (folder / relative).mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / path, folder / path)
    return folder


@dataclass
class Image:
    root: Path
    base: str
    env: dict
    workdir: str = "/"
    user: str = "0:0"
    entrypoint: list = field(default_factory=list)
    # Steps that would change this machine's own packages and users.
    left_out: list = field(default_factory=list)

    def path(self, name):
        return self.root / os.path.join(self.workdir, name).lstrip("/")

    def moved(self, text):
        return _OWN.sub(lambda match: f"{self.root}{match[0]}", text)

    def container(self, command=None):
        """Options for `started`: the image's user, on a read-only root with a writable /tmp."""
        user, group = self.user.split(":")
        tmp = self.path("/tmp")
        tmp.mkdir(exist_ok=True)
        env = [f"{name}={value}" for name, value in (self.env | {"TMPDIR": tmp}).items()]
        return {
            "command": [
                *(tool("unshare"), "--map-root-user", "--mount", "sh", "-c", _READ_ONLY, tmp),
                *(tool("unshare"), f"--map-user={user}", f"--map-group={group}"),
                *("env", *env, *(command or self.entrypoint)),
            ],
            "cwd": self.root,
        }


def build(dockerfile, context, root, python):
    """`python` is the folder with the base image's python3. Returns the last stage."""
    variables, stages = {}, {}
    text = re.sub(r"(?m)^#.*\n", "", dockerfile.read_text()).replace("\\\n", "")
    for verb, rest in (line.split(None, 1) for line in text.splitlines() if line):
        if verb == "ARG":
            variables.update([rest.split("=", 1)])
        elif verb == "FROM":
            base, _, name = Template(rest).substitute(variables).partition(" AS ")
            # An environment holds its own path, so each stage is built in the same place.
            if stages:
                root.rename(root.with_name(f"{root.name}-{list(stages)[-1]}"))
            root.mkdir()
            image = stages[name] = Image(root, base, {"PATH": f"{python}:/usr/bin:/bin"})
        else:
            _follow(image, verb, rest, context)
    return image


def _follow(image, verb, rest, context):
    if verb == "WORKDIR":
        image.workdir = rest
        image.path(".").mkdir(parents=True, exist_ok=True)
    elif verb == "COPY":
        *sources, target = rest.split()
        if sources[0].startswith("--from="):
            stage = sources.pop(0).removeprefix("--from=")
            context = image.root.with_name(f"{image.root.name}-{stage}")
        for source in (context / name.lstrip("/") for name in sources):
            if source.is_dir():
                shutil.copytree(source, image.path(target), symlinks=True, dirs_exist_ok=True)
            else:
                image.path(target).mkdir(parents=True, exist_ok=True)
                shutil.copy(source, image.path(target))
    elif verb == "RUN" and rest.startswith("apt-get"):
        image.left_out.append(rest)
    elif verb == "RUN":
        env = {name: value for name, value in os.environ.items() if _PASSED_ON.match(name)}
        command = ["sh", "-c", image.moved(rest)]
        subprocess.run(command, cwd=image.path("."), env=env | image.env, check=True)
    elif verb == "ENV":
        for name, value in (word.split("=", 1) for word in shlex.split(rest)):
            image.env[name] = Template(image.moved(value)).substitute(image.env)
    elif verb == "USER":
        image.user = rest
    elif verb == "ENTRYPOINT":
        image.entrypoint = json.loads(rest)
    elif verb != "EXPOSE":
        raise ValueError(f"{verb} is not an instruction that these tests can follow")
