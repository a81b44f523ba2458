"""Writes the Helm chart's values.schema.json from its commented values.yaml."""

import json
import runpy
from itertools import takewhile
from pathlib import Path
from typing import Any

import yaml

from warmroute.settings import Settings

_ROOT = Path(__file__).parents[1]
CHART = _ROOT / "helm/warmroute"
SCHEMA = CHART / "values.schema.json"

_MARK = "@schema "
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
_OPTIONAL = ("global", "resources")
_QUANTITY = {"pattern": r"^[0-9]*[1-9][0-9]*(\.[0-9]+)?([KMGT]i|[kMGT])$"}

Schema = dict[str, Any]


def schema_text() -> str:
    text = (CHART / "values.yaml").read_text()
    schema = _describe(yaml.compose(text), yaml.safe_load(text), {}, text.splitlines())
    properties = schema["properties"]
    # Helm adds this when the chart is a dependency.
    properties["global"] = {"type": "object"}
    # Only the names, so that a typo fails at install. The router checks the values.
    properties["router"]["properties"]["settings"]["properties"] = {
        name: {} for name in sorted(Settings.model_fields)
    }
    options = properties["worker"]["properties"]["pool"]["properties"]["options"]
    options["propertyNames"] = {"enum": [*_pool_options(), "access_mode", "backpressure"]}
    # Apart from the properties, since an entry of `models` shares those and may leave out any.
    schema["allOf"] = [_required(schema)]
    draft = {"$schema": "http://json-schema.org/draft-07/schema#"}
    return json.dumps(draft | schema, indent=2) + "\n"


def _required(schema: Schema) -> Schema:
    """Helm deletes a key that is set to null, and the templates could not say which one."""
    properties = schema["properties"]
    inner = {
        name: _required(each)
        for name, each in properties.items()
        if "properties" in each and name != "settings"
    }
    required = {"required": [name for name in properties if name not in _OPTIONAL]}
    return required | ({"properties": inner} if inner else {})


def _pool_options() -> tuple[str, ...]:
    """Read from its file, since the pool is installed in vLLM's environment and not in ours."""
    options = runpy.run_path(str(_ROOT / "pool/warmroute_pool/options.py"))["Options"]
    return options.__struct_fields__


def _describe(node: yaml.Node, value: Any, keywords: Schema, lines: list[str]) -> Schema:
    """A mapping with keys takes no others, unless its comment says that it is `open`."""
    schema: Schema = {"type": _TYPES.get(type(value), "object")}
    if keywords.pop("quantity", False):
        schema |= _QUANTITY
    is_open = keywords.pop("open", False) or "additionalProperties" in keywords
    if isinstance(value, dict) and value and not is_open:
        schema["additionalProperties"] = False
        schema["properties"] = {
            key.value: _describe(inner, value[key.value], _comment(key, lines), lines)
            for key, inner in node.value
        }
    return schema | keywords


def _comment(key: yaml.Node, lines: list[str]) -> Schema:
    above = (line.strip() for line in reversed(lines[: key.start_mark.line]))
    comment = [line[1:].strip() for line in takewhile(lambda line: line.startswith("#"), above)]
    keywords: Schema = {}
    for line in reversed(comment):
        if line.startswith(_MARK):
            keywords |= yaml.safe_load(line.removeprefix(_MARK))
        else:
            keywords["description"] = f"{keywords.get('description', '')} {line}".strip()
    return keywords


if __name__ == "__main__":
    SCHEMA.write_text(schema_text())
