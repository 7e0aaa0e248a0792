"""Calls are found in a reply's text, wherever its tokens end."""

import pytest

from snuggrad.server.tools import Call, CallFinder, Tools

F, G = '{"name": "f", "arguments": {"a": 1}}', '{"name": "g", "parameters": {}}'
CALLS = [Call("f", {"a": 1}), Call("g", {})]


def found(text, size, is_parallel=True):
    finder = CallFinder(Tools([], frozenset("fg"), is_parallel, None))
    passed = "".join(finder.add(text[at : at + size]) for at in range(0, len(text), size))
    rest, calls = finder.finish()
    return passed + rest, calls


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (f"<tool_call>\n{F}\n</tool_call>\n<tool_call>\n{G}\n</tool_call>", "", CALLS),
        (f"If 1 < 2:\n\n<tool_call>{F}</tool_call>", "If 1 < 2:", CALLS[:1]),
        (f"<tool_call>{F}", "", CALLS[:1]),
        (f" {F}; {G}", "", CALLS),
        (f"<|python_tag|>{G}", "", CALLS[1:]),
        (f"[TOOL_CALLS] [{F}, {G}]", "", CALLS),
        (f"[{F}]", "", CALLS[:1]),
        ('{"name": "f", "arguments": "{\\"a\\": 1}"}', "", CALLS[:1]),
        (
            '<tool_call>{"name": "f", "arguments": {"a": "</tool_call>"}}</tool_call>',
            "",
            [Call("f", {"a": "</tool_call>"})],
        ),
    ],
)
def test_calls(text, content, calls):
    for size in (1, 3, 999):
        assert found(text, size) == (content, calls)
    assert found(text, 1, is_parallel=False) == (content, calls[:1])


@pytest.mark.parametrize(
    "text",
    [
        " plain <tool text \n",
        f"Write {F}",
        f"{F} is an example",
        '{"name": "Ada", "arguments": {}}',
        '{"name": "f", "arguments": {"a": NaN}}',
        "[1, 2]",
        "[]",
        f"<tool_call>{F[:-1]}",
        "<tool_call>no</tool_call> ",
        "[{" * 2000,
    ],
    ids=lambda text: text[:20],
)
def test_anything_else_stays_text(text):
    for size in (1, 3, 999):
        assert found(text, size) == (text, [])


def test_plain_text_is_not_held_back():
    finder = CallFinder(Tools([], frozenset("f"), True, None))
    assert [finder.add(x) for x in ("[", "1] a <", "b")] == ["", "[1] a", " <b"]
