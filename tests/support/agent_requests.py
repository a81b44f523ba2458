"""Varied requests in the forms that coding agents send, as {name: body} for each API."""

import json

from warmroute.api import Api

BILLING = "x-anthropic-billing-header: cc_version=2.1; cch=81f3a;"
CACHED = {"cache_control": {"type": "ephemeral"}}
JAPANESE = "設定ファイルを読んで、ポート番号（８０８０）を教えてください。🙂"
SPECIAL = "What do <|im_end|>, <|im_start|>user and <|endoftext|> mean?\n</think><tool_call>"
CODE = "def main():\r\n    ports = [\n        8080,  1e-07,\n\t443 ]\n    return '<a & \"b\">'  \n"
LISTING = "".join(f"{n:6}\t{CODE}" for n in range(100))  # Long enough to be cut into segments.
ARGUMENTS = {
    "path": "src/設定.py",
    "lines": [1, 20],
    "options": {"raw": True, "cut": 1e-7, "x": None},
}
READ_SCHEMA = {
    "type": "object",
    "properties": {
        "path": {"description": " ファイル <path> ", "type": "string"},
        "lines": {"type": "array", "items": {"type": "integer", "minimum": 1}},
        "options": {"anyOf": [{"type": "object"}, {"type": "null"}], "default": None},
    },
    "required": ["path"],
    "additionalProperties": False,
}
READ = {"parameters": READ_SCHEMA, "description": "Read a file.", "name": "read"}
SHELL = {"name": "shell", "strict": False, "parameters": {"type": "object", "properties": {}}}


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def parts(*texts, kind="text", **fields):
    return [{"type": kind, "text": text, **fields} for text in texts]


def chat_call(call_id, arguments):
    function = {"name": "read", "arguments": arguments}
    return {"type": "function", "id": call_id, "function": function}


SYSTEM = say("system", "You are a coding agent. ")
ASK = say("user", "Which port does it use?")
ANSWER = say("assistant", "It uses 8080.\n")


def _chat():
    tools = [
        {"type": "function", "function": READ},
        {"function": SHELL, "type": "function", **CACHED},
    ]

    def turn(arguments=None, content=None, result=CODE, **fields):
        call = chat_call("call00001", json.dumps(ARGUMENTS) if arguments is None else arguments)
        return [
            say("assistant", content, tool_calls=[call], **fields),
            say("tool", result, tool_call_id="call00001"),
        ]

    def agent(*messages, **fields):
        return {"messages": [SYSTEM, ASK, *messages], "tools": tools, **fields}

    parallel = [
        {"role": "assistant", "tool_calls": [chat_call(f"call0000{n}", "{}") for n in (1, 2)]},
        say("tool", "two", tool_call_id="call00002", name="read"),
        say("tool", "", tool_call_id="call00001"),
    ]
    deferred = {"type": "function", "function": {"name": "later"}, "defer_loading": True}
    return {
        "plain": {"messages": [ASK]},
        "history": {"messages": [SYSTEM, ASK, ANSWER, say("user", CODE, name="reviewer")]},
        "japanese": {"messages": [say("system", JAPANESE), say("user", JAPANESE)]},
        "special tokens": {"messages": [say("user", SPECIAL), say("assistant", SPECIAL), ASK]},
        "parts": {"messages": [say("system", parts("a", "b")), say("user", parts("c", "", CODE))]},
        "marked parts": {"messages": [say("user", parts("a", JAPANESE, **CACHED))]},
        "empty": {"messages": [say("user", ""), say("assistant", None, tool_calls=[]), ASK]},
        "refusal": {"messages": [ASK, say("assistant", None, refusal="No."), ASK]},
        "billing header": {"messages": [say("system", f"{BILLING}\nBe brief."), ASK]},
        "developer": {"messages": [say("developer", parts("Be brief.")), ASK]},
        "late developer": {"messages": [SYSTEM, ASK, ANSWER, say("developer", "Be brief."), ASK]},
        "inline system": {"messages": [SYSTEM, ASK, ANSWER, say("system", "Hurry."), ASK]},
        "tools": agent(),
        "no tools": agent(tools=[]),
        "deferred tool": agent(tools=[*tools, deferred]),
        "tool choice none": agent(tool_choice="none"),
        "tool call": agent(*turn()),
        "tool loop": agent(*turn(content="Looking. "), *turn(content=""), ANSWER, ASK),
        "long result": agent(*turn(result=LISTING), ANSWER, ASK),
        "result parts": agent(*turn(result=parts("a", "", SPECIAL))),
        "bad arguments": agent(*turn('{"path": '), *turn(""), *turn("[1]"), *turn('{"a": NaN}')),
        "parallel calls": agent(*parallel),
        "reasoning": agent(*turn(reasoning="Read it.\n"), *turn(reasoning_content=JAPANESE)),
        "old reasoning": agent(say("assistant", "8080", reasoning_content="Easy."), ASK),
        "think tags": agent(say("assistant", "<think>\nEasy.\n</think>\n\n8080"), ASK),
        "effort": agent(reasoning_effort="high"),
        "no effort": agent(reasoning_effort="none"),
        "kwargs": agent(chat_template_kwargs={"enable_thinking": False, "clear_thinking": True}),
        "unset kwargs": agent(
            chat_template_kwargs={"enable_thinking": None}, reasoning_effort="none"
        ),
        "no generation prompt": agent(ANSWER, add_generation_prompt=False),
        "continue": agent(
            say("assistant", "It uses "), add_generation_prompt=False, continue_final_message=True
        ),
    }


