"""The real Claude Code, with an empty environment, a throwaway home, a dummy key and a scripted model on loopback."""

import json
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def strings(value):
    """All the text in a JSON value."""
    if isinstance(value, (dict, list)):
        return "\n".join(map(strings, value.values() if isinstance(value, dict) else value))
    return value if isinstance(value, str) else ""


def use(tool, full=False, **arguments):
    """A reply that calls a tool. With `full`, it reports a context so large that the client compacts next."""
    return {"block": {"type": "tool_use", "name": tool, "input": arguments}, "tokens": 190_000 if full else 500}


def say(text):
    return {"block": {"type": "text", "text": text}, "tokens": 500}


def stream(reply, number, model):
    """One reply as the Messages API's server-sent events."""
    block, usage = reply["block"], {"input_tokens": reply["tokens"], "output_tokens": 5}
    if block["type"] == "text":
        start, delta = {**block, "text": ""}, {"type": "text_delta", "text": block["text"]}
    else:
        start = {**block, "id": f"toolu_{number:08}", "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
    message = {"id": f"msg_{number:08}", "type": "message", "role": "assistant", "model": model, "content": []}
    events = {
        "message_start": {"message": {**message, "usage": usage}},
        "content_block_start": {"index": 0, "content_block": start},
        "content_block_delta": {"index": 0, "delta": delta},
        "content_block_stop": {"index": 0},
        "message_delta": {"delta": {"stop_reason": "end_turn" if "text" in block else "tool_use"}, "usage": usage},
        "message_stop": {},
    }
    return "".join(f"event: {kind}\ndata: {json.dumps({'type': kind, **rest})}\n\n" for kind, rest in events.items())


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
    """`requests` has the text of each request of the main loop; `resumed`, of the first after each compaction."""

    def __init__(self, program, machine):
        self.program, self.project, self.process = program, machine.project, None
        self.script, self.requests, self.resumed, self.summaries, self.count = [], [], [], [], 0
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Model)
        self.server.answer = self._answer
        threading.Thread(target=self.server.serve_forever, daemon=True).start()
        self.environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(machine.home),
            "XDG_DATA_HOME": os.environ["XDG_DATA_HOME"],
            "TMPDIR": str(machine.folder),
            "SHELL": "/bin/bash",
            "ANTHROPIC_API_KEY": "dummy",
            "ANTHROPIC_BASE_URL": f"http://127.0.0.1:{self.server.server_port}",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "CLAUDE_CODE_AUTO_COMPACT_WINDOW": "200000",
        }

    def _answer(self, request):
        text, reply = strings(request["messages"]), say("Noted.")
        self.count += 1
        if "create a detailed summary of" in strings(request["messages"][-2:]):
            self.summaries.append(text)
            reply = say("<summary>Things were done.</summary>")
        elif request.get("tools"):
            self.requests.append(text)
            self.resumed += [text] * (len(self.resumed) < len(self.summaries))
            reply = self.script.pop(0) if self.script else reply
        return stream(reply(text) if callable(reply) else reply, self.count, request["model"])

    def command(self, *arguments):
        done = subprocess.run(
            [self.program, *map(str, arguments)],
            env=self.environment,
            cwd=self.project,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            timeout=120,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def _send(self, message):
        self.process.stdin.write(json.dumps(message) + "\n")
        self.process.stdin.flush()

    def turn(self, prompt, *replies):
        """Send a prompt, have the model give these replies, allow every call, and return all that the client said."""
        if not self.process:
            flags = "-p --verbose --input-format stream-json --output-format stream-json --permission-prompt-tool stdio"
            self.process = subprocess.Popen(
                [self.program, *flags.split(), "--model", "claude-sonnet-4-5"],
                encoding="utf-8",
                env=self.environment,
                cwd=self.project,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
        self.script, events = list(replies), []
        watchdog = threading.Timer(120, self.process.kill)
        watchdog.start()
        self._send({"type": "user", "message": {"role": "user", "content": prompt}})
        for event in map(json.loads, self.process.stdout):
            events.append(event)
            if event["type"] == "control_request":
                verdict = {"behavior": "allow", "updatedInput": event["request"].get("input", {})}
                response = {"subtype": "success", "request_id": event["request_id"], "response": verdict}
                self._send({"type": "control_response", "response": response})
            elif event["type"] == "result":
                break
        watchdog.cancel()
        assert events[-1]["type"] == "result", "the client ended early"
        return strings(events)

    def close(self):
        if self.process:
            self.process.kill()
            self.process.communicate()
        self.server.shutdown()
        self.server.server_close()
