"""The README's example is what the product prints."""

from conftest import ROOT
from rows import Chat


def test_the_readme_shows_a_real_brief(machine):
    code = ["jobs/mailer.py", "jobs/queue.py", "jobs/retry.py", "tests/test_mailer.py"]
    machine.commit({"README.md": "A small web shop.", **dict.fromkeys(code, "pass\n")})
    chat = Chat("/home/dev/shop", "queue")
    chat.turn("Replace the cron jobs with a Redis queue. The nightly export overlaps itself.")
    chat.turn("Don't add any dependencies. The staging Redis listens on port 6390.")
    chat.turn("Never run anything against the production database.")
    chat.user("Scratch what I said about dependencies, rq is fine.").edit("jobs/queue.py")
    chat.committed("3f9c2ab", "Queue the export").say("Done.").user("Now port the mailer job.").edit("jobs/mailer.py")
    chat.refuse("Bash", {"command": "git push --force"}, "others have pulled this branch")
    chat.say("Retries are lost on restart. Shall I store them in Redis?").user("yes")
    chat.shell("pytest tests/test_mailer.py", "FAILED tests/test_mailer.py::test_retry\n1 failed", status=1)
    chat.say("The retry count is reset each time the worker forks. Let me look at it.").read("jobs/retry.py")
    brief = machine.brief(chat).replace("\nproject: ", "\nshop: ")
    shown = (ROOT / "README.md").read_text(encoding="utf-8").split("```")[1].removeprefix("text\n")
    assert brief.splitlines()[:-1] == shown.splitlines()[:-1], brief  # the last line depends on the way of installing
