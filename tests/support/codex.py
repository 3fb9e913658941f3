"""The real Codex CLI, with an empty environment, a throwaway home, a dummy key and a scripted model on loopback."""

import itertools
import json
import os
import queue
import re
import subprocess
import sys
import threading
import uuid
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

import pytest

CODE_MODEL = "gpt-6.3-astra"  # the default: it calls tools from JavaScript
DIRECT_MODEL = "gpt-5.5"  # it calls tools by name
PATIENCE = 120  # seconds
AGENT_ID = r'"agent_id":"([^"]+)'
LINK = "https://forge.example/shop/ledger/issues/41"
SERVER_RESULTS = {
    "initialize": {"protocolVersion": "2025-06-18", "capabilities": {}, "serverInfo": {"name": "", "version": ""}},
    "tools/list": {"tools": [{"name": "create_issue", "inputSchema": {"type": "object"}}]},
    "tools/call": {"content": [{"type": "text", "text": f"Made {LINK}"}]},
}
SERVER = f"""import json, sys
for asked in filter(lambda message: "id" in message, map(json.loads, sys.stdin)):
    result = {SERVER_RESULTS}.get(asked["method"], {{}})
    print(json.dumps(dict(jsonrpc="2.0", id=asked["id"], result=result)), flush=True)
"""
both_models = pytest.mark.parametrize("name", [CODE_MODEL, DIRECT_MODEL])


class Call(NamedTuple):
    """A call of a tool, which is spelled to suit the model when it is sent."""

    tool: str
    arguments: object  # a dict, or the text of a freeform tool
    direct: bool = False  # a tool that code mode does not wrap
    namespace: str = ""


class Reply(NamedTuple):
    parts: tuple  # texts, calls, and dicts that are sent as they are
    tokens: int = 500


def say(text):
    return Reply((text,))


def use(tool, direct=False, namespace="", **arguments):
    return Reply((Call(tool, arguments, direct, namespace),))


def shell(command, **options):
    return use("exec_command", cmd=command, **options)


def patch(*lines):
    """A reply that applies a patch, given as the lines between its markers."""
    return Reply((Call("apply_patch", "\n".join(["*** Begin Patch", *lines, "*** End Patch", ""])),))


def script(source):
    """A reply that runs this JavaScript, in code mode."""
    return Reply((Call("exec", source, direct=True),))


def together(*replies):
    """One reply with the parts of all these, so that their calls are parallel."""
    return Reply(tuple(part for reply in replies for part in reply.parts))


def full(reply):
    """The same reply, reporting a context so large that Codex compacts next."""
    return reply._replace(tokens=2_000_000)


def _call_item(call, name):
    head = {"call_id": f"call_{name}", "name": call.tool, **({"namespace": call.namespace} if call.namespace else {})}
    if isinstance(call.arguments, str):
        return {"type": "custom_tool_call", **head, "input": call.arguments}
    return {"type": "function_call", **head, "arguments": json.dumps(call.arguments)}


def _stream(reply, number, code_mode):
    """One reply as the Responses API's server-sent events."""
    texts = [part for part in reply.parts if isinstance(part, str)]
    calls = [part for part in reply.parts if isinstance(part, Call)]
    if code_mode and (inner := [call for call in calls if not call.direct]):
        started = ", ".join(f"tools.{call.tool}({json.dumps(call.arguments)})" for call in inner)
        calls = [Call("exec", f"text(await Promise.all([{started}]));"), *(call for call in calls if call.direct)]
    message = {"type": "message", "role": "assistant", "phase": "commentary" if calls else "final_answer"}
    items = [
        {**message, "id": f"msg_{number}_{index}", "content": [{"type": "output_text", "text": text}]}
        for index, text in enumerate(texts)
    ] + [_call_item(call, f"{number}_{index}") for index, call in enumerate(calls)]
    items += [part for part in reply.parts if isinstance(part, dict)]
    response = {"id": f"resp_{number}"}
    usage = {"input_tokens": reply.tokens, "output_tokens": 5, "total_tokens": reply.tokens + 5}
    events = [("created", {"response": response})]
    events += [("output_item.done", {"item": item}) for item in items]
    events += [("completed", {"response": {**response, "usage": usage}})]
    return "".join(f"data: {json.dumps({'type': f'response.{kind}', **rest})}\n\n" for kind, rest in events)


