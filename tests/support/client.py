"""The real Claude Code, with an empty environment, a throwaway home, a dummy key and a scripted model on loopback."""

import json
import os
import shutil
import subprocess
import threading
import time
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from typing import NamedTuple

import pytest
from support.machine import ROOT

MODEL = ("--model", "claude-sonnet-4-5")
HEADLESS = "-p --verbose --input-format stream-json --output-format stream-json --permission-prompt-tool stdio"
PATIENCE = 120  # seconds


def strings(value):
    """All the text in a JSON value."""
    if isinstance(value, (dict, list)):
        return "\n".join(map(strings, value.values() if isinstance(value, dict) else value))
    return value if isinstance(value, str) else ""


class Reply(NamedTuple):
    """One message of the scripted model."""

    blocks: list
    tokens: int = 500  # the size of the context that it reports
    delay: float = 0  # seconds before it is sent


def use(tool, full=False, **arguments):
    """A reply that calls a tool. With `full`, it reports a context so large that the client compacts next."""
    return Reply([{"type": "tool_use", "name": tool, "input": arguments}], 190_000 if full else 500)


def say(text):
    return Reply([{"type": "text", "text": text}])


def together(*replies):
    """Several replies as one message, which is how a model calls tools in parallel."""
    blocks = [block for reply in replies for block in reply.blocks]
    return Reply(blocks, max(reply.tokens for reply in replies), max(reply.delay for reply in replies))


def after_a_pause(reply, seconds=0.5):
    """A reply that takes as long as a quick model. An instant one overtakes the client's writing of its rows."""
    return reply._replace(delay=seconds)


