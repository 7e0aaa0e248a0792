"""The README and the pages under docs/ say what the code does.

A page's Python blocks run in order, in one namespace and an empty folder. A word after `python` on
the fence says what a block needs: `peers`, a kind of device, or `sketch` if it cannot be run.
"""

import ast
import dataclasses
import functools
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import typer
from helpers import assert_close, sample

import snuggrad as sg
from snuggrad import cli
from snuggrad.core import settings
from snuggrad.engine.pipeline import plan_graph
from snuggrad.fusion.inspect import format_kernel
from snuggrad.generators.families import build_function, default_configs
from snuggrad.graph.inspect import format_graph
from snuggrad.loops.inspect import format_function

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def blocks(page, language):
    """The word on the fence, and the text, moved down to its own line for tracebacks."""
    text = page.read_text("utf-8")
    for found in re.finditer(rf"^```{language} ?(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        yield found[1], "\n" * text.count("\n", 0, found.start(2)) + found[2]


def is_at_hand(need, config):
    if need in ("cuda", "opencl"):
        try:
            return bool(sg.memory.stats(need))
        except sg.SnuggradError:
            return False
    return {"": True, "sketch": False, "peers": config.getoption("--peers")}[need]


@each_page
def test_the_code_runs(page, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(settings, "_defaults", settings._process_settings())
    names = {"__name__": "manual", "sg": sg, "np": np}
    for need, code in blocks(page, "python"):
        for node in ast.walk(ast.parse(code)):
            if isinstance(node, ast.Attribute) and re.fullmatch(r"sg(\.\w+)+", ast.unparse(node)):
                functools.reduce(getattr, ast.unparse(node).split(".")[1:], sg)
        if is_at_hand(need, request.config):
            exec(compile(code, page, "exec"), names)
    if page.stem in ("training", "distributed"):
        assert names["loss"].item() < 0.1
    if "theirs" in names and page.stem == "pytorch":
        x = sample(3, 4)
        assert_close(names["predict"](x), names["theirs"](names["torch"].tensor(x)).detach())


@each_page
def test_the_commands_and_their_options_exist(page):
    for _, script in blocks(page, "sh"):
        for line in re.findall(r"\bsnuggrad ([^\n&|>]*)", script.replace("\\\n", " ")):
            command, words = typer.main.get_command(cli.app), shlex.split(line, comments=True)
            while words and hasattr(command, "commands") and not words[0].startswith("-"):
                command = command.commands[words.pop(0)]
            known = {"--help"}.union(*(x.opts + x.secondary_opts for x in command.params))
            assert {x.partition("=")[0] for x in words if x.startswith("--")} <= known, line


@each_page
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]


def test_the_architecture_page_shows_what_the_compiler_prints():
    page, names = ROOT / "docs" / "architecture.md", {}
    exec(next(blocks(page, "python"))[1], names)
    cpu = sg.Target("llvm", "a CPU", "", 2, 1 << 30, 1 << 30, 1 << 25, 1 << 22)
    cpu = dataclasses.replace(cpu, vector_bytes=64, vector_registers=32)
    trace, _ = sg.jit(names["normalise"])._trace((sg.ones((8, 16)),), {})
    (call,) = plan_graph(trace.graph, cpu).calls
    function = build_function(call.kernel, default_configs(call.kernel, cpu)[0], cpu)
    parts = format_graph(trace.graph.outputs), format_kernel(call.kernel), format_function(function)
    printed = iter("\n".join(parts).splitlines())
    section = page.read_text("utf-8").split("\n## ")[1].split("```")[2]
    shown = [x[4:] for x in section.splitlines() if x.startswith("    ") and x.strip() != "..."]
    assert shown and not [line for line in shown if line not in printed]  # and in that order


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert not [x.name for x in ROOT.glob("docs/*.md") if f"(docs/{x.name})" not in readme]


def test_the_api_page_accounts_for_every_name():
    from snuggrad.frontend import array_api

    page = (ROOT / "docs" / "api.md").read_text("utf-8")
    names = [name for name in sg.__all__ if name not in array_api.__all__]
    assert not [name for name in names if not re.search(rf"`sg\.{name}\b", page)]
