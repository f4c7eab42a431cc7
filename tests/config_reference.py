"""The tables of docs/config.md, from the schema. Run this file to rewrite them."""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from nas import Config
from nas.config.fields import Section

HEADING = "## Keys\n"


def table(section, prefix):
    lines = ["| key | default | meaning |", "| --- | --- | --- |"]
    for name, field in type(section).model_fields.items():
        value, meaning = getattr(section, name), field.description
        if isinstance(value, Section):
            continue
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        if any(f"`{choice}`" not in meaning for choice in choices):
            meaning += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
        shown = (
            value
            if isinstance(value, str)
            else json.dumps(value, default=lambda own: own.model_dump(exclude_none=True))
        )
        lines.append(f"| `{prefix}{name}` | `{shown}` | {meaning} |")
    return "\n".join(lines) + "\n"


def reference_tables():
    sections = [f"### {name}\n\n{table(value, f'{name}.')}" for name, value in Config() if isinstance(value, Section)]
    return "\n".join([HEADING, table(Config(), ""), *sections])


if __name__ == "__main__":
    page = Path(__file__).parents[1] / "docs" / "config.md"
    page.write_text(page.read_text().partition(HEADING)[0] + reference_tables())
