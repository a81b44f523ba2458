"""Installs the systemd files under a root of their own, and reads them with systemd's parser."""

import os
import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from string import Template

from tests.support.kubernetes import tool

SOURCE = Path(__file__).parents[2] / "deploy/systemd"

_PROGRAMS = ("opt/warmroute/bin/warmroute", "opt/vllm/bin/vllm", "usr/bin/valkey-server", "bin/sh")
_OWN = re.compile(r"/(?:etc|run|var/lib|var/cache)/warmroute")


@dataclass
class Unit:
    """What systemd would run, with its files moved under the root."""

    start: list
    reload: list
    env: dict
    settings: dict


class Node:
    def __init__(self, root):
        self.root = root
        self.config = root / "etc/warmroute"
        self.config.mkdir(parents=True)
        # The targets that every service depends on.
        shutil.copytree("/lib/systemd/system", root / "usr/lib/systemd/system", symlinks=True)
        (units := root / "etc/systemd/system").mkdir(parents=True)
        for path in SOURCE.iterdir():
            if path.suffix == ".service":
                shutil.copy(path, units)
            else:
                (self.config / path.name).write_text(self._moved(path.read_text()))
        # systemd checks only that these exist.
        for path in (root / name for name in _PROGRAMS):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(0o755)

    def analyze(self, *arguments, env=None):
        command = [tool("systemd-analyze"), f"--root={self.root}", *arguments]
        return subprocess.run(command, env=os.environ | (env or {}), capture_output=True, text=True)

    def unit(self, name):
        dump = self.analyze("verify", "--man=no", name, env={"SYSTEMD_LOG_LEVEL": "debug"}).stdout
        lines = re.findall(r"(?m)^\t+(\w+): (.*)", dump := self._moved(dump))
        env = dict(value.split("=", 1) for key, value in lines if key == "Environment")
        for path in (value for key, value in lines if key == "EnvironmentFile"):
            if not path.startswith("-") or Path(path[1:]).exists():
                env.update(re.findall(r"(?m)^(\w+)=(.*)", Path(path.lstrip("-")).read_text()))
        settings = dict(lines)
        if folder := settings.get("RuntimeDirectory"):
            (self.root / "run" / folder).mkdir(parents=True, exist_ok=True)
        commands = dict(re.findall(r"-> (\w+):\n\s+Command Line: (.*)", dump))
        start, reload = (_words(commands.get(key, ""), env) for key in ("ExecStart", "ExecReload"))
        return Unit(start, reload, env, settings)

    def _moved(self, text):
        return _OWN.sub(lambda match: f"{self.root}{match[0]}", text)


def _words(line, env):
    """`$NAME` as a word of its own is split, and `${NAME}` is put in as it is."""
    words = []
    for word in shlex.split(line.replace("\\$", "$")):
        if re.fullmatch(r"\$\w+", word):
            words += shlex.split(env.get(word[1:], ""))
        else:
            words.append(Template(word).substitute(env) if "${" in word else word)
    return words
