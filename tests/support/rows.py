"""Build Claude Code transcripts, row by row, in the client's own spelling."""

import json

REFUSAL = "The user doesn't want to proceed with this tool use. The tool use was rejected. "


class Chat:
    """A transcript under construction. Each method adds rows and returns the chat."""

    def __init__(self, cwd="/srv/shop", branch="main"):
        self.cwd, self.branch = str(cwd), branch
        self.rows, self.tip, self.count = [], None, 0

    def row(self, kind, **fields):
        self.count += 1
        head = {"parentUuid": self.tip, "isSidechain": False, "cwd": self.cwd, "gitBranch": self.branch, "type": kind}
        self.tip = f"row-{self.count}"
        self.rows.append({**head, **fields, "uuid": self.tip})
        return self

    def user(self, content, **fields):
        return self.row("user", message={"role": "user", "content": content}, **fields)

    def assistant(self, block, **fields):
        return self.row("assistant", message={"role": "assistant", "content": [block]}, **fields)

    def say(self, text):
        return self.assistant({"type": "text", "text": text})

    def turn(self, prompt, reply="Finished."):
        return self.user(prompt).say(reply)

    def queue(self, operation, content=None):
        self.count += 1
        row = {"type": "queue-operation", "operation": operation, "timestamp": f"moment-{self.count}"}
        self.rows.append(row if content is None else {**row, "content": content})
        return self

    def attach(self, **attachment):
        return self.row("attachment", attachment=attachment)

    def interject(self, text):
        return self.attach(type="queued_command", prompt=text, commandMode="prompt")

    def rewind(self, row):
        """The next row follows the one with this id."""
        self.tip = row
        return self

    def call(self, tool, arguments, output="ok", result=None, error=False, aside=False, **fields):
        call = f"toolu_{self.count}"
        self.assistant({"type": "tool_use", "id": call, "name": tool, "input": arguments}, isSidechain=aside)
        block = {"tool_use_id": call, "type": "tool_result", "content": output, **({"is_error": True} if error else {})}
        details = f"Error: {output}" if error else result or {}
        return self.user([block], toolUseResult=details, isSidechain=aside, **fields)

    def delegated(self, tool, arguments, output="ok"):
        """A subagent's call, inside `progress` rows as client 2.1 writes it."""
        inner = Chat()
        inner.count = self.count + 1_000_000
        for row in inner.call(tool, arguments, output).rows:
            nested = {key: row[key] for key in ("type", "message", "uuid")}
            self.row("progress", data={"message": nested, "type": "agent_progress"})
        return self

    def shell(self, command, output="", status=0):
        text = f"Exit code {status}\n{output}" if status else output
        return self.call("Bash", {"command": command}, text, {"stdout": output, "interrupted": False}, bool(status))

    def start(self, command, job):
        return self.call("Bash", {"command": command, "run_in_background": True}, "Running.", {"backgroundTaskId": job})

    def notify(self, job, status="completed"):
        notice = f"<task-notification>\n<task-id>{job}</task-id>\n<status>{status}</status>\n</task-notification>"
        return self.user(notice + "\nRead the output file to retrieve the result.")

    def edit(self, path, **options):
        return self.call("Edit", {"file_path": f"{self.cwd}/{path}", "old_string": "x", "new_string": "y"}, **options)

    def refuse(self, tool, arguments, reason):
        return self.call(tool, arguments, f"{REFUSAL}To tell you how to proceed, the user said:\n{reason}", error=True)

    def todos(self, **statuses):
        todos = [{"content": text.replace("_", " "), "status": status} for text, status in statuses.items()]
        return self.call("TodoWrite", {"todos": todos}, result={"newTodos": todos})

    def plan(self, text, path=None):
        return self.call(
            "ExitPlanMode", {"plan": text}, "User has approved your plan.", {"plan": text, "filePath": path}
        )

    def compact(self, summary="Work happened."):
        self.row("system", subtype="compact_boundary", parentUuid=None)
        return self.user(f"This session is being continued from a previous one.\n{summary}", isCompactSummary=True)

    def read(self, path):
        return self.call("Read", {"file_path": f"{self.cwd}/{path}"})

    def begin_call(self, tool, arguments):
        """A call that has no result yet."""
        return self.assistant({"type": "tool_use", "id": f"toolu_{self.count}", "name": tool, "input": arguments})

    def answer(self, question, answer, **details):
        asked = {"questions": [{"question": question}]}
        return self.call("AskUserQuestion", asked, result={"answers": {question: answer}, **details})

    def committed(self, commit, subject):
        return self.shell(f"git commit -am '{subject}'", f"[{self.branch} {commit}] {subject}\n 2 files changed")

    def command(self, name, arguments=""):
        """The row of a slash command, without those that show whose it is."""
        return self.user(f"<command-name>/{name}</command-name>\n<command-args>{arguments}</command-args>")

    def skill(self, name, arguments=""):
        return self.command(name, arguments).user("Follow the checklist of this skill.", isMeta=True)

    def local(self, name, arguments=""):
        """A command that the client runs itself."""
        return self.command(name, arguments).user("<local-command-stdout>Set.</local-command-stdout>")

    def goal(self, condition):
        return self.local("goal", condition).user(f"A Stop hook now waits for: {condition}", isMeta=True)

    def stop_hook(self, feedback="The goal is not met."):
        return self.user(f"Stop hook feedback:\n{feedback}", isMeta=True)

    def interrupt(self):
        return self.user([{"type": "text", "text": "[Request interrupted by user]"}])

    def submit(self, text, **fields):
        """A prompt that passes through the queue first, as all do under the SDK."""
        return self.queue("enqueue", text).queue("dequeue").user(text, **fields)

    def blocked(self, text):
        """A prompt that a hook kept from the model. It gets no user row."""
        notice = f"UserPromptSubmit operation blocked by hook:\n[check.sh]: no\n\n\nOriginal prompt: {text}"
        self.queue("enqueue", text).queue("dequeue")
        return self.row("system", subtype="informational", content=notice, promptSubmitEnding={"promptKept": False})

    def schedule(self, job, prompt, recurring=True):
        arguments = {"cron": "0 * * * *", "prompt": prompt, "recurring": recurring}
        return self.call("CronCreate", arguments, "Scheduled.", {"id": job, "recurring": recurring})

    def fired(self, prompt):
        """A prompt that the model scheduled comes back."""
        return self.submit(prompt, isMeta=True, promptSource="system", turnOrigin="scheduled")

    def channel(self, text, app="slack", sender="mia", mid_turn=False):
        """A message from a chat app."""
        tagged = f'<channel source="plugin:{app}:{app}" chat_id="7" user="{sender}">\n{text}\n</channel>'
        marks = {"isMeta": True, "origin": {"kind": "channel"}}
        if mid_turn:
            return self.row("attachment", attachment={"type": "queued_command", "prompt": tagged, **marks})
        return self.user(tagged, **marks)

    def teammate(self, text, name="team-lead"):
        return self.user(f'<teammate-message teammate_id="{name}">\n{text}\n</teammate-message>')

    def bang(self, command, output="", errors=""):
        """The user's own `!` command."""
        self.user(f"<bash-input>{command}</bash-input>")
        return self.user(f"<bash-stdout>{output}</bash-stdout><bash-stderr>{errors}</bash-stderr>")

    def launch(self, agent, description="survey"):
        """A subagent starts in the background."""
        return self.call("Agent", {"description": description}, "Launched.", {"isAsync": True, "agentId": agent})

    def workflow(self, job, run, summary="sweep"):
        details = {"status": "async_launched", "taskId": job, "runId": run, "summary": summary}
        return self.call("Workflow", {"script": "export const meta = {}"}, "Launched.", details)

    def filler(self, turns):
        """Ordinary turns that hold no rule."""
        for _ in range(turns):
            screen = f"screen{self.count}"
            self.user(f"Could you find out why {screen} draws its legend twice on a narrow window, and repair that?")
            self.edit(f"ui/{screen}.js").say("Repaired.")
        return self

    def data(self):
        return "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in self.rows).encode()


def pointer(path, moment="compaction"):
    """The client's line that names an earlier file."""
    details = "(like exact code snippets, error messages, or content you generated)"
    return f"\n\nIf you need specific details from before {moment} {details}, read the full transcript at: {path}"


def opened():
    """A chat whose first turn is done."""
    return Chat().turn("Replace the cron jobs with a proper queue.")
