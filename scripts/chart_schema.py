"""Writes the Helm chart's values.schema.json from its commented values.yaml."""

import json
from itertools import takewhile
from pathlib import Path
from typing import Any

import yaml

from warmroute.settings import Settings

CHART = Path(__file__).parents[1] / "helm/warmroute"
SCHEMA = CHART / "values.schema.json"

_MARK = "@schema "
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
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
    draft = {"$schema": "http://json-schema.org/draft-07/schema#"}
    return json.dumps(draft | schema, indent=2) + "\n"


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