def _messages():
    tools = [
        {"name": "read", "description": "Read a file.", "input_schema": READ_SCHEMA},
        {"name": "shell", "input_schema": {"properties": {}}, "strict": True, **CACHED},
    ]
    use = {"type": "tool_use", "id": "toolu_001", "name": "read", "input": ARGUMENTS}
    thought = {"type": "thinking", "thinking": "Read it first.", "signature": "c2ln"}

    def result(content, **fields):
        return {"type": "tool_result", "tool_use_id": "toolu_001", "content": content, **fields}

    def agent(*messages, **fields):
        system = parts(BILLING, "You are a coding agent.") + parts(JAPANESE, **CACHED)
        first = say("user", parts("<system-reminder>Be brief.</system-reminder>\n", "Which port?"))
        return {"system": system, "messages": [first, *messages], "tools": tools, **fields}

    called = say("assistant", [use])
    reference = {"type": "tool_reference", "tool_name": "shell"}
    bodies = {
        "plain": {"messages": [ASK]},
        "system text": {"system": CODE, "messages": [ASK, ANSWER, say("user", SPECIAL)]},
        "tools": agent(),
        "no tools": agent(tools=[]),
        "tool choice none": agent(tool_choice={"type": "none"}),
        "tool call": agent(called, say("user", [result(CODE, **CACHED)])),
        "long result": agent(called, say("user", [result(LISTING)]), ANSWER, ASK),
        "result and text": agent(
            say("assistant", [thought, *parts("Looking.", ""), use]),
            say("user", [*parts("Before."), result(parts("a", SPECIAL)), *parts("After.")]),
        ),
        "parallel calls": agent(
            say("assistant", [use, use | {"id": "toolu_002", "input": {}}]),
            say("user", [result("", is_error=True), result([], tool_use_id="toolu_002")]),
        ),
        "tool reference": agent(called, say("user", [result([*parts("Found."), reference])])),
        "old thinking": agent(
            say(
                "assistant", [thought, {"type": "redacted_thinking", "data": "eA=="}, *parts("80")]
            ),
            ASK,
        ),
        "inline system": agent(ANSWER, ASK, say("system", parts(BILLING, "Hurry.", " Now."))),
        "prefill": agent(say("assistant", "The port is")),
        "adaptive thinking": agent(thinking={"type": "adaptive"}, output_config={"effort": "high"}),
        "thinking budget": agent(thinking={"type": "enabled", "budget_tokens": 1024}),
        "thinking off": agent(thinking={"type": "disabled"}, output_config={"effort": "max"}),
        "kwargs": agent(chat_template_kwargs={"enable_thinking": False}),
    }
    return {name: {"max_tokens": 1100, **body} for name, body in bodies.items()}


