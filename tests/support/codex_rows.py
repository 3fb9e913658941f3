"""Build Codex rollouts, row by row, in the client's own spelling and order of keys.

`Paginated` follows 0.177, and `Legacy` the public rollouts of 0.118 to 0.145. Bookkeeping that no reader needs (token
totals, permissions, the `metadata` beside a payload) is cut short or left out.
"""

import json
import posixpath
from datetime import datetime, timedelta, timezone
from pathlib import Path
from urllib.parse import quote

import pytest

START = datetime(2026, 4, 11, 9, 30, tzinfo=timezone.utc)
INSTRUCTIONS = "You are Codex, an agent. You and the user share a workspace, and its README.md."  # really some 20 KB
ABORTED = "<turn_aborted>\nThe previous turn was interrupted on purpose.\n</turn_aborted>"
REJECTED = 'exec_command failed: CreateProcess { message: "Rejected(\\"rejected by user\\")" }'
BLOCKED = "Command blocked by PreToolUse hook: "


def identifier(number):
    return f"019d7d08-46c9-7f73-affe-{number:012x}"


def _compact(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _texts(*texts, kind="input_text"):
    return [{"type": kind, "text": text} for text in texts]


class Rollout:
    """What the formats share. Each method adds rows and returns the rollout, unless it says otherwise.

    With `code_mode`, each call is JavaScript in a call of `exec`. Other keywords go into `session_meta`.
    """

    version = ""

    def __init__(self, cwd="/srv/shop", branch="main", number=1, code_mode=False, **meta):
        self.cwd, self.branch, self.code_mode = str(cwd), branch, code_mode
        self.id = self.file_id = identifier(number)
        self.rows, self.count, self.turn_id = [], number << 20, None
        self.prompts, self.calls, self.jobs = [], {}, {}
        self.row("session_meta", self._meta(meta))

    def _meta(self, fields):
        links = {key: fields[key] for key in ("forked_from_id", "parent_thread_id") if key in fields}
        return {
            "id": self.id,
            **links,
            "timestamp": "2026-04-11T09:30:00.000Z",
            "cwd": self.cwd,
            "originator": "codex-tui",
            "cli_version": self.version,
            "source": "cli",
            **{key: fields[key] for key in ("thread_source",) if key in fields},
            "model_provider": "openai",
            "base_instructions": {"text": INSTRUCTIONS},
            **fields,
            **({"git": {"commit_hash": "4b7a2236" * 5, "branch": self.branch}} if self.branch else {}),
        }

    def _next(self):
        self.count += 1
        return self.count

    def _head(self):
        return {"timestamp": f"{START + timedelta(seconds=len(self.rows)):%Y-%m-%dT%H:%M:%S}.000Z"}

    def row(self, kind, payload):
        self.rows.append({**self._head(), "type": kind, "payload": payload})
        return self

    def event(self, name, **fields):
        return self.row("event_msg", {"type": name, **fields})

    def response(self, kind, label=None, **fields):
        return self.row("response_item", {"type": kind, **fields})

    def message(self, role, text, label="unknown"):
        """A message to the model. Whatever its role, this alone is not the user's words."""
        return self.response("message", label, role=role, content=_texts(text))

    def agents_md(self, text):
        wrapped = f"# AGENTS.md instructions for {self.cwd}\n\n<INSTRUCTIONS>\n{text}\n</INSTRUCTIONS>"
        return self.message("user", wrapped, "agents_md.instructions")

    def hook_context(self, text):
        return self.message("developer", text, "hooks.additional_context")

    def _begin(self):
        self.turn_id = identifier(self._next())
        self.event("task_started", turn_id=self.turn_id, model_context_window=258400, collaboration_mode_kind="default")

    def _context(self):
        context = {"turn_id": self.turn_id, "cwd": self.cwd, "approval_policy": "on-request"}
        return self.row("turn_context", {**context, "model": "gpt-6.3-astra" if self.code_mode else "gpt-5.5"})

    def user(self, text, images=()):
        """A prompt that starts a turn."""
        self._begin()
        return self._context().steer(text, images)

    def steer(self, text, images=()):
        """A prompt within the running turn."""
        self.prompts.append(text)
        return self.message("user", text, "user.text")._prompt(text, list(images))

    def say(self, text, phase="commentary"):
        self._said(text, phase)
        content = _texts(text, kind="output_text")
        return self.response("message", "unknown", role="assistant", content=content, phase=phase)

    def tokens(self):
        """The row that follows a model reply and the outputs of all its calls."""
        return self.event("token_count", info={"model_context_window": 258400}, rate_limits=None)

    def finish(self, text="Finished."):
        self.say(text, "final_answer").tokens()
        return self.event("task_complete", turn_id=self.turn_id, last_agent_message=text)

    def turn(self, prompt, reply="Finished."):
        return self.user(prompt).finish(reply)

    def hit_limit(self):
        """The turn fails at the usage limit, as from 0.145."""
        error = {"message": "You've hit your usage limit.", "codex_error_info": "usage_limit_exceeded"}
        return self.event("task_complete", turn_id=self.turn_id, last_agent_message=None, error=error)

    def interrupt(self):
        self.message(self.abort_role, ABORTED)
        return self.event("turn_aborted", turn_id=self.turn_id, reason="interrupted")

    def request(self, tool, arguments, direct=False):
        """Add a call with no output yet. Returns its `call_id`, and the id that its item and its hook get."""
        call = inner = f"call_{self._next()}"
        if self.code_mode and not direct:
            inner = f"exec-{identifier(self.count)}"
            tool, arguments = "exec", f"text(await tools.{tool}({_compact(arguments)}));"
        if isinstance(arguments, str):
            self.response("custom_tool_call", status="completed", call_id=call, name=tool, input=arguments)
        else:
            self.response("function_call", name=tool, arguments=_compact(arguments), call_id=call)
        self.calls[call] = self.rows[-1]["payload"]
        return call, inner

    def output(self, call, text, failed=False):
        """The output of a call that `request` added."""
        asked = self.calls[call]
        if asked["name"] == "exec":
            head = f"Script {'failed' if failed else 'completed'}\nWall time 0.2 seconds\nOutput:\n"
            text = _texts(head, f"Script error:\n{text}" if failed else text)
        return self.response(f"{asked['type']}_output", call_id=call, output=text)

    def call(self, tool, arguments, output="ok", failed=False, direct=False):
        return self.output(self.request(tool, arguments, direct)[0], output, failed).tokens()

    def _chunk(self, output, status=None, job=None):
        if self.code_mode:
            state = {"session_id": job} if job else {"exit_code": status}
            head = {"chunk_id": "6394a3", "wall_time_seconds": 0.01}
            return _compact({**head, **state, "original_token_count": 1, "output": output})
        state = f"running with session ID {job}" if job else f"exited with code {status}"
        head = f"Chunk ID: 6394a3\nWall time: 0.0100 seconds\nProcess {state}\nOriginal token count: 1"
        return f"{head}\nOutput:\n{output}"

    def _execution(self, command, **fields):
        parsed = [{"type": "unknown", "cmd": command}]
        return {"command": ["/bin/bash", "-lc", command], "cwd": self.cwd, "parsed_cmd": parsed, **fields}

    def goal(self, objective, label="user.goal"):
        """`/goal`; with no label, a goal that the user did not set."""
        if label:
            self.message("user", f"User set the goal: {_compact(objective)}", label)
        self.event("thread_goal_updated", goal={"objective": objective, "status": "active"})._begin()
        return self._context()

    def shell(self, command, output="", status=0):
        call, inner = self.request("exec_command", {"cmd": command, "workdir": self.cwd})
        self._ran(inner, command, output, status, self.count % 100_000)
        return self.output(call, self._chunk(output, status)).tokens()

    def start(self, command, job):
        """A command that outlasts its call. `job` is a number."""
        call, inner = self.request("exec_command", {"cmd": command, "workdir": self.cwd})
        self.jobs[job] = inner, command
        return self.output(call, self._chunk("", job=job)).tokens()

    def poll(self, job, output="", status=None):
        """Wait on a started command, which ends if it has a `status`."""
        call, _ = self.request("write_stdin", {"session_id": job, "chars": ""})
        if status is not None:
            self._ran(*self.jobs.pop(job), output, status, job)
        return self.output(call, self._chunk(output, status, job if status is None else None)).tokens()

    def decline(self, command):
        """A command that the user would not approve."""
        call, inner = self.request("exec_command", {"cmd": command})
        self._declined(inner, command)
        return self.output(call, REJECTED, failed=True).tokens()

    def deny(self, command, reason):
        """A command that a PreToolUse hook denied."""
        return self.call("exec_command", {"cmd": command}, BLOCKED + reason, failed=True)

    def edit(self, path, kind="update", move_to=None, outcome="completed"):
        """A patch of one file: add, update or delete. It may be "declined", or "unverified" if it does not fit."""
        path = posixpath.join(self.cwd, path)
        move_to = move_to and posixpath.join(self.cwd, move_to)
        body = {"add": "+new\n", "delete": "", "update": "@@\n-old\n+new\n"}[kind]
        move = f"*** Move to: {move_to}\n" if move_to else ""
        text = f"*** Begin Patch\n*** {kind.title()} File: {path}\n{move}{body}*** End Patch\n"
        if outcome == "unverified":
            error = f"apply_patch verification failed: Failed to find expected lines in {path}:\nold"
            return self.call("apply_patch", text, error, failed=True)
        call, inner = self.request("apply_patch", text)
        change = {"content": "new\n" if kind == "add" else "old\n"}
        if kind == "update":
            change = {"unified_diff": "@@ -1 +1 @@\n-old\n+new\n", "move_path": move_to}
        changes = {path: {"type": kind, **change}}
        if outcome == "declined":
            self._patched(inner, changes, outcome, "", "patch rejected by user")
            return self.output(call, "patch rejected by user", failed=True).tokens()
        report = f"Success. Updated the following files:\n{'M' if kind == 'update' else kind[0].upper()} "
        report += f"{move_to or path}\n"
        self._patched(inner, changes, outcome, report, "")
        told = "{}" if self.code_mode else f"Exit code: 0\nWall time: 0 seconds\nOutput:\n{report}"
        return self.output(call, told).tokens()

    def plan(self, *steps):
        """`update_plan`, with (step, status) pairs."""
        plan = [{"step": step, "status": status} for step, status in steps]
        return self.call("update_plan", {"plan": plan}, "{}" if self.code_mode else "Plan updated")

    def ask(self, question, answer):
        options = [{"label": label, "description": "An option."} for label in (answer, "Neither")]
        questions = [{"header": "Choice", "id": "choice", "question": question, "options": options}]
        answers = _compact({"answers": {"choice": {"answers": [answer]}}})
        return self.call("request_user_input", {"questions": questions}, answers, direct=True)

    def compact(self, summary="", manual=False):
        """A compaction within the turn, or as a turn of its own. OpenAI's server gives no readable summary."""
        if manual:
            self._begin()
        history = [{"type": "message", "role": "user", "content": _texts(text)} for text in self.prompts]
        if self.code_mode:
            history.insert(0, {"type": "additional_tools", "role": "developer", "tools": []})
            history.insert(1, {"type": "message", "role": "developer", "content": _texts(INSTRUCTIONS)})
        opaque = {"type": "compaction", "encrypted_content": "gAAAAAB"}
        history.append({"type": "message", "role": "user", "content": _texts(summary)} if summary else opaque)
        self.row("compacted", {"message": summary, "replacement_history": history})._context().tokens()._compacted()
        return self.event("task_complete", turn_id=self.turn_id, last_agent_message=None) if manual else self

    def _successor(self, number, **meta):
        successor = type(self)(self.cwd, self.branch, number, self.code_mode, **meta)
        successor.prompts = list(self.prompts)
        return successor

    def _spawned(self):
        spawn = {"parent_thread_id": self.id, "depth": 1, "agent_path": None, "agent_nickname": "Boole"}
        return {"forked_from_id": self.id, "source": {"subagent": {"thread_spawn": {**spawn, "agent_role": None}}}}

    def _inherit(self, rows):
        for row in rows:
            self.row(row["type"], row["payload"])
        return self

    def data(self, rows=None):
        return "".join(_compact(row) + "\n" for row in self.rows[:rows]).encode()

    def save(self, codex_home):
        """Write the file where Codex would, and return its path."""
        name = self.id if self.file_id == self.id else f"{self.id}_{self.file_id}"
        path = Path(codex_home, f"sessions/{START:%Y/%m/%d}/rollout-{START:%Y-%m-%dT%H-%M-%S}-{name}.jsonl")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(self.data())
        return path


class Paginated(Rollout):
    """Rows are numbered, and what happened is in `item_completed` events."""

    version, abort_role = "0.177.3", "developer"

    def _meta(self, fields):
        self.first = fields.get("history_base", {}).get("end_ordinal_exclusive", 0)
        self.id = fields.get("id", self.id)
        return {"session_id": self.id, **super()._meta({"history_mode": "paginated", **fields})}

    def _head(self):
        return {**super()._head(), "ordinal": self.first + len(self.rows)}

    def response(self, kind, label=None, **fields):
        notes = {"turn_id": self.turn_id, **({"content_item_kinds": [label]} if label else {})}
        prefix = "msg" if kind == "message" else "".join(word[0] for word in kind.split("_"))
        name = f"{prefix}_{identifier(self._next())}"
        return super().response(kind, id=name, **fields, internal_chat_message_metadata_passthrough=notes)

    def item(self, kind, name=None, **fields):
        item = {"type": kind, "id": name or identifier(self._next()), **fields}
        now = int(START.timestamp() + len(self.rows)) * 1000
        where = {"thread_id": self.id, "turn_id": self.turn_id}
        return self.event("item_completed", **where, item=item, started_at_ms=now, completed_at_ms=now)

    def _prompt(self, text, images):
        content = [{"type": "local_image", "path": path} for path in images]
        return self.item("UserMessage", content=[*content, {"type": "text", "text": text, "text_elements": []}])

    def _said(self, text, phase):
        self.item("AgentMessage", content=_texts(text, kind="Text"), phase=phase)

    def _execution(self, command, **fields):
        path = self.cwd.replace("\\", "/").lstrip("/")
        return super()._execution(command, cwd=f"file:///{quote(path, '/:')}", **fields)

    def _ran(self, inner, command, output, status, job):
        run = self._execution(command, source="unified_exec_startup", status="failed" if status else "completed")
        result = {"aggregated_output": output, "exit_code": status, "duration": {"secs": 0, "nanos": 21091}}
        self.item("CommandExecution", inner, process_id=str(job), **run, **result)

    def _declined(self, inner, command):
        self.item("CommandExecution", inner, **self._execution(command, source="agent", status="declined"))

    def _patched(self, inner, changes, status, stdout, stderr):
        self.item("FileChange", inner, changes=changes, status=status, stdout=stdout, stderr=stderr)

    def _compacted(self):
        self.item("ContextCompaction")

    def serve(self, server, tool, result, **arguments):
        """A call of an MCP server's tool."""
        return self.item(
            "McpToolCall", server=server, tool=tool, arguments=arguments, status="completed", result=result
        )

    def _base(self, rows):
        end = {"end_ordinal_exclusive": self.first + rows, "end_byte_offset": len(self.data(rows))}
        return {"thread_id": self.file_id, **end}

    def fork(self, number):
        """Returns a new session, whose file points at this one's end. Save both."""
        return self._successor(number, forked_from_id=self.id, history_base=self._base(len(self.rows)))

    def revert(self, number, turns=1):
        """Returns this session's next file, which points to before this one's last turns. Save both."""
        start = [index for index, row in enumerate(self.rows) if row["payload"].get("type") == "task_started"][-turns]
        successor = self._successor(number, id=self.id, history_base=self._base(start))
        undone = sum(row["payload"].get("item", {}).get("type") == "UserMessage" for row in self.rows[start:])
        del successor.prompts[len(self.prompts) - undone :]
        return successor

    def subagent(self, number):
        """Returns a subagent's rollout, which starts with a copy of this one's rows other than its items."""
        rows = [row for row in self.rows if row["payload"].get("type") != "item_completed"]
        marks = {"session_id": self.id, "parent_thread_id": self.id, "thread_source": "subagent"}
        child = self._successor(number, **self._spawned(), **marks, subagent_history_start_ordinal=len(rows) + 1)
        return child._inherit(rows)


class Legacy(Rollout):
    """What happened is in events of several types. `command_events` adds the `exec_command_end` of up to 0.125."""

    version, abort_role, command_events = "0.136.0", "user", False

    def _prompt(self, text, images):
        return self.event("user_message", message=text, images=[], local_images=images, text_elements=[])

    def _said(self, text, phase):
        self.event("agent_message", message=text, phase=phase, memory_citation=None)

    def _ran(self, inner, command, output, status, job):
        if self.command_events:
            ids = {"call_id": inner, "process_id": str(job), "turn_id": self.turn_id}
            run = self._execution(
                command, source="unified_exec_startup", stdout="", stderr="", aggregated_output=output
            )
            result = {"exit_code": status, "duration": {"secs": 0, "nanos": 2750}, "formatted_output": ""}
            self.event("exec_command_end", **ids, **run, **result, status="failed" if status else "completed")

    def _declined(self, inner, command):
        """Only the call's output tells of it."""

    def _patched(self, inner, changes, status, stdout, stderr):
        result = {"stdout": stdout, "stderr": stderr, "success": status == "completed"}
        self.event("patch_apply_end", call_id=inner, turn_id=self.turn_id, **result, changes=changes, status=status)

    def _compacted(self):
        self.event("context_compacted")

    def end(self, job, output="", status=0):
        """A started command ends with no poll, which up to 0.125 leaves only an event."""
        self.command_events = True
        self._ran(*self.jobs.pop(job), output, status, job)
        return self

    def rollback(self, turns=1):
        """The one row here that follows the names in Codex's program, with no recording to go by."""
        return self.event("thread_rolled_back", num_turns=turns)

    def fork(self, number):
        """Returns a new session, whose file holds a copy of this one's rows."""
        return self._successor(number, forked_from_id=self.id)._inherit(self.rows)

    def subagent(self, number):
        """Returns a subagent's rollout. Its task is its next prompt."""
        child = self._successor(number, **self._spawned())._inherit(self.rows)
        return child.call("spawn_agent", {"fork_context": True}, "You are the newly spawned agent.", direct=True)


both_formats = pytest.mark.parametrize("form", [Paginated, Legacy])
