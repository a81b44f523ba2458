"""Finds the files of a trace, and reads JSON with errors that name file and line."""

import json
import lzma
import tarfile
from codecs import BOM_UTF8
from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePath
from typing import NamedTuple, TypeVar

import msgspec

from warmroute_bench.workloads.model import TraceError

T = TypeVar("T")


class File(NamedTuple):
    name: str
    read: Callable[[], bytes]

    def content(self) -> bytes:
        try:
            return self.read().removeprefix(BOM_UTF8)
        except OSError as error:
            raise TraceError(f"{self.name}: {error.strerror}") from error


def trace_files(path: Path) -> list[File]:
    """The file itself, or the JSON and JSONL files of a folder or an archive, by name."""
    if path.is_dir():
        files = [File(str(file), file.read_bytes) for file in path.rglob("*") if _is_trace(file)]
    elif path.name.endswith(".tar.xz"):
        files = _unpack(path)
    else:
        files = [File(str(path), path.read_bytes)]
    if not files:
        raise TraceError(f"{path}: there is no .json or .jsonl file in it")
    return sorted(files, key=lambda file: file.name)


def decode(text: bytes, kind: type[T], name: str, line: Callable[[], int]) -> T:
    """`line` gives the line of the file on which `text` begins."""
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise TraceError(f"{name}, line {line() + _lines_before_error(text)}: {error}") from error


def _lines_before_error(text: bytes) -> int:
    try:
        json.loads(text.decode(errors="replace"))
    except json.JSONDecodeError as error:
        return error.lineno - 1
    return 0


def _unpack(path: Path) -> list[File]:
    try:
        with tarfile.open(path, "r:xz") as archive:
            return [
                File(f"{path}/{member.name}", partial(bytes, content.read()))
                for member in archive
                if member.isfile()
                and _is_trace(PurePath(member.name))
                and (content := archive.extractfile(member))
            ]
    except (OSError, EOFError, tarfile.TarError, lzma.LZMAError) as error:
        raise TraceError(f"{path}: {error}") from error


def _is_trace(path: PurePath) -> bool:
    return path.suffix in (".json", ".jsonl") and not path.name.startswith(".")
