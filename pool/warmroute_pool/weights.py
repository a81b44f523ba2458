"""A fingerprint of the weights in a local folder, from a sample of their content.

Names and dates would not do: copies of one model differ in them, and a fine-tune saved over its
base does not.
"""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

from warmroute_pool.options import ConfigError

_WEIGHTS = {".safetensors", ".bin", ".pt", ".pth", ".gguf", ".tensors"}
_SAMPLE_BYTES = 4096
_EVEN_SAMPLES = 1024


def fingerprint(model: Path) -> str:
    files = [model] if model.is_file() else sorted(model.iterdir())
    weights = [file for file in files if file.suffix in _WEIGHTS]
    if not weights:
        raise ConfigError(
            f'The pool found no weights in {model}. Set its "weights_id" option to a name that '
            "changes whenever the weights do."
        )
    digest = hashlib.sha256()
    for file in weights:
        with file.open("rb") as stream:
            digest.update(b"%d:" % file.stat().st_size)
            for offset, length in _samples(file, stream.fileno()):
                digest.update(os.pread(stream.fileno(), length, offset))
    for file in files:
        if file.suffix == ".py":  # The model's own code, under --trust-remote-code.
            digest.update(file.read_bytes())
    return digest.hexdigest()


def _samples(file: Path, descriptor: int) -> Iterator[tuple[int, int]]:
    size = file.stat().st_size
    for offset in range(0, size, max(_SAMPLE_BYTES, size // _EVEN_SAMPLES)):
        yield offset, _SAMPLE_BYTES
    if file.suffix != ".safetensors":
        return
    # A fine-tune may change only a few small tensors, so both ends of each are read.
    header_bytes = int.from_bytes(os.pread(descriptor, 8, 0), "little")
    yield 8, header_bytes
    for name, tensor in msgspec.json.decode(os.pread(descriptor, header_bytes, 8)).items():
        if name != "__metadata__":
            start, end = (8 + header_bytes + offset for offset in tensor["data_offsets"])
            length = min(_SAMPLE_BYTES, end - start)
            yield start, length
            yield end - length, length
