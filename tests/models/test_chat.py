"""What a chat template is given: tools, content parts, tool calls and options."""

import json

import pytest
from tiny_gpt2 import write_tiny_gpt2

import snuggrad as sg
from snuggrad.models.checkpoint import Checkpoint

END = "<|endoftext|>"
PLAIN = "{% for m in messages %}{{ m.content }};{% endfor %}"
RICH = (
    "{{ tools | tojson if tools }}{% for m in messages %}{{ m.content }}"
    "{% if 'tool_calls' in m %}!{{ m.tool_calls[0].function.arguments | tojson }}{% endif %};"
    "{% endfor %}{% if enable_thinking is false %}quick{% endif %}{{ note }}"
)
HELLO = [{"role": "user", "content": "hello"}]
TOOLS = [{"type": "function", "function": {"name": "add"}}]


def calling(arguments, **others):
    call = {"type": "function", "function": {"name": "add", "arguments": arguments}}
    return [{"role": "assistant", "tool_calls": [call], **others}]


def saying(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.fixture
def said(tmp_path):
    """The text of a chat. Decoding leaves control tokens out, so what shows was read as text."""
    write_tiny_gpt2(tmp_path)

    def said(template, messages, **options):
        settings = {"chat_template": template, "eos_token": END}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
        tokenizer = Checkpoint(str(tmp_path)).tokenizer
        return tokenizer.decode(tokenizer.encode_chat(messages, **options))

    return said


@pytest.mark.parametrize(
    ("messages", "options", "expected"),
    [
        (HELLO, {"tools": TOOLS}, json.dumps(TOOLS) + "hello;"),
        (HELLO, {"enable_thinking": False}, "hello;quick"),
        (HELLO, {"tools": [{END: END}], "note": END}, f'[{{"{END}": "{END}"}}]hello;{END}'),
        (saying({"type": "text", "text": "a"}, {"type": "text", "text": END}), {}, f"a\n{END};"),
        (calling('{"a":1}', content=None), {}, '!{"a": 1};'),
        (calling({"a": 1}), {}, '!{"a": 1};'),
        (calling('{"a": "\\u003c|endoftext|>"}'), {}, f'!{{"a": "{END}"}};'),
        (calling("{broken", content="so"), {}, 'so!"{broken";'),
        ([{"role": "assistant", "content": "a", "tool_calls": None}], {"tools": []}, "a;"),
    ],
)
def test_the_template_gets_everything_as_text(said, messages, options, expected):
    assert said(RICH + "{{ eos_token }}", messages, **options) == expected


def test_a_template_that_tests_for_null_content_gets_it(said):
    template = "{{ messages[0].tool_calls | length if messages[0]['content'] is none }}"
    assert said(template, calling("{}")) == "1"
    assert said(template + "{{ messages[0].content | length }}", calling("{}")) == "0"


def test_tools_choose_the_template_for_them(said, tmp_path):
    by_name = {"default": PLAIN, "tool_use": "{{ tools | length }}"}
    for templates in (by_name, [{"name": k, "template": x} for k, x in by_name.items()]):
        assert (said(templates, HELLO), said(templates, HELLO, tools=TOOLS)) == ("hello;", "1")
    (tmp_path / "chat_template.jinja").write_text(PLAIN)
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(by_name["tool_use"])
    assert (said(None, HELLO), said(None, HELLO, tools=TOOLS)) == ("hello;", "1")


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        (HELLO, {"tools": TOOLS}, "never reads tools"),
        (HELLO, {"enable_thinking": True}, "never reads enable_thinking"),
        (HELLO, {"m": 1}, "never reads m,"),
        (calling("{}"), {}, "never reads tool_calls"),
        (HELLO, {"tools": [len]}, "tools must be a list of objects"),
        (saying({"type": "image_url", "image_url": {}}), {}, "'image_url' is not supported"),
        (saying("a"), {}, "needs the type 'text'"),
        ([{"role": "user", "content": None}], {}, "needs a role and a content"),
        (calling("[" * 100_000), {}, "nested too deeply"),
    ],
)
def test_what_would_be_lost_is_refused(said, messages, options, message):
    with pytest.raises(sg.SnuggradError, match=message):
        said(PLAIN, messages, **options)
