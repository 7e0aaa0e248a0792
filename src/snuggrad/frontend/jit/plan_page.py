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


class Transfer(NamedTuple):
    is_fetch: bool
    start: int  # the kernel beside which it may start
    wait: int  # the kernel that waits for it
    nbytes: int
    tier: str
    type: str
    place: str
    code: str


class Section(NamedTuple):
    """What the page shows of one device."""

    summary: Sequence[str]
    buffers: Sequence[Temporary]
    kernels: Sequence[str]
    peak: int  # the kernel at which most is live
    transfers: Sequence[Transfer]


def render_page(sections: Sequence[Section]) -> str:
    data = json.dumps(
        [
            x._asdict()
            | {"buffers": [buffer._asdict() for buffer in x.buffers]}
            | {"transfers": [transfer._asdict() for transfer in x.transfers]}
            for x in sections
        ]
    )
    template = resources.files(__package__).joinpath("plan_page.html").read_text("utf-8")
    return template.replace("PLAN_DATA", data.replace("<", "\\u003c"))  # which ends no script