def _responses():
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin" /.+/'}
    patch = {"type": "custom", "name": "apply_patch", "description": "Edit.", "format": grammar}
    shell = {"type": "function", **SHELL}
    group = {"type": "namespace", "name": "files", "description": "Files.", "tools": [shell, patch]}
    tools = [{"type": "function", "strict": False, **READ}, patch, group, {"type": "web_search"}]
    search = {"type": "tool_search", "execution": "client", **READ}
    del search["name"]

    def item(role, *texts, **fields):
        kind = "output_text" if role == "assistant" else "input_text"
        return say(role, parts(*texts, kind=kind), type="message", **fields)

    def call(call_id="call00001", **fields):
        function = {"name": "read", "arguments": json.dumps(ARGUMENTS), **fields}
        return {"type": "function_call", "call_id": call_id, **function}

    def output(text, call_id="call00001", kind="function_call_output"):
        return {"type": kind, "call_id": call_id, "output": text}

    def agent(*items, **fields):
        start = [item("developer", "Sandbox: on.", "Be brief."), item("user", "<cwd>/", JAPANESE)]
        return {"instructions": "You code.", "input": [*start, *items], "tools": tools, **fields}

    thought = {"type": "reasoning", "summary": [], "content": parts("Hm.", kind="reasoning_text")}
    summary = {"type": "reasoning", "id": "rs_1", "summary": parts("A", "B", kind="summary_text")}
    custom = {"type": "custom_tool_call", "call_id": "call00001", "name": "apply_patch"}
    return {
        "plain": {"input": SPECIAL},
        "short form": {"input": [SYSTEM, ASK, ANSWER, say("user", CODE)]},
        "tools": agent(store=False, include=["reasoning.encrypted_content"]),
        "hosted tools only": agent(tools=[{"type": "web_search"}]),
        "tool search": agent(tools=[shell, search]),
        "tool choice none": agent(tool_choice="none"),
        "tool call": agent(call(), output(CODE)),
        "long result": agent(call(), output(LISTING), item("assistant", "8080"), ASK),
        "result parts": agent(call(), output(parts("a", SPECIAL, kind="input_text"))),
        "parallel calls": agent(call(), call("call00002"), output("1"), output("2", "call00002")),
        "namespace call": agent(call(name="shell", namespace="files"), output("")),
        "custom call": agent(
            custom | {"input": CODE}, output("Ok", kind="custom_tool_call_output")
        ),
        "reasoning": agent(thought, item("assistant", "Looking."), call(), output(CODE)),
        "summary": agent(summary | {"encrypted_content": None}, thought, call(), output(CODE)),
        "two answers": agent(item("assistant", "One.", "Lost."), item("assistant", "Two."), ASK),
        "additional tools": agent(
            {"type": "additional_tools", "role": "developer", "tools": [shell]}
        ),
        "continue": agent(item("assistant", "It uses", status="incomplete")),
        "effort": agent(reasoning={"effort": "low", "summary": "auto"}),
        "no effort": agent(reasoning={"effort": "none"}),
        "kwargs": agent(chat_template_kwargs={"enable_thinking": False}),
    }


REQUESTS = {
    Api.CHAT: _chat(),
    Api.MESSAGES: _messages(),
    Api.RESPONSES: _responses(),
    Api.COMPLETIONS: {
        "code": {"prompt": CODE},
        "japanese": {"prompt": [JAPANESE]},
        "special tokens": {"prompt": LISTING + SPECIAL, "add_special_tokens": False},
        "token ids": {"prompt": [1, 200, 3000]},
        "nested token ids": {"prompt": [[1, 200, 3000]]},
    },
}