def block_events(block, index, number):
    if block["type"] == "text":
        start, delta = {**block, "text": ""}, {"type": "text_delta", "text": block["text"]}
    else:
        start = {**block, "id": f"toolu_{number:06}{index:02}", "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
    return [
        {"type": "content_block_start", "index": index, "content_block": start},
        {"type": "content_block_delta", "index": index, "delta": delta},
        {"type": "content_block_stop", "index": index},
    ]


def stream(reply, number, model):
    """One reply as the Messages API's server-sent events."""
    usage = {"input_tokens": reply.tokens, "output_tokens": 5}
    message = {"id": f"msg_{number:08}", "type": "message", "role": "assistant", "model": model, "content": []}
    events = [{"type": "message_start", "message": {**message, "usage": usage}}]
    for index, block in enumerate(reply.blocks):
        events += block_events(block, index, number)
    reason = "tool_use" if any(block["type"] == "tool_use" for block in reply.blocks) else "end_turn"
    events += [{"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}, {"type": "message_stop"}]
    return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)


class Model(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        counting = "count_tokens" in self.path
        body = ('{"input_tokens": 500}' if counting else self.server.answer(request)).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json" if counting else "text/event-stream")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Client:
    """One client and its model. A scripted reply may be a function of the request's text."""

    def __init__(self, program, machine):
        self.program, self.machine, self.process = program, machine, None
        self.script, self.numbers = [], count(1)
        self.requests = []  # the text of each request of the main loop or a subagent
        self.summaries = []  # of each request for a summary
        self.resumed = []  # of the first request after each compaction
        self.questions = []  # each request for permission
        self.slash_commands = []
        self.session_id = ""
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Model)
        self.server.answer = self._answer
        threading.Thread(target=self.server.serve_forever, args=(0.05,), daemon=True).start()
        self.environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(machine.home),
            "XDG_DATA_HOME": os.environ["XDG_DATA_HOME"],
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(machine.cache_home)),
            "TMPDIR": str(machine.folder),
            "SHELL": "/bin/bash",
            "ANTHROPIC_API_KEY": "dummy",
            "ANTHROPIC_BASE_URL": f"http://127.0.0.1:{self.server.server_port}",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "CLAUDE_CODE_AUTO_COMPACT_WINDOW": "200000",
        }

    def _answer(self, request):
        text, reply = strings(request["messages"]), say("Noted.")
        if "create a detailed summary of" in strings(request["messages"][-2:]):
            self.summaries.append(text)
            reply = say("<summary>Things were done.</summary>")
        elif request.get("tools"):
            self.requests.append(text)
            if len(self.resumed) < len(self.summaries):
                self.resumed.append(text)
            reply = self.script.pop(0) if self.script else reply
        if callable(reply):
            reply = reply(text)
        time.sleep(reply.delay)
        return stream(reply, next(self.numbers), request["model"])

    def command(self, *arguments):
        done = subprocess.run(
            [self.program, *map(str, arguments)],
            env=self.environment,
            cwd=self.machine.project,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            timeout=PATIENCE,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def install_plugin(self):
        source = self.machine.folder / "plugin source"
        shutil.copytree(ROOT / ".claude-plugin", source / ".claude-plugin")
        for name in ("uncompact.py", "README.md", "LICENSE"):
            shutil.copy(ROOT / name, source)
        assert "passed" in self.command("plugin", "validate", source)
        assert "passed" in self.command("plugin", "validate", source / ".claude-plugin/plugin.json")
        self.command("plugin", "marketplace", "add", source)
        self.command("plugin", "install", "uncompact@uncompact")

    def start(self, *flags):
        """Let the running client finish its files and exit, and start another."""
        if self.process:
            self.process.communicate(timeout=PATIENCE)
        self.process = subprocess.Popen(
            [self.program, *HEADLESS.split(), *MODEL, *flags],
            encoding="utf-8",
            env=self.environment,
            cwd=self.machine.project,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def _send(self, message):
        self.process.stdin.write(json.dumps(message) + "\n")
        self.process.stdin.flush()

    def _decide(self, event, permit):
        self.questions.append(event["request"])
        verdict = {"behavior": "deny", "message": "Not now."}
        if permit:
            verdict = {"behavior": "allow", "updatedInput": event["request"].get("input", {})}
        response = {"subtype": "success", "request_id": event["request_id"], "response": verdict}
        self._send({"type": "control_response", "response": response})

    def turn(self, prompt, *replies, permit=True):
        """Send a prompt, have the model give these replies, answer each question, and return all the client said."""
        if not self.process:
            self.start()
        self.script, events = list(replies), []
        watchdog = threading.Timer(PATIENCE, self.process.kill)
        watchdog.start()
        self._send({"type": "user", "message": {"role": "user", "content": prompt}})
        for event in map(json.loads, self.process.stdout):
            events.append(event)
            self.slash_commands = event.get("slash_commands", self.slash_commands)
            if event["type"] == "control_request":
                self._decide(event, permit)
            elif event["type"] == "result":
                break
        watchdog.cancel()
        assert events and events[-1]["type"] == "result", "the client ended early"
        self.session_id = events[-1]["session_id"]
        return strings(events)

    @contextmanager
    def terminal(self, *arguments):
        """The terminal interface, past its first-run questions."""
        trusted = {str(self.machine.project): {"hasTrustDialogAccepted": True}}
        known = {"hasCompletedOnboarding": True, "customApiKeyResponses": {"approved": ["dummy"]}, "projects": trusted}
        self.machine.write(self.machine.home / ".claude.json", known)
        terminal = Terminal([self.program, *MODEL, *arguments], self.environment, self.machine.project)
        try:
            yield terminal
        finally:
            terminal.close()

    def close(self):
        if self.process:
            self.process.kill()
            self.process.communicate()
        self.server.shutdown()
        self.server.server_close()


class Terminal:
    """A program on a pseudo-terminal. `output` is all that it has drawn."""

    def __init__(self, command, environment, folder):
        self.output = b""
        self.keyboard, device = os.openpty()
        self.process = subprocess.Popen(
            command,
            env={**environment, "TERM": "xterm-256color"},
            cwd=folder,
            stdin=device,
            stdout=device,
            stderr=device,
            start_new_session=True,
        )
        os.close(device)
        self.reader = threading.Thread(target=self._read, daemon=True)
        self.reader.start()

    def _read(self):
        with suppress(OSError):  # how Linux says that the program has gone
            while drawn := os.read(self.keyboard, 1 << 16):
                self.output += drawn

    def press(self, keys):
        os.write(self.keyboard, keys.encode())

    def close(self):
        self.process.kill()
        self.process.wait()
        self.reader.join(PATIENCE)
        os.close(self.keyboard)


def installed_program(outer_environment, variable):
    """The real client that a variable names. Without it the test is skipped, or fails where clients are required."""
    program = outer_environment.get(variable, "")
    if not os.path.exists(program):
        assert not outer_environment.get("UNCOMPACT_TEST_REQUIRE_CLIENT"), f"{variable} must name a real client"
        pytest.skip(f"{variable} names no real client; `make test` installs them where there is Node")
    return program


def real_client(machine, outer_environment, variable="UNCOMPACT_TEST_CLIENT"):
    return closing(Client(installed_program(outer_environment, variable), machine))
