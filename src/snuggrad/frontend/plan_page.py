"""A plan as one HTML page. All that comes from the user goes in as JSON, and is shown as text."""

from __future__ import annotations

import json
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple


class Temporary(NamedTuple):
    lower: int  # the kernel that first writes it
    upper: int  # one past the last kernel that uses it
    offset: int
    nbytes: int
    type: str
    place: str  # the file and line that made it
    code: str  # the text of that line


def render_page(
    summary: Sequence[str], temporaries: Sequence[Temporary], kernels: Sequence[str], peak: int
) -> str:
    buffers = [x._asdict() for x in temporaries]
    data = json.dumps({"summary": summary, "buffers": buffers, "kernels": kernels, "peak": peak})
    template = resources.files(__package__).joinpath("plan_page.html").read_text("utf-8")
    return template.replace("PLAN_DATA", data.replace("<", "\\u003c"))  # which ends no script
