"""The README's example is what the product prints, and the manual's links lead somewhere."""

import re

from support.machine import ROOT
from support.rows import Chat


def test_the_readme_shows_a_real_brief(machine):
    code = ["jobs/mailer.py", "jobs/queue.py", "jobs/retry.py", "tests/test_mailer.py"]
    machine.commit({"README.md": "A small web shop.", **dict.fromkeys(code, "pass\n")})
    chat = Chat("/home/dev/shop", "queue")
    chat.turn("Replace the cron jobs with a Redis queue. The nightly export overlaps itself.")
    chat.turn("Don't add any dependencies. The staging Redis listens on port 6390.")
    chat.turn("Never run anything against the production database.")
    chat.user("Scratch what I said about dependencies, rq is fine.").edit("jobs/queue.py")
    chat.committed("3f9c2ab", "Queue the export").say("The export is queued.")
    chat.user("Now port the mailer job.").edit("jobs/mailer.py")
    chat.refuse("Bash", {"command": "git push --force"}, "others have pulled this branch")
    chat.shell("pytest tests/test_mailer.py", "FAILED tests/test_mailer.py::test_retry", status=1)
    chat.say("The retry count is reset each time the worker forks.").read("jobs/retry.py")
    brief = machine.brief(chat).replace("\nproject: ", "\nshop: ")
    shown = (ROOT / "README.md").read_text(encoding="utf-8").split("```")[1].removeprefix("text\n")
    assert brief.splitlines()[:-1] == shown.splitlines()[:-1], brief
    for text in (brief, shown):  # the two paths in the last line depend on the way of installing
        assert re.fullmatch(r"To search: `.+ -IS .+ --confined recall WORDS`", text.splitlines()[-1])


def test_each_link_in_the_manual_leads_to_a_page_and_a_heading():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = (page.parent / name if name else page).read_text(encoding="utf-8")
            headings = re.findall(r"(?m)^#+ (.+)", target.lower())
            anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
            assert anchor in ("", *anchors), f"{page.name} links to {name}#{anchor}"
