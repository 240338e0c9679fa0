"""Small parts for the tests of rows."""

import re
import shlex

TOOL_TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% if effort %}Effort: {{ effort }}\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}CALL {{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def user(content, **more):
    return {"role": "user", "content": content} | more


def assistant(content, **more):
    return {"role": "assistant", "content": content} | more


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def pasted(error):
    """The overrides that a message suggests, as a shell would pass them on."""
    command = re.split(r" \((?:or|and)\b", str(error.value))[0]
    command = command[re.search(r"'?data\.(columns|ignore)", command).start() :]
    return shlex.split(command.splitlines()[0])
