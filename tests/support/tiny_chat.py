"""The tiny GPT-2 with a longer context, a stop token, and a chat template that reads tools."""

import json

from helpers import sample
from safetensors.numpy import save_file
from tiny_gpt2 import CONFIG, tiny_weights, write_tiny_gpt2

CONTEXT, STOP_TOKEN = 256, 188  # the byte 0
TEMPLATE = """\
{% for tool in tools or () %}({{ tool.function.name }}){% endfor %}
{% for message in messages %}{{ message.role[0] }}:{{ message.content }}
{%- for call in message.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %};
{%- endfor %}{% if enable_thinking %}think {% endif %}a:"""


def write_tiny_chat(folder):
    write_tiny_gpt2(folder)
    config = CONFIG | {"n_positions": CONTEXT, "eos_token_id": STOP_TOKEN}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    save_file(tiny_weights() | {"wpe.weight": sample(CONTEXT, 24)}, folder / "model.safetensors")
    return folder
