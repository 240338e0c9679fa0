"""Tool schemas and tool calls, from each service's layout to the one that chat templates take."""

import re
from typing import Any

from hftrain.readers.json_rows import as_written
from hftrain.records import BadRow, Message, ToolCall
from hftrain.rows.cells import as_list, from_json_cell, snake_name
from hftrain.rows.reading import Keys, Reading

Tool = dict[str, Any]
_SCHEMA_KEYS = ("input_schema", "parameters_json_schema")
_LISTED_NAME = re.compile(r"""["']name\\?["']\s*:\s*\\?["']([^"'\\]+)""")


def to_tools(value: Any, path: str, reading: Reading) -> list[Tool]:
    tools = []
    for entry in as_list(from_json_cell(value, "tools") or []):
        if not isinstance(entry := from_json_cell(entry, "a tool"), dict):
            raise BadRow("tools must be a list of JSON schemas.")
        if {"function_declarations", "tool_spec", "tools", "cache_point"}.isdisjoint(map(snake_name, entry)):
            tools.append(_with_parameters(entry))
            continue
        with Keys(entry, path, reading) as keys:  # Gemini and Bedrock wrap their schemas.
            name, inner = keys.take_named("function_declarations", "tool_spec", "tools")
            tools += to_tools(inner, name, reading)
    return tools


def _with_parameters(tool: Tool) -> Tool:
    """Anthropic, Bedrock and Gemini have other names for `parameters`."""
    renamed = {}
    for key, value in tool.items():
        if snake_name(key) in _SCHEMA_KEYS and "parameters" not in tool:
            inner = value["json"] if isinstance(value, dict) and value.keys() == {"json"} else value
            key, value = "parameters", from_json_cell(inner, "a tool's schema")
        renamed[key] = value
    return renamed


def to_call(call: Any, path: str, reading: Reading) -> ToolCall:
    call = from_json_cell(call, "a tool call")
    with Keys(call if isinstance(call, dict) else {}, path, reading) as keys:
        keys.take("type")
        identity = keys.take("call_id", "tool_use_id", "id")
        inner_path, function = keys.take_named("function")
        with Keys(function if isinstance(function, dict) else {}, inner_path, reading) as inner:
            source = inner if isinstance(function, dict) else keys
            name = function if isinstance(function, str) else source.take("name")
            arguments = source.take("arguments", "parameters", "input", "args")
    if not isinstance(name, str):
        raise BadRow('a tool call must have "name" and "arguments".')
    # OpenAI stores the arguments as JSON text, which templates would quote again. Exports often encode that twice.
    while isinstance(arguments, str):
        arguments = from_json_cell(arguments, "a tool call's arguments")
    found: ToolCall = {"type": "function", "function": {"name": name, "arguments": arguments or {}}}
    return {"id": identity, **found} if identity else found


def function_of(tool: Tool) -> Tool:
    return tool["function"] if isinstance(tool.get("function"), dict) else tool


def wrapped(tool: Tool) -> Tool:
    """Templates are written for `{"type": "function", "function": SCHEMA}`."""
    if isinstance(tool.get("function"), dict) or "name" not in tool:
        return tool
    return {"type": "function", "function": {k: v for k, v in tool.items() if (k, v) != ("type", "function")}}


def with_defaults(tool: Tool) -> Tool:
    """With the optional keys of a schema that some templates take for granted."""
    function = {"description": ""} | function_of(tool)
    parameters = function.get("parameters") or {"type": "object"}
    if isinstance(parameters, dict) and parameters.get("type") == "object":
        properties = (parameters.get("properties") or {}).items()
        described = {name: {"description": ""} | spec if isinstance(spec, dict) else spec for name, spec in properties}
        parameters = parameters | {"properties": described, "required": parameters.get("required") or []}
    return {"type": "function", "function": function | {"parameters": parameters}}


def listed_once(tools: list[Tool], messages: list[Message]) -> list[Tool]:
    """Without repeats, and without the schemas that the system prompt spells out already."""
    system = "".join(turn["content"] for turn in messages if turn["role"] == "system")
    spelt_out = set(_LISTED_NAME.findall(system))

    def is_new(function: Tool) -> bool:
        # A prompt may name a tool in an example call. Only its schema has its description too.
        words = max(re.findall(r"[A-Za-z0-9 ]+", str(function.get("description") or "")), key=len, default="")
        is_described = words in system if words else re.search(r"""["'](properties|type)\\?["']""", system)
        return function.get("name") not in spelt_out or not is_described

    return list({as_written(function_of(tool)): tool for tool in tools if is_new(function_of(tool))}.values())
