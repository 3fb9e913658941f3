"""The README's example is what the product prints, and the manual's links lead somewhere."""

import re

from support.briefs import compaction
from support.machine import ROOT
from support.rows import Chat


def test_the_readme_shows_a_real_brief_and_the_line_that_the_user_sees(machine):
    code = ["jobs/mailer.py", "jobs/queue.py", "tests/test_mailer.py"]
    machine.commit({"README.md": "A small web shop.", **dict.fromkeys(code, "pass\n")})
    chat = Chat("/home/dev/shop", "queue")
    chat.turn("Replace the cron jobs with a Redis queue.")
    chat.turn("Never run anything against the production database.")
    chat.user("The staging Redis listens on port 6390.").edit("jobs/queue.py")
    chat.shell("make worker QUEUE=staging", "Ready.")
    chat.refuse("Bash", {"command": "git push --force"}, "others have pulled this branch").say("The export is queued.")
    chat.user("Now move the mailer job to the queue.").edit("jobs/mailer.py")
    chat.shell("pytest tests/test_mailer.py", "FAILED test_retry", status=1)
    asked = "Replace the cron jobs with a Redis queue. Now move the mailer job to the queue."
    summary = f"The user asked: {asked} Edited: jobs/queue.py, jobs/mailer.py."
    answer = compaction(machine, chat, summary)
    brief = answer.context.replace("\nproject: ", "\nshop: ")
    shown, line = re.findall(r"(?s)```text\n(.*?)\n```", (ROOT / "README.md").read_text(encoding="utf-8"))[:2]
    assert brief.splitlines()[:-1] == shown.splitlines()[:-1], brief
    for text in (brief, shown):  # the two paths in the last line depend on the way of installing
        assert re.fullmatch(r"To search: `.+ -IS .+ --confined recall WORDS`", text.splitlines()[-1])
    assert answer.json["systemMessage"].rpartition("(")[0] == line.rpartition("(")[0]  # and so do the tokens


def test_each_link_in_the_manual_leads_to_a_page_and_a_heading():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = (page.parent / name if name else page).read_text(encoding="utf-8")
            headings = re.findall(r"(?m)^#+ (.+)", target.lower())
            anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
            assert anchor in ("", *anchors), f"{page.name} links to {name}#{anchor}"
