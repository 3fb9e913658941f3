"""Texts made to slow a pattern down: one awkward piece, repeated."""

from support.rows import opened

PIECES = [
    "a",
    " ",
    "\n",
    "a ",
    ".",
    ". ",
    '"',
    "`",
    "```\n",
    "<",
    "<system-reminder>",
    "<pasted_content ",
    "- a:\n",
    "never:\n- ",
    "…",
    "dont ",
    "never a. ",
    "keep a , ",
    "when you ",
    "scratch that. ",
    "token",
    "token=",
    "password is ",
    "_KEY_",
    "pw for ",
    "login a / ",
    "login with a:",
    "password:",
    "password='",
    "password: a ",
    "passphrase is abc ",
    "key-",
    "aB3",
    "aB3dE5fG7hJ9kL1mN2pQ4rS6tU8 ",
    "密码",
    "[redacted]",
    "cookie: a=",
    " -u a",
    "she said:\n",
    "she said:\nhi \n\n",
    "text to: a. ",
    "://a:",
    "://",
    "sk-",
    "eyJ-",
    "bearer ",
    "authorization:",
    "mysql ",
    "-----BEGIN PRIVATE KEY-----",
    "FAILED ",
    "--> ",
    "error\n",
    "a.go:",
    "next ",
    "remaining\n",
    "1. ",
    "# ",
    "[",
    "![",
    "[a](",
    "<!--",
    "<a ",
    "不",
    "每次",
    "必ず",
    "\x1b[",
    "0",
    "a/",
    "\t",
    "<user_message>\n",
    "<system_instruction>",
    "-notification>",
    "a: not found ",
    "1 passed ",
    "https://a/",
    "[a 1a2b3c4",
    "a = 1;\n",
]


def chat(piece, size):
    """A session with `size` characters of the piece in each place where text is examined."""
    text = piece * (size // len(piece))
    session = (
        opened()
        .turn(f"Never guess. {text}", text)
        .user("yes")
        .shell(f"pytest {text}", text, 1)
        .shell("pytest", text, 1)
        .bang("gh pr create && git commit", text)
        .teammate(text)
    )
    return session.plan(text).refuse("Bash", {"command": text}, text).todos(**{text: "pending"}).user("Paint the shed.")
