"""The settings as a JSON schema for editors, and as the manual's page.

python -m bubblenet.config.reference > docs/reference/settings.md
"""

import json
from typing import Any

from bubblenet.config.layers import SPACE_KEY, flatten_settings, load_settings
from bubblenet.config.schema import Config

Schema = dict[str, Any]

OPENING = """# Settings

<!-- Made by `make docs` from bubblenet/config. Change the settings there. -->

[Configuration](../guides/configuration.md) says how to give them.
A default marked * is searched unless you set it.
"""
KINDS = {"integer": "whole number", "string": "text", "object": "mapping", "boolean": "true, false"}
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def build_json_schema() -> Schema:
    schema = Config.model_json_schema()
    parts = schema["$defs"]
    parts["Parameter"] = {"anyOf": [{"type": "array"}, parts["Parameter"]]}
    for section in (schema, *parts.values()):
        section.pop("description", None)  # Docstrings are for maintainers.
    return schema


def render_settings_page() -> str:
    schema, searched = build_json_schema(), load_settings(None, {})[SPACE_KEY]
    defaults = flatten_settings(Config().model_dump(mode="json") | {"minutes": None})
    tables = {"General": ("", schema["properties"])}
    for name, field in list(schema["properties"].items()):
        if "$ref" in field:
            del schema["properties"][name]
            tables[name] = f"{name}.", schema["$defs"][field["$ref"].split("/")[-1]]["properties"]
    lines = [OPENING]
    for title, (prefix, fields) in tables.items():
        lines += [f"## {title}\n", "| Key | Default | Values | Meaning |", "|---|---|---|---|"]
        for key, field in ((prefix + name, field) for name, field in fields.items()):
            default = _shown(defaults[key]) + " *" * (key in searched)
            lines.append(f"| `{key}` | {default} | {_values(field)} | {field['description']} |")
        lines.append("")
    return "\n".join(lines)


def _shown(value: Any) -> str:
    return "" if value in (None, [], {}) else "`" + json.dumps(value).replace('"', "") + "`"


def _values(field: Schema) -> str:
    if "anyOf" in field:
        kinds = [_values(each) for each in field["anyOf"] if each.get("type") != "null"]
        return ", or ".join(kinds)
    if "enum" in field or "const" in field:
        return ", ".join(map(_shown, field.get("enum") or [field["const"]]))
    kind = field.get("format") or field["type"].replace("array", "list")
    bounds = [f"{sign} {field[name]:.10g}" for name, sign in BOUNDS.items() if name in field]
    return f"{KINDS.get(kind, kind)} {', '.join(bounds)}".strip()


if __name__ == "__main__":
    print(render_settings_page(), end="")
