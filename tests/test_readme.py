"""The README's example is what the product prints."""

from conftest import ROOT
from rows import Chat


def test_the_readme_shows_a_real_brief(machine):
    code = ["jobs/mailer.py", "jobs/queue.py", "jobs/retry.py", "tests/test_mailer.py"]
    machine.commit({"README.md": "A small web shop.", **dict.fromkeys(code, "pass\n")})
    chat = Chat(str(machine.project), "queue")
    chat.turn("Replace the cron jobs with a Redis queue. The nightly export overlaps itself.")
    chat.turn("Don't add any dependencies.").turn("Never run anything against the production database.")
    chat.user("Scratch what I said about dependencies, rq is fine.").edit("jobs/queue.py").say("Done.")
    chat.user("Now port the mailer job.").edit("jobs/mailer.py")
    chat.refuse("Bash", {"command": "git push --force"}, "others have pulled this branch")
    chat.shell("pytest tests/test_mailer.py", "FAILED tests/test_mailer.py::test_retry\n1 failed", status=1)
    chat.say("Retries are lost on restart. Shall I store them in Redis?").user("yes")
    brief = machine.brief(chat).replace(str(machine.project), "/home/dev/shop").replace("\nproject: ", "\nshop: ")
    shown = (ROOT / "README.md").read_text(encoding="utf-8").split("```")[1].removeprefix("text\n")
    assert brief.splitlines()[:-1] == shown.splitlines()[:-1]  # the last line depends on the way of installing