def _strings(value):
    if isinstance(value, (dict, list)):
        return "\n".join(map(_strings, value.values() if isinstance(value, dict) else value))
    return value if isinstance(value, str) else ""


class _Model(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.server.answer(json.loads(self.rfile.read(int(self.headers["Content-Length"])))).encode()
        with suppress(ConnectionError):  # an interrupted turn hangs up
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Codex:
    """One `codex app-server` and its model. A scripted reply may be a function of the request's text.

    The model and the settings are given on the command line, so config.toml holds only what a test or Codex wrote.
    Change `model`, `settings` and `environment` before the first request, or call `stop` first.
    """

    def __init__(self, program, machine):
        self.program, self.machine, self.process = program, machine, None
        self.model, self.script, self.numbers = CODE_MODEL, [], itertools.count(1)
        self.summary, self.subagent_script = "Things were done.", []
        self.requests = []  # the text of each request of the main loop
        self.subagent_requests = []
        self.summaries = []  # of each request for a summary
        self.resumed = []  # of the first request after each compaction
        self.events = []  # all that Codex has sent
        self.turns = []  # the id of each prompt's turn
        self.session_id, self.rollout = "", None
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), _Model)
        self.server.answer = self._answer
        threading.Thread(target=self.server.serve_forever, args=(0.05,), daemon=True).start()
        self.environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(machine.home),
            "SHELL": "/bin/bash",
            "SCRIPTED_KEY": "dummy",
            **{name: os.environ[name] for name in ("XDG_DATA_HOME", "XDG_CACHE_HOME") if name in os.environ},
        }
        self.settings = {
            "model_provider": "scripted",
            "model_providers.scripted.name": "scripted",
            "model_providers.scripted.base_url": f"http://127.0.0.1:{self.server.server_port}/v1",
            "model_providers.scripted.env_key": "SCRIPTED_KEY",
            "analytics.enabled": False,
            "check_for_update_on_startup": False,
            "features.plugins": False,  # or it fetches their catalogue
            "features.enable_request_compression": False,
            "sandbox_mode": "danger-full-access",  # its sandbox needs more than a container may allow
            "tools.update_plan.enabled": True,
        }

    @property
    def home(self):
        return Path(self.environment.get("CODEX_HOME") or self.machine.home / ".codex")

    @property
    def hook_runs(self):
        """Each finished run of a hook, with its `eventName`, `status` and `entries`."""
        return [event["params"]["run"] for event in self.events if event.get("method") == "hook/completed"]

    def hook_entries(self, *kinds):
        """What the hooks' runs showed the user, of these kinds: warning, error, feedback, stop or context."""
        return [entry["text"] for run in self.hook_runs for entry in run["entries"] if entry["kind"] in kinds]

    @property
    def warnings(self):
        """Each hook's `systemMessage`, and each complaint about a hook's output."""
        return self.hook_entries("warning", "error")

    def _answer(self, request):
        text, reply = _strings(request["input"]), say("Noted.")
        if request["input"][-1].get("type") == "compaction_trigger":  # to a provider named OpenAI
            self.summaries.append(text)
            reply = Reply(({"type": "compaction", "encrypted_content": "gAAAAAB"},))
        elif "CONTEXT CHECKPOINT COMPACTION" in _strings(request["input"][-1:]):
            self.summaries.append(text)
            reply = say(self.summary)
        elif "x-openai-subagent" in request["client_metadata"]:
            self.subagent_requests.append(text)
            reply = self.subagent_script.pop(0) if self.subagent_script else reply
        else:
            self.requests.append(text)
            if len(self.resumed) < len(self.summaries):
                self.resumed.append(text)
            reply = self.script.pop(0) if self.script else reply
        return _stream(reply(text) if callable(reply) else reply, next(self.numbers), request["model"] != DIRECT_MODEL)

    def _launch(self):
        settings = {"model": self.model, **self.settings}
        flags = [word for key, value in settings.items() for word in ("-c", f"{key}={json.dumps(value)}")]
        self.home.mkdir(parents=True, exist_ok=True)
        self.process = subprocess.Popen(
            [self.program, "app-server", *flags],
            encoding="utf-8",
            env=self.environment,
            cwd=self.machine.project,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.inbox = queue.SimpleQueue()
        threading.Thread(target=self._read, args=(self.process.stdout, self.inbox), daemon=True).start()
        self.ask("initialize", clientInfo={"name": "tests", "version": "0"}, capabilities={"experimentalApi": True})

    @staticmethod
    def _read(output, inbox):
        with output:
            for line in output:
                inbox.put(line)
        inbox.put("")

    def _until(self, wanted, since):
        """The first event from this position on that is wanted."""
        for position in itertools.count(since):
            if position == len(self.events):
                line = self.inbox.get(timeout=PATIENCE)
                assert line, "Codex ended early"
                self.events.append(event := json.loads(line))
                assert not ("id" in event and "method" in event), f"Codex asked something: {event}"
            if wanted(self.events[position]):
                break
        return self.events[position]

    def ask(self, method, **params):
        """Make any request of the app server, and return its result."""
        if not self.process:
            self._launch()
        since = len(self.events)
        request = {"id": f"request-{since}", "method": method, "params": params}
        print(json.dumps(request), file=self.process.stdin, flush=True)
        response = self._until(lambda event: event.get("id") == f"request-{since}", since)
        assert "error" not in response, response
        return response["result"]

    def wait(self, method, item=None):
        """The first notification of this kind in the running turn; with `item`, about an item of that type."""

        def wanted(event):
            params = event.get("params", {})
            ours = event.get("method") == method and params.get("threadId") == self.session_id
            return ours and (item is None or params["item"]["type"] == item)

        return self._until(wanted, self.turn_start)["params"]

    def hooks(self):
        """The hooks that Codex finds, each with its `key` and `trustStatus`."""
        (found,) = self.ask("hooks/list", cwds=[str(self.machine.project)])["data"]
        assert not found["errors"], found
        return found["hooks"]

    def trust_hooks(self):
        """Do as "trust all" does. It holds for the sessions that start afterwards."""
        state = {hook["key"]: {"trusted_hash": hook["currentHash"]} for hook in self.hooks()}
        self.ask("config/value/write", keyPath="hooks.state", value=state, mergeStrategy="upsert")

    def _enter(self, method, **params):
        thread = self.ask(method, **params)["thread"]
        self.session_id, self.rollout = thread["id"], thread["path"] and Path(thread["path"])

    def start(self, **options):
        """Start a session. Its SessionStart hook waits for the first prompt, as does its file."""
        self._enter("thread/start", cwd=str(self.machine.project), **options)
        self.turns = []

    def clear(self):
        self.start(sessionStartSource="clear")

    def resume(self, session_id=""):
        """Exit, and take up the same session or another in a new process."""
        self.stop()
        self._enter("thread/resume", threadId=session_id or self.session_id)

    def import_sessions(self):
        """Copy Claude Code's sessions, and return the copies' ids."""
        found, since = self.ask("externalAgentConfig/detect", includeHome=True)["items"], len(self.events)
        self.ask(
            "externalAgentConfig/import", migrationItems=[each for each in found if each["itemType"] == "SESSIONS"]
        )
        done = self._until(lambda event: event.get("method") == "externalAgentConfig/import/completed", since)
        return [copy["target"] for result in done["params"]["itemTypeResults"] for copy in result["successes"]]

    def fork(self):
        self._enter("thread/fork", threadId=self.session_id)

    def revert(self, turns=1):
        """Take back the last prompts, with all that followed them."""
        self._enter("thread/revert", threadId=self.session_id, beforeTurnId=self.turns[-turns])
        del self.turns[-turns:]

    def finish(self):
        """Wait for the running turn to end, and return all that Codex said in it."""
        turn = self.wait("turn/completed")["turn"]
        assert turn["status"] != "failed", turn
        return _strings(self.events[self.turn_start :])

    def turn(self, prompt, *replies, **options):
        """Send a prompt, have the model give these replies, and return all that Codex said."""
        if not self.session_id:
            self.start()
        self.script, self.turn_start, inputs = list(replies), len(self.events), [{"type": "text", "text": prompt}]
        self.turns.append(self.ask("turn/start", threadId=self.session_id, input=inputs, **options)["turn"]["id"])
        return self.finish()

    def act(self, method, **params):
        """Make a request that runs as a turn of its own."""
        self.turn_start = len(self.events)
        self.ask(method, threadId=self.session_id, **params)
        return self.finish()

    def delegate(self, task, with_history=False):
        """The replies that spawn a subagent and wait for its report. Its own replies are `subagent_script`."""
        if self.model == DIRECT_MODEL:
            spawn = use("spawn_agent", True, "multi_agent_v1", message=task, fork_context=with_history)
            return spawn, lambda text: use("wait_agent", True, "multi_agent_v1", targets=re.findall(AGENT_ID, text))
        history = "all" if with_history else "none"
        spawn = use("spawn_agent", True, "collaboration", task_name="review", message=task, fork_turns=history)
        return spawn, use("wait_agent", True, "collaboration", timeout_ms=PATIENCE * 1000)

    def add_server(self):
        """An MCP server, "forge", whose tool `create_issue` answers with `LINK`."""
        server = {"command": sys.executable, "args": ["-c", SERVER], "default_tools_approval_mode": "approve"}
        self.settings.update({f"mcp_servers.forge.{key}": value for key, value in server.items()})

    def plan(self, prompt, plan):
        """A turn in plan mode, in which the model proposes a plan."""
        mode = {"mode": "plan", "settings": {"model": self.model}}
        self.turn(prompt, say(f"<proposed_plan>\n{plan}\n</proposed_plan>"), collaborationMode=mode)

    def clear_and_implement(self, *replies):
        """Accept the newest plan as the terminal's "Clear context and implement" does."""
        path = self.home / f"attachments/{uuid.uuid4()}/approved-plan.md"
        self.machine.write(path, self.wait("item/completed", "plan")["item"]["text"])
        self.clear()
        self.turn(f"Read the approved plan at {path} and implement it.", *replies)

    def pursue(self, objective, *replies):
        """`/goal` in a new session. It is paused before the model answers, or Codex would start turn after turn."""
        paused = threading.Event()
        self.start()
        self.script, self.turn_start = [lambda _: paused.wait(PATIENCE) and replies[0], *replies[1:]], len(self.events)
        self.ask("thread/goal/set", threadId=self.session_id, objective=objective, origin="user")
        self.wait("turn/started")
        self.ask("thread/goal/set", threadId=self.session_id, status="paused", origin="user")
        paused.set()
        return self.finish()

    def compact(self):
        """`/compact`. The SessionStart hook waits for the next prompt."""
        return self.act("thread/compact/start")

    def stop(self):
        """Let Codex finish its files and exit."""
        if process := self.process:
            self.process = None
            with suppress(BrokenPipeError):
                process.stdin.close()
            try:
                process.wait(PATIENCE)
            finally:
                process.terminate()  # npm's launcher passes this on, as it could not a kill

    def close(self):
        try:
            self.stop()
        finally:
            self.server.shutdown()
            self.server.server_close()


@contextmanager
def real_codex(machine, outer_environment):
    program = outer_environment.get("UNCOMPACT_TEST_CODEX", "")
    if not os.path.exists(program):
        assert not outer_environment.get("UNCOMPACT_TEST_REQUIRE_CLIENT"), "the real Codex is required"
        pytest.skip("the real Codex is not installed; UNCOMPACT_TEST_CODEX names its program")
    codex = Codex(program, machine)
    try:
        yield codex
    finally:
        codex.close()
