"""The served model's folder: some tokenizer, with the chat template under test."""

import re
import shutil
from pathlib import Path

import msgspec
from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars

from warmroute.prompt.files import NEEDED
from warmroute.settings import SettingsError
from warmroute_bench.worker.tokenizer import CHAT_TEMPLATE

# What the Qwen, GLM and Llama tokenizers hold as added tokens. Other tags are ordinary text.
_MARKER = re.compile(
    r"<\|\w+\|>|</?(?:tool_call|tool_response|think|arg_key|arg_value)>|<sop>|\[gMASK\]"
)
_FLAGS = dict.fromkeys(("special", "single_word", "lstrip", "rstrip", "normalized"), False)


def find_tokenizer(source: str) -> Path:
    if (folder := Path(source).expanduser()).is_dir():
        return folder
    disable_progress_bars()
    try:
        return Path(snapshot_download(source, allow_patterns=NEEDED))
    except Exception as error:  # The Hub client has no narrower class.
        raise SettingsError(f"--tokenizer: cannot get {source!r}: {error}") from error


def write_model(folder: Path, tokenizer: Path, template: Path | None) -> Path:
    """The template's markers become tokens, as they are in its own model's tokenizer."""
    folder.mkdir()
    try:
        source = template.read_text(encoding="utf-8-sig") if template else CHAT_TEMPLATE
        fields = msgspec.json.decode((tokenizer / "tokenizer.json").read_text("utf-8-sig"))
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise SettingsError(f"cannot read the tokenizer or the template: {error}") from error
    for name in NEEDED:
        if (tokenizer / name).exists():
            shutil.copyfile(tokenizer / name, folder / name)
    added = fields.setdefault("added_tokens", [])
    markers = set(_MARKER.findall(source)) - {token["content"] for token in added}
    first = max([len(fields["model"]["vocab"]), *(token["id"] + 1 for token in added)])
    added += [{"id": n, "content": text, **_FLAGS} for n, text in enumerate(sorted(markers), first)]
    (folder / "tokenizer.json").write_bytes(msgspec.json.encode(fields))
    (folder / "chat_template.jinja").write_text(source, encoding="utf-8")
    return folder
