"""Prints docs/reference.md from the schema: python docs/make_reference.py > docs/reference.md"""

import json

from trainer.config import Custom
from trainer.settings.tree import SECTIONS, declared, kind_name


def render() -> str:
    lines = ["# Config reference", "", "Generated from the schema by `docs/make_reference.py`."]
    for section, schemas in SECTIONS.items():
        for schema in schemas:
            if schema is Custom or not declared(schema):
                continue
            title = f"{section}={kind}" if (kind := kind_name(schema)) else section
            lines += ["", f"## `{title}`", "", "| Key | Default | Meaning |", "|---|---|---|"]
            for key, field in declared(schema).items():
                value = getattr(schema(), field.name)
                shown = value if value and isinstance(value, str) else json.dumps(value)
                lines.append(f"| `{section}.{key}` | `{shown}` | {field.metadata['doc']} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(render(), end="")
