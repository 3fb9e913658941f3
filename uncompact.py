"""Uncompact gives a coding agent back what a compaction's summary lost, in the user's own words.

It records, and the model judges: each line that the model gets is a quote with its source, or a fact that a row states.

    rows -> one list of events -> views -> worded pieces -> less the summary -> the budget

Ten parts follow, each under a `# ====` banner, and each uses only the parts above it.

    Basics         text, tokens, files, git, the config, the store
    Redaction      secrets
    Transcripts    shell lines; each client's rows as events; finding sessions
    Session        sentences and their weights; views of what was said and done
    Project map    the offline map, ranking, upload, Supermodel
    Brief          pins, pieces, the budget, snapshots, the hooks of a compaction
    Guard          actions, and the user's words about them
    History        recall, sessions, resume, learn, audit
    Install        hook lines, settings, checks, status
    Entry points   hooks, slash commands, the command table, `main`

To add:
- a setting: `Config` and `SETTINGS`; a flag: `FLAGS` and the command's row in `COMMANDS`
- a row shape: `take_row` of `ClaudeReader` or `CodexReader`, and `passes_over` if it holds words of the user's
- a line of the brief: a view (Session), an offer in `Writer` and a row of `BUDGET_ORDER` (Brief)
- a kind of secret: a row of `SECRET_FORMS`; a watched command: a `Form` in `ACTIONS`
- a hook: `list_hook_entries` (Install) and `HOOKS` (Entry points)

Each hook is a new process, so costly modules are imported where they are used, and records are plain classes.
"""

from __future__ import annotations

import json
import os
import posixpath
import re
import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from fnmatch import fnmatchcase
from functools import cache, cached_property, lru_cache
from itertools import chain, groupby, islice, repeat, takewhile
from math import log
from pathlib import Path

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, BinaryIO, TypeVar

    Fields = dict[str, Any]  # a JSON object
    T = TypeVar("T")

__all__ = ["__version__", "estimate_tokens", "main"]
__version__ = "3.0.0"


# ==== Basics ==========================================================================================================
# What every feature stands on. Nothing here knows what a transcript or a brief is.
#
# A fault that the user can fix is a `Problem`. A file is replaced in one step. Git runs none of a repository's own
# code. The store is only an aid: when it fails, reads find nothing and writes do nothing.

BRIEF_MARK = "[Uncompact]"  # how every text that the model is given starts
LINK_OPENING = f"{BRIEF_MARK} From session "  # and a brief that one session is given of another
SNAPSHOT_MARK = "<!-- uncompact snapshot, format 1 -->"  # a snapshot's first line
SECTIONS = ("goal", "rules", "work", "said", "project")
CLAUDE, CODEX = "claude", "codex"
CLIENT_NAMES = {CLAUDE: "Claude Code", CODEX: "Codex"}
MEGABYTE = 1 << 20
MINUTE, HOUR, DAY = 60, 3_600, 86_400
NEVER = float("inf")


class Problem(Exception):
    """Something that the user can fix. The message names the cause, and the fix where there is one."""


# ---- JSON values -----------------------------------------------------------------------------------------------------
# Other programs write what is read here, so a value of the wrong type counts as an empty one.


def as_text(value: object) -> str:
    return value if isinstance(value, str) else ""


def as_object(value: object) -> Fields:
    return value if isinstance(value, dict) else {}


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def list_objects(value: object) -> list[Fields]:
    return [member for member in as_list(value) if isinstance(member, dict)]


def first_text(fields: Fields, *keys: str) -> str:
    return next((text for key in keys if (text := as_text(fields.get(key)))), "")


def parse_json(text: object) -> Any:
    """The value in a JSON text, or None."""
    with suppress(ValueError, RecursionError):
        return json.loads(text) if isinstance(text, (str, bytes)) else None
    return None


# ---- Text ------------------------------------------------------------------------------------------------------------

# UTF-8 bytes by class. A character outside ASCII is classed by its lead byte, which tells the script.
BYTE_CLASSES = {
    ".": range(128), "-": range(128, 256), " ": b" ", "n": b"\n\r\t", "0": b"0123456789", "A": range(65, 91),
    "v": b"aeiou", "c": b"bcdfghlmnprstwy", "k": b"jkqxzv",
    "L": b"\xc2\xc3", "X": range(0xC4, 0xCE),  # accented Latin: common, rarer
    "G": b"\xce\xcf", "C": b"\xd0\xd1", "D": range(0xD2, 0xD7), "H": range(0xD7, 0xE0),  # Greek to Arabic
    "I": b"\xe0", "r": b"\xa8\xa9\xac\xad\xb2\xb3\xba\xbb\xbc\xbd",  # Indic and Thai; second bytes of the costly ones
    "V": b"\xe1", "S": b"\xe2", "J": b"\xe3", "Z": range(0xE4, 0xEA), "K": range(0xEA, 0xEE),  # Vietnamese to Hangul
    "F": b"\xee\xef", "E": range(0xF0, 256),  # full-width forms, emoji
}  # fmt: skip
# A table for `bytes.translate`: the first two classes put all 256 bytes in order, and the later ones overwrite them.
CLASS_OF = bytes({byte: ord(name) for name, members in BYTE_CLASSES.items() for byte in members}.values())

# Tokens for each class and run of classes, fitted by bounded least squares (docs/measurements.md).
TOKEN_COSTS = {
    b"v": 0.4, b"c": 0.11, b"k": 1.02, b"A": 0.6, b"0": 0.3, b" ": 0.07, b"n": 1.36, b".": 0.66,
    b"L": 2.2, b"X": 1.55, b"G": 0.81, b"C": 0.49, b"D": 1.39, b"H": 0.84, b"I": 0.97, b"Ir": 1.2, b"V": 1.0,
    b"S": 1.31, b"J": 0.79, b"Z": 1.04, b"K": 1.4, b"F": 2.28, b"E": 3.0,
    b"0c": 1.64, b"0v": 1.63, b"0A": 3.0, b"0.": 0.9, b"0 ": 1.84, b"A0": 2.38, b"c.": 0.82, b".c": 0.17,
    b"nA": 2.53, b"n.": 0.91, b" A": 1.44, b"vv": 0.89, b"vvv": 3.0, b"vvn": 3.0, b"ccc": 0.88,
}  # fmt: skip
FIRST_CJK = "\u3040"  # from here on, scripts put no spaces between words, or join endings to them
HIDDEN_CHARACTERS = (
    r"\x1b\[[0-9;?]{0,30}[A-Za-z]|[\0-\x08\x0e-\x1f\x7f-\x9f\u200b\u202a-\u202e\u2060-\u2069\ufeff\ud800-\udfff]"
)
POSING_TAG = (
    r"(?i)<(?=[ /]{0,3}(?:original.goal|system|human|assistant|user\b|function_|antml|invoke|tool_"
    r"|task-not|local-command|command-|bash-|ide_|!--|\|))"
)
# A number ends a sentence where it follows a word, as in "Do step 2. Then stop." A German ordinal follows an article.
CLOSING_NUMBER = r"(?<=[^\W\d] )(?<!\b(?:der|die|das|dem|den|vom|zum|zur) )(?<!\b[ai]m )(\S{0,30}\d\.)[ \t]+"
SENTENCE_END = r"([.!?])(?<!e\.g\.)(?<!i\.e\.)(?<!\d\.)(?<!vs\.)[ \t]"


def word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


def encode(text: str) -> bytes:
    return text.encode("utf-8", "replace")


def fingerprint(text: str) -> str:
    """A 64-bit hash, not a cryptographic one. Stored names are made with it, so it must never change."""
    return f"{int.from_bytes(encode(text), 'big') % 0xC96C_5795_D787_0F75:x}"


def measure_tokens(text: str) -> float:
    classes = encode(text).translate(CLASS_OF)
    return sum([classes.count(run) * cost for run, cost in TOKEN_COSTS.items()])


def estimate_tokens(text: str) -> int:
    """About how many tokens Claude's tokenizer makes of `text`."""
    return int(measure_tokens(text) + 0.999)


def count_utf16_units(text: str) -> int:
    return len(text) + encode(text).translate(CLASS_OF).count(b"E")  # a character of four bytes counts twice


def clip(text: str, tokens: int) -> str:
    """The start of `text` in at most `tokens`, cut between words where it has any, and then ending in `…`."""
    end = min(len(text), 8 * tokens)
    cost = measure_tokens(text[:end])
    if end == len(text) and cost <= tokens:
        return text
    while end > 0 and cost > tokens - 2:
        end = max(0, min(end - 1, int(end * (tokens - 2) / cost)))
        cost = measure_tokens(text[:end])
    space = text.rfind(" ", 0, end + 1)
    return text[: space if space > max(end // 2, end - 60) else end].rstrip() + "…"


def clip_start(text: str, tokens: int) -> str:
    return clip(text[::-1], tokens)[::-1]


def clip_middle(text: str, tokens: int) -> str:
    if measure_tokens(text) <= tokens:
        return text
    return f"{clip(text, tokens // 2).removesuffix('…')} … {clip_start(text, tokens // 2).removeprefix('…')}"


def keep_both_ends(text: str, size: int) -> str:
    """`text`, or past `size` characters its two ends. It is cut between words: half a secret is not recognised."""
    if len(text) <= size:
        return text
    head = re.sub(r"\s\S{0,200}\Z", "", text[: size * 2 // 3])
    tail = re.sub(r"\A\S{0,200}\s", "", text[-size // 3 :])
    return f"{head} [… {len(text) - len(head) - len(tail):,} characters left out …] {tail}"


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_age(seconds: float) -> str:
    for unit, name in ((DAY, "day"), (HOUR, "hour"), (MINUTE, "minute")):
        if seconds >= unit:
            return format_count(int(seconds // unit), name)
    return format_count(max(0, int(seconds)), "second")


def format_time(seconds: float, layout: str = "%Y-%m-%d") -> str:
    return time.strftime(layout, time.localtime(seconds))


def parse_time(timestamp: str) -> float:
    """The Unix time of a text like `2026-01-31T12:00:00.000Z`, to the second; 0 for any other text."""
    from datetime import datetime

    with suppress(ValueError, OverflowError, OSError):
        return max(0, datetime.fromisoformat(timestamp[: len("2026-01-31T12:00:00")] + "+00:00").timestamp())
    return 0


def split_words(text: str) -> list[str]:
    """Lower-case words, without apostrophes: "Don't" and "dont" are one word."""
    return re.findall(r"\w+", text.lower().replace("'", "").replace("’", ""))


def split_sentences(text: str) -> list[str]:
    is_inline_list = " 2. " in text and " 1. " in f" {text}"
    if re.search(r"\d\. ", text) and not is_inline_list:
        text = re.sub(CLOSING_NUMBER, "\\1\n", text)
    for mark in () if text.isascii() else "。！？":
        text = text.replace(mark, f"{mark}\n")
    return strip_lines(re.sub(SENTENCE_END, lambda end: f"{end[1]}\n", text).split("\n"))


def strip_lines(lines: Iterable[str]) -> list[str]:
    """The lines that are not blank, stripped."""
    return list(filter(None, map(str.strip, lines)))


def join_given(*parts: object, joint: str = " ") -> str:
    """Those of some parts that are texts and not empty. So `is_late and "late"` is a part that may be left out."""
    return joint.join(part for part in parts if part and isinstance(part, str))


def find_occurrences(text: str, word: str) -> Iterator[int]:
    start = text.find(word)
    while start >= 0:
        yield start
        start = text.find(word, start + len(word))


def make_printable(text: str) -> str:
    """`text` without colour codes, control characters, direction overrides or lone surrogates."""
    return text if text.replace("\n", "").isprintable() else re.sub(HIDDEN_CHARACTERS, "", text)


def make_inert(text: str) -> str:
    """`text` on one line, where it can start no heading, with tags that could pose as ours or the client's defused."""
    line = " ".join(make_printable(text).replace("\\\n", "\n").split())
    return re.sub(POSING_TAG, "‹", line) if "<" in line else line


def keep_from_markdown(line: str) -> str:
    """A line in which each word that Markdown would read as markup or HTML is a code span."""

    def fence(found: re.Match[str]) -> str:
        word = found[0]
        if found["span"] or not re.search(r"[<*`~\\$|]|\][(\[:]|&#?\w+;|(?<![^\W_])_|_(?![^\W_])", word):
            return word
        ticks = "`" * (1 + max(map(len, re.findall("`+", word)), default=0))
        return f"{ticks} {word} {ticks}" if "`" in word else f"`{word}`"

    line = re.sub(r"(?P<span>`[^`]+`[.,:;]?(?!\S))|\S+", fence, line)
    return "\\" + line if line.startswith(("#", ">", "=", "+")) else line


def make_relative(path: str, folder: str) -> str:
    """A recorded path from `folder` on, if it lies there. Under a drive letter, letter case does not count."""
    path, folder = path.replace("\\", "/"), folder.replace("\\", "/").rstrip("/")
    if folder[1:2] == ":" and path.lower().startswith(folder.lower()):
        folder = path[: len(folder)]
    return path.removeprefix(folder + "/") if folder else path


def make_absolute(path: str, folder: str) -> str:
    """A path as a tool was given it, from the top of the disk on. It may be of another system than this one."""
    return path if is_absolute(path) or not folder else f"{folder}/{path.removeprefix('./')}"


def is_absolute(path: str) -> bool:
    return path.startswith(("/", "\\", "~", "$")) or path[1:2] == ":"


def list_unicode_forms(text: str) -> set[str]:
    """A name with its accents composed and decomposed. macOS takes the two for one file."""
    if text.isascii():
        return {text}
    from unicodedata import normalize

    return {normalize("NFC", text), normalize("NFD", text)}


# ---- Files -----------------------------------------------------------------------------------------------------------
# `os.path` asks about a path that came from outside, since `Path` raises for one that is too long or forbidden.

NO_HOME = "no-home?"  # a name that Windows does not allow, in a place where POSIX can make nothing


def find_home() -> Path:
    home = os.path.expanduser("~")
    return Path(home) if os.path.isabs(home) else Path(os.devnull, NO_HOME)


def expand_home(path: str) -> Path:
    if path.replace("\\", "/").partition("/")[0] == "~":
        return find_home() / path[2:]
    return Path(os.path.expanduser(path))


def resolve(path: Path | str) -> Path:
    return Path(os.path.realpath(path))


def find_own_folder(kind: str) -> Path:
    """Our folder for `config`, `data` or `cache`. `LAUNCHER` works out the cache folder in the same way."""
    bases = [os.environ.get(f"XDG_{kind.upper()}_HOME", "")]
    if os.name == "nt":
        bases.append(os.environ.get("APPDATA" if kind == "config" else "LOCALAPPDATA", ""))
    usual = {"config": ".config", "cache": ".cache", "data": ".local/share"}
    if sys.platform == "darwin":
        usual["data"] = "Library/Application Support"
    return Path(next(filter(os.path.isabs, bases), find_home() / usual[kind]), "uncompact")


def find_client_folder(client: str) -> Path:
    chosen = os.environ.get("CODEX_HOME" if client == CODEX else "CLAUDE_CONFIG_DIR")
    return expand_home(chosen or f"~/.{client}").absolute()


def is_true(value: object) -> bool:
    return str(value).strip().lower() in ("1", "true", "yes", "on")


def list_folder(folder: Path) -> list[Path]:
    with suppress(OSError, ValueError):
        return [folder / name for name in sorted(os.listdir(folder))]
    return []


def is_file_in(path: Path, folder: Path) -> bool:
    return os.path.isfile(path) and resolve(path).is_relative_to(resolve(folder))


def retry_while_shared(action: Callable[[], T]) -> T:
    """Windows refuses to replace a file that is being read, and to open one that is being replaced."""
    for _ in range(1_000 if os.name == "nt" else 0):
        with suppress(PermissionError):
            return action()
        time.sleep(0.005)
    return action()


def read_file(path: Path) -> bytes:
    """A file that people edit; no bytes if there is none."""
    if not os.path.exists(path):
        return b""
    if not path.is_file() or path.stat().st_size > 4 * MEGABYTE:
        raise Problem(f"{path} is not a file of at most 4 MB")
    try:
        return retry_while_shared(path.read_bytes)
    except OSError as error:
        raise Problem(f"cannot read {path}: {error.strerror}") from None


def peek(path: Path, size: int = 60_000) -> str:
    """The start of a text file; empty if it is a link, binary or unreadable."""
    if os.path.islink(path) or not os.path.isfile(path):
        return ""
    with suppress(OSError), open(path, encoding="utf-8-sig", errors="replace") as file:
        text = file.read(size)
        return "" if "\0" in text else text
    return ""


def parse_object(data: bytes, name: object) -> Fields:
    """The JSON object in a file that people edit; an empty file is an empty object."""
    try:
        value = json.loads(data.decode("utf-8-sig").strip() or "{}")
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno} ({error.msg})"
        raise Problem(f"{name} is not valid JSON at {where}; comments and trailing commas are not allowed") from None
    except (ValueError, RecursionError):
        raise Problem(f"{name} is not JSON in UTF-8; save it as UTF-8") from None
    if not isinstance(value, dict):
        raise Problem(f"{name} must hold a JSON object")
    return value


def read_object(path: Path) -> Fields:
    return parse_object(read_file(path), path)


def dump_json(value: object) -> bytes:
    """JSON as the clients write it. A lone surrogate, as in an odd path, becomes its JSON escape."""
    return (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode("utf-8", "backslashreplace")


def make_folder_for(path: Path, private: bool = True) -> None:
    if NO_HOME in str(path):
        raise Problem("there is no home folder to write to; set HOME")
    path.parent.mkdir(0o700 if private else 0o777, parents=True, exist_ok=True)


def name_temporary(path: Path) -> Path:
    """Where a file's next version is written. The name is fixed, so the next write removes what a kill left."""
    return Path(f"{resolve(path)}.uncompact-tmp")


def write_file(path: Path, data: bytes, mode: int = 0o600) -> None:
    """Replace a file in one step, through any symlink. One that is there keeps its permissions and its owner."""
    path, temporary = resolve(path), name_temporary(path)
    try:
        make_folder_for(path, private=mode == 0o600)
        temporary.unlink(missing_ok=True)
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            can_replace = not path.exists() or copy_owner_and_mode(path, temporary)
            file.write(data)
        if can_replace:
            retry_while_shared(lambda: temporary.replace(path))
        else:
            path.write_bytes(data)
    except OSError as error:
        raise Problem(f"cannot write {path}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            temporary.unlink()


def copy_owner_and_mode(original: Path, copy: Path) -> bool:
    """False if this user may not give a file that owner."""
    status = original.stat()
    copy.chmod(status.st_mode & 0o7777)
    if sys.platform != "win32":
        try:
            os.chown(copy, status.st_uid, status.st_gid)
        except OSError:
            return False
    return True


@contextmanager
def editing(path: Path, read: Callable[[Path], Fields] = read_object) -> Iterator[Fields]:
    """Change a JSON file of ours, one process at a time. A file that `read` refuses is never overwritten."""
    import sqlite3  # for its lock, which works on every system and ends with a process that is killed

    try:
        make_folder_for(path)
        with closing(sqlite3.connect(f"{path}.lock", timeout=10)) as lock:
            lock.execute("BEGIN EXCLUSIVE")
            data = read(path)
            yield data
            with suppress(OSError):  # it may be about to hold a key, or the user's words
                path.chmod(0o600)
            write_file(path, dump_json(data))
    except (OSError, sqlite3.Error) as error:
        raise Problem(f"cannot write {path}: {error}") from None


# ---- Programs --------------------------------------------------------------------------------------------------------


def find_program(name: str) -> str:
    """The program of that name on PATH, or empty. The working folder, which may be a clone, is never searched."""
    names = (f"{name}.exe", f"{name}.cmd") if os.name == "nt" else (name,)
    paths = (os.path.join(folder, name) for folder in os.get_exec_path() if os.path.isabs(folder) for name in names)
    return next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), "")


def is_in_environment(python: str) -> bool:
    return os.path.exists(Path(python).parent.parent / "pyvenv.cfg")  # under -S, `sys.prefix` does not tell


def find_base_python() -> str:
    """This interpreter, outside any virtual environment, which may be deleted."""
    if is_in_environment(sys.executable):
        return os.path.realpath(getattr(sys, "_base_executable", sys.executable))
    return sys.executable


def find_own_file() -> Path:
    """The file that starts this program when given to Python. `LAUNCHER` sets `__launcher__` to its own path."""
    return Path(os.path.abspath(globals().get("__launcher__") or __file__))


def find_posix_shell() -> str:
    """The client's POSIX shell; empty on Windows without Git Bash. A `bash` on PATH there may be WSL's."""
    if os.name != "nt":
        return "/bin/sh"
    beside_git = Path(find_program("git")).parent.parent / "bin/bash.exe"
    candidates = (os.environ.get("CLAUDE_CODE_GIT_BASH_PATH", ""), str(beside_git))
    return next((bash for bash in candidates if os.path.isabs(bash) and os.path.isfile(bash)), "")


def quote_path(path: Path | str) -> str:
    import shlex

    return shlex.quote(str(path).replace(os.sep, "/"))  # Git Bash and PowerShell both take forward slashes


def quote_for_powershell(path: Path | str) -> str:
    return "'" + re.sub("['‘’‚‛]", r"\g<0>\g<0>", str(path)) + "'"  # it takes curly quotes for quotes too


def name_program(path: str, name: str) -> str:
    """How a shell is to call a program: by `name`, if that finds this very file."""
    with suppress(OSError):
        if os.path.samefile(find_program(name), path):
            return name
    return quote_path(path)


def spell_command(arguments: str) -> str:
    """A command of ours as the user can type it in any folder."""
    if Path(sys.argv[0]).name in ("uncompact", "uncompact.exe") and "__launcher__" not in globals():
        program = name_program(os.path.abspath(sys.argv[0]), "uncompact")
    else:
        program = f"{name_program(sys.executable, 'python3')} {quote_path(find_own_file())}"
    is_for_powershell = os.name == "nt" and "MSYSTEM" not in os.environ  # which Git Bash sets
    return join_given(is_for_powershell and program.startswith("'") and "&", program, arguments)


def detach(arguments: list[str], variables: dict[str, str]) -> None:
    """Start this program again in the background, holding none of our streams."""
    import subprocess

    null, apart = subprocess.DEVNULL, 0
    if sys.platform == "win32":
        apart = subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP
    command, environment = [sys.executable, "-IS", str(find_own_file()), *arguments], {**os.environ, **variables}
    with suppress(OSError, ValueError):
        process = subprocess.Popen(
            command, env=environment, stdin=null, stdout=null, stderr=null, start_new_session=True, creationflags=apart
        )
        process.returncode = 0  # nobody is to wait for it, or to warn that it still runs


def read_input(patience: float, is_enough: Callable[[bytes], bool]) -> bytes:
    """Standard input, until it ends, holds enough, or has been open for `patience` seconds. A terminal has none."""
    import threading

    if sys.stdin is None or sys.stdin.closed or sys.stdin.isatty():
        return b""
    try:
        descriptor = sys.stdin.fileno()
    except OSError:  # a program that calls `main` has replaced it
        return encode(sys.stdin.read())
    data = bytearray()

    def read() -> None:
        with suppress(OSError):
            while len(data) < 8 * MEGABYTE and not is_enough(bytes(data)) and (chunk := os.read(descriptor, MEGABYTE)):
                data.extend(chunk)

    thread = threading.Thread(target=read, daemon=True)
    thread.start()
    thread.join(patience)
    return bytes(data)


# ---- Git -------------------------------------------------------------------------------------------------------------

GIT_SECONDS = 20  # for one call
GIT_SETTINGS = ("core.fsmonitor=", f"core.hooksPath={os.devnull}", "log.showSignature=false", "color.ui=false")
GIT_VARIABLES = {
    "GIT_OPTIONAL_LOCKS": "0",
    "GIT_NO_LAZY_FETCH": "1",
    "GIT_ALLOW_PROTOCOL": "none",
    "GIT_TERMINAL_PROMPT": "0",
}


class Repo:
    """A project's folder, and what git says of it. Outside a checkout, or past the deadline, git says nothing."""

    def __init__(self, root: Path, deadline: float = NEVER) -> None:
        self.root = root
        self.deadline = deadline

    @classmethod
    def find(cls, folder: str = "") -> Repo:
        """The folder that the client was started in; else the checkout around the working folder, or that folder."""
        if os.path.isdir(named := os.environ.get("CLAUDE_PROJECT_DIR", "")):
            return cls(resolve(named))
        try:
            here = cls(resolve(folder if os.path.isdir(folder) else os.getcwd()))
        except OSError:  # the working folder was deleted
            return cls(Path(os.path.abspath(os.sep)))
        return cls(here.checkout or here.root)

    @property
    def is_too_wide(self) -> bool:
        """Whether this is a drive's root, the home folder or above it. Those are no projects, and are never walked."""
        return self.root == self.root.parent or resolve(find_home()).is_relative_to(self.root)

    @cached_property
    def checkout(self) -> Path | None:
        top = next((folder for folder in (self.root, *self.root.parents) if os.path.exists(folder / ".git")), None)
        return None if top is None or Repo(top).is_too_wide else top

    @cached_property
    def git_folder(self) -> Path | None:
        """The one that all of the project's checkouts share."""
        if not self.checkout or os.path.isdir(self.checkout / ".git"):
            return self.checkout and resolve(self.checkout / ".git")
        named = self.ask("rev-parse", "--git-common-dir")
        return resolve(self.root / named) if named else None

    @property
    def home(self) -> Path:
        """One name for the repository, from any of its folders or worktrees."""
        if self.git_folder and self.git_folder.name == ".git":
            return self.git_folder.parent
        return self.git_folder or self.checkout or self.root

    def run(self, *arguments: str) -> str | None:
        """A git command's output; None if it fails. Monitors, hooks, signature checks and fetches are turned off."""
        import subprocess

        seconds, git = min(GIT_SECONDS, self.deadline - time.monotonic()), find_program("git")
        if seconds <= 0 or not git:
            return None
        kept = (name for name in os.environ if not re.match("GIT_(?!CONFIG)|SUPERMODEL_", name))
        environment = {**{name: os.environ[name] for name in kept}, **GIT_VARIABLES}
        command = [git, "-C", str(self.root), *(word for setting in GIT_SETTINGS for word in ("-c", setting))]
        with suppress(OSError, ValueError, subprocess.SubprocessError):
            done = subprocess.run(
                [*command, *arguments], input=b"", capture_output=True, env=environment, timeout=seconds, check=True
            )
            return done.stdout.decode("utf-8", "surrogateescape")
        return None

    def ask(self, *arguments: str) -> str:
        return (self.run(*arguments) or "").rstrip("\n") if self.checkout else ""

    def ask_for_list(self, *arguments: str) -> list[str]:
        """The entries that a command gives when it has `-z`."""
        return self.ask(*arguments).split("\0")[:-1]

    def read_branch(self) -> str:
        if branch := self.ask("symbolic-ref", "--quiet", "HEAD"):
            return branch.removeprefix("refs/heads/")
        commit = self.ask("rev-parse", "--verify", "--quiet", "HEAD")
        return commit and f"detached at {commit[:10]}"

    def list_worktrees(self) -> list[Path]:
        """This folder, and each checkout of its repository."""
        paths = re.findall(r"(?m)^worktree (.+)\n(?!bare)", self.ask("worktree", "list", "--porcelain"))
        return list(dict.fromkeys([self.root, self.checkout or self.root, *map(resolve, paths)]))

    def follow(self, folder: str) -> Repo:
        """The project's other worktree, if a folder lies in one; else this."""
        checkout = Repo(resolve(folder)).checkout if os.path.isdir(folder) else None
        is_another = checkout and self.checkout and checkout != self.checkout
        return Repo(checkout) if checkout and is_another and Repo(checkout).home == self.home else self

    def list_changes(self, untracked: str = "normal") -> dict[Path, str]:
        """Each path that `git status` shows, with its status. Filters are blanked, since it would run them."""
        keys = self.ask_for_list("config", "-z", "--name-only", "--list")
        filters = {key.rpartition(".")[0] for key in keys if key.startswith("filter.")}
        if not keys or not self.checkout or any("=" in name for name in filters):
            return {}
        blanks = [f"{name}.{blank}" for name in filters for blank in ("clean=", "process=", "required=false")]
        options = ("--porcelain", "-z", "--no-renames", "--ignore-submodules=all", f"--untracked-files={untracked}")
        entries = self.ask_for_list(*(word for blank in blanks for word in ("-c", blank)), "status", *options, ".")
        return {self.checkout / entry[3:]: entry[:2].strip() for entry in entries}

    def read_history(self, commits: int) -> list[list[str]]:
        """The files of each of the newest commits."""
        options = ("-z", "--no-merges", "--no-renames", "--no-ext-diff", "--name-only", "--relative", "--format=%x01")
        listing = self.ask("log", *options, f"-{commits}", "--")
        return [commit.lstrip("\0\n").split("\0")[:-1] for commit in listing.split("\x01")[1:]]

    # Two things tell a repository from another at the same path: a random mark in its git folder, which moves with it,
    # and its first remote's address, which a fresh clone shares.

    def read_mark(self) -> str:
        return peek(self.git_folder / "uncompact-id").strip() if self.git_folder else ""

    def read_origin(self) -> str:
        first_remote = self.ask("config", "--local", "--get-regexp", r"\.url$").split()[1:2]
        return "".join(map(fingerprint, first_remote))

    def identify(self, anew: bool = False) -> list[str]:
        """The mark, which is made if need be, and the origin."""
        if self.git_folder and (anew or not self.read_mark()):
            with suppress(OSError):
                (self.git_folder / "uncompact-id").unlink(missing_ok=True)  # a link is not to be written through
                (self.git_folder / "uncompact-id").write_bytes(encode(os.urandom(16).hex() + "\n"))
        return [self.read_mark(), self.read_origin()]

    def is_known_as(self, identity: Sequence[str]) -> bool:
        """Whether this can be the repository that `identify` described."""
        mark, origin, *_ = *identity, "", ""
        return not mark or mark == self.read_mark() or bool(origin and origin == self.read_origin())


def is_tracked(path: Path) -> bool:
    """Whether git tracks a file, so that it may have come with a clone."""
    return bool(Repo(resolve(path.parent)).ask("--literal-pathspecs", "ls-files", "--", path.name))


def may_be_cloned(path: Path) -> bool:
    """Whether git tracks a file, or cannot say that it does not."""
    return is_tracked(path) or not Repo(resolve(path.parent)).ask("rev-parse", "--git-dir")


# ---- The config ------------------------------------------------------------------------------------------------------
# Each `read_` function gives a value in its proper type, or a ValueError that says what it must be.


def read_string(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("a string")
    return value.strip()


def read_number(value: object) -> int:
    digits = str(value).strip().removesuffix(".0")
    if not digits.isdecimal() or len(digits) > 9 or int(digits) == 0:
        raise ValueError("a whole number above 0")
    return int(digits)


def read_choice(value: object, *choices: str) -> str:
    if str(value).strip().lower() not in choices:
        raise ValueError(f"{', '.join(choices[:-1])} or {choices[-1]}")
    return str(value).strip().lower()


def read_switch(value: object) -> bool:
    return read_choice(value, "true", "false") == "true"


def read_address(value: object) -> str:
    if not read_string(value).lower().startswith(("https://", "http://")):
        raise ValueError("an https:// address")
    return read_string(value)


def read_strings(value: object) -> list[str]:
    """A list of strings, or one string with commas."""
    parts = value.split(",") if isinstance(value, str) else value
    if not isinstance(parts, list) or not all(isinstance(part, str) for part in parts):
        raise ValueError("a list of strings")
    return strip_lines(parts)


def read_sections(value: object) -> list[str]:
    names = list(dict.fromkeys(map(str.lower, read_strings(value))))
    if not names or not set(names) <= set(SECTIONS):
        raise ValueError("a list out of " + ",".join(SECTIONS))
    return names


def read_patterns(value: object) -> list[Any]:
    """Regular expressions, exactly as written. `compile_pattern` checks each."""
    if not isinstance(value, (str, list)):
        raise ValueError("a list of regular expressions")
    return [pattern for pattern in ([value] if isinstance(value, str) else value) if pattern != ""]


def compile_pattern(source: str) -> re.Pattern[str]:
    try:
        pattern = re.compile(source, re.MULTILINE)
    except (re.error, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise Problem(f"is not a regular expression: {error}") from None
    if any(not match[0] for sample in ("", "Some words, 12.") for match in pattern.finditer(sample)):
        raise Problem("matches the empty string")
    return pattern


def guess_word(word: str, known: Iterable[str]) -> str:
    """The known word that a mistyped one resembles, or empty."""
    import difflib

    return "".join(difflib.get_close_matches(word[:40], list(known), n=1, cutoff=0.7))


SETTINGS: dict[str, Callable[[object], Any]] = {
    "max_tokens": read_number,
    "sections": read_sections,
    "strict": read_switch,
    "carry_over": read_switch,
    "allow_recall": read_switch,
    "snapshot_dir": read_string,
    "redact": read_patterns,
    "mode": lambda value: read_choice(value, "auto", "api", "local"),
    "fallback": read_switch,
    "exclude": read_strings,
    "api_key": read_string,
    "base_url": read_address,
}
BRIEF_FLAGS = ("max_tokens", "sections", "fallback")  # the settings that shape a brief, and are flags too
UPLOAD_LIMITS = {"mode", "exclude", "base_url", "redact"}  # keys in which a fault might let too much be uploaded
USER_PATTERNS: list[re.Pattern[str]] = []  # those of `redact`, which loading the config puts into force


def name_setting(name: str) -> str:
    return name.strip().lower().replace("-", "_")


class Config:
    """The user's settings. A faulty one is reported, and keeps its default."""

    max_tokens = 2000
    sections: Sequence[str] = SECTIONS
    strict = False
    carry_over = False
    allow_recall = True
    snapshot_dir = ""  # in the data folder
    redact: Sequence[str] = ()
    mode = "auto"
    fallback = False
    exclude: Sequence[str] = ()
    api_key = ""
    base_url = "https://api.supermodeltools.com"

    def __init__(self) -> None:
        self.path = find_own_folder("config") / "config.json"
        self.problems: list[str] = []
        self.faulty: set[str] = set()  # the keys whose values may have been lost to a problem

    def load(self) -> Config:
        USER_PATTERNS.clear()
        try:
            stored = read_object(self.path)
        except Problem as problem:
            self.problems.append(str(problem))
            self.faulty.update(SETTINGS)
            return self
        for name, value in stored.items():
            self.take(name, value)
        for number, source in enumerate(self.redact, 1):
            try:
                USER_PATTERNS.append(compile_pattern(source))
            except Problem as problem:  # it is named by its number, since it may spell out a secret
                self.refuse("redact", f'pattern {number} of "redact" {problem}')
        return self

    def take(self, name: str, value: object) -> None:
        key = name_setting(name) if name_setting(name) in SETTINGS else guess_word(name_setting(name), SETTINGS)
        if not key:  # some other program's
            return
        if key != name_setting(name):
            self.refuse(key, f'"{name}" must be spelt "{key}"')
        is_unset = value in (None, "", [], 0) and not (value is False and SETTINGS[key] is read_switch)
        try:
            if key == "redact" and not is_unset:  # under a misspelt key, they still hide what they name
                self.redact = [*self.redact, *read_patterns(value)]
            elif key == name_setting(name) and not is_unset:
                setattr(self, key, SETTINGS[key](value))
        except ValueError as error:
            self.refuse(key, f'"{name}" must be {error}')

    def refuse(self, key: str, why: str) -> None:
        self.faulty.add(key)
        self.problems.append(f"{self.path}: {why}")

    def save(self, changes: Fields) -> None:
        """Write some settings to the file; None removes one."""
        with editing(self.path) as stored:
            for name in [name for name in stored if name_setting(name) in changes]:
                del stored[name]
            stored.update({key: value for key, value in changes.items() if value is not None})


def find_upload_ban(repo: Repo) -> Path | None:
    """The file by which a project forbids uploads, which is the one thing that a project can set."""
    for folder in dict.fromkeys([repo.root, repo.checkout or repo.root, repo.home]):
        for path in (folder / ".claude/uncompact.json", folder / ".claude/uncompact.local.json"):
            if os.path.lexists(path):
                return path
        for path in (folder / ".claude/settings.json", folder / ".claude/settings.local.json"):
            text = peek(resolve(path), MEGABYTE)  # where a hook's own flag says so
            if "uncompact" in text and re.search(r'(?i)(?:--mode|UNCOMPACT_MODE=)[\s=",\'\\]{0,40}local', text):
                return path
    return None


# ---- The store -------------------------------------------------------------------------------------------------------

STORE_VERSION = 1
LOG_KEPT, GRAPH_KEPT = 5_000, 30 * DAY
STORE_TABLES = (
    "state (kind TEXT, key TEXT, expires REAL, value TEXT, data BLOB, PRIMARY KEY (kind, key))",
    "graphs (project TEXT, branch TEXT, version INTEGER, fetched REAL, digest TEXT, graph TEXT,"
    " PRIMARY KEY (project, branch, version))",
    "log (id INTEGER PRIMARY KEY, at REAL, event TEXT, project TEXT, tokens INTEGER, ms INTEGER, detail TEXT)",
)
LOG_COLUMNS = {"at": float, "event": str, "project": str, "tokens": int, "ms": int, "detail": str}
# Earlier releases kept extracts of sessions under these kinds, and put a checksum before each value.
OLD_KINDS = "kind IN ('scan', 'overview', 'digest', 'learn', 'learnt from', 'compaction', 'sources', 'map')"


class Store:
    """What is kept between runs, in SQLite. It raises nothing: after a fault it does nothing, and `trouble` says why.

    Only a file that SQLite itself calls damaged is started anew.
    """

    def __init__(self, usable: bool = True) -> None:
        self.path = find_own_folder("data") / "store.sqlite3"
        self.trouble = "" if usable else "not in use"
        self.connection: Any = None

    def open(self) -> None:
        import sqlite3

        make_folder_for(self.path)
        os.close(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o600))  # with O_RDWR, Windows may cut off a last byte
        self.connection = sqlite3.connect(self.path, timeout=2, isolation_level=None)
        execute = self.connection.execute
        version = execute("PRAGMA user_version").fetchone()[0]
        if version > STORE_VERSION:
            raise Problem(f"it is from a newer Uncompact; upgrade, or run `{spell_command('cache clear')}`")
        execute("PRAGMA synchronous = OFF")  # safe against a kill
        execute("PRAGMA secure_delete = ON")
        if version < STORE_VERSION:
            for table in STORE_TABLES:
                execute(f"CREATE TABLE IF NOT EXISTS {table}")
            execute(f"PRAGMA user_version = {STORE_VERSION}")
        elif execute(f"SELECT 1 FROM state WHERE {OLD_KINDS} OR value LIKE '#%' LIMIT 1").fetchall():
            execute(f"DELETE FROM state WHERE {OLD_KINDS}")
            execute("UPDATE state SET value = substr(value, 11) WHERE value LIKE '#%'")
            execute("VACUUM")  # they left what they deleted in the file's free pages

    def close(self) -> None:
        if self.connection:
            self.connection.close()
        self.connection = None

    def is_beyond_use(self) -> bool:
        """Whether the file, read through, is damaged or not in our format. A lock or a full disk is neither."""
        verdict = self.run("PRAGMA integrity_check")
        for table in STORE_TABLES:
            columns = re.findall(r"(\w+) (?:TEXT|REAL|INTEGER|BLOB)", table)
            self.run(f"SELECT {', '.join(columns)} FROM {table.split()[0]} LIMIT 0")
        is_foreign = re.search("newer Uncompact|no such (?:table|column)|file format|decode", self.trouble)
        return verdict not in ([], [("ok",)]) or bool(is_foreign)

    def discard(self) -> None:
        self.close()
        for suffix in ("-journal", ""):
            with suppress(OSError):
                os.remove(f"{self.path}{suffix}")

    def run(self, statement: str, *values: object) -> list[Any]:
        """The rows that a statement gives. Reading makes no file."""
        if self.trouble or (statement.startswith("SELECT") and not os.path.exists(self.path)):
            return []
        bound = [encode(value).decode() if isinstance(value, str) else value for value in values]
        for is_second_try in (False, True):
            try:
                if not self.connection:
                    self.open()
                return list(self.connection.execute(statement, bound))
            except Exception as error:
                is_damaged = type(error).__name__ == "DatabaseError"  # each other fault has a subclass
                if is_second_try or not is_damaged:
                    self.close()
                    self.trouble = f"cannot use {self.path}: {getattr(error, 'strerror', None) or error}"
                    break
                self.discard()
        return []

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Keep other processes from writing meanwhile."""
        self.run("BEGIN IMMEDIATE")
        try:
            yield
        finally:
            if self.connection and self.connection.in_transaction:
                self.run("COMMIT")

    def get(self, kind: str, key: object) -> Any:
        query = "SELECT value FROM state WHERE kind = ? AND key = ? AND expires > ?"
        return next((parse_json(value) for (value,) in self.run(query, kind, str(key), time.time())), None)

    def put(self, kind: str, key: object, value: object, seconds: float) -> None:
        statement = "REPLACE INTO state VALUES (?, ?, ?, ?, NULL)"
        self.run(statement, kind, str(key), time.time() + seconds, json.dumps(value, default=vars))

    def forget(self, kind: str, key: object = None) -> None:
        self.run("DELETE FROM state WHERE kind = ? AND key = coalesce(?, key)", kind, key and str(key))

    def claim(self, kind: str, key: object, seconds: float) -> bool:
        """True for just one caller, until `seconds` have passed."""
        with self.alone():
            is_free = self.get(kind, key) is None
            if is_free:
                self.put(kind, key, True, seconds)
        return is_free and not self.trouble

    def prune(self) -> None:
        self.run("DELETE FROM state WHERE expires < ?", time.time())
        self.run("DELETE FROM graphs WHERE fetched < ?", time.time() - GRAPH_KEPT)

    def log(self, event: str, project: Path, tokens: int = 0, ms: int = 0, detail: str = "") -> None:
        """Note a brief, a held call, a blocked compaction, an API call or an error, in none of the user's words."""
        values = (time.time(), event, str(project), tokens, ms, detail[:500])
        with self.alone():
            self.run("INSERT INTO log VALUES (NULL, ?, ?, ?, ?, ?, ?)", *values)
            self.run("DELETE FROM log WHERE id <= (SELECT max(id) FROM log) - ?", LOG_KEPT)
            self.prune()

    def read_log(self, since: float = 0) -> list[Fields]:
        query = f"SELECT {', '.join(LOG_COLUMNS)} FROM log WHERE at BETWEEN max(?, 0) AND 3e10 ORDER BY id"
        rows = (row for row in self.run(query, since) if all(map(isinstance, row, LOG_COLUMNS.values())))
        return [dict(zip(LOG_COLUMNS, row)) for row in rows]


# ---- One invocation --------------------------------------------------------------------------------------------------

COLOURS = {"red": 31, "green": 32, "cyan": 36}


class Context:
    """The flags, settings, project and store of one command or hook, and what the user should be told."""

    def __init__(self, flags: Fields, words: list[str], problems: list[str]) -> None:
        self.started = time.monotonic()
        self.flags = flags
        self.words = words
        self.problems = problems
        self.config = Config().load()
        self.repo = Repo.find()
        self.store = Store()
        self.served = "none"  # where the project's map came from, for the log
        self.progress = "Working"  # what is shown if a command takes long
        self.argv: Sequence[str] = ()
        self.slash_commands: dict[str, str] = {}  # the text of each one's file, from the table of commands

    def get_setting(self, key: str) -> Any:
        return self.flags.get(key, getattr(self.config, key))

    @property
    def may_store_words(self) -> bool:
        """Not while some of the user's patterns to redact may be lost."""
        return "redact" not in self.config.faulty

    def debug(self, message: str) -> None:
        if self.flags.get("debug"):
            warn(f"debug: {message}")

    def log(self, event: str, tokens: int = 0, detail: str = "") -> None:
        self.store.log(event, self.repo.root, tokens, round(max(0, time.monotonic() - self.started) * 1000), detail)

    def show(self, data: object, *lines: str) -> int:
        """Print a command's result, as data with `--json` and else as lines, and give the exit status of success."""
        if self.flags.get("json"):
            say(json.dumps(data, indent=2, default=str))
        elif lines:
            say(*lines)
        return 0

    def confirm(self, question: str) -> bool:
        """Ask on a terminal, or take an answer that is piped in. With neither, `--yes` is needed."""
        if self.flags.get("yes"):
            return True
        if is_terminal(sys.stdin):
            print_to(sys.stderr, f"{question} [y/N] ")
            answer = sys.stdin.readline()
        elif not (answer := read_input(1, lambda data: b"\n" in data).decode("utf-8", "replace")):
            raise Problem("nothing was changed, because there is no terminal to ask on; add --yes to go ahead")
        return answer.strip().lower() in ("y", "yes")


class Payload:
    """What the client tells a hook."""

    def __init__(self, fields: Fields, client: str = "") -> None:
        self.fields = fields
        self.event = self.text("hook_event_name")
        self.transcript = expand_home(self.text("transcript_path"))  # `.` if the client names none
        self.session = self.text("session_id") or self.transcript.stem
        self.agent = self.text("agent_id")  # a subagent's
        self.client = client or (CODEX if self.transcript.name.startswith("rollout-") else CLAUDE)
        self.is_trial = bool(fields.get("uncompact_trial"))  # from verify-install: nothing is stored or started

    def text(self, name: str) -> str:
        return as_text(self.fields.get(name))

    def answer(self, to_model: str = "", to_user: str = "") -> None:
        output: Fields = {"systemMessage": to_user} if to_user else {}
        if to_model:
            output["hookSpecificOutput"] = {"hookEventName": self.event, "additionalContext": to_model}
        if output:
            say(json.dumps(output))

    def block(self, reason: str) -> None:
        """Stop a prompt or a compaction, and show the user why."""
        stop = {"continue": False, "stopReason": reason}
        say(json.dumps(stop if self.client == CODEX else {"decision": "block", "reason": reason}))


def print_to(stream: Any, text: str) -> None:
    """Print in UTF-8, whatever the locale. A closed output is nobody's error."""
    try:
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(encoding="utf-8", errors="replace")
        stream.write(text)
        stream.flush()
    except (OSError, ValueError, AttributeError):
        with suppress(OSError, ValueError, AttributeError):  # or Python would fail again when it flushes at exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def say(*lines: str) -> None:
    print_to(sys.stdout, "".join(f"{line}\n" for line in lines))


def warn(message: str) -> None:
    print_to(sys.stderr, f"uncompact: {message}\n")


def is_terminal(stream: Any) -> bool:
    return bool(stream and stream.isatty())


def paint(text: str, colour: str) -> str:
    is_wanted = is_terminal(sys.stdout) and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return f"\x1b[{COLOURS[colour]}m{text}\x1b[0m" if colour and is_wanted else text


def render_table(rows: Iterable[Sequence[object]]) -> list[str]:
    cells = [[make_printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


@contextmanager
def showing_progress(describe: Callable[[], str]) -> Iterator[None]:
    """Say each second, on standard error, how far some slow work has got."""
    import threading

    ended, ending = threading.Event(), "\r" if is_terminal(sys.stderr) else "\n"

    def report() -> None:
        while not ended.wait(1):
            print_to(sys.stderr, describe() + ending)

    thread = threading.Thread(target=report, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def describe_error(error: BaseException) -> str:
    """An error in one line that holds none of the user's text."""
    if isinstance(error, (Problem, KeyboardInterrupt)):
        return str(error) or "interrupted"
    if isinstance(error, OSError):
        return ": ".join(map(str, filter(None, (error.strerror or type(error).__name__, error.filename))))
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    where = f" in {trace.tb_frame.f_code.co_name}, line {trace.tb_lineno}" if trace else ""
    return f"a bug in Uncompact {__version__} ({type(error).__name__}{where}); --debug shows more"


# ==== Redaction =======================================================================================================
# Any text that is about to be printed or stored gets `[redacted]` for each secret. There are three rules: a form that
# only secrets have, a random run, and a value beside a name. Redact before clipping, since half a secret is not
# recognised. Every pattern is bounded, so time grows with the length of a text and no faster.

REDACTED = "[redacted]"
Name = tuple[int, int, tuple[int, ...]]  # a secret's name: its start, its end, and what it needs of a value
Secret = tuple[int, int, bool]  # its start and end, and whether it is a bare word, which in source code is a variable


# ---- A known form ----------------------------------------------------------------------------------------------------

VENDOR_PREFIXES = tuple(
    """sk- smsk_ sk_live_ sk_test_ rk_live_ rk_test_ whsec_ sb_secret_ ghp_ gho_ ghu_ ghs_ ghr_ github_pat_ glpat-
    xoxb- xoxp- xoxa- xapp- pypi-AgE AIza ya29. SG. dop_v1_ shpat_""".split()
)
VENDOR_PREFIX = "|".join(VENDOR_PREFIXES).replace(".", r"\.")
OTHER_ARGUMENTS = (
    r"[a-z]{0,7} (?:\ [^\s|;&-][^\s|;&]{0,60})? (?:\ -[^\s|;&]{1,60} (?:\ [^\s|;&-][^\s|;&]{0,60})?){0,8}?"
)
REST_OF_COMMAND = r"[^\n|;&]{0,200}?"
GIVEN_VALUE = r"""["']? (?![$<{\[-]|\d+:\d) ( (?<=")[^"\n]{3,200}(?=") | (?<=')[^'\n]{3,200}(?=') | [^\s"'`]{3,} )"""
TAKES_SECRET = r"(?: \ login(?![\w./-]) | secrets?\ (?:put|set|create)\b | --password-stdin | --with-token | sudo\ -S )"
SURE_NAME = r"\b(?i:[\w-]{0,60}(?:password|passwd|_pass|_pwd|secret|token|(?:api|access|secret)_?key))"
PASSWORD_FLAGS = {
    "mysql": r"-p(?!\ |(?:ort|rotocol|assword)\b)",  # after a space comes the database; a long option may lack a dash
    "mariadb": r"-p(?!\ |(?:ort|rotocol|assword)\b)",
    "mongo": "-p",
    "sshpass": "-p",
    "login": "-p",
    "redis-cli": "-a",
    "sqlcmd": "-P",
    "ldap": "-w",
    "unzip": "-[a-z]{0,4}P",
    "zip": "-P",
}
# A verbose pattern whose group is the secret, after the words of which a lower-case text must hold one to be tried.
SECRET_FORMS: list[tuple[Sequence[str], str]] = [
    (["private key"], r"""(?s: ( -----BEGIN[ A-Z]{1,20}PRIVATE\ KEY[ A-Z]{0,9}-----
        (?: (?:(?!-----).){16,9000} -----END[ A-Z]{1,40}----- | (?: (?:\s|\\n){1,9} [A-Za-z0-9+/=]{16,} )+ ) ))"""),
    # scheme://user:password@host, where a password may hold "/" and "@", and scheme://token@host
    (["://"], r"""(?: ://[^\s:/?\#"']{0,99}: (?![<{\[*]|%[sv(]|\$[{(A-Z]) | ://(?=\w{20}) )
        (?!\d*[/?\#]) ( (?<=:)[^\s"`]{1,200} | [^\s/"`]{1,200} ) @"""),
    (["@tcp("], r"\w: (?![<{\[*$%]) ([^\s:]{1,200}) @tcp\("),
    (["app password", "app_password"],
        r"""(?i:app.password) (?:\ is|\ ?[:=]) \ ?["']? ((?:[a-z]{4}\ ){3}[a-z]{4})\b"""),
    (["hooks.slack", "/api/webhooks/"], r"(?: hooks\.slack\.com/services/ | /api/webhooks/\d{9,30}/ ) ([\w/-]{20,})"),
    ([prefix.lower() for prefix in VENDOR_PREFIXES],
        rf"(?a: (?<![\w/.-]) ( (?:{VENDOR_PREFIX}) (?=[\w.-]{{0,60}}[A-Z0-9]) [\w.-]{{9,}}[\w-] ))"),
    (["akia", "asia"], r"(?a: \b( (?:AKIA|ASIA) [A-Z0-9]{16} )\b)"),
    (["eyj"], r"(?a: (?<![\w-]) ( eyJ[\w-]{8,} \. [\w-]{8,} \. [\w-]* ))"),
    (["authorization"], r"""(?ai: authorization ["']?[:=]\ ?["']?
        (?: (?:basic|bearer|token|apikey)\ | (?=[\w+/.=-]{16}) )
        (?![a-z_.-]*(?:token|key|header)\b) ([\w.~+/=:-]{8,}))"""),
    (["cookie:"], r"""(?i:cookie):\ ? ( [\w.-]{1,60}= (?![<{$]) [^\s"';]{8,} (?:;\ [^\s"';]+)* )"""),
    # log in with user / password
    (["login", "log in", "sign in", "cred"], r"""(?i: \b(?:log\ ?in|sign\ in|creds|credentials) (?:\ [\w-]{1,20}){0,4}?
        (?::|\ (?:is|are|with|as)) \ [\w.@-]{1,60} \ ?[/:]\ ?
        (?=[^\s/]{0,40}\d) ([a-z][^\s/"'`.,;()]{5,60}) (?![\w/(]|\.\w))"""),
    ([" -u ", " --user"], r"""\ (?:-u|--user)[ =]["']? [\w.@-]{1,60}: (?![$<{\[]|\d+\b|//) ([^\s"'`]{3,})"""),
    (["pin", "otp", " code"], r"""(?i: (?<![a-z]) (?: pin | otp | (?:pin|backup|recovery|2fa|mfa)\ code )
        (?:\ is\ |:\ ?|=) (\d{4}[\d-]{0,20}) (?![\w-]|\.\d))"""),
    (["echo ", "printf "], rf"""\b(?:echo|printf) (?:\ -n|\ ["']?%s(?:\\n)?["']?)? \ {GIVEN_VALUE} ["']?
        \ ?\| {REST_OF_COMMAND} {TAKES_SECRET}"""),
    (["<<<"], rf"{TAKES_SECRET} {REST_OF_COMMAND} <<<\ ? {GIVEN_VALUE}"),
    (["secret set"], rf"secret\ set\b {REST_OF_COMMAND} \ (?:-b|--body)[ =]? {GIVEN_VALUE}"),
    (["sqlplus"], r"""sqlplus (?:\ -\w{1,9}){0,4} \ ["']?[\w$\#]{1,60}/ ["']? (?![$<{\[]) ([^\s"'`@]{3,})"""),
    (["smbclient"], rf"""smbclient {REST_OF_COMMAND} \ (?:-U|--user)[ =]?["']? [^\s%]{{1,60}}% {GIVEN_VALUE}"""),
    (["smbclient"], rf"smbclient\ //\S{{1,200}} \ {GIVEN_VALUE} (?=\ -)"),
    (["requirepass", "masterauth"], rf"""(?m: (?:^[ \t]{{0,40}}|--|(?i:set)\ ) (?:requirepass|masterauth)
        ["']?,?[ \t]{{1,9}} {GIVEN_VALUE})"""),
    # ${NAME:-value}, Docker's ENV NAME value, and getenv("NAME", default="value")
    ([":-", "env ", "default="], rf"""(?m: \$\{{{SURE_NAME}:- | ^ENV\ {SURE_NAME}\ +
        | {SURE_NAME}["'],\ ?default=(?=["']) ) ["']? (?![$<{{\[/]) ([^\s"'}}]{{3,200}})"""),
    # a Terraform variable's default
    (["variable"], r'variable\ "' + SURE_NAME + r""""
        \ ?\{ (?:[^{}]|\{[^{}]{0,400}\}){0,600}? \bdefault\s{0,40}=\ ?" (?![$<{\[]) ([^"\n]{3,200}) " """),
    *(([program], rf"\b{program}{OTHER_ARGUMENTS} \ {flag}\ ? {GIVEN_VALUE}")
        for program, flag in PASSWORD_FLAGS.items()),
]  # fmt: skip


def find_formed_secrets(text: str, lower: str) -> Iterator[Secret]:
    for hints, pattern in SECRET_FORMS:
        if any(map(lower.__contains__, hints)):
            yield from ((*match.span(1), False) for match in re.finditer("(?x)" + pattern, text))


# ---- How much a value looks like a secret ----------------------------------------------------------------------------

CODE = 0  # a placeholder, a path, a call or a keyword: never a secret
WORD = 1  # swordfish, created_at, my-cert-v2, 8080
NUMBERED = 2  # hunter2
MIXED = 3  # Hunter2024, p@ssword
OPAQUE = 4  # long, and not made of words
OPAQUE_FROM = 12  # characters; a shorter value is too short to tell
# After one of these words, a random string is no secret.
PUBLIC_LABELS = word_set("""id ids uid sid uuid guid sha hash digest checksum integrity commit revision
    fingerprint etag nonce h base public pub publishable rsa ed address version file path name cursor idempotency
    cache branch toolu srvtoolu msg req call chatcmpl price prod cus sub pi ch cs evt acct pk dpl prj""")
FUNCTION_WORDS = word_set("""a an the this that it its my your our their i you we is are was be been not no and or
    but so if when to of in on at by for from with as into via must should can will may has have do does please then""")
# What is said of a password, or stands in its place, without being one.
NOT_PASSWORDS = FUNCTION_WORDS | word_set("""true false none null nil undefined yes off string str text int bool
    boolean number any bytes varchar char optional required empty blank same wrong right correct incorrect invalid
    valid weak strong long short safe unsafe secure insecure fine ok okay good bad set unset hidden unknown known
    sent gone lost there here below above mandatory necessary plain plaintext public private new old different stale
    random unique input field value prompt stdin env vault ask reset shown forgotten broken too also now still what
    todo tbd n/a redacted placeholder bcrypt scrypt skip continue later cancel stop done sure thanks nope yeah yep
    proceed flag option argument falsch leer erforderlich obligatoire obligatorio obligatoria incorrecta requis""")
GENERATED_PASSWORD = r"""(?x)
    (?=.*[a-z]) (?=.*[A-Z]) (?=.*\d) (?!.*(?:[\s/]|\*\*|\$\{)) [^$%]
    .*(?: [!\#^~*]  # a symbol that code seldom has inside a word
        | [(\[{<] [^\W_]*\d[A-Za-z][^\W_]*$ )  # or a bracket that opens no call
"""
SYMBOL_IN_WORD = r"""(?x)
      [\w!][!@\#$%^&*?~]+\w | \d\+\w  # p@ss; but not Ctrl+P
    | \d[!@\#$%^&*?] | [a-z][@\#$%^&]$  # pass1!, pass$
    | ^[!@\#$%^&*].*\d  # $ecret1
"""
MIXED_WORD = r"""(?x) (?=.{8}) (?=.*[a-z]) (?=.*[A-Z])
    .*(?: [A-Za-z]\d{3} | \d[a-z] | \d[A-Z].*\d )  # Hunter2024, Hunt3ress; but not Windows11
"""
NUMBERED_WORD = r"""(?x) (?=.{6}) (?=.*\d)
    (?: [^\W_]+$  # hunter2
      | .*[a-z][0134][a-z]{2}  # c0ffee-beans
      | (?=.*[a-z]) (?=.*[A-Z]) .*\d\d )  # Blue-Kettle-42
"""
NOT_A_VALUE = r"""(?x)
      [<{\[(] | [$%]\W | \$[A-Z_][A-Z0-9_]*(?![a-z]) | \$[A-Za-z_:]+$ | %\w+%?$ | [*&@:!\#-]{1,2}[A-Za-z_.-]+$
    | .*(?: \.\.\. | … | \*\*\* | (?i:xxxx) | \$\{ | \{\{ | :// | \[redacted )  # a placeholder, or an address
    | (?: ~ | \.{1,2} )?/[A-Za-z.]?[a-z_.-]*(?:/|$) | [A-Z]:\\ | [\w.-]+(?:/[a-z_.-]+)+/?$  # a path
    | [\w./@+-]+\.[a-z]{1,7}(?::\d+)*$  # a file, a host or an e-mail address
    | [A-Za-z_]\w*(?: (?:\??\.|::|->)[A-Za-z_]+ )+!?$  # an attribute
    | [&*]?[A-Za-z_][\w.:!?]*(?: [(\[{] | <[A-Za-z] )  # a call, an index or a generic type
    | (?i: argon|sha|md|base|utf|oauth|auth|pbkdf|aes|rsa|[her]s|ed|x|u?int|[uif]|float|ipv|ntlmv|v )-?\d+[a-z]{0,2}$
    | \d{1,4}(?:-[a-z]+|[a-z]{1,5})$  # a quantity
"""
ALPHANUMERIC = bytes(byte if bytes([byte]).isalnum() else ord(" ") for byte in range(256))  # all else to spaces


def split_identifier(identifier: str) -> list[str]:
    """The words and numbers of `DB_PASSWORD2` or `apiKey`, in lower case."""
    return [part.lower() for part in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", identifier)]


def list_alphanumeric_runs(text: str, least: int) -> list[bytes]:
    return [run for run in text.encode("ascii", "replace").translate(ALPHANUMERIC).split() if len(run) >= least]


def is_opaque(value: str) -> bool:
    """Whether much of a value is in parts that cannot be spoken. Two long words do not come by chance."""
    parts = split_identifier(value)
    spoken = [len(part) for part in parts if re.match(r"(?=.*[aeiouy])(?!.*[^aeiouy]{5})[a-z]{3,20}$", part)]
    has_long_run = not all(run.isdigit() for run in list_alphanumeric_runs(value, 8))
    return has_long_run and sum(length >= 6 for length in spoken) < 2 and sum(spoken) < 0.6 * sum(map(len, parts))


def is_numbered_name(value: str) -> bool:
    """Whether a value is several words with one digit among them, like `LoginFormV2`."""
    words = [part for part in split_identifier(value) if part.isalpha()]
    return sum(map(str.isdigit, value)) == 1 and len(words) > 2 and min(map(len, words[:-1])) > 2


@lru_cache(2_000)
def judge_value(value: str) -> int:
    if "***" not in value and "**" in (value[:2], value[-2:]):  # Markdown's emphasis is no part of it
        value = value.strip("*").rstrip(".,:")
    if len(value) < 3 or value.lower() in NOT_PASSWORDS or not any(map(str.isalnum, value)):
        return CODE
    if value.isalpha() and len(value) < OPAQUE_FROM and "xxxx" not in value.lower():  # as most are
        return WORD
    if re.match(GENERATED_PASSWORD, value):
        return OPAQUE if len(value) >= OPAQUE_FROM else MIXED
    if re.match(NOT_A_VALUE, value) or re.match(r"&(?:mut\b|\[|'[a-z])", value):  # or a reference's type
        return CODE
    if " " in value:
        return WORD
    if len(value) >= OPAQUE_FROM and is_opaque(value):
        return OPAQUE
    if re.search(SYMBOL_IN_WORD, value):
        return MIXED
    if value.isdigit() or is_numbered_name(value):
        return WORD
    if re.match(MIXED_WORD, value):
        return MIXED
    return NUMBERED if re.match(NUMBERED_WORD, value) else WORD


def is_labelled_public(text: str, start: int) -> bool:
    """Whether the word before `start` says that a hash or an id follows."""
    before = split_identifier(text[max(0, start - 30) : start].rpartition("\n")[2])
    words = [word for word in before if word.isalpha() and word not in ("is", "key")]
    return bool(words) and words[-1] in PUBLIC_LABELS


# ---- A random run ----------------------------------------------------------------------------------------------------

WHOLE_RUN = r"(?a)(?:(?<=\\n)|(?<![\w+/\\%-]))[A-Za-z0-9][\w+/-]{23,200}={0,2}(?![\w+/-]|\.[a-z]{1,5}\b)"


def has_mixed_run(text: str) -> bool:
    """Whether a text has a long run of digits and letters of both cases. Hashes and UUIDs have one case."""
    runs = list_alphanumeric_runs(text, OPAQUE_FROM)
    return any(not (run.isalpha() or run.islower() or run.isupper() or run.isdigit()) for run in runs)


def find_random_secrets(text: str) -> Iterator[Secret]:
    for match in re.finditer(WHOLE_RUN, text) if has_mixed_run(text) else ():
        value, start = match[0], match.start()
        is_id = value.partition("_")[0] in PUBLIC_LABELS or re.match(r"sha\d+-|0x|AAAA|.*(?i:abcdefghij)", value)
        is_in_address = "/" in value and text[start - 1 : start] in (".", ":")
        if is_id or is_in_address or is_labelled_public(text, start) or not has_mixed_run(value):
            continue
        if len(re.findall(r"[a-z][A-Z]|[A-Za-z]\d", value)) >= len(value) / 8 and judge_value(value) == OPAQUE:
            yield start, match.end(), False


# ---- A value beside a name -------------------------------------------------------------------------------------------
# The surer the name, and the closer its tie to a value, the less the value has to look like a secret. A name's needs
# are the least look of a value that is literal (NAME=value, name: "value"), stated (the name is value), or only near.

PASSWORD_NEEDS = WORD, WORD, MIXED
CREDENTIAL_NEEDS = WORD, NUMBERED, OPAQUE  # API_KEY, JWT_SECRET
KEY_NEEDS = MIXED, MIXED, OPAQUE  # it may be a table's
PASSWORD_WORDS = (
    *"password passwd passphrase passcode passwort kennwort wachtwoord contraseña senha hasło lösenord şifre".split(),
    *"pasword passowrd passwrd pw psk mdp пароль パスワード 密码 密碼 口令 비밀번호".split(),
    *("mot de passe", "mật khẩu", "seed phrase", "recovery phrase", "identified by"),
)
TOKEN_WORDS = "secret token bearer jeton токен トークン 令牌 토큰 密钥 clave".split()
SECRET_WORDS = {
    **dict.fromkeys(PASSWORD_WORDS, PASSWORD_NEEDS),
    **dict.fromkeys(("pass", "pwd"), (WORD, NUMBERED, MIXED)),
    **dict.fromkeys(TOKEN_WORDS, (NUMBERED, NUMBERED, OPAQUE)),
    **dict.fromkeys("key salt chave clé schlüssel ключ キー 키".split(), KEY_NEEDS),
    **dict.fromkeys(("credential", "creds", "auth", "login", "log in", "sign in", "sudo", "account"), (MIXED,) * 3),
}
# Before "key", "token" or "secret", these say that it opens something.
CREDENTIAL_KINDS = tuple(
    "api access auth secret private signing encryption master license refresh bot admin client jwt".split()
)
STAGES = word_set("prod production staging stage dev test local live old new base value")  # as in DB_PASSWORD_PROD
NAME_CHARACTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-"
# What follows a name: a mark that ties it to a value, if there is one, and the value.
TIE = r"""(?x)
    (?P<mark>
        ["'`\]*]{0,3} (?: :\ ?[&A-Za-z][\w.\[\]' ]{1,20}? | \ +string )?  # the name's closing quote, and a type
        [ \t]{0,40} (?: := | => | =(?!=) )
      | ["']? ,? \s{1,40} ["']?value["']?\ ?[:=]  # Kubernetes: a name, then its value
      | (?: ["'], | \( ) (?=\ ?["'])  # get('NAME', 'value')
      | (?:["']?[\])])? \s{1,40} (?:\|\||\?\?|\?:|or) (?=\ ?["'])  # NAME || 'value'
      | >(?=[^<>\s]{1,200}</)  # XML
      | \*{0,2} \ {0,40}\| (?=\ {0,40}[^\s|]{1,200}\ {0,40}\|)  # a table's row
      | (?: \ (?:for|to|of|on|del?|d[aou]|für) (?:\ [^\s:=,]{1,30}){1,4}?  # "for the VPN"
          | \ \([\w ]{1,30}\) )?  # "(staging)"
        (?: ["'`*]{0,3}\ ?[:：](?!:)\*{0,2} (?:\ ?\r?\n){0,2}
          | \ (?:is|was|to|ist|lautet|es|est|é|è|->|[=—–→-]) (?:\ now)? :? [ ] )
      | \ ?[は是为는은]
    )?
    [ \t]{0,40}
    (?: [bru]?(?P<quote>["'`]) (?P<quoted>(?:(?!(?P=quote)).){1,500}) (?P=quote)
      | ["'`“「]? (?P<bare>[^\s"'`”CJK]{1,200}) )
"""
CLAUSE_END = r"""(?x)
    ["'`.,:;!)]* [ \t]* (?: $ | [\r\n|\#(—。] | (?<=[.,:;!)]\ ) | \w+[:=] | (?:and|but|for|if|so|on|by|btw|though)\b )
"""
ROW_END = r" *\|[ \t\r]*(?:\Z|\n(?![ \t|:]*-))"  # in a table, but not of its headings
LOOSE_WORD = r"""(?<![^\s"'`“「=:,|CJK])[!#-&(-+\--9;<>-_a-{}~]{6,200}={0,2}"""
DESCRIBING_WORD = r"[a-z-]{3,}(?:ed|ing|ly|[ai]ble|ive|less|only)$|[a-z]+_[a-z_]+$|\d{1,3}$"
COMMIT_HASH = "[0-9a-f]{7,12}|[0-9a-f]{40}"
REFERENCE = "(?i)" + COMMIT_HASH + r"|[0-9a-f]{8}-[0-9a-f-]{27}|(?:\*\*)?#\d{1,5}(?:[.,:]?\*\*)?"
FAR_TIE = r" (?:for|to|of|on|in|at|that|which|I|i|you|we|they)(?: [^\s.,;:=]{1,30}){1,12}? (?:is|was) (?=\S)"
LATER_WORDS = r"(?: [^\W_][\w#@$%&*!?]{1,20}){1,23}?(?=[.;]?[ \t\r]*$|,|[.;][ A-Z]| (?:and|but|for|if|so|on)\b)"
# After one of these, the words are an instruction or a command, and no password.
PHRASE_STOPS = word_set("""use see just only always never keep psql mysql make npm npx pnpm yarn uv python python3
    pytest node go cargo docker git ssh bash sh""")
NAME_REACH = 60  # characters after a name, and half as many before it, in which a value is near it


def compile_for(text: str, pattern: str) -> re.Pattern[str]:
    """A pattern whose classes name the CJK letters. Those are slow to compile, so only a text with some gets them."""
    has_cjk = not text.isascii() and re.search(r"[^\0-\u2fff]", text[:MEGABYTE]) is not None
    return re.compile(pattern.replace("CJK", r"\u3000-\ud7ff\uff00-\uffef" if has_cjk else ""))


def is_credential(head: str, word: str) -> bool:
    """Whether what comes before a vague word makes it sure, as in "api key", `JWT_SECRET` and `DB_PASS`."""
    if word in ("key", "token", "secret") and head.lower().rstrip("_- ").endswith(CREDENTIAL_KINDS):
        return True
    return word in ("secret", "pass", "pwd") and head.endswith("_") and head.isupper()


def is_inside_word(head: str, spelling: str, tail: str) -> bool:
    """Whether a secret's word is only part of another, as in "keyboard" and "bypass", but not `apikey`."""
    if not spelling.isascii():
        return False
    if tail[:1].isalpha() and tail[0].isupper() == spelling[-1].isupper():
        return True
    is_glued = head[-1:].isalpha() and (spelling[0].islower() or head[-1].isupper())
    return is_glued and len(spelling) <= 4 and not head.lower().endswith((*CREDENTIAL_KINDS, "db", "ssh", "store"))


def trim_value(value: str) -> str:
    """A bare value without the punctuation, closing tag or next parameter that follows it."""
    value = re.split(r"</|\\n|[&;,][\w ]+=", value)[0]
    return value if value.endswith(("-...", "_...")) else value.rstrip(".,;:)]}>\\")


class NamedSecrets:
    """The names of secrets in a text, such as `DB_PASSWORD`, and the values beside them."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.lower = text.replace("İ", "i").lower()  # with every character where it was: "İ" would become two

    @cached_property
    def tie_pattern(self) -> re.Pattern[str]:
        return compile_for(self.text, TIE)

    @cached_property
    def word_pattern(self) -> re.Pattern[str]:
        return compile_for(self.text, LOOSE_WORD)

    def list_names(self) -> list[Name]:
        words = filter(self.lower.__contains__, SECRET_WORDS)
        names = (self.read_name(start, word) for word in words for start in find_occurrences(self.lower, word))
        return sorted(set(filter(None, names)))

    def read_name(self, start: int, word: str) -> Name | None:
        text, end = self.text, start + len(word)
        before = text[max(0, start - 30) : start]
        head = before.removeprefix(before.rstrip(NAME_CHARACTERS))
        may_be_plural = head.endswith("_") and (word in PASSWORD_WORDS or is_credential(head, word))
        if (word == "credential" or may_be_plural) and text.startswith(("s", "S"), end):  # as in API_KEYS
            end += 1
        tail = text[end : end + 30].removesuffix(text[end : end + 30].lstrip(NAME_CHARACTERS))
        if is_inside_word(head, text[start:end], tail):
            return None
        lead = head or before  # with no head the word before counts, as in "api key"
        rest = {part for part in split_identifier(tail) if part.isalpha()} - STAGES
        if rest & PUBLIC_LABELS or lead.lower().rstrip("_- ").endswith(("public", "publishable", "idempotency")):
            return None
        needs = SECRET_WORDS[word]
        if rest:  # PASSWORD_HASHER is about a password
            needs = KEY_NEEDS
        elif is_credential(lead, word):
            needs = PASSWORD_NEEDS if word in ("pass", "pwd") else CREDENTIAL_NEEDS
        return start - len(head), end + len(tail), needs

    def find(self) -> Iterator[Secret]:
        covered = 0
        for start, end, needs in self.list_names():
            if end <= covered:
                continue
            secret = self.find_tied(self.text[start:end], end, needs) or self.find_far(end, needs)
            covered = secret[1] if secret else end
            yield from [secret] if secret else self.find_near(start, end, needs[2])
        if covered and "|" in self.text:
            yield from self.find_in_columns()

    def find_tied(self, name: str, end: int, needs: Sequence[int]) -> Secret | None:
        """The value that is given to a name, if it is a secret."""
        tie = self.tie_pattern.match(self.text, end)
        if not tie or (not tie["mark"] and self.text[end] not in " \t"):
            return None
        if tie["quoted"]:
            return self.find_quoted(tie, name, needs)
        mark, value, start = tie["mark"] or "", trim_value(tie["bare"]), tie.start("bare")
        is_in_address = self.text.endswith(("?" + name, "&" + name), 0, end)
        is_literal = mark == ">" or (mark == "=" and (name.isupper() or name.startswith("-") or is_in_address))
        look = judge_literal(value, needs) if is_literal else judge_value(value)
        value_end = start + len(value)
        may_go_on = needs == PASSWORD_NEEDS and (look or value.isalpha())
        if may_go_on and (phrase_end := self.find_phrase_end(tie, name, value)):
            return start, phrase_end, not is_literal
        if look < needs[0 if is_literal else 1]:
            return None
        if look == WORD and (is_stand_in(name, value) or not (is_literal or self.is_given(tie, name, value))):
            return None
        if len(value) == 200 and (rest := re.compile(r"""[^\s"'`]+""").match(self.text, value_end)):
            value_end = rest.end()  # only its start was judged
        return start, value_end, not is_literal and look < OPAQUE and value.isidentifier()

    def find_quoted(self, tie: re.Match[str], name: str, needs: Sequence[int]) -> Secret | None:
        mark, value = tie["mark"] or "", tie["quoted"]
        look = judge_literal(value, needs)
        is_sentence = not FUNCTION_WORDS.isdisjoint(value.lower().split())
        is_mention = is_sentence or mark.endswith((",", "(")) or (not mark and tie["quote"] == "`")
        is_sure = name.isupper() or name.startswith("set")
        is_about_it = look == WORD and (is_stand_in(name, value) or (is_mention and not is_sure))
        if is_about_it or look < needs[0 if mark else 1]:
            return None
        return tie.start("quoted"), tie.end("quoted"), False

    def find_phrase_end(self, tie: re.Match[str], name: str, first: str) -> int:
        """Where a password of several words ends, as in "password: maple tiger violin"; 0 if the words are prose."""
        later = re.compile(LATER_WORDS, re.MULTILINE).match(self.text, tie.start("bare") + len(first))
        if not later or name.startswith("-") or not re.search(r"(?:[:=]|\bis|\bnow)\W*$", tie["mark"] or ""):
            return 0
        if first.isascii() and not later[0].isascii():
            return 0
        words = [first.lower(), *later[0].lower().split()]
        if not FUNCTION_WORDS.isdisjoint(words):
            return 0
        if name.lower().endswith("phrase") and len(words) > 2:
            return later.end()
        about_it = [word for word in words if word in NOT_PASSWORDS or re.match(DESCRIBING_WORD, word)]
        is_passive = tie["mark"].endswith("is ") and re.fullmatch(r"[a-z]{3,}ed|written|kept", first)
        is_prose = 2 * len(about_it) >= len(words) or is_passive or not PHRASE_STOPS.isdisjoint(words[:2])
        is_plain_pair = len(words) < 3 and max(judge_value(first), judge_value(words[1])) <= WORD and not name.isupper()
        return 0 if is_prose or is_plain_pair or re.compile(CLAUSE_END).match(self.text, later.start()) else later.end()

    def is_given(self, tie: re.Match[str], name: str, value: str) -> bool:
        """Whether a bare word after a name is its value, and not the sentence going on."""
        mark = tie["mark"] or ""
        if mark == "=" or (not mark and name.startswith("--")):
            return True
        before = self.text[max(0, tie.start() - NAME_REACH) : tie.start()]
        if not mark and not re.search(r"(?i)\buser(?:name)?:? \S+(?:,|,? and| with) \w+$", before):
            return False
        ending = ROW_END if mark.endswith("|") else CLAUSE_END
        ends_clause = re.compile(ending).match(self.text, tie.start("bare") + len(value))
        return bool(ends_clause) and not re.match(DESCRIBING_WORD, value) and not mark.endswith((" to ", "- "))

    def find_far(self, end: int, needs: Sequence[int]) -> Secret | None:
        """The value in "the password that I set up for the admin user is VALUE". So far off, a plain word is none."""
        tie = re.compile(FAR_TIE).match(self.text, end)
        return tie and next(self.find_loose(tie.end(), tie.end() + 2, max(needs[1], NUMBERED)), None)

    def find_near(self, start: int, end: int, least: int) -> Iterator[Secret]:
        """Secrets in the sentence around a name, as in "log in as bob with Hunter2024!". Hashes and UUIDs stay."""
        stop = r"\n|[.?;] |\[redacted\]"
        before = re.split(stop, self.text[max(0, start - NAME_REACH // 2) : start])[-1]
        after = re.split(stop, self.text[end : end + NAME_REACH])[0]
        for secret in self.find_loose(start - len(before), end + len(after), least):
            if not secret[0] <= start < secret[1] and not re.fullmatch(REFERENCE, self.text[secret[0] : secret[1]]):
                yield secret

    def find_loose(self, start: int, end: int, least: int) -> Iterator[Secret]:
        """The words that start between two places and look at least so much like a secret."""
        words = self.word_pattern.finditer(self.text, start, end + 200)
        for match in takewhile(lambda match: match.start() < end, words):
            value = trim_value(match[0])
            if judge_value(value) >= least and not is_labelled_public(self.text, match.start()):
                yield match.start(), match.start() + len(value), True

    def find_in_columns(self) -> Iterator[Secret]:
        """The cells of a Markdown table under a heading that names a secret."""
        headings: list[list[Name]] = []
        above = ""
        for row in re.finditer(r"[ \t]*\|?(.*)\n?", self.text):
            if "|" not in row[0]:
                headings = []
            elif "-" in row[0] and not row[0].strip("-|: \t\r\n"):
                cells = above.split("|")[row[0].lstrip().startswith("|") :]  # other words may lead up to the table
                headings = [NamedSecrets(cell).list_names() for cell in cells]
            for names, cell in zip(headings, re.compile(r"([^|]*)\|?").finditer(self.text, *row.span(1))):
                value = cell[1].strip(" \t\r`*")
                is_prose = not FUNCTION_WORDS.isdisjoint(value.lower().split())
                if not is_prose and any(judge_value(value) >= needs[1] for _, _, needs in names[-1:]):
                    start = self.text.index(value, cell.start())
                    yield start, start + len(value), False
            above = row[0]


def judge_literal(value: str, needs: Sequence[int]) -> int:
    """The look of a value that cannot be code. Under a sure name, `Hunter2024.xyz` is no file or attribute either."""
    if needs[0] == WORD and re.fullmatch(r"\w+\.\w+", value) and judge_value(value.partition(".")[0]) >= MIXED:
        return MIXED
    return judge_value(value)


def is_stand_in(name: str, value: str) -> bool:
    """Whether a word names a secret instead of being one: `new_password`, `your-key-here`, `DB_PASS`.

    After a name in capitals, a word about secrets is the real value, as in POSTGRES_PASSWORD=password.
    """
    parts = split_identifier(value)
    if len(parts) == 1:
        return value.lower() in name.lower() and not name.isupper()
    is_about_secrets = any(part in SECRET_WORDS for part in parts) and not name.isupper()
    return is_about_secrets or "your" in parts or (value.isupper() and "_" in value)


# ---- Hiding them -----------------------------------------------------------------------------------------------------


def find_user_secrets(text: str) -> Iterator[Secret]:
    return ((*match.span(), False) for pattern in USER_PATTERNS for match in pattern.finditer(text) if match[0])


def find_secrets(text: str) -> Iterator[Secret]:
    """Every secret in a text, in no order. They may overlap."""
    named = NamedSecrets(text)
    formed = find_formed_secrets(text, named.lower)
    return chain(find_user_secrets(text), formed, find_random_secrets(text), named.find())


def hide(text: str, secrets: Iterable[Secret]) -> str:
    """`text` with one marker for each run of overlapping secrets. A marker that is already there stays whole."""
    spans = [(start, end) for start, end, _ in secrets]
    if not spans:
        return text
    spans += [(start, start + len(REDACTED)) for start in find_occurrences(text, REDACTED)]
    parts, done = [], 0
    for start, end in sorted(spans):
        if start >= done:
            parts += [text[done:start], REDACTED]
        done = max(done, end)
    return "".join(parts) + text[done:]


def redact(text: str) -> str:
    text = make_printable(text)
    for _ in range(4):  # hiding one secret can uncover its neighbour
        redacted = hide(text, find_secrets(text))
        if redacted == text:
            break
        text = redacted
    return text


def redact_name(name: str) -> str:
    """For a path or a branch only the user's own patterns apply, since many such a name looks like a secret."""
    return hide(name, find_user_secrets(name))


def make_quotable(text: str) -> str:
    return make_inert(redact(text))


def asks_for_secret(sentence: str, start: int, end: int) -> bool:
    """Whether a sentence asks for the secret that it names, and not how to hash it or where to keep it."""
    next_word = re.match(r" ([a-z]+)", sentence[end:])
    is_english = sentence[start:end].lower().endswith(("password", "phrase", "key", "token", "secret"))
    if is_english and next_word and next_word[1] not in FUNCTION_WORDS:  # "which password library"
        return False
    about_it = r"(?i)\W*(?:should|shall|how|where|why|(?:do|would) you (?:want|like|prefer)|want)\b"
    request = r"(?i)[?？:]\W*$|\b(?:paste|provide|send|enter|give|share|need|tell|type|know)\b|ください|请"
    return bool(re.search(request, sentence)) and not re.match(about_it, sentence)


def redact_answer(question: str, answer: str) -> str:
    """`answer`, redacted, and without the password or token that the end of `question` may have asked for."""
    answer, asked, mentioned = redact(answer), [], []
    last_lines = strip_lines(question[-1_500:].split("\n"))[-4:]
    for sentence in split_sentences("\n".join(last_lines))[-4:]:
        for start, end, needs in NamedSecrets(sentence).list_names():
            is_noun = re.search(r"(?i)\b(?:the|your|which|admin|root|db|user\w* ?(?:and|/)) ?$", sentence[:start])
            if sentence[start:end].lower() == "pass" and not is_noun:  # "All tests pass."
                continue
            if asks_for_secret(sentence, start, end):
                asked.append(needs[1])
            else:
                mentioned.append(needs[2])
    if not asked and not mentioned:
        return answer
    least = min(asked + mentioned)
    secrets = list(NamedSecrets(answer).find_loose(0, 300, max(least, NUMBERED)))
    one_word = r"""(?i)\s*(?:(?:sure|ok|yes|it['’]?s|it is|use|try|just)[,:]? ){0,3}["'`]?(\S+?)["'`.]{0,2}\s*"""
    bare = re.fullmatch(one_word, answer[:300])
    if bare and judge_value(bare[1]) >= least:
        secrets.append((*bare.span(1), True))
    elif not asked:  # in a sentence, and with nothing asked for, a commit's hash is more likely
        secrets = [secret for secret in secrets if not re.fullmatch(COMMIT_HASH, answer[secret[0] : secret[1]])]
    return hide(answer, secrets)


# ==== Transcripts =====================================================================================================
# A session's files are read whole into one list of events, of five kinds. Both clients give the same kinds, and only
# this part knows what a row looks like. No reading is saved: a command that needs only the user's words passes over
# the other lines unparsed.
#
# Words are `Said` only if the user typed them and the model was given them. Texts are as found, not yet redacted. A
# transcript is never written to, and a damaged line costs that line alone.


# ---- Shell lines -----------------------------------------------------------------------------------------------------

SUBSTITUTION = r"\$\((?:[^()]|\([^()]*\)?)*\)?"
# Every closing quote and bracket is optional, so a match never fails and never backtracks.
SHELL_TOKEN = rf"""(?sx)
      \#[^\n]* | \\\r?\n                                          # a comment, or a line that goes on
    | (?P<redirect> [\d&]? (?: >[>&|]? | <<< | <[<&]? ) )
    | (?P<joint> && | \|\| | [;&|\n()] ) &?
    | (?P<word> (?: [^\s"'\\;&|()<>$]+ | {SUBSTITUTION} | \$ | \\[^\r\n] | '[^']*'?
                  | " (?: [^"\\$]+ | {SUBSTITUTION} | \$ | \\. )* "? )+ )
"""
# A backslash before a letter, digit or dot stays, since it is more often part of a Windows path than an escape.
SHELL_QUOTING = r"""(?s)'([^']*)'?|"((?:[^"\\]|\\.)*)"?|\\([^\w.])"""
HEREDOC = r"""(?<!<)<<-?[ \t]*(['"\\]?)([A-Za-z_][\w.-]*)['"]?"""
MAX_SHELL_LINE = 20_000  # characters that are read, outside heredocs
MAX_SHELL_DEPTH = 4  # shells within shells

SHELLS = word_set("sh bash zsh dash ksh fish pwsh powershell")
# What only starts another command, with those of its options that take a value.
WRAPPERS = {
    **dict.fromkeys("if then elif else while until do ! { } time nohup exec command builtin xvfb-run".split(), ""),
    **dict.fromkeys(("poetry run", "pipenv run", "pdm run", "hatch run", "bundle exec", "coverage run"), ""),
    **dict.fromkeys(("npx", "bunx", "npm exec", "pnpm exec", "pnpm dlx", "yarn exec", "yarn dlx"), "-p --package"),
    **dict.fromkeys(("uv run", "uvx"), "-p --python --with --from --extra --group --project --directory --package"),
    **dict.fromkeys(("mise exec", "mise x", "dotenv"), "-e -C"),
    **dict.fromkeys(("python", "py"), "-W -X"),
    **dict.fromkeys(SHELLS, "-o -eo -euo"),
    "sudo": "-u -g",
    "env": "-u -C",
    "nice": "-n",
    "timeout": "-k -s",
    "xargs": "-I -n -P -L -d",
}
# What starts a command on the machine that its first operand names, with those of its options that take a value.
REMOTE_WRAPPERS = {
    "ssh": "-i -p -o -l -F -J -L -R",
    "docker exec": "-e -u -w --env --user --workdir",
    "docker compose exec": "-e -u -w --env --user --workdir",
    "docker-compose exec": "-e -u -w --env --user --workdir",
    "kubectl exec": "-n -c --namespace",
}
WRAPPER_STARTS = frozenset(name.partition(" ")[0] for name in (*WRAPPERS, *REMOTE_WRAPPERS))

READING_PROGRAMS = word_set("""ls cat head tail grep egrep rg ag find fd tree wc pwd cd echo printf which type
    file stat du df diff cmp sort uniq cut tr awk sed jq nl less basename dirname realpath readlink date ps lsof
    test [ [[ true sleep for done fi xxd od column printenv whoami uname""")
READING_GIT_COMMANDS = word_set("""status log diff show blame grep ls-files ls-tree ls-remote rev-parse rev-list
    cat-file describe shortlog merge-base reflog check-ignore for-each-ref show-ref""")
# Subcommands of git that only list when they stand alone or before one of `LISTING_WORDS`.
GIT_LISTERS = word_set("branch tag remote worktree config")
LISTING_WORDS = word_set("list show view diff status checks -a -r -v -vv -l --list --show-current --contains --get")
WRITING_OPTIONS = {
    "sed": ("-i", "-Ei", "-ri", "-ni", "--in-place"),
    "find": ("-delete", "-exec", "-ok"),
    "fd": ("-x", "-X", "--exec"),
    "sort": ("-o",),
}


class ShellCommand:
    """One simple command of a shell line."""

    def __init__(self, written: list[str], redirects: list[tuple[str, str]], joint: str) -> None:
        self.written = written  # its words, with their quotes
        self.joint = joint  # what follows it, such as `&&`
        self.folder = ""  # where the line had gone with `cd`
        words, start = [unquote(word) for word in written], 0
        while start < len(words) and (after := skip_wrapper(words, start)) > start:
            start = after
        self.prefix = words[: start + 1]  # the assignments and wrappers, and the program as it was spelt
        self.program = name_of_program("".join(words[start : start + 1]))
        self.arguments = words[start + 1 :]
        self.stdin = "".join(target for sign, target in redirects if "<<" in sign)
        targets = (target for sign, target in redirects if ">" in sign and not sign.endswith("&"))
        self.writes = [target for target in targets if not target.startswith("/dev/") and target.lower() != "nul"]

    @property
    def git_words(self) -> list[str]:
        """A git command's words from its subcommand on; none for any other program."""
        start = skip_options(self.arguments, 0, "-C -c --git-dir --work-tree")
        return self.arguments[start:] if self.program == "git" else []

    @property
    def place(self) -> str:
        """Where it runs, if its line says."""
        options = self.arguments[: -len(self.git_words)]
        return next((value for option, value in zip(options, options[1:]) if option == "-C"), self.folder)

    @property
    def is_remote(self) -> bool:
        return any(name.startswith(("ssh", "docker", "kubectl")) for name in self.prefix)

    @property
    def only_reads(self) -> bool:
        if self.writes:
            return False
        if self.program == "gh":
            return not LISTING_WORDS.isdisjoint(self.arguments[:2])
        if self.program != "git":
            writing = WRITING_OPTIONS.get(self.program, ())
            return self.program in READING_PROGRAMS and not any(word.startswith(writing) for word in self.arguments)
        subcommand, first, *_ = *self.git_words, "", ""
        if subcommand == "stash":
            return first in ("list", "show")
        if not {"-d", "-D", "--delete", "expire"}.isdisjoint(self.arguments) or (subcommand, first) == ("tag", "-a"):
            return False
        return subcommand in READING_GIT_COMMANDS or (subcommand in GIT_LISTERS and first in ("", *LISTING_WORDS))

    def find_script(self) -> str:
        """The line that it hands to another shell, as `bash -c`, `ssh` and `bash <<EOF` do."""
        if {"ssh", *SHELLS}.isdisjoint(map(name_of_program, self.prefix)):
            return ""
        if re.search(r"[\s;]", self.prefix[-1]):  # in `bash -c 'a b'`, the script stands where a program would
            return self.prefix[-1]
        return "" if self.program else self.stdin

    def list_substitutions(self) -> Iterator[str]:
        for word in self.written:
            if "$(" in word and not word.startswith("'"):
                yield from (found[2:] for found in re.findall(rf"(?<!\\){SUBSTITUTION}", word))
            elif "`" in word and not word.startswith("'"):
                yield from re.findall(r"(?<!\\)`([^`]+)`", word)


def cut_heredocs(line: str) -> tuple[str, dict[str, str]]:
    """The line with a key in place of each heredoc, and the bodies by key."""
    if "<<" not in line:
        return line, {}
    rows = line.split("\n")
    marks, unread = set(map(str.strip, rows)), iter(rows)
    bodies: dict[str, str] = {}

    def cut(opening: re.Match[str]) -> str:
        quote, mark = opening.groups()
        if not quote and mark not in marks:  # a shift, or prose
            return opening[0]
        key = f"heredoc{len(bodies)}"
        bodies[key] = "\n".join(takewhile(lambda row: row.strip() != mark, unread))  # so the loop below skips them
        return f"<<{key}"

    return "\n".join([re.sub(HEREDOC, cut, row) for row in unread]), bodies


def unquote(word: str) -> str:
    if "'" not in word and '"' not in word and "\\" not in word:
        return word
    return re.sub(SHELL_QUOTING, lambda part: part[1] or part[3] or (part[2] or "").replace('\\"', '"'), word)


def name_of_program(word: str) -> str:
    name = word.replace("\\", "/").rpartition("/")[2]
    if name.lower().endswith((".exe", ".cmd", ".bat")):
        name = name.lower().rpartition(".")[0]
    return "python" if name.rstrip("0123456789.") == "python" else name


def skip_options(words: Sequence[str], start: int, valued: str) -> int:
    """The place of the first word from `start` that is no option, no span of time and no value of one of `valued`."""
    while start < len(words) and re.match(r"-|\d+(?:\.\d+)?[smh]?$", words[start]):
        start += 2 if words[start] in valued.split() else 1
    return start


def skip_wrapper(words: Sequence[str], start: int) -> int:
    """The place after the assignment or wrapper at `start`, or `start` if there is none."""
    if "=" in words[start] and re.match(r"\w+=", words[start]):
        return start + 1
    program = name_of_program(words[start])
    if program not in WRAPPER_STARTS or (program, *words[start + 1 : start + 2]) == ("command", "-v"):
        return start
    for end in range(start + 1, start + 4):
        name = " ".join([program, *words[start + 1 : end]])
        if name in REMOTE_WRAPPERS:
            return skip_options(words, skip_options(words, end, REMOTE_WRAPPERS[name]) + 1, "")
        if name in WRAPPERS:
            after = skip_options(words, end, WRAPPERS[name])
            # `python -m pytest` and `python x.py` run pytest and x.py. After `-c` or `-`, Python is the program.
            runs_code = program == "python" and (after >= len(words) or words[after - 1] in ("-c", "-"))
            return start if runs_code else after
    return start


def split_shell(line: str, folder: str = "") -> Iterator[ShellCommand]:
    """What stands between a line's joints, each with the folder that the line had gone to. Some may have no words."""
    line, bodies = cut_heredocs(line)
    words: list[str] = []
    redirects: list[tuple[str, str]] = []
    sign, outer_folders = "", []
    for redirect, joint, word in (*re.findall(SHELL_TOKEN, line[:MAX_SHELL_LINE]), ("", "\n", "")):
        if word and sign:
            redirects.append((sign, bodies.get(word, unquote(word))))
        elif word:
            words.append(word)
        elif joint:
            command, words, redirects = ShellCommand(words, redirects, joint), [], []
            command.folder = folder
            yield command
            if command.program in ("cd", "pushd", "popd"):  # going back counts as going to where the line began
                target = "".join(command.arguments[-1:]).replace("\\", "/") or "~"
                goes_back = command.program == "popd" or target == "-"
                folder = "" if goes_back else posixpath.normpath(make_absolute(target, folder))
            if joint == "(":
                outer_folders.append(folder)
            elif joint == ")" and outer_folders:
                folder = outer_folders.pop()
        sign = redirect


def parse_shell(line: str, folder: str = "", depth: int = 0) -> list[ShellCommand]:
    """The commands that a shell line runs, in order, with those in substitutions and in other shells."""
    commands: list[ShellCommand] = []
    for command in split_shell(line, folder) if depth < MAX_SHELL_DEPTH else ():
        count = len(commands)
        for substitution in command.list_substitutions():
            commands += parse_shell(substitution, command.folder, depth + 1)
        if script := command.find_script():
            for inner in parse_shell(script, command.folder, depth + 1):
                inner.prefix[:0] = command.prefix[:-1]
                inner.writes += command.writes
                commands.append(inner)
        elif command.program or command.writes:
            commands.append(command)
        is_bare_assignment = command.written and len(commands) == count  # as in `rc=$?`
        if command.joint in ("&&", "||", "|", "&") and commands and not is_bare_assignment:
            commands[-1].joint = command.joint
    return commands


# ---- Events ----------------------------------------------------------------------------------------------------------

# How words of the user's arrived. The first three begin a turn.
PROMPT, COMMAND, HANDOVER = "prompt", "command", "handover"
MID_TURN, TO_COMPACT, ANSWER, REFUSAL = "mid-turn", "compact", "answer", "refusal"
MODEL, SUBAGENT, USER = "model", "subagent", "user"  # who made a call
OPEN, DONE, FAILED, NOT_RUN = "open", "done", "failed", "not run"  # how it stands
SCHEDULED_PROMPT, MAIN_AGENT, THREAD_GOAL = "a scheduled prompt", "the main agent", "a goal that you set"
SHELL_TOOLS = word_set("Bash PowerShell")
EDIT_TOOLS = word_set("Edit Write MultiEdit NotebookEdit")
PLAN_TOOLS = word_set("ExitPlanMode exit_plan_mode")


class Event:
    at = 0  # its place in the session; while a file is being read, the number of its row
    turn = 0
    time = ""  # as the client wrote it
    is_gone = False  # a later row replaced it or took it back


class Said(Event):
    """Words that the user typed and the model was given; or, as a `HANDOVER`, the plan that they approved."""

    attached: Sequence[str] = ()  # a few words for each thing that came with them, such as "image"
    via = ""  # the chat channel or the like that they came through
    question = ""  # the one that they answer
    refused: Call | None = None
    came_early = False  # they were typed before the reply that they follow
    restarts = False  # the prompt follows from nothing, so all before it may have been taken back

    def __init__(self, text: str, how: str, row: str = "") -> None:
        self.text = text
        self.how = how
        self.row = row  # an id that stays the same in a fork and after a rewind


class Woken(Event):
    """Something other than the user set the model going."""

    def __init__(self, source: str, text: str = "") -> None:
        self.source = source
        self.text = text


class Replied(Event):
    def __init__(self, text: str, ends_turn: bool) -> None:
        self.text = text
        self.ends_turn = ends_turn  # False where the row does not say so


class Call(Event):
    """A call of a tool, under Claude Code's name for it, with its result once that is on file."""

    folder = ""  # where the session was afterwards
    status: int | None = None  # a command's exit status, if a row gives it
    output = ""

    def __init__(self, tool: str, arguments: Fields, by: str = MODEL, state: str = OPEN) -> None:
        self.tool = tool
        self.arguments = arguments
        self.by = by
        self.state = state
        self.details: Fields = {}  # the client's own record of the result

    def argument(self, *names: str) -> str:
        return first_text(self.arguments, *names)

    @property
    def line(self) -> str:
        return self.argument("command") if self.tool in SHELL_TOOLS else ""

    @cached_property
    def commands(self) -> list[ShellCommand]:
        return parse_shell(self.line)

    @property
    def target(self) -> str:
        return self.argument("command", "file_path", "notebook_path", "url", "description", "title", "name")


class Noted(Event):
    """Something that the client recorded. The kinds, with what `value` and `detail` hold:

    opened                 a session's id, and its client
    folder, branch, title  the new one
    instructions           a file's path and text; none, to say that the list starts anew
    summary                its text, and "encrypted" if that is only what Codex kept beside it
    turn ended             "by the model", if the row proves that
    job ended, link        its id; its address
    report                 a subagent's text, and what it was for
    line lost              why
    compacted, interrupted, spawned, earlier session lost
    """

    def __init__(self, kind: str, value: str = "", detail: str = "") -> None:
        self.kind = kind
        self.value = value
        self.detail = detail


def is_noted(event: Event, *kinds: str) -> bool:
    return isinstance(event, Noted) and event.kind in kinds


def is_own_step(event: Event) -> bool:
    """Whether an event is a reply or a call of the model itself."""
    return isinstance(event, Replied) or (isinstance(event, Call) and event.by == MODEL)


def is_prompt(event: Event) -> bool:
    return isinstance(event, Said) and event.how in (PROMPT, COMMAND, HANDOVER)


def number_events(events: list[Event]) -> list[Event]:
    turn = 0
    for at, event in enumerate(events):
        turn += is_prompt(event)
        event.at, event.turn = at, turn
    return events


def take_back(events: Iterable[Event], rows: Collection[int]) -> None:
    """Mark the events of some rows as gone, but for those that are not of the conversation."""
    for event in events:
        if event.at in rows and not is_noted(event, "line lost", "title", "instructions"):
            event.is_gone = True


# ---- Lines and rows --------------------------------------------------------------------------------------------------

MAX_LINE = 8 * MEGABYTE  # bytes, without images; a longer line is skipped
HEAD_SIZE = 700  # bytes at the start of a row that say what it is
OUTPUT_KEPT = 4_000  # characters of a call's output, except for a search
MAX_LINKED_FILES = 30  # that one session reaches back through
IMAGE_DATA = rb'("(?:data|base64)": ?")[^"\\]+'  # a quote inside a JSON string is escaped, so no text can pose as this
decode_json = json.JSONDecoder().raw_decode


def read_lines(path: Path, start: int = 0, end: float = NEVER) -> Iterator[bytes]:
    """A file's lines between two offsets. A long one loses its images, and one that is still too long is empty."""
    if not os.path.isfile(path):
        raise Problem(f"there is no transcript at {path}" if path.name else "the client named no transcript")
    try:
        with open(path, "rb", buffering=MEGABYTE // 4) as file:
            file.seek(start)
            while start < end and (line := file.readline(MEGABYTE)):
                start += len(line)
                if len(line) == MEGABYTE:
                    line, start = read_rest_of_line(file, line), file.tell()
                yield line
    except OSError as error:
        raise Problem(f"cannot read the transcript {path}: {error.strerror}") from None


def read_rest_of_line(file: BinaryIO, line: bytes) -> bytes:
    part = line
    while not part.endswith(b"\n") and (part := file.readline(MEGABYTE)):
        if len(line) <= MAX_LINE:
            line = re.sub(IMAGE_DATA, rb"\1", line + part)
    return line if len(line) <= MAX_LINE else b""


def parse_rows(line: bytes) -> list[Fields] | None:
    """The rows on a line, where a client now and then writes two; None if the line is damaged."""
    text, rows = line.decode("utf-8", "replace"), []
    while text := text.lstrip("\ufeff \t\r\n"):
        try:
            row, end = decode_json(text)
        except (ValueError, RecursionError):
            return None
        if not isinstance(row, dict):
            return None
        rows.append(row)
        text = text[end:]
    return rows


def find_rows(path: Path, word: str, start: int = 0) -> Iterator[tuple[Fields, range]]:
    """The rows that hold a word as a JSON string, each with its offsets; none if the file cannot be read."""
    needle = json.dumps(word).encode()
    with suppress(OSError), open(path if os.path.isfile(path) else os.devnull, "rb", buffering=1 << 16) as file:
        file.seek(start)
        while line := file.readline(MAX_LINE):
            if needle in line:
                yield from ((row, range(start, start + len(line))) for row in parse_rows(line) or ())
            start += len(line)


def find_first_row(path: Path, word: str) -> Fields:
    return next((row for row, _ in find_rows(path, word)), {})


def read_ending(path: Path, size: int) -> bytes:
    with suppress(OSError), open(path, "rb") as file:
        file.seek(max(0, path.stat().st_size - size))
        return file.read(size)
    return b""


def list_texts(content: object) -> list[str]:
    """The texts in a message's content, which is a string or a list of blocks."""
    if isinstance(content, str):
        return [content]
    return [text for block in list_objects(content) if (text := as_text(block.get("text")))]


def join_texts(content: object) -> str:
    return "\n".join(list_texts(content))


def find_element(text: str, tag: str) -> str:
    return text.partition(f"<{tag}>")[2].partition(f"</{tag}>")[0].strip()


def without_brief(text: str) -> str:
    """What the user added after a brief that they gave as their prompt; any other text as it is."""
    if not text.startswith(BRIEF_MARK):
        return text
    _, last_line, added = text.rpartition(" WORDS`")  # how a brief's last line ends
    return added.strip() if last_line else ""


class Reading:
    """One reading of a session, with the sessions that it came from.

    With `only_words`, it parses just the lines that can hold the user's words, what those follow or answer, and any
    line in lower case that holds one of `terms`.
    """

    def __init__(self, only_words: bool = False, terms: Sequence[bytes] = (), deadline: float = NEVER) -> None:
        self.only_words = only_words
        self.terms = terms
        self.deadline = deadline
        self.output_kept = OUTPUT_KEPT
        self.follows_links = True
        self.is_complete = True
        self.at = 0  # rows so far
        self.places: dict[object, int] = {}  # each row's number by its id, so that no row counts twice
        self.files: set[Path] = set()

    def read(self, path: Path) -> list[Event]:
        return number_events(self.read_with_ancestors(path))

    def read_with_ancestors(self, path: Path, end: float = NEVER) -> list[Event]:
        self.files.add(resolve(path))
        reader = make_reader(self, path)
        earlier = self.read_earlier(*parent) if self.follows_links and (parent := reader.find_parent()) else []
        own = reader.read(end=end)
        if not reader.has_rows and self.is_complete and end == NEVER and path.stat().st_size:
            raise Problem(f"{path} holds no transcript rows (JSON lines in UTF-8)")
        for linked, when in reader.links if self.follows_links else ():
            earlier += self.read_earlier(linked, find_offset_at(linked, when) if linked else 0)
        return [*earlier, Noted("opened", find_session_id(path), reader.client), *own]

    def read_earlier(self, path: Path | None, end: float) -> list[Event]:
        if path and (resolve(path) in self.files or len(self.files) > MAX_LINKED_FILES):
            return []
        with suppress(Problem):
            if path:
                return self.read_with_ancestors(path, end)
        return [Noted("earlier session lost")]


class Reader:
    """Reads one file's rows into events. Each client has a subclass."""

    client = ""

    def __init__(self, reading: Reading, path: Path) -> None:
        self.reading = reading
        self.path = path
        self.events: list[Event] = []
        self.links: list[tuple[Path | None, str]] = []  # each session whose brief or plan this one was given, and when
        self.at = 0
        self.time = ""
        self.location = {"folder": "", "branch": ""}
        self.has_rows = False
        self.has_steps = False  # some row was of the conversation, even if it gave no event by itself

    def read(self, start: int = 0, end: float = NEVER) -> list[Event]:
        reading = self.reading
        for line in read_lines(self.path, start, end):
            if time.monotonic() > reading.deadline:
                reading.is_complete = False
                break
            reading.at += 1
            self.at = reading.at
            if not line:
                self.note(Noted("line lost", "oversize"))
            elif line.endswith(b"\n") and self.passes_over(line):
                self.has_rows = True
            else:
                self.take_line(line)
        self.finish()
        return sorted((event for event in self.events if not event.is_gone), key=lambda event: event.at)

    def take_line(self, line: bytes) -> None:
        rows = self.parse(line)
        if rows is None and line.endswith(b"\n"):  # one with no end is still being written
            self.note(Noted("line lost", "damaged"))
        for row in rows or ():
            self.has_rows, self.time = True, as_text(row.get("timestamp"))
            self.take_row(row)

    def is_searched_for(self, line: bytes) -> bool:
        return bool(self.reading.terms) and any(map(line.lower().__contains__, self.reading.terms))

    def note(self, event: Event) -> None:
        event.at, event.time = self.at, self.time
        self.events.append(event)

    def note_answer(self, question: str, answer: str, row: str) -> None:
        said = Said(answer.strip(), ANSWER, row)
        said.question = question
        self.note(said)

    def note_refusal(self, call: Call, reason: str, row: str) -> None:
        said = Said(reason.strip(), REFUSAL, row)
        said.refused, call.state = call, NOT_RUN
        self.note(said)

    def locate(self, folder: object, branch: object = "") -> None:
        for kind, value in (("folder", folder), ("branch", branch)):
            if value != self.location[kind] and isinstance(value, str) and value:
                self.location[kind] = value
                self.note(Noted(kind, value))

    def follow_brief(self, text: str) -> None:
        """If a text is the brief of another session, link that session to this one."""
        if text.startswith(LINK_OPENING) and self.reading.follows_links:
            self.links.append((find_session_file(text[len(LINK_OPENING) :][:100].partition(",")[0]), self.time))

    def parse(self, line: bytes) -> list[Fields] | None:
        return parse_rows(line)

    def passes_over(self, line: bytes) -> bool:
        """Whether a line's bytes show that it need not be parsed. Most of a transcript is such lines."""
        raise NotImplementedError

    def take_row(self, row: Fields) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        raise NotImplementedError

    def find_parent(self) -> tuple[Path | None, float] | None:
        """The file with the history that this one lacks, and where that history ends. No path if the file is gone."""
        raise NotImplementedError


# ---- Claude Code: typed text -----------------------------------------------------------------------------------------
# Newer clients mark what the user typed. Older ones' own texts are known by their start.

CLIENT_OPENINGS = (
    "<local-command-", "<bash-", "<task-notification", "<agent-notification", "<teammate-message", "<tick>",
    "<cross-session-message", "<ci-monitor", "<original-goal-and-constraints>",
    "[Request interrupted by", "[Image: ", "[SYSTEM NOTIFICATION", '{"task_id"', "Tool loaded.",
    "Caveat: The messages below", "This session is being continued from", "Operation stopped by hook",
    "Stop hook feedback:", "SessionStart hook ", "SessionStart:", "Base directory for this skill:",
    "Unknown slash command:", "Unknown skill:", "Continue from where you left off.", "API Error:",
    "Another Claude session sent a message",
)  # fmt: skip
CLIENT_TAGS = (
    "system-reminder", "ide_opened_file", "ide_selection", "ide_diagnostics", "user-prompt-submit-hook",
    "session-start-hook", "system_instruction", "system-instruction", "task-notification", "ci-monitor-event",
)  # fmt: skip
HANDOVER_OPENING = "Implement the following plan:"
WRAPPER_FROM = 2_000  # characters; a program's prompt that wraps a person's request is longer
REQUEST_TAG = r"(?m)^<(trigger_comment|user_(?:message|request|prompt|query|input))>"
WAKING_OPENINGS = {
    ("<task-notification", "<agent-notification", "<bash-notification", "[SYSTEM"): "a notice of background work",
    ("<teammate-message", "<cross-session-message", "Another Claude session sent a message"): "another agent's message",
    ("Stop hook feedback:",): "a Stop hook",
    ("<tick>", "<ci-monitor"): "the client",
}
REFUSAL_OPENINGS = (
    "The user doesn't want to proceed with this tool use",
    "The user doesn't want to take this action",
    "Permission for this tool use was denied",
)


def without_client_tags(text: str) -> str:
    """`text` less the client's elements, except one in the middle of a line, where the user may be quoting it."""
    for tag in CLIENT_TAGS if "<" in text else ():
        first, *parts = text.split(f"<{tag}>")
        kept = [first]
        for part in parts:
            _, closed, after = part.partition(f"</{tag}>")
            has_text_before = kept[-1].rstrip(" ")[-1:] not in ("", "\n", ">")  # ">" ends another element
            is_quoted = has_text_before and after.partition("\n")[0].strip()
            kept.append(after if closed and not is_quoted else f"<{tag}>{part}")
        text = "".join(kept)
    return text.strip()


def find_typed_text(content: object, is_marked_typed: bool = False) -> str:
    """What the user typed in a message, with a slash command as `/name arguments`."""
    typed = []
    for block in list_texts(content):
        text = without_brief(without_client_tags(block))
        is_the_clients = text.startswith(CLIENT_OPENINGS) or block.lstrip().startswith("<task-notification")
        is_shell_line = text.startswith("<bash-input>") and text.endswith("</bash-input>")
        if text.startswith("<command-") and (name := find_element(text, "command-name")):
            typed.append(f"/{name.lstrip('/')} {find_element(text, 'command-args')}")
        elif text.startswith("<user-memory-input>"):
            typed.append(find_element(text, "user-memory-input"))
        elif not is_shell_line and (is_marked_typed or not is_the_clients):
            typed.append(text)
    return "\n".join(strip_lines(typed))


def is_marked_typed(row: Fields) -> bool:
    is_marked = row.get("promptSource") == "typed" or as_object(row.get("origin")).get("kind") == "human"
    return is_marked and not row.get("isMeta")


def is_marked_untyped(row: Fields) -> bool:
    origin = as_object(row.get("origin")).get("kind", "human")
    if origin == "channel":  # a person's message from a chat app, though the client marks it as its own too
        return False
    is_flagged = any(map(row.get, ("isMeta", "isVisibleInTranscriptOnly", "isCompactSummary")))
    return origin != "human" or is_flagged or row.get("promptSource") == "system" or row.get("rowSource") == "hook"


def list_attachments(content: object) -> list[str]:
    """A message's images, and the files that an app attached in its own instructions."""
    kinds = [block.get("type") for block in list_objects(content)]
    attached = [kind for kind in ("image", "document") if kind in kinds]
    for instruction in join_texts(content).split("<system_instruction>")[1:]:
        paths = re.findall(r"(?m)^- ((?:/|[A-Z]:\\).{1,300})", instruction.partition("</system_instruction>")[0])
        attached += [f"attached: {path}" for path in paths]
    return attached[:5]


def unwrap_request(text: str) -> tuple[str, str]:
    """A person's words without the envelope of a chat channel, a scheduled task or a program; and which that was."""
    opening, _, body = text.partition(">")
    body = body.rpartition("</")[0].strip() or body.strip()
    if text.startswith("<channel "):
        app = opening.partition('source="')[2].partition('"')[0].rpartition(":")[2]
        sender = opening.partition(' user="')[2].partition('"')[0]
        return body, f"{app or 'a'} chat" + (f", from {sender}" if sender else "")
    if text.startswith("<scheduled-task"):
        return body.partition("\n\n")[2] if body.startswith("This is an automated run") else body, "a scheduled task"
    tags = list(re.finditer(REQUEST_TAG, text)) if len(text) >= WRAPPER_FROM else []
    if tags and (request := find_element(text[tags[-1].start() :], tags[-1][1])):
        standing = find_element(text.rpartition(f"</{tags[-1][1]}>")[2], "custom_instructions")  # the owner's
        return f"{request}\n\n{standing}".strip(), "a program's longer prompt"
    return text, ""


def read_said(row: Fields, content: object, how: str) -> Said | None:
    if is_marked_untyped(row):
        return None
    said = Said(find_typed_text(content, is_marked_typed(row)), how, as_text(row.get("uuid")))
    said.attached = list_attachments(content)
    if not is_marked_typed(row):
        said.text, said.via = unwrap_request(said.text)
    return said if said.text or said.attached else None


def is_slash_command(text: str) -> bool:
    return text.startswith("/") and text.split(None, 1)[0].count("/") == 1


def find_handed_over_plan(row: Fields, text: str) -> str:
    """The plan, if this is the prompt that the client writes when a plan is accepted with "clear context"."""
    if not text.startswith(HANDOVER_OPENING):
        return ""
    plan, footer, _ = text.removeprefix(HANDOVER_OPENING).partition("If you need specific details from before exiting")
    is_worded_as_the_clients = (footer or plan.startswith("\n\n#")) and not is_marked_typed(row)
    return plan.strip() if row.get("planContent") or is_worded_as_the_clients else ""


def find_refusal_reason(row: Fields, output: str) -> str | None:
    """The user's reason for refusing a call, which may be empty; None if the error is no refusal."""
    feedback = as_text(row.get("userFeedback"))
    if output.startswith(REFUSAL_OPENINGS):
        reason = "".join(re.split(r"(?:[Tt]he user said|reason for the rejection):", output, maxsplit=1)[1:])
        return feedback or without_client_tags(reason.partition("\n\nNote: The user")[0])
    if as_object(row.get("permissionDecision")).get("source") == "user_reject":
        return output  # through the SDK, the bare message
    return feedback if row.get("toolDenialKind") == "user-rejected" else None


# ---- Claude Code: rows -----------------------------------------------------------------------------------------------

UNUSED_OPENINGS = (b'{"type":"api-request', b'{"type":"file-history-snapshot"')
UNUSED_ROW = rb'":\{"type":"(?:bash_progress|hook_progress|prompt_snapshot)"'
# Many rows end in a copy of a whole file or conversation. What starts such an end, and what closes the row without it.
BULKY_ENDS = {
    b',"toolUseResult":{"filePath":': b"}",
    b',"toolUseResult":{"type":"text","file":': b"}",
    b',"normalizedMessages":': b"}}",
}
BULKY_ARGUMENTS = word_set("content old_string new_string edits new_source")
USED_DETAILS = word_set("""backgroundTaskId interrupted returnCodeInterpretation hiddenRunFailure status agentId isAsync
    name taskId runId summary id recurring stopped task tasks success plan filePath""")
TOOLS_WITH_OUTPUT = ("Bash", "PowerShell", "Agent", "Task", "mcp__")
# A call whose result holds words of the user's, or tells which words are not theirs, or leads to a subagent's file.
CALL_ABOUT_WORDS = (
    r'"name":"(?:\w*AskUserQuestion|[\w-]+__ask\w+|ExitPlanMode|CronCreate|ScheduleWakeup|Agent|Task|Workflow)"'
)
SIGNS_OF_REFUSAL = (b"The user doesn", b"was denied", b"user_reject", b"user-rejected")  # in a line that is not parsed
Unparsed = tuple[int, bytes, str]  # a row's number, its line, and the id of its call if it has one
EARLIER_FILE = r"(?m)^If you need specific details from before [^:\n]{1,200} read the full transcript at: (.+)"


def list_blocks(row: Fields) -> list[Fields]:
    content = as_object(row.get("message")).get("content")
    return [{"type": "text", "text": content}] if isinstance(content, str) else list_objects(content)


def find_row_id(line: bytes) -> tuple[str, int]:
    """A row's own id in a line that is not parsed, and where that starts. It comes after the row's message."""
    start = line.rfind(b'"uuid":"') + len(b'"uuid":"')
    row_id = line[start : line.find(b'"', start)] if start >= len(b'"uuid":"') else b""
    return row_id.decode("latin-1"), start


def find_string(text: str, key: str) -> str:
    """The whole string after a key in a line that is not parsed."""
    start = text.find(key)
    end = text.find('"', start + len(key))
    return text[start + len(key) : end] if 0 <= start < end else ""


def is_plan_file(path: str) -> bool:
    return "plans" in path and bool(re.search(r"[\\/]\.[^\\/]*claude[^\\/]*[\\/]plans[\\/][^\\/]+\.md$", path))


def list_plan_calls(row: Fields) -> list[str]:
    return [as_text(block.get("id")) for block in list_blocks(row) if block.get("name") == "ExitPlanMode"]


class ClaudeReader(Reader):
    client = CLAUDE

    def __init__(self, reading: Reading, path: Path) -> None:
        super().__init__(reading, path)
        self.is_own_thread = False  # the file is a subagent's, and its rows are the conversation
        self.parents: dict[int, int] = {}  # for each prompt and reply, the number of the row that it follows
        self.open_calls: dict[str, Call] = {}
        self.waiting: list[Said] = []  # in the client's queue
        self.left_queue: list[Said] = []  # noted as they left it; a later row of their own replaces them
        self.command: Said | None = None  # a slash command whose next rows show whether it asked for work
        self.command_printed = False
        self.prompt: Said | None = None  # the newest
        self.follows_own_command = False  # such as /uncompact:pin, which the model only confirms
        self.replied_at = 0
        self.scheduled: set[str] = set()  # prompts that the model wrote for later
        self.agents: dict[str, list[Path]] = {}  # the files of the subagents that each job started
        self.unparsed_calls: dict[str, Unparsed] = {}  # by id, until the result comes
        self.unparsed_step: dict[bool, Unparsed] = {}  # the model's newest call, and its newest text
        self.is_unused = re.compile(UNUSED_ROW).search
        self.is_about_words = re.compile(CALL_ABOUT_WORDS).search

    def passes_over(self, line: bytes) -> bool:
        if line.startswith(UNUSED_OPENINGS):
            return True
        is_unused = self.is_unused(line, 0, HEAD_SIZE)
        if not is_unused and not self.reading.only_words:
            return False
        row_id, id_start = find_row_id(line)
        if is_unused or self.passes_over_work(line, row_id, id_start):
            self.reading.places.setdefault(row_id, self.at)  # a prompt may name it as its parent
            return True
        return False

    def passes_over_work(self, line: bytes, row_id: str, id_start: int) -> bool:
        """Keep a reply or a call unparsed until a line comes that needs it, and skip a result that holds no words."""
        front = (line[:id_start] if id_start > HEAD_SIZE else line).decode("latin-1")  # the rest repeats the message
        if '}{"parentUuid":' in front:
            return False
        head = front[:HEAD_SIZE]
        is_subagents = '"type":"progress"' in head or '"isSidechain":true' in head
        start = front[: 30 * HEAD_SIZE] if is_subagents else head  # there the subagent's task comes first
        if '"role":"assistant"' in start:
            if self.puts_off_step(line, front, row_id, is_subagents):
                return True
        elif call_id := find_string(front if '"tool_result"' in head else start, '"tool_use_id":"'):
            may_be_refusal = '"is_error":true' in front and any(map(line.__contains__, SIGNS_OF_REFUSAL))
            may_hold_words = may_be_refusal or '},{"type":"text"' in front
            call = self.unparsed_calls.pop(call_id, None)
            if not may_hold_words and call_id not in self.open_calls and not self.is_message_searched_for(front):
                return True
            self.take_unparsed(call)
        elif '"subtype":"stop_hook_summary"' in head or '"subtype":"turn_duration"' in head:
            return True
        if not is_subagents:
            self.take_unparsed()
        return False

    def is_message_searched_for(self, front: str) -> bool:
        """Only the message is searched. The fields around it, such as the folder and branch, are in every row."""
        terms = self.reading.terms
        return bool(terms) and self.is_searched_for(front[max(0, front.find('"message":')) :].encode("latin-1"))

    def puts_off_step(self, line: bytes, front: str, row_id: str, is_subagents: bool) -> bool:
        _, mark, rest = front.partition('"type":"tool_use"')
        is_call = bool(mark)
        call_id = find_string(rest, '"id":"') if rest.startswith(',"id":"') else ""
        is_plain_call = call_id and mark not in rest and not self.is_about_words(rest)  # and the only one
        if (is_call and not is_plain_call) or self.is_message_searched_for(front):
            return False
        if is_call:
            self.unparsed_calls[call_id] = self.at, line, call_id
        if not is_subagents and (is_call or '"type":"text"' in front):
            self.unparsed_step[is_call] = self.at, line, call_id
            if (parent := find_string(front, '"parentUuid":"')) and self.is_new(row_id):
                self.parents[self.at] = self.reading.places.get(parent, 0)  # which tells a second window from a rewind
        return True

    def take_unparsed(self, call: Unparsed | None = None) -> None:
        """Parse the model's newest steps after all, and the call whose result is needed."""
        entries, at = sorted(filter(None, {call, *self.unparsed_step.values()})), self.at
        self.unparsed_step.clear()
        for self.at, line, call_id in entries:
            self.unparsed_calls.pop(call_id, None)
            self.take_line(line)
        self.at = at

    def parse(self, line: bytes) -> list[Fields] | None:
        """A whole row is parsed only up to its bulky end."""
        for opening, ending in BULKY_ENDS.items() if len(line) > 3_000 and line.endswith(b"}\n") else ():
            end = line.find(opening)
            is_one_row = end > 0 and line.find(b'{"parentUuid":', end) < 0
            if is_one_row and (rows := parse_rows(line[:end] + ending)) and "type" in rows[-1]:
                rows[-1].setdefault("uuid", find_row_id(line)[0])
                return rows
        return parse_rows(line)

    def note(self, event: Event) -> None:
        """A reply that confirms a command of ours is no word about the work."""
        if not (self.follows_own_command and isinstance(event, Replied)):
            self.follows_own_command = self.follows_own_command and isinstance(event, Noted)
            super().note(event)

    def is_new(self, name: object) -> bool:
        return self.reading.places.setdefault(name, self.at) == self.at

    def take_row(self, row: Fields) -> None:
        kind, row_id = row.get("type"), as_text(row.get("uuid"))
        if row_id and not self.is_new(row_id):
            return
        self.has_steps = self.has_steps or kind in ("user", "assistant", "progress", "queue-operation")
        if kind == "queue-operation":
            self.take_queue_row(row)
        elif kind == "progress":
            self.take_calls(as_object(as_object(row.get("data")).get("message")), SUBAGENT)
        elif row.get("isSidechain") and not self.is_own_thread:
            self.take_calls(row, SUBAGENT)
        elif kind == "assistant" and as_object(row.get("message")).get("model") != "<synthetic>":
            self.take_reply(row)
        elif kind == "user":
            self.take_user_row(row)
        elif kind == "attachment":
            self.take_attachment({**as_object(row.get("attachment")), "uuid": row_id})
        elif kind == "system":
            self.take_system_row(row)
        elif kind == "pr-link":
            self.note(Noted("link", as_text(row.get("prUrl"))))
        elif kind == "custom-title":
            self.note(Noted("title", as_text(row.get("customTitle"))))

    def finish(self) -> None:
        self.take_unparsed()
        self.settle_command()
        for job in list(self.agents):
            self.read_agents(job)
        self.drop_rewound()

    def take_system_row(self, row: Fields) -> None:
        subtype, text = row.get("subtype"), as_text(row.get("content"))
        if subtype == "local_command":
            self.take_client_text(row, text)
        elif subtype == "compact_boundary":
            self.note(Noted("compacted"))
        elif subtype in ("turn_duration", "stop_hook_summary"):
            self.note(Noted("turn ended", "by the model" if subtype == "stop_hook_summary" else ""))
        elif as_object(row.get("promptSubmitEnding")).get("promptKept") is False:
            self.forget_queued(text.partition("\nOriginal prompt: ")[2])

    def take_attachment(self, attachment: Fields) -> None:
        kind = attachment.get("type")
        if kind == "queued_command":
            content = attachment.get("prompt")
            text, said = join_texts(content).strip(), read_said(attachment, content, MID_TURN)
            self.forget_queued(find_typed_text(content))
            if self.is_scheduled(attachment, text):
                self.note(Woken(SCHEDULED_PROMPT, text))
            elif said and attachment.get("commandMode", "prompt") == "prompt":
                self.note(said)
            else:
                self.take_notices(text)
        elif kind == "task_status" and attachment.get("status") not in ("running", "pending"):
            self.end_job(as_text(attachment.get("taskId")))
        elif kind == "hook_additional_context":
            for text in as_list(attachment.get("content")):
                self.follow_brief(as_text(text))
        elif kind in ("instructions", "nested_memory"):
            if kind == "instructions":
                self.note(Noted("instructions"))
            for file in list_objects(attachment.get("files") or [attachment.get("content")]):
                if not as_text(file.get("type")).endswith("Mem"):  # the model's own memory
                    self.note(Noted("instructions", as_text(file.get("path")), as_text(file.get("content"))))

    # The model's replies, its calls and their results

    def follow_parent(self, row: Fields) -> None:
        if (parent := as_text(row.get("parentUuid"))) and parent in self.reading.places:
            self.parents[self.at] = self.reading.places[parent]
        self.locate(row.get("cwd"), row.get("gitBranch"))

    def take_reply(self, row: Fields) -> None:
        self.settle_command(is_answered=True)
        self.follow_parent(row)
        self.replied_at = max(self.replied_at, self.at)
        if text := join_texts(list_blocks(row)).strip():
            stop_reason = as_object(row.get("message")).get("stop_reason", "end_turn")
            self.note(Replied(text, stop_reason in ("end_turn", "stop_sequence")))
        self.take_calls(row, MODEL)

    def take_calls(self, row: Fields, by: str) -> None:
        for block in list_blocks(row):
            if block.get("type") == "tool_use":
                self.take_call(block, by)
            elif call := self.open_calls.pop(as_text(block.get("tool_use_id")), None):
                self.take_result(call, block, row)

    def take_call(self, block: Fields, by: str) -> None:
        arguments = as_object(block.get("input"))
        if not is_plan_file(as_text(arguments.get("file_path"))):
            arguments = {name: value for name, value in arguments.items() if name not in BULKY_ARGUMENTS}
        call, call_id = Call(as_text(block.get("name")), arguments, by), as_text(block.get("id"))
        if by == SUBAGENT:  # whose rows may be both in this file and in its own
            if (call_id, call.target) in self.reading.places:
                return
            self.reading.places[call_id, call.target] = self.at
        self.open_calls[call_id] = call
        self.note(call)

    def take_result(self, call: Call, block: Fields, row: Fields) -> None:
        details, output = as_object(row.get("toolUseResult")), join_texts(block.get("content"))
        call.folder = self.location["folder"] if row.get("cwd") == self.location["folder"] else as_text(row.get("cwd"))
        call.details = {name: details[name] for name in USED_DETAILS.intersection(details)}
        if block.get("is_error"):
            output = self.take_error(call, row, output)
        else:
            call.state = DONE
            call.status = None if details.get("returnCodeInterpretation") or details.get("hiddenRunFailure") else 0
            self.take_outcome(call, details, output, as_text(row.get("uuid")))
        if call.tool.startswith(TOOLS_WITH_OUTPUT) or call.state == FAILED:
            rest, _, last_line = output.rpartition("\n")
            output = rest if last_line.startswith("Shell cwd was reset to ") else output
            call.output = keep_both_ends(output, self.reading.output_kept)

    def take_error(self, call: Call, row: Fields, output: str) -> str:
        """Note any refusal, and give the output without its exit status."""
        reason = find_refusal_reason(row, output)
        never_ran = output.startswith(("<tool_use_error>", "Permission", "PreToolUse", "[Request interrupted"))
        call.state = NOT_RUN if never_ran or reason is not None or row.get("toolDenialKind") else FAILED
        if "not running" in output or "found" in output:
            call.details["status"] = "gone"  # if it asked after a job
        is_accepted_plan = call.tool in PLAN_TOOLS and not (reason or "").strip()  # "clear context" is recorded so
        if reason is not None and not is_accepted_plan and not reason.strip().startswith("The user wants to clarify"):
            call.details["interrupted"] = "stopped while running" in output.partition("\n")[0]
            self.note_refusal(call, reason, as_text(row.get("uuid")))
        if status := re.match(r"Exit code (\d{1,9})\s*", output):
            call.status = int(status[1])
        return output[status.end() :] if status else output

    def take_outcome(self, call: Call, details: Fields, output: str, row: str) -> None:
        """Note what the result of a call that worked tells beside itself."""
        if call.tool in ("CronCreate", "ScheduleWakeup") and call.argument("prompt").strip():
            self.scheduled.add(call.argument("prompt").strip())
        elif call.tool == "AskUserQuestion":
            answers, annotations = as_object(details.get("answers")), as_object(details.get("annotations"))
            for question in {**answers, **annotations}:
                chosen = as_text(answers.get(question)) or ", ".join(map(as_text, as_list(answers.get(question))))
                typed = as_text(as_object(annotations.get(question)).get("notes"))
                self.note_answer(question, chosen if typed.strip() in chosen else f"{chosen}\n{typed}", row)
            if response := as_text(details.get("response")):
                self.note(Said(response, MID_TURN, row))
        elif call.tool.lower().endswith("__askuserquestion"):  # an app's own form of it, which numbers its answers
            questions = [as_text(asked.get("question")) for asked in list_objects(call.arguments.get("questions"))]
            numbered = re.findall(r"(?m)^\d+\. (.+)", output)
            for question, answer in zip(questions, numbered) if len(numbered) == len(questions) else ():
                self.note_answer(question, answer, row)
        elif call.tool in ("Agent", "Task", "Workflow") and call.by == MODEL:
            self.take_agent(call, join_texts(details.get("content")) or output)
        elif "<status>" in output and "status" not in details:
            call.details["status"] = find_element(output, "status")

    # Subagents, whose rows are in this file, in files of their own, or in both

    @cached_property
    def agent_files(self) -> dict[str, list[Path]]:
        """By a subagent's id, a teammate's name (its id is `aNAME-HEX`) and a workflow's run."""
        files: dict[str, list[Path]] = {}
        for path in list_agent_files(self.path):
            agent = path.stem.removeprefix("agent-")
            for name in (agent, agent.removeprefix("a").rpartition("-")[0], path.parent.name):
                files.setdefault(name, []).append(path)
        return files

    def take_agent(self, call: Call, report: str) -> None:
        is_teammate = call.details.get("status") == "teammate_spawned"
        name = call.argument("name") if is_teammate else first_text(call.details, "runId", "agentId")
        job = as_text(call.details.get("taskId")) or name
        self.agents[job] = self.agent_files.get(name, []) if name else []
        if not is_teammate and not call.details.get("isAsync") and call.details.get("status") != "async_launched":
            self.end_job(job)
            self.note(Noted("report", report, call.argument("description")))

    def read_agents(self, job: str) -> None:
        for path in self.agents.pop(job, ()):
            with suppress(Problem):
                for line in read_lines(path) if self.may_need(path) else ():
                    for row in self.parse(line) or () if b'"tool_use' in line else ():
                        self.take_calls(row, SUBAGENT)

    def may_need(self, path: Path) -> bool:
        """A subagent's file holds words of the user's only where they refused one of its calls or answered it."""
        signs = (*SIGNS_OF_REFUSAL, b'"answers"')
        is_all_needed = not self.reading.only_words or self.reading.terms
        return bool(is_all_needed) or any(sign in line for line in read_lines(path) for sign in signs)

    def end_job(self, job: str) -> None:
        self.read_agents(job)
        self.note(Noted("job ended", job))

    def take_notices(self, text: str) -> None:
        """Note the background work whose end a notification, or a teammate's message, announces."""
        for notice in text.split("-notification>")[1::2]:
            has_ended = find_element(notice, "status") not in ("", "running", "pending")
            if has_ended or find_element(notice, "event").startswith("[Monitor "):  # which timed out or was stopped
                self.end_job("".join(find_element(notice, tag) for tag in ("task-id", "agent-id", "shell-id")))
        for message in text.split('<teammate-message teammate_id="')[1:]:
            if '"shutdown_approved"' in message:
                self.end_job(message.partition('"')[0])

    # Rows in the user's role

    def take_user_row(self, row: Fields) -> None:
        self.take_calls(row, MODEL)
        blocks = list_blocks(row)
        results = [block for block in blocks if block.get("type") == "tool_result"]
        if len(results) == len(blocks):
            return
        text, said = join_texts(blocks).strip(), read_said(row, blocks, MID_TURN if results else PROMPT)
        if not results and not is_marked_untyped(row):
            self.follow_brief(text)
        if plan := find_handed_over_plan(row, text):
            self.forget_queued(text)
            self.begin_turn(row, Said(plan, HANDOVER))
            if feedback := as_text(row.get("planFeedback")):
                self.note(Said(feedback, MID_TURN, as_text(row.get("uuid"))))
        elif self.is_scheduled(row, text):
            self.forget_queued(text)
            self.note(Woken(SCHEDULED_PROMPT, text))
        elif not said:
            self.take_client_text(row, text)
        elif self.is_own_thread:
            self.note(Woken(MAIN_AGENT, said.text))
        elif not results:
            self.take_prompt(row, said)
        elif said.text and not all(block.get("is_error") for block in results):  # typed while allowing a call
            self.note(said)

    def is_scheduled(self, row: Fields, text: str) -> bool:
        """Whether a text is a prompt that the model wrote for later. Older clients do not mark these."""
        if row.get("turnOrigin") == "scheduled" and not text.startswith("<scheduled-task"):
            return True
        return text in self.scheduled and not is_marked_typed(row)

    def take_prompt(self, row: Fields, said: Said) -> None:
        if not self.is_new((self.time, said.text)) and row.get("rowSource") and self.time:
            return  # a plugin that compacts writes the prompts again
        self.settle_command()
        for queued in self.left_queue:
            if is_prompt(queued) and queued.at > self.replied_at:  # this is its row
                queued.is_gone, said.came_early = True, said.came_early or queued.came_early
        self.forget_queued(find_typed_text(list_blocks(row)))
        self.left_queue.clear()
        name, *arguments = said.text.split(None, 1) or [""]
        if not is_slash_command(said.text):
            self.begin_turn(row, said)
        elif name == "/compact":
            self.note(Said("".join(arguments), TO_COMPACT, said.row))
        elif name.startswith("/uncompact:"):  # our own commands are no requests for work
            self.follows_own_command = name != "/uncompact:resume"  # whose reply says where the work stood
        else:
            said.how, self.command, self.command_printed = COMMAND, said, False
            self.begin_turn(row, said)

    def begin_turn(self, row: Fields, said: Said) -> None:
        has_past = self.replied_at > 0 or bool(self.prompt and not self.prompt.is_gone)
        said.restarts = has_past and row.get("parentUuid", "") is None
        self.location = {"folder": "", "branch": ""}  # noted again, in case the earlier note is rewound
        self.prompt = said
        self.follow_parent(row)
        self.note(said)

    def settle_command(self, has_body: bool = False, is_answered: bool = False) -> None:
        """Take the newest slash command out again, unless it asked the model for work.

        A body is a row with the text that a skill expands to. A command such as /model only prints; /goal does both.
        """
        command, self.command = self.command, None
        if not command:
            return
        has_arguments = len(command.text.split(None, 1)) > 1
        if self.command_printed:
            command.is_gone = not (has_arguments and (has_body or command.text.startswith("/goal ")))
        else:
            command.is_gone = not (has_body or has_arguments or is_answered)

    def take_client_text(self, row: Fields, text: str) -> None:
        source = next((name for openings, name in WAKING_OPENINGS.items() if text.startswith(openings)), "")
        if row.get("isCompactSummary") or text.startswith("This session is being continued from a previous"):
            self.note(Noted("summary", text))
        elif text.startswith("[Request interrupted by"):
            self.note(Noted("interrupted"))
        elif text.startswith("Operation stopped by hook") and self.prompt and self.prompt.at > self.replied_at:
            self.prompt.text, self.prompt.attached = "", ()  # the model never saw it, but it keeps its turn
        elif text.startswith(("<local-command-std", "Unknown s")):
            self.command_printed = True
        elif source:
            self.take_notices(text)
            is_message = text.startswith(("<teammate-message", "<cross-session-message"))
            self.note(Woken(source, text.partition(">")[2].partition("</teammate-message>")[0] if is_message else ""))
            if report := find_element(text, "result"):
                self.note(Noted("report", report, find_element(text, "summary")))
        elif text.startswith("<bash-"):
            self.take_bang_command(text)
        else:
            self.forget_queued(text)  # what was queued was not the user's after all
            if row.get("isMeta") and not text.startswith(("<local-command-caveat", "Caveat:")):
                self.settle_command(has_body=True)

    def take_bang_command(self, text: str) -> None:
        """The user's `!` command has one row for its line and one for its output, and no exit status."""
        if text.startswith("<bash-input>"):
            self.forget_queued(line := find_element(text, "bash-input"))
            self.open_calls["!"] = Call("Bash", {"command": line}, USER)
            self.note(self.open_calls["!"])
        if "<bash-std" in text and (call := self.open_calls.pop("!", None)):
            output = f"{find_element(text, 'bash-stdout')}\n{find_element(text, 'bash-stderr')}"
            call.state, call.folder = DONE, self.location["folder"]
            call.output = keep_both_ends(output, self.reading.output_kept)

    # The queue. A message that leaves it by `remove` reached the model in mid-turn, and older clients record it nowhere
    # else. One that leaves it by `dequeue` is a prompt, and gets a row of its own, but only after any compaction.

    def take_queue_row(self, row: Fields) -> None:
        operation, content = row.get("operation"), row.get("content")
        if operation == "enqueue":
            said = read_said({"uuid": f"queued {row.get('timestamp')}"}, content, MID_TURN)
            if not said or not said.text:
                self.take_notices(join_texts(content))
            elif not is_slash_command(said.text) and (self.is_new((said.row, said.text)) or not self.time):
                said.at = self.at
                self.waiting = [*self.waiting[-20:], said]
            return
        text = unwrap_request(find_typed_text(content))[0]
        matching = [said for said in self.waiting if not content or said.text == text]
        for said in matching if operation == "popAll" else matching[:1]:  # with popAll the user takes them back
            self.waiting.remove(said)
            if operation == "remove" and said.text in self.scheduled:
                self.note(Woken(SCHEDULED_PROMPT, said.text))
            elif operation != "popAll" and said.text not in self.scheduled:
                said.how = MID_TURN if operation == "remove" else PROMPT
                said.came_early = said.at < self.replied_at
                self.left_queue = [*self.left_queue[-20:], said]
                self.note(said)

    def forget_queued(self, text: str) -> None:
        """A row with this text replaces what the queue told of it. The client may join several by new lines."""
        if self.waiting or self.left_queue:
            texts = {unwrap_request(part.strip())[0] for part in (text, f"!{text}", *text.split("\n", 20))}
            self.waiting = [said for said in self.waiting if said.text not in texts]
            for said in self.left_queue:
                if said.text in texts and (said.how == MID_TURN or said.at > self.replied_at):
                    said.is_gone = True

    def drop_rewound(self) -> None:
        """A second prompt under one parent replaces the first and all since, unless later work goes on from those rows.

        Then it was typed in a second window on the same session.
        """
        last_child = {parent: child for child, parent in sorted(self.parents.items())}
        newest_prompt: dict[int, int] = {}  # by its parent
        rewound: set[int] = set()
        for at in [event.at for event in self.events if is_prompt(event) and not event.is_gone]:
            if at in self.parents:
                span = range(newest_prompt.get(self.parents[at], at), at)
                newest_prompt[self.parents[at]] = at
                if all(last_child.get(row, 0) <= at for row in span):
                    rewound.update(span)
        take_back(self.events, rewound)

    # Earlier files

    def find_origin(self) -> tuple[str, Fields]:
        """The earlier file or session that this one's start names, and its first message or compaction."""

        def is_start(row: Fields) -> bool:
            return row.get("type") in ("user", "assistant") or row.get("subtype") == "compact_boundary"

        first = next((row for row, _ in find_rows(self.path, "uuid") if is_start(row)), {})
        text = named = ""
        if isinstance(first.get("planContent"), str):  # nothing that a user types has this field
            text = join_texts(list_blocks(first)).replace(first["planContent"], "", 1)
            text = text.partition("\n\nUser feedback on this plan: ")[0]
        elif first.get("subtype") == "compact_boundary":  # a fork that starts with a prompt was given all the history
            text = join_texts(list_blocks(find_first_row(self.path, "isCompactSummary")))
            named = as_text(as_object(first.get("forkedFrom")).get("sessionId"))
        if text and (paths := re.findall(EARLIER_FILE, text)):
            named = paths[-1].strip()  # the client's own line is the last
        return "" if Path(named).stem == self.path.stem else named, first

    def find_parent(self) -> tuple[Path | None, float] | None:
        named, first = self.find_origin()
        path = find_claude_file(named) if named else None
        if not path:
            return (None, 0) if named else None
        if "planContent" in first:  # what follows the plan's acceptance was said after that session was resumed
            return path, find_offset_at(path, as_text(first.get("timestamp")))
        copied = (span for row, span in find_rows(path, first["uuid"]) if row.get("uuid") == first["uuid"])
        return next(((path, span.start) for span in copied), (None, 0))


def is_plan_being_accepted(transcript: Path, prompt_id: str) -> bool:
    """Whether a session that is being cleared ends because its plan was accepted.

    The client then gives the id of the prompt whose last call put the plan to the user. A typed /clear has a new one.
    """
    current = proposed_in = None
    start = max(0, transcript.stat().st_size - MEGABYTE)  # the client does not wait long for this hook
    for row, _ in find_rows(transcript, "message", start):
        if row.get("type") == "user":
            current = row.get("promptId", current)
        elif row.get("type") == "assistant" and any(block.get("type") == "tool_use" for block in list_blocks(row)):
            proposed_in = current if list_plan_calls(row) else None
    return bool(prompt_id) and proposed_in == prompt_id


# ---- Codex -----------------------------------------------------------------------------------------------------------
# A paginated rollout has an item for each prompt, reply, command and patch. A legacy one has events for the first two,
# and for the rest mostly the model's calls and their outputs.

UNUSED_CODEX_ROW = rb'"type":"(?:world_state|token_usage_record|token_count|additional_tools|(?:agent_)?reasoning)"'
CODEX_WORK_ROW = (
    rb'"type":"(?:\w+_call_output|custom_tool_call|CommandExecution|exec_command_end|FileChange|patch_apply_end'
    rb'|McpToolCall|mcp_tool_call_end|Reasoning)"|"role":"(?:assistant|developer)"'
)
CODEX_CALLS = ("function_call", "custom_tool_call")
CODEX_OUTPUTS = ("function_call_output", "custom_tool_call_output")
COMMAND_STATE = r"(?m)^(?:(?:Process exited with code|Exit code:) (-?\d+)|Process running with session ID (\d+))$"
IMPORT_MARK = "<EXTERNAL SESSION IMPORTED>"
FILED_GOAL = r"Read the Codex goal objective file at (.+) before continuing\."
APPROVED_PLAN = r"Read the approved plan at (.+approved-plan\.md) and implement it\."


class CodexReader(Reader):
    client = CODEX

    def __init__(self, reading: Reading, path: Path) -> None:
        super().__init__(reading, path)
        self.by = MODEL  # or SUBAGENT, if the file is read for its calls alone
        self.thread = self.turn = ""  # the ids of the file's own thread, and of its newest turn
        self.prompts_in_turn: int | None = None  # None outside a turn
        self.requests: dict[str, Fields] = {}  # the model's calls that have no output yet
        self.commands: dict[str, Call] = {}  # by the id of the call, and of the process
        self.cells: dict[str, Call] = {}  # the scripts that run on, by the id to wait for
        self.plan: Call | None = None
        self.agents: dict[str, Path] = {}  # the files of the subagents that have worked since they were last read
        self.sought: deque[bytes] = deque(maxlen=20)  # the newest calls that hold a term, by id
        self.reports: set[str] = set()
        self.goal = ""
        self.is_goal_the_users = False
        self.review = ""  # the command, if the next prompt is the client's wording of /review
        self.is_spawned = False  # the prompts from here on are the main agent's

    def passes_over(self, line: bytes) -> bool:
        head = line[: HEAD_SIZE // 2].partition(b'"replacement_history"')[0]
        if not (self.reading.only_words and re.search(CODEX_WORK_ROW, head)):
            return bool(re.search(UNUSED_CODEX_ROW, head))
        if self.reading.terms and (b'"custom_tool_call"' in head or any(map(head.__contains__, self.sought))):
            return False  # a search reads a call together with its output
        signs = (b"declined", b"rejected by user", b"answers", b"newly spawned", IMPORT_MARK.encode())
        return not (any(map(line.__contains__, signs)) or self.is_searched_for(line))

    def take_row(self, row: Fields) -> None:
        kind, payload = row.get("type"), as_object(row.get("payload"))
        if kind == "event_msg":
            self.take_event(payload)
        elif kind == "response_item":
            self.take_response_item(payload)
        elif kind == "session_meta":  # written again at a resume; a fork also holds its parent's
            if not self.thread and find_main_thread(payload):
                self.is_spawned = True
                self.note(Noted("spawned"))
            self.thread = self.thread or as_text(payload.get("id"))
            if payload.get("id") == self.thread:
                self.locate(payload.get("cwd"), as_object(payload.get("git")).get("branch"))
        elif kind == "turn_context":
            self.locate(payload.get("cwd"))
            if payload.get("turn_id", self.turn) != self.turn:  # the row that started this turn is lost
                self.turn, self.prompts_in_turn = as_text(payload["turn_id"]), 0
        elif kind == "compacted":  # Codex keeps the newest prompts, and a summary that is mostly encrypted
            history = list_objects(payload.get("replacement_history"))
            kept = [join_texts(item.get("content")) for item in history if item.get("role") != "developer"]
            summary = as_text(payload.get("message"))
            self.note(Noted("compacted"))
            self.note(Noted("summary", "\n".join([summary, *kept]), "" if summary else "encrypted"))

    def finish(self) -> None:
        for thread in list(self.agents):
            self.read_agent(thread)
        for request in self.requests.values():
            if questions := list_codex_questions(request):
                self.note(Call("AskUserQuestion", {"questions": [{"question": text} for text in questions.values()]}))

    def take_event(self, event: Fields) -> None:
        kind = event.get("type")
        if kind == "item_completed":
            self.take_item(as_object(event.get("item")))
        elif kind == "user_message":
            self.take_prompt(as_text(event.get("message")), bool(event.get("images") or event.get("local_images")))
        elif kind == "agent_message":
            self.take_reply(as_text(event.get("message")), event)
        elif kind == "patch_apply_end" and event.get("success"):
            self.take_changes(event.get("changes"))
        elif kind == "exec_command_end":
            self.take_command(event, as_text(event.get("call_id")))
        elif kind == "mcp_tool_call_end":
            result = as_object(event.get("result"))
            self.take_server_call({**as_object(event.get("invocation")), "result": result.get("Ok")})
        elif kind == "task_started":
            self.turn, self.prompts_in_turn = as_text(event.get("turn_id")), 0
        elif kind in ("task_complete", "turn_aborted"):
            self.end_turn(is_complete=kind == "task_complete" and not event.get("error"))
        elif kind == "entered_review_mode":
            self.review = word_review(event)
        elif kind == "thread_rolled_back" and isinstance(event.get("num_turns"), int) and event["num_turns"] > 0:
            self.roll_back(event["num_turns"])
        elif kind == "thread_name_updated":
            self.note(Noted("title", as_text(event.get("thread_name"))))
        elif kind == "thread_goal_updated":
            self.take_goal(as_text(as_object(event.get("goal")).get("objective")))

    def end_turn(self, is_complete: bool) -> None:
        self.prompts_in_turn, self.review = None, ""
        for script in self.cells.values():  # no row tells the end of one that was not waited for
            script.details.clear()
        if is_complete:
            self.note(Noted("turn ended", "by the model"))
        elif not (self.events and is_noted(self.events[-1], "turn ended")):  # else only a /compact was stopped
            self.note(Noted("interrupted"))

    def take_item(self, item: Fields) -> None:
        kind, content = item.get("type"), item.get("content")
        if kind == "UserMessage":
            has_image = any("image" in str(block.get("type")) for block in list_objects(content))
            self.take_prompt(join_texts(content), has_image)
        elif kind == "AgentMessage":
            self.take_reply(join_texts(content), item)
        elif kind == "CommandExecution":
            self.take_command(item, as_text(item.get("id")))
        elif kind == "FileChange" and item.get("status") == "completed":
            self.take_changes(item.get("changes"))
        elif kind == "FileChange" and item.get("status") == "declined":
            for path in as_object(item.get("changes")):
                self.note_refusal(Call("Edit", {"file_path": path}), "", f"refusal {self.time}")
        elif kind == "McpToolCall":
            self.take_server_call(item)
        elif kind == "SubAgentActivity":
            name = as_text(item.get("agent_path")).rpartition("/")[2]
            self.take_agent(as_text(item.get("agent_thread_id")), name, as_text(item.get("kind")))
        elif kind == "Plan":
            self.plan = self.note_call("ExitPlanMode", OPEN, plan=as_text(item.get("text")))
        elif kind == "EnteredReviewMode":
            self.review = word_review(item)

    def note_call(self, tool: str, state: str = DONE, **arguments: object) -> Call:
        call = Call(tool, arguments, self.by, state)
        call.folder = self.location["folder"]
        self.note(call)
        return call

    # Words

    def take_prompt(self, text: str, has_image: bool) -> None:
        self.follow_brief(text.strip())
        *context, typed = re.split(r"\n## My request(?: for Codex)?:(?:\n|$)", text)  # an app's wrapper comes first
        row = f"{self.time} {fingerprint(typed)}"
        said = Said(without_brief(typed.strip()), MID_TURN if self.prompts_in_turn else PROMPT, row)
        comments = list_objects(parse_json(find_element("".join(context), "response-annotations")))
        said.text = "\n".join(strip_lines([*(as_text(comment.get("annotation")) for comment in comments), said.text]))
        heading = "".join(context).strip().lstrip("# ").partition(":")[0][:60]
        said.attached = ["image"] if has_image else []
        if heading and not comments:
            said.attached = [*said.attached, f"attached: {heading}"]
        answers = list_objects(parse_json(find_element(typed, "send_user_message_question_reply")))
        if self.prompts_in_turn is not None:
            self.prompts_in_turn += 1
        if self.is_spawned:
            self.note(Woken(MAIN_AGENT, said.text))
        elif answers and said.text.startswith("<send_user_message_question_reply>"):
            for answer in answers:
                self.note_answer(as_text(answer.get("question")), as_text(answer.get("answer")), row)
            if added := typed.rpartition("</send_user_message_question_reply>")[2].strip():
                self.note(Said(added, MID_TURN, row))
        elif said.text or said.attached:
            self.take_client_wording(said)
            self.note(said)

    def take_client_wording(self, said: Said) -> None:
        """Some of the user's choices arrive as prompts that the client worded."""
        if self.review:
            said.text, said.how, self.review = self.review, COMMAND, ""
        elif said.text.startswith("Generate a file named AGENTS.md that serves as a contributor guide"):
            said.text, said.how = "/init", COMMAND
        elif said.text == "Implement the plan." and self.plan:
            self.plan.state = DONE
        elif named := re.fullmatch(APPROVED_PLAN, said.text):
            plan = read_attachment(named[1])
            said.text, said.how = plan or said.text, HANDOVER
            if self.reading.follows_links:
                self.links.append((find_planning_rollout(plan, self.time), self.time))

    def take_reply(self, text: str, message: Fields) -> None:
        if text.strip() == IMPORT_MARK:
            self.take_import()
        elif text.strip() and not text.startswith("[external_agent_tool_"):
            ends_turn = message.get("phase") == "final_answer" and message.get("delivery") != "async"
            self.note(Replied(text.strip(), ends_turn))

    def take_import(self) -> None:
        """All so far is a copy of a Claude Code session. Only the original marks whose words they are."""
        register = parse_json(peek(find_client_folder(CODEX) / "external_agent_session_imports.json", MAX_LINE))
        records = list_objects(as_object(register).get("records"))
        record = next((record for record in records if record.get("imported_thread_id") == self.thread), {})
        if original := find_claude_file(as_text(record.get("source_path"))):
            self.links.append((original, self.time))
            self.events = [event for event in self.events if isinstance(event, Noted)]
        for said in [event for event in self.events if isinstance(event, Said)]:
            said.text = find_typed_text(re.sub(r"\[external unsupported block: \w+\]", "", said.text))
            if plan := find_handed_over_plan({}, said.text):
                said.text, said.how = plan, HANDOVER
            said.is_gone = not said.text or (is_slash_command(said.text) and " " not in said.text)

    def take_goal(self, objective: str) -> None:
        """The model can set a goal too. The user's comes just after a row that says so."""
        if objective and self.is_goal_the_users and not self.is_spawned:
            filed = re.fullmatch(FILED_GOAL, objective)
            typed = read_attachment(filed[1]) if filed else objective
            self.note(Said(f"/goal {typed}".strip(), COMMAND, f"{self.time} {fingerprint(objective)}"))
        elif objective and objective != self.goal:
            self.note(Woken(THREAD_GOAL, objective))
        self.goal, self.is_goal_the_users = objective, False

    def roll_back(self, turns: int) -> None:
        starts = [event.at for event in self.events if is_prompt(event) and not event.is_gone][-turns:]
        take_back(self.events, range(min(starts, default=self.at), self.at))
        self.location = {"folder": "", "branch": ""}

    def take_response_item(self, item: Fields) -> None:
        kind, call_id = item.get("type"), as_text(item.get("call_id"))
        if kind in CODEX_CALLS:
            self.requests[call_id] = item
            if self.is_searched_for(encode(first_text(item, "arguments", "input"))):
                self.sought.append(encode(call_id))
        elif kind in CODEX_OUTPUTS:
            output, self.has_steps = join_texts(item.get("output")), True
            if output.startswith("You are the newly spawned agent"):  # all before this is a copy of the main thread
                if self.by == SUBAGENT:
                    self.events.clear()
                self.is_spawned = True
                self.note(Noted("spawned"))
            elif call_id in self.requests:
                self.take_output(self.requests.pop(call_id), output)
        elif kind == "agent_message":
            heading, _, body = join_texts(item.get("content")).partition("Payload:\n")
            author = as_text(item.get("author")).rpartition("/")[2]
            self.note(Woken(MAIN_AGENT, body) if "NEW_TASK" in heading else Noted("report", body, author))
        elif item.get("role") == "user":
            labels = as_object(item.get("internal_chat_message_metadata_passthrough")).get("content_item_kinds")
            for text in list_texts(item.get("content")):
                if any(as_text(label).startswith("user.goal") for label in as_list(labels)):
                    self.is_goal_the_users = "User set the goal" in text
                elif text.startswith("<subagent_notification>"):
                    notice = as_object(parse_json(find_element(text, "subagent_notification")))
                    self.take_agent_ends({as_text(notice.get("agent_path")): notice.get("status")})
                elif text.startswith("# AGENTS.md instructions"):
                    self.note(Noted("instructions", "AGENTS.md", find_element(text, "INSTRUCTIONS")))

    # Work

    def take_changes(self, changes: object) -> None:
        for path, change in as_object(changes).items():
            new_path = as_text(as_object(change).get("move_path")) or path
            if new_path != path or as_object(change).get("type") == "delete":
                self.note_call("Delete", file_path=path)
            if as_object(change).get("type") != "delete":
                self.note_call("Edit", file_path=new_path)

    def take_server_call(self, item: Fields) -> None:
        result = as_object(item.get("result"))
        call = self.note_call(f"mcp__{item.get('server')}__{item.get('tool')}")
        call.arguments = as_object(item.get("arguments"))
        call.state = FAILED if not result or result.get("isError") or item.get("status") == "failed" else DONE
        data = [json.dumps(result["structuredContent"], ensure_ascii=False)] if result.get("structuredContent") else []
        call.output = keep_both_ends("\n".join(list_texts(result.get("content")) + data), self.reading.output_kept)

    def take_command(self, item: Fields, call_id: str) -> None:
        from urllib.parse import unquote as decode_address

        line, status = "".join(map(as_text, as_list(item.get("command"))[-1:])), item.get("exit_code")
        folder = decode_address(as_text(item.get("cwd")).removeprefix("file://"))
        folder = folder[1:] if folder[2:3] == ":" else folder  # in an address, a slash stands before a drive
        if item.get("status") == "declined":
            self.note_refusal(Call("Bash", {"command": line}), "", f"refusal {self.time}")
        elif isinstance(status, int):
            output = as_text(item.get("aggregated_output"))
            call = self.note_run([call_id, as_text(item.get("process_id"))], line, folder, status, output)
            call.by = USER if item.get("source") == "user_shell" else call.by
            for part in list_objects(item.get("parsed_cmd")) if status == 0 else ():
                if part.get("type") == "read":
                    self.note_call("Read", file_path=make_absolute(first_text(part, "path", "name"), folder))

    def note_run(self, ids: list[str], line: str, folder: str, status: int | None, output: str) -> Call:
        """Note a command, which runs on if it has no status. Rows tell of it by its call's id or its process's."""
        known = self.commands.get(ids[0]) or (self.commands.get(ids[1]) if ids[1] else None)
        if known and known.status is not None and (status is None or ids[0] in self.commands):
            return known
        if known and known.status is None:
            known.is_gone = True
            line, output = known.line, known.output + output.removeprefix(known.output)
        elif folder and folder.replace("\\", "/") != self.location["folder"].replace("\\", "/"):
            line = f"cd {quote_path(folder)} && {line}"
        call = self.note_call("Bash", FAILED if status else DONE, command=line)
        call.status, call.output = status, keep_both_ends(output, self.reading.output_kept)
        if status is None:
            call.details["backgroundTaskId"] = ids[1]
        self.commands.update(dict.fromkeys(filter(None, ids), call))
        return call

    def take_output(self, request: Fields, output: str) -> None:
        name, call_id = request.get("name"), as_text(request.get("call_id"))
        arguments = as_object(parse_json(request.get("arguments")))
        if name == "update_plan" and output.startswith("Plan updated"):
            steps = list_objects(arguments.get("plan"))
            self.note_call("TodoWrite", todos=[{**step, "content": step.get("step")} for step in steps])
        elif name == "request_user_input":
            answers = as_object(as_object(parse_json(output)).get("answers"))
            for key, question in list_codex_questions(request).items():
                given = map(as_text, as_list(as_object(answers.get(key)).get("answers")))
                self.note_answer(question, "\n".join(text.removeprefix("user_note: ") for text in given), call_id)
        elif name == "spawn_agent" and (thread := as_text(as_object(parse_json(output)).get("agent_id"))):
            self.take_agent(thread, thread, "started", as_text(arguments.get("message")))
        elif name == "wait_agent":
            self.take_agent_ends(as_object(as_object(parse_json(output)).get("status")))
        elif name == "close_agent":
            self.take_agent_ends({as_text(arguments.get("target")): None})
        elif name == "apply_patch":
            report = as_text(as_object(parse_json(output)).get("output")) or output
            for letter, path in re.findall(r"(?m)^([AMD]) (.+)", report.partition("Updated the following files:")[2]):
                self.note_call("Delete" if letter == "D" else "Edit", file_path=path)
        elif name in ("exec_command", "shell_command", "write_stdin"):
            self.take_shell_output(call_id, arguments, output)
        elif name == "wait" and (script := self.cells.pop(as_text(arguments.get("cell_id")), None)):
            script.details.clear()
            self.take_script(script.argument("source"), output)
        elif name == "exec":
            self.take_script(as_text(request.get("input")), output)
        else:
            self.note_call(as_text(name))

    def take_shell_output(self, call_id: str, arguments: Fields, output: str) -> None:
        line, process = first_text(arguments, "cmd", "command"), str(arguments.get("session_id", ""))
        state = re.search(COMMAND_STATE, output)
        if state and (line or (process in self.commands and self.commands[process].status is None)):
            printed, status = output[state.end() :].partition("\nOutput:\n")[2], int(state[1]) if state[1] else None
            if not line:  # it asked after a running command, which keeps the id of the call that started it
                call_id = next(key for key, call in self.commands.items() if call is self.commands[process])
            self.note_run([call_id, state[2] or process], line, as_text(arguments.get("workdir")), status, printed)
        elif not state and "rejected by user" in output and not self.has_just_refused(line):
            self.note_refusal(Call("Bash", {"command": line}), "", call_id)

    def has_just_refused(self, line: str) -> bool:
        return any(isinstance(said, Said) and said.refused and said.refused.line == line for said in self.events[-3:])

    def take_script(self, source: str, output: str) -> None:
        """In code mode a command gets its item when it ends, so one that runs on shows only here."""
        asked = re.findall(r'cmd"?: ?("(?:[^"\\]|\\.)*")|session_id"?: ?(\d+)', source)  # to start one, or after one
        states = re.findall(r'"(session_id|exit_code)": ?(-?\d+)', output)
        for (line, process), (kind, number) in zip(asked, states) if len(asked) == len(states) else ():
            if line and kind == "session_id":
                self.note_run(["", number], as_text(parse_json(line)), "", None, "")
            elif kind == "exit_code" and process in self.commands and self.commands[process].status is None:
                self.note_run(["", process], "", "", int(number), "")
        lines = "; ".join(as_text(parse_json(line)) for line, _ in asked if line)
        script = self.note_call("Script", source=source[:2_000], description=lines)
        if cell := re.match(r"Script running with cell ID (\w+)", output):
            script.details["backgroundTaskId"] = lines and f"cell {cell[1]}"
            self.cells[cell[1]] = script
        if not any(call.at > self.at - 20 for call in islice(reversed(self.commands.values()), 1)):
            script.output = keep_both_ends(output, self.reading.output_kept)  # a legacy rollout has it nowhere else

    def take_agent(self, thread: str, name: str, change: str, task: str = "") -> None:
        if change == "started":
            self.note_call("Agent", description=task or name).details.update(agentId=name, isAsync=True)
        if (not self.reading.only_words or self.reading.terms) and thread in self.rollouts:
            self.agents[thread] = self.rollouts[thread]
        if change not in ("started", "interacted"):
            self.read_agent(thread)
            self.note(Noted("job ended", name))

    def take_agent_ends(self, states: Fields) -> None:
        """Some models' subagents have only an id. Both a wait for one and a notice tell of its end."""
        for thread, state in states.items():
            self.take_agent(thread, thread, "ended")
            if (report := as_text(as_object(state).get("completed"))) and report not in self.reports:
                self.reports.add(report)
                self.note(Noted("report", report, shorten_id(thread)))

    @cached_property
    def rollouts(self) -> dict[str, Path]:
        return {find_session_id(path): path for path in list_rollouts()}

    def read_agent(self, thread: str) -> None:
        """Take in the calls that a subagent has made since its file was last read."""
        path = self.agents.pop(thread, None)
        if not path or resolve(path) in self.reading.files:
            return
        reader = CodexReader(self.reading, path)
        reader.by = SUBAGENT
        self.reading.files.add(resolve(path))
        with suppress(Problem, OSError):
            start, self.reading.places[path] = self.reading.places.get(path, 0), path.stat().st_size
            for event in reader.read(start):
                if isinstance(event, Call) or (isinstance(event, Said) and event.refused):
                    self.note(event)
        self.reading.files.remove(resolve(path))

    def find_parent(self) -> tuple[Path | None, float] | None:
        meta = as_object(find_first_row(self.path, "session_meta").get("payload"))
        base = as_object(meta.get("history_base"))  # of a fork or a revert: it names a file, by the last id in its name
        if name := as_text(base.get("thread_id")):
            files = [*list_rollouts(), *list_folder(find_client_folder(CODEX) / "archived_sessions")]
            path, end = next((path for path in files if path.stem.endswith(name)), None), base.get("end_byte_offset")
            return path, end if isinstance(end, int) else NEVER
        return (find_session_file(thread), NEVER) if (thread := find_main_thread(meta)) else None


def word_review(entered: Fields) -> str:
    return f"/review {as_text(as_object(entered.get('target')).get('instructions'))}".strip()


def read_attachment(named: str) -> str:
    """A text that Codex put in a file of its own, and named in a message instead."""
    path = Path(named.replace("$CODEX_HOME", str(find_client_folder(CODEX))))
    return peek(path, MEGABYTE) if is_file_in(path, find_client_folder(CODEX) / "attachments") else ""


def find_main_thread(meta: Fields) -> str:
    """The thread that spawned a subagent whose file holds no copy of that thread's rows; else empty."""
    holds_copy = meta.get("forked_from_id") and "subagent_history_start_ordinal" not in meta
    return "" if holds_copy else as_text(meta.get("parent_thread_id"))


def list_codex_questions(request: Fields) -> dict[str, str]:
    """By id, the questions that a call puts to the user."""
    if request.get("name") != "request_user_input":
        return {}
    asked = list_objects(as_object(parse_json(request.get("arguments"))).get("questions"))
    return {as_text(question.get("id")): as_text(question.get("question")) for question in asked}


def find_planning_rollout(plan: str, before: str) -> Path | None:
    """The thread whose plan was accepted with "Clear context and implement". No row names it, but it has that plan."""
    began = [path for path in list_rollouts() if path.name[8:18] <= format_time(parse_time(before) + DAY)]
    for path in sort_newest_first(began)[:200] if plan.strip() else ():
        for row, _ in find_rows(path, "Plan"):
            text = as_text(as_object(as_object(row.get("payload")).get("item")).get("text"))
            if text.strip() == plan.strip() and as_text(row.get("timestamp")) <= before:
                return path
    return None


# ---- Either client ---------------------------------------------------------------------------------------------------


def is_of_later_reply(path: Path, client: str, held_id: str, held_offset: int, call_id: str) -> bool | None:
    """Whether the model made a call after it was told why the guard held back another; None if no row tells."""
    if client == CODEX:  # all of a reply's outputs come after all of its calls
        kinds = [as_object(row.get("payload")).get("type") for row, _ in find_rows(path, "call_id", held_offset)]
        first_output = next((place for place, kind in enumerate(kinds) if kind in CODEX_OUTPUTS), len(kinds))
        return any(kind in CODEX_CALLS for kind in kinds[first_output:]) if os.path.isfile(path) else None

    def find(key: str, wanted: str) -> tuple[int, object] | None:
        """The offset of the row with a block, and its reply's id."""
        rows = find_rows(path, wanted, max(0, held_offset - MEGABYTE)) if wanted else ()
        holding = ((row, span) for row, span in rows if any(block.get(key) == wanted for block in list_blocks(row)))
        return next(((span.start, as_object(row.get("message")).get("id")) for row, span in holding), None)

    deadline = time.monotonic() + 0.5  # the client writes rows a moment after it acts
    while not (call := find("id", call_id)) and call_id and time.monotonic() < deadline:
        time.sleep(0.02)
    held, result = find("id", held_id), find("tool_use_id", held_id)
    if not held or not result:
        return None if not held else False
    return not call or (call[0] > result[0] and (not call[1] or call[1] != held[1]))


def find_client(path: Path) -> str:
    """Which client wrote a transcript, as its first row shows. With no sound row yet it is Claude Code."""
    first = next((line for line in read_lines(path) if line.strip(b"\xef\xbb\xbf \t\r\n")), b"")
    if re.search(rb'"type": ?"session_meta"', first[:HEAD_SIZE]):
        return CODEX
    if any("type" not in row or "payload" in row for row in parse_rows(first) or ()):
        raise Problem(f"{path} is in an unknown format: its first row is neither Claude Code's nor Codex's")
    return CLAUDE


def make_reader(reading: Reading, path: Path) -> Reader:
    return CodexReader(reading, path) if find_client(path) == CODEX else ClaudeReader(reading, path)


def read_compaction_since(path: Path, offset: int) -> list[Event] | None:
    """The events from an offset on, if all of them are of a compaction; None if the session has gone on."""
    reader = make_reader(Reading(), path)
    events = reader.read(offset)
    routine = ("compacted", "summary", "folder", "branch", "instructions", "turn ended")
    is_routine = all(is_noted(event, *routine) for event in events)
    return events if is_routine and not reader.has_steps and offset <= path.stat().st_size else None


def list_replies_with(path: Path, spellings: Collection[bytes]) -> Iterator[str]:
    """The model's replies whose lines, in lower case, hold one of some spellings. No other line is parsed."""
    find_mark = re.compile(rb'"(?:assistant|agent_message|AgentMessage)"').search
    for line in read_lines(path):
        is_reply = find_mark(line, 0, HEAD_SIZE) and b'"tool_use"' not in line[:HEAD_SIZE]
        for row in parse_rows(line) or () if is_reply and any(map(line.lower().__contains__, spellings)) else ():
            payload = as_object(row.get("payload"))
            yield join_texts(
                list_blocks(row) or as_object(payload.get("item")).get("content") or payload.get("message")
            )


def may_have_summary(path: Path) -> bool:
    lines = read_lines(path)
    return any(b"isCompactSummary" in line or b'"compacted"' in line or b"is being continued" in line for line in lines)


def read_subagent(transcript: Path, agent: str) -> list[Event]:
    """A Claude Code subagent's own conversation."""
    if not (path := find_agent_file(transcript, agent)):
        return []
    reader = ClaudeReader(Reading(), path)
    reader.is_own_thread, reader.reading.follows_links = True, False
    return number_events(reader.read())


# ---- Finding sessions ------------------------------------------------------------------------------------------------


def find_session_id(path: Path) -> str:
    """The id in a transcript's name: `ID.jsonl`, or Codex's `rollout-TIME-ID.jsonl`, with `_OTHER` after a revert."""
    after_time = path.stem[len("rollout-2026-01-31T12-00-00-") :]
    return after_time.partition("_")[0] if path.stem.startswith("rollout-") and after_time else path.stem


def shorten_id(session: str) -> str:
    """Enough of an id to tell it from others. A UUID of version 7 starts with the time, so it needs more."""
    return session[:13] if session[13:15] == "-7" else session[:8]


def find_offset_at(path: Path, timestamp: str) -> float:
    """Where the last row ends that was written by a certain time."""
    offset = end = 0
    with suppress(OSError), open(path, "rb") as file:
        for line in file if timestamp else ():
            offset += len(line)
            if (times := re.findall(rb'"timestamp": ?"([^"]*)', line)) and max(times) <= encode(timestamp):
                end = offset
    return end or NEVER


def find_first_time(path: Path) -> float:
    return parse_time(as_text(find_first_row(path, "timestamp").get("timestamp")))


def find_last_time(path: Path) -> float:
    """When a session's last row was written. Copying or syncing a file changes its own time, so that comes second."""
    for size in (8_000, 64_000, MEGABYTE):
        if times := re.findall(rb'"timestamp": ?"(\d{4}-[^"]*)', read_ending(path, size)):
            return parse_time(max(times).decode("latin-1"))
    return find_change_time(path)


def find_change_time(path: Path) -> float:
    with suppress(OSError):
        return path.stat().st_mtime
    return 0


def sort_newest_first(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=find_change_time, reverse=True)


def list_rollouts() -> list[Path]:
    paths = [find_client_folder(CODEX) / "sessions"]
    for _ in ("year", "month", "day", "file"):
        paths = [path for folder in paths for path in list_folder(folder)]
    return [path for path in paths if path.suffix == ".jsonl" and path.name.startswith("rollout-")]


def read_rollout_folder(path: Path) -> str:
    """The folder in which a rollout was started; empty for a subagent's. Its first row is too long to parse."""
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        head = file.read(2_000)
        folder = re.search(rb'"cwd": ?("(?:[^"\\]|\\.)*")', head)
        if folder and not re.search(rb'"source": ?\{"subagent"', head):
            return as_text(parse_json(folder[1]))
    return ""


def is_untouched_import(path: Path) -> bool:
    """Whether a rollout is Codex's copy of a Claude Code session, with nothing said in it since."""
    _, mark, rest = read_ending(path, 8_000).rpartition(IMPORT_MARK.encode())
    return bool(mark) and not re.search(rb'"(?:UserMessage|user_message)"', rest)


def list_claude_folders() -> list[Path]:
    """Claude Code keeps a folder of transcripts for each folder that it was started in."""
    return list_folder(find_client_folder(CLAUDE) / "projects")


def list_claude_sessions(folder: Path) -> list[Path]:
    """Older clients keep subagents' files beside the sessions'."""
    paths = (path for path in list_folder(folder) if path.suffix == ".jsonl" and not path.name.startswith("agent-"))
    return [path for path in paths if not (path.is_symlink() or folder.is_symlink()) or is_file_in(path, folder.parent)]


def list_agent_files(transcript: Path) -> list[Path]:
    """The files of a Claude Code session's subagents, oldest first."""
    top = transcript.parent / transcript.stem / "subagents"
    paths = (path for folder in (top, *list_folder(top / "workflows")) for path in list_folder(folder))
    agents = (path for path in paths if path.name.startswith("agent-") and path.suffix == ".jsonl")
    return sort_newest_first(path for path in agents if is_file_in(path, transcript.parent))[::-1]


def find_agent_file(transcript: Path, agent: str) -> Path | None:
    return next((path for path in list_agent_files(transcript) if path.stem == f"agent-{agent}"), None)


def find_claude_file(recorded: str) -> Path | None:
    """The file in the client's folder that a recorded path or session id means, even if it has moved."""
    name = re.split(r"[\\/]", recorded)[-1].removesuffix(".jsonl") + ".jsonl"
    paths = (folder / name for folder in (Path(recorded).parent, *list_claude_folders()))
    return next((path for path in paths if is_file_in(path, find_client_folder(CLAUDE) / "projects")), None)


def find_session_file(session: str) -> Path | None:
    """The newest file of the session or subagent with exactly this id, in either client."""
    if claude_file := find_claude_file(session):
        return claude_file
    return next(iter(sort_newest_first(path for path in list_rollouts() if find_session_id(path) == session)), None)


def order_sessions(claude_files: Iterable[Path], rollouts: Iterable[Path]) -> list[Path]:
    """One file for each session, newest first. Codex starts a new file at each revert."""
    paths = sort_newest_first([*claude_files, *(path for path in rollouts if not is_untouched_import(path))])
    newest_files = {find_session_id(path): path for path in reversed(paths)}.values()
    return sorted(newest_files, key=lambda path: (find_last_time(path), find_change_time(path)), reverse=True)


def list_all_sessions() -> list[Path]:
    claude_files = chain.from_iterable(map(list_claude_sessions, list_claude_folders()))
    return order_sessions(claude_files, filter(read_rollout_folder, list_rollouts()))


def name_claude_folder(folder: str) -> str:
    """How the name of a folder's transcripts starts: a dash for each UTF-16 unit that is no letter or digit."""
    return os.path.normcase(re.sub("[^A-Za-z0-9]", lambda other: "-" * count_utf16_units(other[0]), folder)[:200])


def list_project_sessions(repo: Repo) -> list[Path]:
    """The sessions that were started in a project, its worktrees or their subfolders, however those were spelt."""
    trees = [Path(form) for tree in repo.list_worktrees() for form in list_unicode_forms(str(tree))]
    names = tuple(name_claude_folder(str(tree)) for tree in trees)

    @cache
    def is_in_project(recorded: str) -> bool:
        if not os.path.isabs(recorded) or "\0" in recorded:
            return False
        folder = Repo(resolve(recorded))
        if repo.is_too_wide:
            return folder.root in trees
        around = [tree for tree in trees if folder.root.is_relative_to(tree)]
        return any(not folder.checkout or tree.is_relative_to(folder.checkout) for tree in around)  # not a nested one

    def is_ours(path: Path) -> bool:
        started_in, name = as_text(find_first_row(path, "cwd").get("cwd")), os.path.normcase(path.parent.name)
        was_moved_here = name in names and not name_claude_folder(started_in).startswith(name[:200])
        return was_moved_here or is_in_project(started_in)

    claude_files: list[Path] = []
    for folder in list_claude_folders():
        paths = list_claude_sessions(folder)
        # A folder's name does not show a symlink, so one of its sessions is asked.
        if os.path.normcase(folder.name).startswith(names) or any(map(is_ours, paths[:1])):
            claude_files += filter(is_ours, paths)
    return order_sessions(claude_files, (path for path in list_rollouts() if is_in_project(read_rollout_folder(path))))


def filter_by_id(paths: Iterable[Path], start: str) -> list[Path]:
    return [path for path in paths if find_session_id(path).lower().startswith(start.strip().lower())]


def find_session_by_id(context: Context, start: str) -> Path:
    """The session whose id starts so: this project's, else any project's. A confined command reads only the first."""
    paths = filter_by_id(list_project_sessions(context.repo), start)
    if not paths and not context.flags.get("confined"):
        paths = filter_by_id(list_all_sessions(), start)
    paths = [path for path in paths if find_session_id(path) == start] or paths
    if not paths or not start:
        raise Problem(f'no session has an id that starts with "{start}"; `{spell_command("sessions")}` lists them')
    if len(paths) > 1:
        listed = ", ".join(sorted(map(find_session_id, paths))[:10])
        raise Problem(f'{len(paths)} sessions have an id that starts with "{start}": {listed}')
    return paths[0]


def find_named_transcript(context: Context) -> Path | None:
    if "session" in context.flags:
        return find_session_by_id(context, context.flags["session"])
    if "transcript" not in context.flags:
        return None
    path = expand_home(context.flags["transcript"]).absolute()
    if context.flags.get("confined") and resolve(path) not in map(resolve, list_project_sessions(context.repo)):
        raise Problem(f"this command reads only this project's sessions; use `{spell_command('recall')}` for others")
    return path


def find_running_transcript() -> Path | None:
    """The session whose model runs this command. If one client started the other, both name one; the inner is newer."""
    named = [os.environ.get(variable, "") for variable in ("CODEX_THREAD_ID", "CLAUDE_CODE_SESSION_ID")]
    of_codex, of_claude = (find_session_file(session) if session else None for session in named)
    if of_codex and of_claude:
        is_inner = all(when(of_claude) > when(of_codex) for when in (find_first_time, find_change_time))
        return of_claude if is_inner else of_codex
    if any(named) and not (of_codex or of_claude):
        folders = " or ".join(str(find_client_folder(client)) for client in CLIENT_NAMES)
        raise Problem(f"session {named[0] or named[1]} has no transcript in {folders}; name one with --transcript")
    return of_codex or of_claude


def find_transcript(context: Context) -> Path | None:
    """The transcript that a flag names, else the running session's, else this project's newest."""
    if path := find_named_transcript(context) or find_running_transcript():
        return path
    for path in list_project_sessions(context.repo)[:1]:
        warn(f"reading this project's newest session, {path}")
        return path
    return None


def require_transcript(context: Context) -> Path:
    if path := find_transcript(context):
        return path
    raise Problem(f"there is no session for {context.repo.root}; name a transcript with --transcript")


def read_each(context: Context, paths: Sequence[Path], read: Callable[[Path], T]) -> Iterator[tuple[Path, T]]:
    """What `read` gives for each transcript. One that fails is skipped."""
    for number, path in enumerate(paths, 1):
        context.progress = f"Reading session {number} of {len(paths)}"
        try:
            yield path, read(path)
        except (Problem, OSError) as error:
            context.problems.append(f"skipped: {describe_error(error)}")


# ==== Session =========================================================================================================
# Views of a list of events: the user's messages as scored sentences, and what the calls prove about the work.
#
# A message is redacted when it is split into sentences. A score decides only what comes first, and no sentence is
# deleted on a guess.


# ---- Pastes ----------------------------------------------------------------------------------------------------------
# Which lines of a message the user wrote, and which they pasted.

MACHINE_LINE = r"""(?x)
    \s{0,9} (?:
        [>$│|⎿●⏺❯✗✓×{}] | @@ | \+\+\+                     # a quotation, a shell prompt, a table, a diff
      | // | /\* | \#[ ][a-z]                             # a comment
      | (?:def|class|func|fn|const|import) [ ] \S{1,60} (?: $ | [ (:]\W )
      | at[ ]\S{1,99}[ ]\( | File[ ]" | Traceback | E[ ]{3}
      | \S{1,200} :\d+ (?: [:)] | [ ]{2} )                # src/app.py:12:
      | \[? (?: [\d/-]{8,10} [ T] )? \d\d:\d\d:\d\d       # a time to the second
      | (?: [\w.]{1,40}(?:Error|Warning|Exception) | error|fatal|panic|hint|help|remote|usage ) (?: \[\w{1,9}\] )? :
      | (?: ERROR | WARN | INFO | DEBUG | FAIL(?:ED)? | PASS(?:ED)? ) \b
      | npm [ ] (?:WARN|ERR|warn|err)
    )
  | .{0,200} [^\s.!?,:] [ ]{2,40} \S .{0,200} [^\s.!?,:] [ ]{2,40} \S  # in columns
"""
# How both a log's line and a person's may start: with a label, a date or an indent.
DOUBTFUL_START = r"""(?x)
    \s{0,9} (?: \[? \d\d(?:\d\d)? [-/] \d\d [-/] \d\d \S* | \[ (?: \w{2,12} | [\d. ]{3,14} ) \] [ ]
              | (?i: error|warning|exception|fatal|hint|help|usage|info|debug ) : )
  | (?: [ ]{4} | \t ) \s{0,40} (?=[^\s\d*•-])
"""
MARKED_PASTE = r"(?s)<pasted_content\b[^<>]{0,60}>((?:(?!<pasted_content).)*?)</pasted_content\b[^<>]{0,60}>"
FENCE = "```"
SHORT_PASTE_LINES, SHORT_PASTE_SIZE = 5, 400  # a paste with more lines or characters becomes a pointer
WRAPPED_FROM = 55  # characters; a shorter line was not broken for its length
Passage = tuple[bool, list[str]]  # whether some neighbouring lines were pasted, and the lines


def is_bullet(line: str) -> bool:
    if line[:1].isdigit():
        return line[:5].lstrip("0123456789").startswith((". ", ") "))
    return line.startswith(("- ", "* ", "• "))


def is_lead_in(line: str) -> bool:
    return line.rstrip("*").endswith((":", "：")) or line.startswith("#")


def is_sentence(line: str) -> bool:
    return line.lstrip()[:1].isupper() and line.rstrip().endswith((".", "!", "?"))


def is_prose(line: str) -> bool:
    """Whether a line is a subheading or an item of a list, or is mostly plain words."""
    if line.lstrip().startswith(("## ", "### ")) or is_bullet(line.lstrip()):  # one # may start a comment in code
        return True
    words = [word.strip(".,;:!?()\"'*") for word in line[:SHORT_PASTE_SIZE].replace("'", "").split()]
    least_share = 0.5 if is_sentence(line) else 0.7
    return sum(word.isalpha() or not word.isascii() for word in words) >= least_share * len(words)


def goes_on_in_words(rest: str) -> bool:
    is_short_order = re.fullmatch(r"[ -]*[A-Za-z'’]+ [a-z][^=({:]{1,40}", rest)  # as "don't touch db/schema.sql"
    return bool(is_short_order) or (is_prose(rest) and (len(rest.split()) > 2 or not rest.isascii()))


def mark_machine_lines(lines: Sequence[str]) -> list[bool]:
    """Which lines have a form that only a log, a trace, a diff, code or quoted text has.

    One with a doubtful start is the user's if the rest is prose, unless it stands among others that are no sentences.
    """
    rests = [line[start.end() :] if (start := re.match(DOUBTFUL_START, line)) else None for line in lines]
    marks = [
        bool(re.match(MACHINE_LINE, line) or line.rstrip().endswith(("{", ");", "};")))
        or (rest is not None and not goes_on_in_words(rest))
        for line, rest in zip(lines, rests)
    ]
    is_typed_indent = [line[:1].isspace() and len(line) < WRAPPED_FROM for line in lines]
    labels = "".join(" " if rest is None or is_typed else "x" for is_typed, rest in zip(is_typed_indent, rests))
    for place, rest in enumerate(rests):
        if rest is not None and not is_sentence(rest):
            is_in_log = "xxx" in labels[max(0, place - 2) : place + 3]
            marks[place] = is_in_log or any(marks[max(0, place - 1) : place + 2])
    return marks


def group_lines(lines: Iterable[str], marks: Iterable[bool]) -> list[Passage]:
    """Lines as passages. A blank line belongs to the passage before it."""
    passages: list[Passage] = [(False, [])]
    for line, is_pasted in zip(lines, marks):
        if line.strip() and is_pasted != passages[-1][0]:
            passages.append((is_pasted, []))
        passages[-1][1].append(line)
    return passages


def unwrap_list_items(lines: Iterable[str]) -> list[str]:
    """Lines, with each list item that was broken for its length on one line: its indented rest would look like code."""
    groups: list[list[str]] = []
    goes_on_at = None  # the column at which the item above would go on
    for line in lines:
        text = line.lstrip()
        indent = len(line) - len(text)
        if text and indent == goes_on_at and not is_bullet(text):
            groups[-1].append(text)
        else:
            groups.append([line])
            goes_on_at = indent + text.index(" ") + 1 if is_bullet(text) else None
        if len(line) < WRAPPED_FROM:
            goes_on_at = None
    return [" ".join(group) for group in groups]


def split_by_form(lines: list[str]) -> list[Passage]:
    """The passages of lines in which nothing marks a paste."""
    lines = unwrap_list_items(lines)
    marks, is_after_prompt = mark_machine_lines(lines), False
    last = max((place for place, line in enumerate(lines) if line.strip()), default=0)
    for place, line in enumerate(lines):
        # A shell's prompt starts a paste, which a blank line ends. With none, the last line may have been typed.
        is_after_prompt = is_after_prompt and bool(line.strip()) and place < max(last, len(lines) - 1)
        is_after_prompt = is_after_prompt or line.lstrip().startswith(("$ ", "❯ ", "➜ "))
        marks[place] = marks[place] or is_after_prompt
    if len(lines) > SHORT_PASTE_LINES:
        for run in list_unlikely_runs(lines, marks):
            marks[run.start : run.stop] = [True] * len(run)
    return group_lines(lines, marks)


def list_unlikely_runs(lines: Sequence[str], marks: Sequence[bool]) -> Iterator[range]:
    """The long runs of lines that are not prose. An indented line or two of prose does not end one."""
    run: list[int] = []
    strays = 0
    for place, line in enumerate([*lines, "End"]):
        if not line.strip():
            continue
        if place < len(lines) and (marks[place] or not is_prose(line)):
            run, strays = [*run[: SHORT_PASTE_LINES + 1], place], 0
        elif (strays := strays + 1) > 2 or not line[0].isspace():
            if len(run) > SHORT_PASTE_LINES:
                yield range(run[0], run[-1] + 1)
            run = []


def split_at_fences(text: str) -> Iterator[Passage]:
    lines: list[str] = []
    is_fenced = False
    for line in text.splitlines():
        if line.count(FENCE) % 2 == 0:
            lines.append(line)
            continue
        before, _, after = line.partition(FENCE)
        yield from [(True, [*lines, before + FENCE])] if is_fenced else split_by_form([*lines, before])
        lines, is_fenced = [after if is_fenced else FENCE + after], not is_fenced
    yield from [(True, lines)] if is_fenced else split_by_form(lines)


def split_passages(message: str) -> Iterator[Passage]:
    """A message's lines, all of them and in order. A backslash before Enter is how a user types a line break."""
    parts = [message.replace("\\\n", "\n")]  # typed, then marked by the client as pasted, in turn
    if "</pasted_content" in message:
        parts = re.split(MARKED_PASTE, parts[0])
    if not "".join(parts[::2]).strip():  # a paste with nothing around it is the message
        parts = ["\n".join(parts)]
    for place, part in enumerate(parts):
        yield from [(True, part.split("\n"))] if place % 2 else split_at_fences(part)


def shorten_paste(lines: list[str]) -> list[str]:
    """The lines to quote of a paste: if it is long, one pointer with both its ends, since a log ends in its outcome."""
    lines = strip_lines(lines)
    if len(lines) <= SHORT_PASTE_LINES and sum(map(len, lines)) <= SHORT_PASTE_SIZE:
        return lines
    content = [line for line in lines if FENCE not in line]
    ends = " … ".join(clip(line, 22) for line in content[:1] + content[1:][-1:]).replace("… …", "…")
    return [f"[paste, {format_count(len(lines), 'line')}: {ends}]"]


def unwrap_lines(lines: Iterable[str]) -> list[str]:
    """Typed lines, with those that were broken in the middle of a sentence joined again."""
    groups: list[list[str]] = []
    previous = ""
    for line in map(str.strip, lines):
        if len(previous) >= WRAPPED_FROM and not previous.endswith((".", "!", "?", ":")) and line[:1].islower():
            groups[-1].append(line)
        elif line:
            groups.append([line])
        previous = line
    return [" ".join(group) for group in groups]


# ---- Cues ------------------------------------------------------------------------------------------------------------

# A sentence is read as terms: its words in lower case, without apostrophes and cut to six letters, single CJK
# characters, and these marks.
OPENING = "^"  # before the word that opens a clause, where an imperative would stand
PAUSE = ","  # any punctuation between clauses
END = "$"
TERM_LETTERS = 6

# Words that may stand before the opening of a clause.
LEAD_INS = word_set("""please pls plz ok okay also oh yes yeah yep well so now just hey btw fyi actually again
    important note remember rule reminder kindly ideally basically really simply definitely seriously still first
    lets good great cool thanks hmm ah alright right absolutely generally otherwise instead bitte""")
CLAUSE_STARTS = word_set(", and but then so though however or und aber et mais y pero mas и но а")
BEFORE_OPENING = {word[:TERM_LETTERS] for word in LEAD_INS}
BEFORE_CLAUSE = word_set("please pls lets") | {word[:TERM_LETTERS] for word in CLAUSE_STARTS}
RESPELT = {
    "dnt": "dont", "donot": "dont", "dotn": "dont", "nver": "never", "nevr": "never", "allways": "always",
    "alway": "always", "alwyas": "always", "alwasy": "always", "shoudl": "should", "shoud": "should", "onyl": "only",
    "u": "you", "ur": "your", "everytime": "every time", "shouldnt": "should not", "mustnt": "must not",
    "cannot": "cant", "nevermind": "never mind",
}  # fmt: skip
QUOTATION_MARKS = {"`": "CODE", '"': "QUOTE"}
SIGNS_OF_NAMES = (
    ("://", "URL"),
    *((sign, "PATH") for sign in "/\\"),
    *((sign, "CODE") for sign in "_.=({@"),
    *((sign, "NUMBER") for sign in "0123456789"),
)
PAUSE_MARKS = ",;:.!?()—–。，、；：！？"
WRAPPING = PAUSE_MARKS + "*_[]<>¿¡…-"

# Phrases and what they suggest. `a/b` is either word, `…` is any words in between, and `|` or a line's end ends a
# phrase. An idiom suggests nothing and hides its words from the other rows. Of several kinds, the upper one counts.
CUES = {
    "idiom": """
        ^ dont know/think/see/understand/get/remember/like/have/really/even/care/mind/you/we/they/i/worry
        ^ never seen/been/got/saw/had/was/heard/liked/worked/works/logs/happens/happened
        ^ always fails/returns/shows/gets/the | ^ keep going/on/working/trying/at/up | keep in mind | not worry/see/know
        must have been/got/a/the | is/are/was never | must be a/an/the/something
        ^ no idea/worries/problem/luck/thanks/error/errors/need/rush/clue/longer/matter/output
        ^ no change $/, | ^ no funciona/sé/hay/es | 要不要 | 特别 | 区别 | 分别 | 别的 | 识别 | 级别 | 不得不 | ないです
    """,
    "withdrawal": """
        what i said about | ^ scratch/scrap/forget/disregard/ignore what/everything i
        ^ scratch/scrap/forget/disregard/ignore/drop/lift my/the/that … rule/restriction/constraint/ban/instruction
        ^ scratch/scrap/forget/disregard/ignore my earlier/previous | changed my mind | i was wrong about
        no longer applies/holds/need/frozen | doesnt apply anymore | feel free | change of plan/plans
        is/are fine/ok/okay/allowed now/again/after | is/are now fine/ok/okay/allowed | is lifted/unfrozen | fair game
        you/we can/may now | you can/may … now/anymore $ | whatever you like/want
        ^ we/weve moved/switched/migrated to/from/off | ^ we have moved/switched/migrated to/from/off
        ^ vergiss/oublie/olvida/esquece/esqueça/забудь | 现在可以 | 撤回 | 作废 | 忘れて | てもいい | 잊어
    """,
    "retraction": """
        ^ scratch/scrap/forget/disregard/ignore/cancel/strike that/it ,/$/last | ^ never mind | ^ nvm
        take that/it back | on second thought/thoughts | 算了 | 取り消 | 취소
    """,
    "correction": """
        ^ no/nope/nah/nein/non/não/нет , ^ | ^ nope $ | ^ wrong/incorrect/correction/falsch/faux/errado/неверно
        thats/youre/its/is wrong/incorrect/backwards ,/$ | thats/its the wrong | thats/its not right/correct/true/how
        not what i | i meant/said/told | you misunderstood/misread | ^ not that/quite/like
        ^ 不对/不是/错了/違い/違う/いいえ/아니/틀렸
    """,
    "permit": """
        you can/may | go ahead | is/are/its/thats fine/ok/okay/allowed | fine/ok/okay/safe/allowed to | no need
        anymore | after all | instead $ | actually ^/,/lets | ^ switch … to/back | ^ forget/scratch/scrap/disregard
        darfst/kannst/peux/puedes/pode/можно | 可以
    """,
    "hold": """
        ^ hold off/back | ^ dont/not/no … yet/until/till | ^ do not … yet/until/till | ^ wait until/till
    """,
    "gate": """
        ^ wait for my/me/approval/confirmation | ask/tell/show/warn/ping me … first/before | check/confirm with me
        ^ ask/confirm first/before | unless/until i/ive/told/asked/explicitly | without asking/my
        my approval/permission/confirmation | ^ stop/pause and ^ ask/wait/tell | ^ stop/pause after/before/when/if
    """,
    "prohibition": """
        ^ dont/never/avoid/refrain | ^ no dont | ^ do not | lets ^ not | try/sure not to | can/could you/we not
        dont/never touch/change/modify/edit/commit/push/add/delete/remove/ever/use/write/put
        should/must/shall never/not | i/we dont/never want | i/we do not want | dont like … when you | i hate when/it
        ^ no new/more/extra/force/changes | ^ no … in/on our/any/commits/code | off limits | out of scope/bounds
        ^ stop/quit adding/using/doing/making/writing/asking/putting/creating/changing/running/trying/saying
        is/are forbidden/banned/frozen | not/isnt/arent allowed/permitted | under no | ^ hands/stay off/away/out
        cant exceed/change/break/touch/depend | want to avoid
        is/are not to/yours | is/are read only | , ^ not in/on/by
    """,
    "keep": """
        ^ keep/preserve/maintain/retain/stick/stay/respect | ^ leave … alone/untouched/unchanged/intact
        ^ leave … as is/it/they | must/should/to stay/remain | stays/remains as/the/untouched/unchanged | to stick to
        can/could you/we keep/stick | important/want/need/like/has/have to keep
    """,
    "scope": """
        ^ only ever/touch/change/edit/modify/work/use/do/add/commit/push/run/fix/write/read/update/test/ask
        should/must/were/we/you only | ^ limit/restrict/confine the/your/yourself/changes | ^ focus only
        you may/can only | nowhere else
    """,
    "reserved": """
        ill/i … myself | ill/will handle/commit/push/merge/deploy | ill be the one | is my job/call/decision
    """,
    "habit": """
        ^ always | should/must/we/you/to always | i always want/need | from now/here on | going/moving forward
        ^ in future/general | ^ in the future | ^ next time | for the rest of | whenever | every/each/any time you
        ^ when/before/after you/committing/pushing/merging | when in doubt | ^ one … per | as you go | at all times
        after/before each/every/any | from this point | in this repo/project/codebase | in/with your answers/replies
    """,
    "preference": """
        ^ prefer/favor/favour | i/we/id prefer/rather | would prefer/rather | ^ use … not/never/instead/rather
        ^ we use … here/everywhere
        ^ reply/respond/answer/speak/talk/write … in english/german/french/spanish/portuguese/japanese
        british/american spelling/english | ^ call/address me
        ^ talk/speak to me | ^ be brief/concise/blunt/direct
    """,
    "requirement": """
        must | ^ every/each/all/any … should/needs/need | ^ every/each/all/any … has/have to | has/have to be
        remember ,/^ | important/rule/rules/constraints/conventions , | important/essential/crucial that/to
        ^ make sure … always/never/every/each/all | our convention/rule/policy | no exceptions
    """,
    "fact": """
        fyi/btw/note/because/since/means/lives/located/installed/hosted/renamed/decided/chose/picked | ^ our/my
        we use/are/have/dont | i use/have/am | im using/on | is called/in/at/on | runs on | go with | there is no
        for future/your reference
    """,
    "step": """
        yet | for now | for the moment | this time/once/one | right now | at the moment | today | ^ wait/hang
        just ^ explain/tell/show/answer/look/check/validate/describe/list/give/investigate/review/report/read/plan
        ^ only explain/tell/show/answer | change/fix/do/edit/implement/modify/touch anything | any code/changes/edits
        ^ dont … it/this/that/them/those $ | ^ before we/i | ill handle it/this/that | id prefer | whenever i
    """,
    "doubt": "maybe/perhaps/guess/might/wonder/whether/why | used to",
    "hearsay": "says | docs/he/she/they say/said",
    "redirect": """
        ^ stop/wait/abort/cancel/abandon/undo/revert/halt | ^ hold/hang on | actually lets | lets … instead
        ^ forget/scrap/scratch/drop/ditch that/this/it/about/the | ^ switch to/back | start over | change of plan/plans
        were/im dropping/scrapping | ^ stopp/arrête/pare/стоп | 停下/やめて
    """,
}
# The same for other languages. The weights know few of their words, so there the cues do most of the ranking.
FOREIGN_CUES = {
    "gate": "pregúntame/chiedimi/спрашивай | frag mich | me pergunte/avise | 先问/確認を/물어봐",
    "prohibition": """
        niemals/keinesfalls/vermeide/verboten/tabu | bitte ^ nicht/nie/kein/keine/keinen | ^ nie/keine/keinen
        ^ ändere/fass/benutze/verwende/nutze/lösch/lösche/committe/pushe/füge/mach/schreib … nicht/nichts/nie/kein/keine
        darf/darfst/dürfen … nicht/nie/keine | ^ ne … jamais | évite/évitez/interdit | ^ pas de
        ne touche/touchez/modifie/change/changez/supprime/fais/pousse/mets | ^ nutilise/najoute/ninstalle
        no toques/cambies/modifiques/hagas/borres/añadas/agregues/subas/edites/elimines/instales/uses/utilices
        ^ nunca/jamás/jamais/evita/evite/mai | prohibido/proibido/vietato | nooit/nigdy/asla
        não/nao mexa/altere/mude/use/faça/apague/adicione/edite/remova/crie/deve
        ^ non toccare/modificare/usare/cambiare/aggiungere/fare | никогда/нельзя/избегай/запрещено
        не трогай/меняй/используй/добавляй/удаляй/пиши/делай/коммить/пушь/запускай
        不要/不许/不准/不得/禁止/请勿/切勿 | ^ 别 | 不能改/不能动/不能用
        ないで/ないこと/てはいけ/てはなら | 지마/지말/금지/면안
    """,
    "keep": "^ behalte/mantén/mantenha/garde/gardez/mantieni/сохраняй | 保持 | のままに | 유지해",
    "habit": """
        ^ immer/siempre/sempre/toujours/всегда/zawsze | ab jetzt/sofort | in zukunft | grundsätzlich
        künftig/désormais/dorénavant/впредь/отныне/voortaan | vanaf nu | od teraz | bundan sonra | с этого момента
        ^ verwende/benutze/nutze/schreib/schreibe/antworte/führe/frag/halte … immer/nur/jedem/bevor
        ^ utilise/écris/réponds/lance/fais/demande/usa/use/utiliza/escribe/escreva/ejecuta … toujours/siempre/sempre
        partir de ahora/agora/maintenant | ahora en adelante | agora em diante | pra frente | dora in poi
        cada vez que | siempre/sempre que | chaque fois | avant/après chaque | ogni volta | перед каждым
        以后/今后/从现在/始终/一律/统一用 | 每次 … 都/先 | 今後/これからは/以降/必ず/常に/毎回/ようにして
        앞으로/이제부터/항상/매번/반드시/절대
    """,
    "preference": """
        ^ háblame/respóndeme/responde/responda/fale/parle/réponds/antworte/sprich/rispondi/parlami/отвечай/говори
        en español/français/castellano | auf deutsch/englisch | em português | in italiano | на русском
        prefiero/prefiro/préfère/bevorzuge/preferisco/предпочитаю | ^ используй/пиши | 用中文/日本語で/한국어로
    """,
    "requirement": """
        muss/müssen/doit/doivent/debe/deben/moet/musi/должен/должны/обязательно | tem/tiene que
        ^ recuerda/lembre/ricordati/запомни | 必须/务必/只能/记得/记住 | ルール | 규칙
    """,
}
RULE_KINDS = ("hold", "gate", "prohibition", "keep", "scope", "reserved", "habit", "preference", "requirement")
FORBIDDING = ("hold", "gate", "prohibition", "scope", "reserved")
REVISIONS = ("withdrawal", "retraction", "correction", "permit")
GAP = "…"

STOP_WORDS = LEAD_INS.union(
    CLAUSE_STARTS,
    word_set("""the a an any all some this that these those it its to of in on at for from with by as about into is
    are was be been do does dont no not never always only must should can could may will would you your we our us i
    me my im ill ive they them what when if until unless before after yet there here have has had get make use using
    keep leave let add new want need said sure fine go ahead up out one thing things anything else more than ever
    forget scratch ignore earlier feel free anymore longer mind change file files code id like ask were youre which
    how"""),
)


def list_word_terms(word: str) -> list[str]:
    """The terms of one word in lower case."""
    if word in RESPELT:
        return RESPELT[word].split()
    if word.isascii():
        return [word[:TERM_LETTERS]]
    spaced = "".join(f" {letter} " if letter >= FIRST_CJK else letter for letter in word)
    return [part[:TERM_LETTERS] for part in spaced.split()]


@lru_cache(50_000)
def list_chunk_terms(chunk: str) -> tuple[str, ...]:
    """The terms of what stands between two spaces. All names of one sort, such as paths, are one term."""
    if chunk in QUOTATION_MARKS.values():
        return (chunk,)
    chunk = chunk.lower().replace("'", "").replace("’", "")
    bare = chunk.strip(WRAPPING)
    if not bare:
        return (PAUSE,)
    if bare.isalpha():
        terms = list_word_terms(bare)
    elif max(bare) < FIRST_CJK and (sorts := [sort for sign, sort in SIGNS_OF_NAMES if sign in bare]):
        terms = sorts[:1]
    else:
        parts = (letter if letter.isalnum() else f" {PAUSE} " if letter in PAUSE_MARKS else " " for letter in bare)
        terms = [term for word in "".join(parts).split() for term in list_word_terms(word)]
    if chunk.rstrip("*_")[-1] in PAUSE_MARKS:
        terms.append(PAUSE)
    return (PAUSE, *terms) if chunk.startswith("(") else tuple(terms)


def split_terms(text: str) -> list[str]:
    """A sentence's terms: "OK, don't touch src/db." gives `ok , ^ dont touch PATH $`.

    Each piece of code and each quotation is one term, since what they say is not the user's say.
    """
    text = text.replace("“", '"').replace("”", '"')
    for mark, name in QUOTATION_MARKS.items():
        if mark in text and text.count(mark) % 2 == 0:
            text = f" {name} ".join(text.split(mark)[::2])
    terms, is_opening = [], True
    for term in chain.from_iterable(map(list_chunk_terms, text.split())):
        if term in BEFORE_CLAUSE:
            is_opening = True
        elif is_opening and term not in BEFORE_OPENING:
            terms.append(OPENING)
            is_opening = False
        terms.append(term)
    return [*(terms[:-1] if terms[-1:] == [PAUSE] else terms), END]


def list_grams(terms: list[str]) -> set[str]:
    """Each term, and each pair of neighbours as `one+other`."""
    return {*terms, *map("+".join, zip(terms, terms[1:]))}


def list_wordings(phrase: str) -> list[list[str]]:
    """The terms of each way to say a cue's phrase."""
    wordings: list[list[str]] = [[]]
    for slot in phrase.split():
        choices = [list_word_terms(word) for word in slot.split("/")]
        wordings = [start + choice for start in wordings for choice in choices]
    return wordings


class Cue:
    """One phrase of the tables above."""

    def __init__(self, rank: int, label: str, phrase: str, is_foreign: bool) -> None:
        self.order = rank, phrase
        self.label = label
        self.phrase = phrase
        self.is_foreign = is_foreign

    @cached_property
    def parts(self) -> list[list[str]]:
        """What stands before and after its gap, each as the runs of terms that match it."""
        return [[f" {' '.join(terms)} " for terms in list_wordings(part)] for part in self.phrase.split(GAP)]

    def match(self, line: str) -> str:
        """The terms of `line` that the phrase starts with, if all of the phrase is there."""
        starts, *later = self.parts
        for start in filter(line.__contains__, starts):
            if not later or any(end in " " + line.partition(start)[2] for end in later[0]):
                return start
        return ""


@cache
def index_cues() -> dict[str, list[Cue]]:
    """The cues, by the term or pair of terms that they start with."""
    index: dict[str, list[Cue]] = {}
    for rank, (label, phrases) in enumerate(CUES.items()):
        for is_foreign, row in (False, phrases), (True, FOREIGN_CUES.get(label, "")):
            for phrase in filter(str.strip, row.replace("\n", "|").split("|")):
                cue = Cue(rank, label, phrase, is_foreign)
                for terms in list_wordings(" ".join(phrase.partition(GAP)[0].split()[:2])):
                    index.setdefault("+".join(terms[:2]), []).append(cue)
    return index


def find_cues(terms: list[str], grams: set[str]) -> dict[Cue, str]:
    """The cues in a sentence, in the order of their rows, each with the terms that it starts with."""
    index, line, found = index_cues(), f" {' '.join(terms)} ", {}
    for cue in sorted({cue for start in index.keys() & grams for cue in index[start]}, key=lambda cue: cue.order):
        run = cue.match(line)
        if run and cue.label in ("idiom", "retraction"):  # "never mind" forbids nothing
            line = line.replace(run, " ")
        if run and cue.label != "idiom":
            found[cue] = run
    return found


@lru_cache(20_000)
def list_word_stems(word: str) -> tuple[str, ...]:
    if word[-1] >= FIRST_CJK:
        return tuple(word[place : place + 2] for place in range(len(word) - 1))
    stem = word.removesuffix("ing").removesuffix("ed").rstrip("se")[:TERM_LETTERS] or word
    return () if word in STOP_WORDS else (stem,)


def list_stems(text: str) -> list[str]:
    """What a sentence is about, roughly: its rarer words without their endings, and pairs of CJK characters."""
    return list(dict.fromkeys(chain.from_iterable(map(list_word_stems, split_words(text)))))


# ---- Weights ---------------------------------------------------------------------------------------------------------

# Written by `make fit`; do not edit. After each number stand the features that add so many tenths to a score.
WEIGHTS = """
+13: cue:rule
+12: cue:prohibition
+10: cue:fact develo machin possib
+9: copilo cue:requirement projec size:sentence1 use
+8: cue:gate cue:habit deploy is keep meanin pro repo
+7: cue:keep de has once outcom sequen window you
+6: antes ask before docker expect forked gh longer only public size:message1
+5: ^+be ^+you agains approv are as automa be checke cue:step dev do during each github go ill implem need
    over page para plans reposi runner tdd throug typesc users utiliz workfl your youre
+4: ^+for ^+não ^+we ainda always any asking assume backen carefu chance client creden cue:permit das delega
    deprec disagr discus do+not em end:exclamation end:stop ensure env finali for+now git glance good in+PATH
    intern me meanin+commit mirror not não pr precis ser servic size:sentence3 source stays stick subage task
    tasks terms things to toolin trabal transf unless using uv vc web where why work
+3: ^+any ^+ill ^+make ^+no ^+not a+new accept agents ai antes+de app beside betwee btw build bump cada cat
    class cluste code codex commit contex cue:redirect cycles databa delive during+the e else encoun entire+is
    esta etc ever focus follow for go+throug going got+a hard harnes heres host i+have id in+terms includ
    indivi is+CODE is+a is+deploy its javasc just+^ later less lintin mainta mentio mid mind mobile names
    need+it needs never no+longer nodes note nothin number often oh on onelin opus other others our pipeli
    port positi pra primar privac procee produc projet questi ram range rate really record redis refere report
    requir run+CODE runner+$ safe said saved scale second+$ send sets setup single size:message2
    size:sentence4 small softwa stop strong style sure system testes the+gh the+produc thinki thread to+change
    to+not track until user valida very way we+do were whole will window+$ worker works write yet+$ や よ 意
+2: ,+lets ,+please ,+so CODE+$ CODE+that PATH QUOTE+instea ^+cant ^+e ^+each ^+follow ^+if ^+ignore ^+im
    ^+includ ^+keep ^+nothin ^+plan ^+procee ^+redis ^+thats ^+utiliz ^+valida ^+write a+positi a+team about
    accoun act adapt add+$ addres agent+$ along altera am am+the amount and and+then app+, approa archit
    as+much ask+me at+the automa+$ avoid backwa be+part behavi+is being believ benchm bias binary branch+,
    branch+name browse budget camelc can+only change+when checke+out classe claude+code come commit+$ commun
    concer connec consol consta contra coordi corres couple covere create+the criter cue:preference dashbo
    dashes data days defini develo+$ did dont dont+have drop drop+the dry each+other each+time easily eat
    else+$ emails engine englis errado etc+$ every everyw exactl except execut facing faça featur featur+$
    flow folder follow+this for+URL forgot forwar free fricti friend from from+there fronte fyi genera got
    guidel has+to has:capitals hash have helpin hope howeve html i+said id+, if+you ignore im implem+this
    implme in in+any in+mind instea+of instru interf into is+NUMBER is+checke is+curren is+for is+now
    is+really is+where it+, it+for it+right item its+just just+a just+got keep+going kept key+$ know langua
    larger launch leave level librar linux macos made main make make+sure manage master materi me+questi minor
    mocks most much+as necess need+to new+branch no note+^ nothin+else now+, o of+QUOTE of+data of+work or org
    os outcom+$ own passes per phase plan planni play port+NUMBER possib+for presen pretty princi privat
    projec+$ proxy push+to put querie refer repo+, reques reusab rode round rule run+git same+pr scope scratc
    second see+the senten server servic+, servin should+run showca simple simpli sistem size:sentence5 solid
    solve sounds stat state state+and store suffic só tablet tabs taken talks task+$ team terms+of that+CODE
    thats the+benchm the+dev the+expect the+only the+plan the+repo the+source the+test the+way there+are
    think+we this+in ticket time to+CODE to+do to+go traces truth try+to upon urls usar use+PATH via we+are
    week weve when when+you wherea while with words work+it work+to workfl+$ worktr yet you+create you+do
    you+need you+should you+try youll youve zero é か こ そ ち は 使 境 方 環 直
+1: ,+also ,+well CODE CODE+of CODE+on NUMBER+NUMBER NUMBER+or PATH+but PATH+is URL+, ^+api ^+assume ^+connec
    ^+contin ^+data ^+discus ^+entire ^+green ^+hard ^+heres ^+i ^+leave ^+mentio ^+o ^+read ^+reques ^+servic
    ^+stick ^+typesc ^+use ^+using ^+want ^+were ^+work a+good a+pr adding addres+this agente agents+to
    along+the also+want always+use ambigu analyt analyz analyz+the anythi anythi+$ apis are+made are+still
    as+is as+possib as+you asking+me at+a attach+to attack be+found be+great be+very become believ+we bit+more
    bound branch+from by+NUMBER by+a can+also can+see change cheape check+it claim cloud code+$ collea
    commit+anythi compat compla compon constr contro conven cue:foreign cue:hold data+and data+for day db
    decomp design deskto detail+, deve did+you diff differ+is displa displa+$ do+in do+it e+a edit end endpoi
    ends entity env+, erro erro+$ está eventu execut+a experi+$ explic+$ fill fix+NUMBER follow+the for+future
    for+this found+in friend+$ front front+end fronte+$ fuckin genera+a goal going+forwar good+, grab green
    guide handle has:name have+to have+zero here+, hey hosted i+am i+believ i+can i+got i+will ideas if+it
    import in+one ingest inspec instru+$ integr+it into+PATH is+as is+instal is+runnin is+that issue+,
    it+didnt it+to just kind known la leaks legacy lets+just lettin level+$ level+, make+change make+that
    margin markdo+file match+the me+to meant meant+to mentio+in meta minima minimu mode+$ moment moment+$
    monito name naming needs+to new+change next+phase not+an not+edit number+in of+my off+the only+have
    only+implem orches others+$ our+own over+the page+is plan+$ platfo please please+^ possib+$ pr+$ pr+,
    pr+and prefix proble+, proof propos protot rather react reckon recomm+on redesi refer+to relati releva
    repo+is review+, same same+for self sem serial should+be signal size:message3 size:message5 someti
    sounds+good source+of starts state+$ storag style+$ sub subjec sync+$ system+$ takes taking talks+to
    that+are that+in that+its that+will the+diff the+implem the+projec the+public the+reason the+servic
    the+tests the+versio the+work them+$ this+, this+way those throug+the to+build to+check to+ensure
    to+genera to+main to+prompt to+resear to+restar to+store to+that todas todos top+of touch truth+$ two
    up+to update+all update+this user+facing uses+CODE using+CODE using+QUOTE valida+$ want we+actual we+can
    we+ensure we+know we+not we+should we+were weight well+^ when+it why+its with+me with+real work+in
    write+the yeah+^ yes+^ you+dont you+just you+see yourse け め 起
-1: CODE+as PATH+, QUOTE+, ^+agent ^+could ^+everyt ^+give ^+have ^+open ^+que ^+remove ^+should ^+tell ^+that
    ^+try ^+update ^+where ^+will ^+would a+little a+plan able+to accord add+a add+the adopt again+$ again+,
    ah aligne all all+$ alread and+also anymor around arquiv attrib audit back+to better bit black body brains
    branch+and bring bugs built but+^ call captur cards carry cases charts chat check+if cleanu click closed
    collec coming commit+, consis copy couldn count criar cue:reserved deleti depois differ direct+$ disabl
    discov distin do+you doc docs either email enhanc entire+cli errors especi este estão eu exerci exist
    explan expose extern fails fallba fazer feels fields find fixing for+CODE full gitign give+me given
    go+ahead gone havent head hit how+to http human i i+need icon if+its if+there implem+$ improv incorr index
    inside instea+^ integr is+it is+just is+there it+seems learni likely line+NUMBER lists llm local logic
    lost main+$ main+, make+the makes making matche maybe me+a merge migrat minha mise nas new next not+have
    not+sure now+$ npm observ of+CODE offeri ok old on+$ one+$ open otherw out outlin outro outsta overal
    page+$ parent parse pass passed persis places plan+, player please+$ points proces quite ran raw recomm
    redact ref regula reliab removi rename replay repo+$ repres revisi rewrit right same+as saying says screen
    scroll securi seems+to short should+we sim simula size size:message4 slow smoke so someon soon sort space
    split starti steps stuff super sync tab tell tem the+follow the+latest the+result the+second the+sessio
    the+table then+^ theyre this+one times timest to+make to+see to+this today token tracke tracki unnece up
    use+CODE verbos way+to we+just we+need what+is when+the white will+be wire wonder workin+in wrappe writin
    yep yes+, え で ど れ 上 存 示
-2: ,+, CODE+, CODE+in NUMBER+for PATH+and QUOTE ^+CODE ^+all ^+before ^+check ^+commit ^+go ^+how ^+implem
    ^+is ^+move ^+push ^+see ^+since ^+when ^+which a a+CODE above agree all+of alrigh also also+^ anyway
    aparec appear argume artifa away axis b backgr based+on basica been behind below best bootst both bottom
    bug cache calcul card circle clean colors como conden confli confus contai contin correc covera create+a
    cue:withdrawal custom decide deep delete determ dialog dispat doesnt dont+need double down dropdo easy
    empty enviro exampl exists exit expand extrac fact fetch few files findin first flag fresh frozen funcio
    functi gemini go+with groups guess had have+a health home i+think idle if+the indica initia instal is+the
    issue it it+$ it+in ive json lets lets+^ lint list loaded logo logs look+at lot make+it match may means
    medium merged mergin method module mostra multi multip nice not+be notice now+^ object okay one option ou
    passin person plugin point por post pre previo provid push quick re refs releas remain remove+the render
    reset respec respon resume risk root sandbo search seen separa set showin shown shows side simila
    size:sentence6 skip so+^ someho someth somewh sorry stale status strate stuck succes such summar suppor
    tables ter testin tests+$ text thanks that+we the+QUOTE the+agent the+curren the+data the+first the+last
    the+new timeou to+a to+add to+create to+fix toggle top trace trigge true turn updati url use+the ux value
    values vs wait wanted warnin when+i with+the work+on worked worth writte x yaml yeah yes い き く す せ た も ー 実
-3: ,+or BIAS ^+create able add ahead an apenas calls check checks clear close color column config confir
    cue:retraction da date descri does draft duplic enable explai fail feel field file fine fix for+the header
    high hooks image in+the intera invest is+not is:list left lines little log looks manual mean metada modifi
    more move now of+the progra prompt proper rebase relate return revert row seeing settin should+not show
    table tela the the+CODE thing this+$ to+the tool total type um valid view visibl was we+have さ て の ま を
-4: NUMBER+, ^+can added again agent anothe back based but can+you comman compar curren define ele even failed
    filter get give group hook inform last missin na output remote runs see some still then there transc
    update whats wrong
-5: case conten could create gettin help latest like messag since take they think this would
-6: checkp cue:hearsay end:question if look target which
-7: button error how is:item remove seems select sessio size:sentence2 these
-8: end:colon what
-9: cue:doubt
-10: $
-14: ^
-18: is:question
"""


@cache
def load_weights() -> dict[str, int]:
    """Each feature's weight in tenths."""
    weights, weight = {}, 0
    for word in WEIGHTS.split():
        if word.endswith(":"):
            weight = int(word[:-1])
        else:
            weights[word] = weight
    return weights


def scale_for(features: Collection[str]) -> float:
    """What one feature of a sentence counts for. Among many it counts less, or length alone would decide."""
    return float((25 / len(features)) ** 0.5)


# ---- Sentences -------------------------------------------------------------------------------------------------------

PASTED_SCORE = -20.0  # below any of the user's own
RULE_SCORE, LASTING_SCORE = -1.5, 0.0  # from here on, a sentence with a cue reads as a rule, and as one that lasts
LONGEST_SENTENCE, LONGEST_LASTING, LONGEST_JOINED_LIST = 400, 200, 360  # characters
PULL_OF_MESSAGE = 0.3  # how far a score moves towards its message's mean: what matters comes in company
WITHDRAWING = ("withdrawal", "retraction")
ASKING = word_set("what why how where which who whats hows is are was does did has should shall am isnt arent doesnt")
ENDINGS = {".": "end:stop", "!": "end:exclamation", "?": "end:question", ":": "end:colon"}
POLITE = word_set("can+you could+you would+you can+we could+we please")
PRONOUNS = word_set("it its them they theyre otherw")  # terms, so "otherwise" is cut to six letters
POINTING = word_set("^+this ^+that ^+thats ^+these ^+those this+$ that+$ those+$ there+$")
MOMENT_WORDS = word_set("when before after once")
FOR_ALL_TIME = word_set("always never each every")


class Sentence:
    """One sentence of a message, or a short list with its lead-in, and what its wording suggests."""

    message: Message
    place = 0  # in its message
    score = PASTED_SCORE  # the log-odds that the model will need it later
    kind = ""  # one of `RULE_KINDS`, if it reads as a rule
    revises = ""  # one of `REVISIONS`, if it may take something back
    is_lasting = False  # it reads as a rule that is not for one step
    opens_with_rule = False  # "update the docs to always name the flag" does not
    points_back = False  # it has a pronoun for its subject
    asks = False
    leans_on: Sentence | None = None  # the sentence that it needs before it, or its list's lead-in
    is_dropped = False  # by `unpin`

    def __init__(self, text: str, role: str = "prose", is_whole: bool = True) -> None:
        self.text = text  # verbatim, but a long paste or an attachment is a pointer
        self.role = role  # or list (with its lead-in), item (under a lead-in), bullet (under none) or paste
        self.is_whole = is_whole  # it is a full sentence, and nothing suggests that its words are someone else's

    @property
    def is_typed(self) -> bool:
        return self.role != "paste"

    @property
    def key(self) -> tuple[int, int]:
        return self.message.at, self.place

    @cached_property
    def stems(self) -> list[str]:
        return list_stems(self.text)

    @property
    def decision(self) -> str:
        """withdrawal, correction, refusal, answer or empty."""
        if self.message.how in (REFUSAL, ANSWER):
            return self.message.how
        return {"retraction": "withdrawal", "permit": ""}.get(self.revises, self.revises)

    @property
    def is_explained_by_next(self) -> bool:
        """Whether it is like "No, that's wrong.", which says nothing without what follows."""
        return self.revises in ("correction", *WITHDRAWING) and len(self.text) < 40

    def read_wording(self, count: int) -> tuple[set[str], list[str]]:
        """Its features, in a message of `count` sentences, and the labels of its cues."""
        text = self.text.partition(" ")[2] if is_bullet(self.text) or self.text.startswith("/") else self.text
        start = re.match(DOUBTFUL_START, text)
        terms = split_terms(text[start.end() :] if start else text)
        features = list_grams(terms)
        cues = find_cues(terms, features)
        rule_cues = {cue: run for cue, run in cues.items() if cue.label in RULE_KINDS}
        self.asks = only_asks(self.text, terms, features)
        self.points_back = not (PRONOUNS.isdisjoint(terms[:7]) and POINTING.isdisjoint(features))
        self.opens_with_rule = bool(rule_cues) and opens_with_any(terms, rule_cues.values())
        rest = text.partition(" ")[2]
        longer_words = [] if rest.islower() else [word for word in rest.split() if len(word) > len("OK")]
        holds = {
            ENDINGS.get(text[-1:], ""): text[-1:] in ENDINGS,
            "has:name": any(map(str.istitle, longer_words)),
            "has:capitals": any(map(str.isupper, longer_words)),
            "is:question": self.asks,
            "cue:rule": rule_cues and not self.asks,
            "cue:foreign": rule_cues and any(cue.is_foreign for cue in rule_cues) and not self.asks,
        }
        features.update(filter(holds.get, holds), (f"cue:{cue.label}" for cue in cues), [f"is:{self.role}"])
        features.update((f"size:message{count.bit_length()}", f"size:sentence{len(terms).bit_length()}"))
        return features, [cue.label for cue in cues]

    def judge(self, count: int) -> None:
        features, labels = self.read_wording(count)
        weights = load_weights()
        self.score = (weights["BIAS"] + sum(filter(None, map(weights.get, features))) * scale_for(features)) / 10
        if self.asks or not labels:
            return
        self.revises = next((label for label in labels if label in REVISIONS), "")
        if self.score >= RULE_SCORE and {*WITHDRAWING, "hearsay"}.isdisjoint(labels):
            self.kind = next((label for label in labels if label in RULE_KINDS), "")
        # "Don't change anything" is for one step, but not "… anything in db/".
        is_for_a_step = "step" in labels and features.isdisjoint(("anythi+in", "anythi+under"))
        is_plain = len(self.text) <= LONGEST_LASTING and not is_lead_in(self.text.rpartition("\n")[2])
        is_firm = self.score >= LASTING_SCORE and not is_for_a_step and {"hold", "doubt"}.isdisjoint(labels)
        self.is_lasting = bool(self.kind) and is_plain and is_firm


def only_asks(text: str, terms: list[str], grams: set[str]) -> bool:
    """Whether a sentence is a question. "Can you keep it small?" is a request."""
    opening = terms[terms.index(OPENING) + 1] if OPENING in grams else ""
    if text.rstrip("!) ").endswith(("?", "？", "吗", "か。")):
        return POLITE.isdisjoint(grams) and opening not in ("dont", "never")
    return opening in ASKING and not text.endswith((".", "!", ":"))


def opens_with_any(terms: list[str], runs: Iterable[str]) -> bool:
    """Whether a sentence's first clause has one of some cues, and is not of one moment like "when you are done"."""
    first, second, *_ = *(place for place, term in enumerate(terms) if term == OPENING), len(terms), len(terms)
    clause = terms[first:second]
    is_a_plan = "well" in terms[:first]  # "we'll" loses its apostrophe
    if not clause or is_a_plan or (clause[1] in MOMENT_WORDS and FOR_ALL_TIME.isdisjoint(clause)):
        return False
    # "to always" and "in this repo" also stand inside requests, so they count only where they open the clause.
    wanted = (f" {OPENING}{run}" if run.startswith((" to ", " in ")) else run for run in runs)
    return any(run in f" {' '.join(terms[:second])} " for run in wanted)


def split_run_on(sentence: str) -> list[str]:
    """A sentence in parts that are short enough to quote, cut between clauses where it has any."""
    parts, start = [], 0
    while len(sentence) - start > LONGEST_SENTENCE:
        low, high = start + LONGEST_SENTENCE // 3, start + LONGEST_SENTENCE * 3 // 4
        cuts = (sentence.find(mark, low, high) for mark in ("; ", ", and ", ", but ", " and ", ", ", "，", " "))
        end = next((cut + 1 for cut in cuts if cut >= 0), high)
        parts.append(sentence[start:end])
        start = end
    return strip_lines([*parts, sentence[start:]])


def split_line(line: str, role: str) -> Iterator[Sentence]:
    """A line's sentences. Those within a quotation are not the user's."""
    quotes_are_paired = line.count('"') % 2 == 0
    is_in_quotation = is_introduced = False
    for text in split_sentences(line):
        has_odd_quote = quotes_are_paired and text.count('"') % 2 == 1
        is_quoted, parts = is_in_quotation or (has_odd_quote and text[0] == '"'), split_run_on(text)
        for part in parts:
            yield Sentence(part, "paste" if is_quoted else role, is_whole=len(parts) == 1 and not is_introduced)
        is_introduced = is_introduced or ": " in text  # as after "The tooltip should say:"
        is_in_quotation ^= has_odd_quote


def split_typed(lines: list[str]) -> Iterator[Sentence]:
    """The sentences of typed lines. A short list is one with its lead-in, since neither stands alone."""
    unread, is_introduced = deque(unwrap_lines(lines)), False
    while unread:
        line, items = unread.popleft(), []
        while is_lead_in(line) and unread and is_bullet(unread[0]):
            items.append(unread.popleft())
        sentences = list(split_line(line, "bullet" if is_bullet(line) else "prose"))
        joined = "\n".join([sentences[-1].text, *items])
        if 0 < len(items) <= 6 and len(joined) <= LONGEST_JOINED_LIST:
            sentences[-1] = Sentence(joined, "list")
        else:
            sentences += [sentence for item in items for sentence in split_line(item, "item")]
        for sentence in sentences:
            sentence.is_whole = sentence.is_whole and not is_introduced
            yield sentence
        is_introduced = is_introduced or (is_lead_in(line) and not items)  # "Support wrote:" brings another's words


def split_message(text: str) -> list[Sentence]:
    if text[:1].isalpha() and "\n" not in text and ":" not in text and "<" not in text:
        return list(split_line(text, "prose"))  # the usual message, which can hold no paste
    sentences: list[Sentence] = []
    for is_pasted, lines in split_passages(text):
        sentences += [Sentence(line, "paste") for line in shorten_paste(lines)] if is_pasted else split_typed(lines)
    return sentences


def score_message(text: str) -> list[Sentence]:
    """All of a message, in order, as judged sentences."""
    sentences, lead_in = split_message(text), None
    for place, sentence in enumerate(sentences):
        if sentence.is_typed:
            sentence.judge(len(sentences))
        if sentence.role != "item":
            lead_in = sentence
            sentence.leans_on = sentences[place - 1] if place and sentence.points_back else None
        elif lead_in:
            sentence.leans_on = lead_in
            sentence.score = max(sentence.score, lead_in.score) if lead_in.kind else sentence.score  # under "Never:"
    typed = [sentence for sentence in sentences if sentence.is_typed]
    mean = sum(sentence.score for sentence in typed) / max(1, len(typed))
    for sentence in typed:
        sentence.score += PULL_OF_MESSAGE * (mean - sentence.score)
    return sentences


# ---- Messages --------------------------------------------------------------------------------------------------------

MAX_MESSAGE = 200_000  # characters of one message; past it only both ends are read
MAX_QUOTE = 2_400  # characters of a message as one text
WHOLE_MESSAGE, LONG_MESSAGE = 300, 1_000  # characters: one that is never cut, and one that may hold a pasted document
# A message of these words alone says yes, thanks or go on.
ACKNOWLEDGING_WORDS = word_set("""yes yeah yep yup y ok okay sure fine right great good perfect cool nice lgtm
    please pls thanks thank you that thats this it is sounds looks go on ahead continue proceed carry keep going do
    lets and now with for where left off from ja bitte weiter mach oui vas sí si dale sim pode да давай продолжай""")


class Message:
    """Something that the user said. Its sentences are made only when they are needed."""

    def __init__(self, said: Said, reply: Replied | None, struck: Collection[str] = ()) -> None:
        self.said = said
        self.at = said.at
        self.turn = said.turn
        self.how = said.how
        self.reply = reply  # the model's newest before it
        self.follows_reply = False  # directly, so that it may answer that
        self.struck = struck  # what the user has dropped, in any message
        self.led_to: set[type] = set()  # whether the model replied or called in its turn

    @cached_property
    def all_sentences(self) -> list[Sentence]:
        """Redacted and scored, with those that the user has dropped."""
        said, reply = self.said, self.reply.text if self.reply else ""
        text = keep_both_ends(said.text, MAX_MESSAGE)
        if said.how == HANDOVER:  # the plan's words are the model's, so none of them is a rule
            title, *lines = redact(text)[:MAX_QUOTE].split("\n")
            body = " ".join(line for line in lines if not line.startswith("#"))
            sentences = [Sentence(clip(f"{title.lstrip('# ')}: {body}", 90))]
        elif said.how == COMMAND:
            name, *arguments = redact(text).split(None, 1)
            sentences = [Sentence(name, "command"), *score_message("".join(arguments))]
        else:
            sentences = score_message(redact_answer(said.question or reply, text))
        sentences += [Sentence(f"[{redact_name(thing)}]", "paste") for thing in said.attached]
        for sentence in sentences:
            sentence.text, sentence.message = make_inert(sentence.text), self
            sentence.is_whole = sentence.is_whole and not (sentence.is_lasting and sentence.text.rstrip(".!") in reply)
        sentences = [sentence for sentence in sentences if sentence.text]
        if said.row in self.struck:  # as release 2.0.0 dropped a whole row
            for sentence in list_droppable(sentences):
                sentence.is_dropped = True
        for place, sentence in enumerate(sentences):
            sentence.place = place
            sentence.is_dropped = sentence.is_dropped or bool(self.struck and name_strike(sentence) in self.struck)
        return sentences

    @cached_property
    def sentences(self) -> list[Sentence]:
        return [sentence for sentence in self.all_sentences if not sentence.is_dropped]

    @cached_property
    def typed(self) -> list[Sentence]:
        return [sentence for sentence in self.sentences if sentence.is_typed]

    @cached_property
    def size(self) -> int:
        return sum(len(sentence.text) for sentence in self.typed)

    @property
    def text(self) -> str:
        return keep_both_ends(join_sentences(self.sentences), MAX_QUOTE)

    def says_little(self, most_words: int) -> bool:
        """Whether it only says yes, thanks or go on, or has at most some words, with nothing pasted or attached."""
        text = self.said.text
        if self.said.attached or len(text) > 120 or self.how == HANDOVER:
            return False
        if self.how == COMMAND:
            return len(text.split()) == 1
        words = split_words(text)
        count = sum(max(1, len(word) / 4) if word[-1] >= FIRST_CJK else 1 for word in words)
        return count <= most_words or (len(text) < 60 and ACKNOWLEDGING_WORDS.issuperset(words))

    def find_answered_reply(self, most_words: int) -> str:
        """The model's reply, if this follows it at once and says too little to stand without it."""
        return self.reply.text if self.reply and self.follows_reply and self.says_little(most_words) else ""

    @property
    def is_request(self) -> bool:
        """Whether a prompt says enough to stand by itself. A skill's bare name does, if it led to work."""
        return not self.says_little(2) or (self.how == COMMAND and Call in self.led_to)

    def list_context(self, sentence: Sentence) -> list[Sentence]:
        """What a sentence leans on, and the explanation that it needs."""
        following = self.all_sentences[sentence.place + 1 : sentence.place + 2] if sentence.is_explained_by_next else []
        return [other for other in (sentence.leans_on, *following) if other and other.text and not other.is_dropped]


def name_strike(sentence: Sentence) -> str:
    """How the pin file names a sentence that the user has dropped."""
    return f"{sentence.message.said.row} #{fingerprint(sentence.text)}"


def list_droppable(sentences: Sequence[Sentence]) -> list[Sentence]:
    """What dropping a whole message means: its rules and decisions, or with none all of it; never a withdrawal."""
    chosen = [sentence for sentence in sentences if sentence.kind or sentence.decision] or sentences
    return [sentence for sentence in chosen if sentence.revises not in (*WITHDRAWING, "permit")]


def join_with_gaps(texts: Iterable[tuple[int, str]]) -> str:
    """Texts with their places in a message, with `…` where some between them are left out."""
    parts: list[str] = []
    previous = None
    for place, text in texts:
        parts += [text] if previous in (None, place - 1) else [GAP, text]
        previous = place
    return " ".join(parts)


def join_sentences(sentences: Iterable[Sentence]) -> str:
    return join_with_gaps((sentence.place, sentence.text) for sentence in sentences)


def list_messages(events: Iterable[Event], struck: Collection[str]) -> Iterator[Message]:
    reply, prompt, is_after_reply = None, None, False
    for event in events:
        if isinstance(event, Said) and (event.text or event.attached or event.refused):
            message = Message(event, reply, struck)
            message.follows_reply = is_after_reply and event.how == PROMPT and not event.came_early
            if is_prompt(event):
                reply, prompt, is_after_reply = None, message, False
            yield message
        elif is_own_step(event):
            reply, is_after_reply = (event, True) if isinstance(event, Replied) else (reply, False)
            if prompt:
                prompt.led_to.add(type(event))
        elif is_noted(event, "interrupted"):
            is_after_reply = False


# ---- The session -----------------------------------------------------------------------------------------------------

BONUSES = {  # added to a sentence's score
    **dict.fromkeys((REFUSAL, ANSWER, TO_COMPACT, "correction"), 3.0),
    "withdrawal": 1.5, "retraction": 1.5, "lasting": 2.0, "repeated": 1.0,
}  # fmt: skip
LENGTH_PENALTY, LINE_OVERHEAD = 0.75, 40  # off a score for each factor of e in its characters, with so many added
MAX_CHANGES = 4  # later sentences that one sentence brings along; the newest


class Session:
    """A session's events, and what the user said in them.

    Nothing here deletes or labels a sentence. Where two may bear on each other, both are shown.
    """

    def __init__(self, events: Sequence[Event] = (), struck: Collection[str] = ()) -> None:
        self.events = events
        self.messages = list(list_messages(events, struck))
        self.turns = events[-1].turn if events else 0

    @cached_property
    def calls(self) -> list[Call]:
        return [event for event in self.events if isinstance(event, Call)]

    @cached_property
    def notes(self) -> list[Noted]:
        return [event for event in self.events if isinstance(event, Noted)]

    def list_noted(self, kind: str) -> list[Noted]:
        return [note for note in self.notes if note.kind == kind]

    def get_noted(self, kind: str) -> str:
        return next((note.value for note in reversed(self.notes) if note.kind == kind), "")

    @cached_property
    def folder(self) -> str:
        return self.get_noted("folder")

    @cached_property
    def own_start(self) -> int:
        """Where the session's own events start, after those of the sessions that it came from."""
        return min((note.at for note in self.list_noted("opened") if note.value == self.get_noted("opened")), default=0)

    @property
    def own_events(self) -> Sequence[Event]:
        return self.events[self.own_start :]

    @cached_property
    def client(self) -> str:
        return next((note.detail for note in reversed(self.list_noted("opened"))), CLAUDE)

    @property
    def is_empty(self) -> bool:
        return not self.messages and not any(isinstance(event, (Call, Woken)) for event in self.events)

    @cached_property
    def restarted_at(self) -> int:
        """The user may have taken back all that came before this."""
        return max((message.at for message in self.messages if message.said.restarts), default=0)

    @cached_property
    def prompts(self) -> list[Message]:
        """A message that was typed in mid-turn is none."""
        return [message for message in self.messages if is_prompt(message.said) and message.at >= self.restarted_at]

    @cached_property
    def task(self) -> Message | None:
        """The newest prompt that says enough to be a request; else the newest."""
        newest_first = self.prompts[::-1]
        requests = (prompt for prompt in newest_first if prompt.is_request)
        return next((prompt for prompt in chain(requests, newest_first) if prompt.sentences), None)

    @cached_property
    def goal(self) -> Message | None:
        """The first prompt that the model answered, or a plan that was handed over. A greeting must lead to a call."""
        plans = [prompt for prompt in reversed(self.prompts) if prompt.how == HANDOVER]
        answered = (prompt for prompt in self.prompts if Call in prompt.led_to or (prompt.led_to and prompt.is_request))
        goal = next((prompt for prompt in chain(plans, answered) if prompt.all_sentences), self.task)
        return goal if goal and goal.sentences else None  # no later prompt takes the place of one that was dropped

    @cached_property
    def sentences(self) -> list[Sentence]:
        return [sentence for message in self.messages for sentence in message.typed]

    def is_the_request(self, sentence: Sentence) -> bool:
        """Whether a sentence opens the first or the latest request, and forbids nothing.

        "The importer must read gzip" reads like a rule, but is the request itself.
        """
        message = sentence.message
        if message not in (self.goal, self.task) or sentence.kind in FORBIDDING:
            return False
        is_for_all_time = sentence.kind and not FOR_ALL_TIME.isdisjoint(split_words(sentence.text)[:2])
        own = (other for other in message.all_sentences if other.is_typed and other.role != "command")
        asking = (other for other in own if not other.revises or (other.revises == "permit" and other.place == 0))
        return sentence is next(asking, None) and not is_for_all_time

    def rank(self) -> list[Sentence]:
        """The typed sentences, best first. A repeat stands at its last saying, and a repeated rule ranks higher."""
        sayings: dict[tuple[str, object], list[Sentence]] = {}
        for sentence in self.sentences:
            said = sentence.message.said
            about = "" if sentence.kind else said.question or (said.refused and said.refused.target)
            sayings.setdefault((sentence.text.lower().rstrip(".!"), about or ""), []).append(sentence)
        rates = {same[-1]: rate_sentence(same[-1], len(same) > 1) for same in sayings.values()}
        return sorted(rates, key=lambda sentence: (rates[sentence], sentence.key), reverse=True)

    @cached_property
    def rules(self) -> list[Sentence]:
        """Each at its last saying."""
        last = {" ".join(split_words(sentence.text)): sentence for sentence in self.sentences if sentence.kind}
        return sorted(last.values(), key=lambda rule: rule.key)

    def list_constraints(self) -> list[Sentence]:
        """The rules that are whole, clear by themselves and worded to last, and that nothing later may change."""

        def is_plain(rule: Sentence) -> bool:
            message = rule.message
            is_typed_here = message.how in (PROMPT, COMMAND, MID_TURN) and "chat" not in message.said.via
            is_own = message.size <= LONG_MESSAGE and message.typed == message.sentences  # no specification, no log
            first_words = split_words(rule.text.partition(",")[0])[:7]
            is_clear = not rule.leans_on and {"it", "them", "both"}.isdisjoint(first_words)
            return rule.is_lasting and rule.is_whole and rule.opens_with_rule and is_typed_here and is_own and is_clear

        standing = (rule for rule in self.rules if rule.message.at >= self.restarted_at)
        return [rule for rule in standing if is_plain(rule) and not self.find_changes(rule)]

    @cached_property
    def revisers(self) -> dict[object, list[Sentence]]:
        """The sentences that may take something back, under each thing that they may bear on.

        That is a stem, a whole message, a hold, or with None any rule: a withdrawal that shares no stem with one.
        """
        index: dict[object, list[Sentence]] = {}
        rule_stems: set[str] = set()
        previous = hold = None
        for message in self.messages:
            for sentence in message.typed:
                for subject in list_revised(sentence, previous, rule_stems) if sentence.revises else ():
                    index.setdefault(subject, []).append(sentence)
                if sentence.kind:
                    rule_stems.update(sentence.stems)
                if sentence.kind == "hold":
                    hold = sentence
                elif hold and hold.message is not message and (sentence.revises or share_a_stem(hold, sentence)):
                    index[hold], hold = [sentence], None  # as "go ahead" lifts "not yet"
            previous = message
        return index

    def find_changes(self, sentence: Sentence) -> list[Sentence]:
        """The newest sentences that may withdraw, correct or replace an earlier one."""

        def list_later(subject: object) -> list[Sentence]:
            return [other for other in self.revisers.get(subject, ())[-2 * MAX_CHANGES :] if other.key > sentence.key]

        sharing = Counter(other for stem in sentence.stems for other in list_later(stem))
        on_subject = [other for other, stems in sharing.items() if sentence.kind or stems > 1]
        found = {other for other in on_subject if other.message is not sentence.message}
        found.update(list_later(sentence.message), list_later(sentence))
        vague = list_later(None) if sentence.kind else []  # which must not crowd out one on this subject
        best_last = dict.fromkeys([*sorted(found, key=lambda other: other.key, reverse=True), *reversed(vague)])
        return list(best_last)[:MAX_CHANGES]


def share_a_stem(one: Sentence, other: Sentence) -> bool:
    return not set(one.stems).isdisjoint(other.stems)


def list_revised(sentence: Sentence, previous: Message | None, rule_stems: set[str]) -> Iterator[object]:
    """What a sentence that takes something back may bear on, as keys of `Session.revisers`."""
    stems = {stem for each in (sentence, *sentence.message.list_context(sentence)) for stem in each.stems}
    yield from stems
    if sentence.revises in WITHDRAWING:
        yield sentence.message
        if rule_stems.isdisjoint(stems):
            yield None
    if sentence.points_back and sentence.place == 0 and previous:  # "Make it 50 instead."
        yield previous


def rate_sentence(sentence: Sentence, is_repeated: bool = False) -> float:
    """How much a sentence deserves the room that it takes, with all that is shown with it."""
    message = sentence.message
    before = message.all_sentences[sentence.place - 1] if sentence.place else sentence
    reasons = (message.how, sentence.revises, before.revises if before.is_explained_by_next else "")
    bonus = max(BONUSES.get(reason, 0) for reason in reasons)
    bonus += BONUSES["lasting"] * sentence.is_lasting + BONUSES["repeated"] * bool(is_repeated and sentence.kind)
    size = message.size
    if size > WHOLE_MESSAGE:
        size = sum(len(other.text) for other in (sentence, *message.list_context(sentence)))
    return sentence.score + bonus - LENGTH_PENALTY * log(LINE_OVERHEAD + size)


# ---- The work --------------------------------------------------------------------------------------------------------

RECENT_TURNS = 8  # after these, a plan or a background job is taken for past
MCP_EDIT_TOOL = r"(?:write|edit|create|move|replace|insert|patch|append)\w*(?:file|block|symbol|symbol_body|lines?)$"
MCP_READING_TOOL = r"(?:^|[_-])(?:get|list|search|read|fetch|find|query)"
COMMIT_REPORT = r"(?m)^\[([^\]\n]{1,200}?)(?: \(root-commit\))? ([0-9a-f]{7,40})\] (.*)"  # [main 3f9c2ab] Add receipts
PUBLISHED_ADDRESS = r"https://[\w.-]{1,99}/[\w./-]{1,200}/(?:pull|issues?|merge_requests|releases/tag)/[\w.#-]{1,99}"
PUBLISHING_COMMAND = "(gh|glab) (pr|mr|issue|release) (create|comment|note)"
TEMPORARY_FOLDER = r"(?:/private)?/(?:tmp|var/folders)\b|\$\{?(?i:te?mp)|\$\(mktemp"


def has_ended(call: Call) -> bool:
    """Whether a call is a shell line that ran to its end."""
    runs_on = call.details.get("backgroundTaskId") or call.arguments.get("run_in_background")
    return bool(call.line) and call.state in (DONE, FAILED) and not runs_on and not call.details.get("interrupted")


def name_server_tool(call: Call) -> str:
    """The name of an MCP server's tool, without the server's; empty for any other tool."""
    return re.split(r"__|\.", call.tool)[-1].lower() if call.tool.startswith("mcp__") else ""


def find_edited_path(call: Call) -> str:
    """A server's tool has no fixed name, so it is known by its verb and by what it was given."""
    is_edit = call.tool in EDIT_TOOLS
    if tool := name_server_tool(call):
        is_elsewhere = any(key.startswith("repo") for key in call.arguments)
        is_edit = bool(re.match(MCP_EDIT_TOOL, tool)) and not is_elsewhere and not call.arguments.get("dryRun")
    if not is_edit or call.state != DONE:
        return ""
    path = call.argument("file_path", "notebook_path", "destination", "path", "filePath", "relative_path")
    return make_absolute(path, call.folder) if path and not is_plan_file(path) else ""


def list_removed_paths(call: Call) -> Iterator[str]:
    """The files and folders that a call removed or moved away, on this machine."""
    if call.tool == "Delete":
        yield make_absolute(call.target, call.folder)
    may_remove = ("rm " in call.line or "mv " in call.line) and call.state == DONE and has_ended(call)
    for command in call.commands if may_remove else ():
        program, *words = command.git_words or [command.program, *command.arguments]
        is_unsure = command.is_remote or not {"--cached", "--dry-run", "-n", "-t"}.isdisjoint(words)
        if program in ("rm", "mv") and not is_unsure:
            is_here = names_folder(command.place, call.folder)
            place = call.folder if is_here else make_absolute(command.place, call.folder)
            operands = [word.rstrip("/") for word in words if word.strip("/") and not word.startswith("-")]
            yield from (make_absolute(word, place) for word in (operands if program == "rm" else operands[:-1]))


def names_folder(place: str, folder: str) -> bool:
    """Whether the place that a line went to is `folder`, where the session is after that line."""
    folder = folder.replace("\\", "/")
    return place in ("", ".", folder) or folder.endswith(f"/{place}")


def list_edited_files(calls: Sequence[Call]) -> list[str]:
    """Newest first, without those that were removed afterwards."""
    edited: dict[str, bool] = {}  # whether each is still there
    removed: set[str] = set()
    for call in reversed(calls):
        if (path := find_edited_path(call)) and path not in edited:
            parts = path.split("/")
            edited[path] = removed.isdisjoint("/".join(parts[:end]) for end in range(1, len(parts) + 1))
        elif not path:
            removed.update(list_removed_paths(call))
    return [path for path, is_there in edited.items() if is_there]


def list_git_commands(call: Call) -> list[list[str]]:
    """The words of a line's git commands, except those in a scratch repository or on another machine."""

    def is_here(command: ShellCommand) -> bool:
        is_inside = call.folder and command.place.startswith(call.folder)
        is_scratch = re.match(TEMPORARY_FOLDER, command.place) and not is_inside
        return bool(command.git_words) and not is_scratch and not command.is_remote

    return [command.git_words for command in call.commands if is_here(command)]


def rewrites_history(words: Sequence[str]) -> bool:
    """Whether a git command may take commits off the branch, or give them new ids."""
    if words[0] == "reset":
        names_a_commit = any(re.match(r"HEAD[~^@]|origin/|[0-9a-f]{7,}$", word) for word in words)
        takes_a_commit = not {"--hard", "--soft", "--mixed"}.isdisjoint(words)  # and no paths
        has_operand = any(word != "HEAD" and not word.startswith("-") for word in words[1:])
        return (names_a_commit or (takes_a_commit and has_operand)) and "--" not in words
    return (words[0] == "rebase" and "--abort" not in words) or (words[0] == "pull" and "--rebase" in words)


def find_newest_commit(calls: Sequence[Call]) -> tuple[Call, str, str, str] | None:
    """The call that made it, and the branch, id and subject that git reported; none if that may be out of date."""
    for call in reversed(calls):
        if not ("git" in call.line and has_ended(call) and re.search("commit|revert|cherry|reset|rebase", call.line)):
            continue
        commands = list_git_commands(call)
        commits = any(words[0] in ("commit", "revert", "cherry-pick") for words in commands)
        if any(map(rewrites_history, commands[-1:])):
            return None
        if commits and (reports := re.findall(COMMIT_REPORT, call.output)):
            branch, commit, subject = reports[-1]
            return call, branch, commit, subject
        if (commits and call.state == DONE) or any(map(rewrites_history, commands)):  # a quiet commit is newer
            return None
    return None


def list_links(session: Session) -> dict[str, tuple[int, str]]:
    """The pull requests, issues and comments that the session made, newest first, each with its turn and maker."""
    noted = reversed(session.list_noted("link"))
    links = {note.value: (note.turn, "linked by the client") for note in noted if note.value}
    for call in session.calls:
        if call.state != DONE or "https://" not in call.output:
            continue
        if (tool := name_server_tool(call)).startswith(("create", "add")):
            links.update(dict.fromkeys(re.findall(PUBLISHED_ADDRESS, call.output)[:1], (call.turn, tool)))
        elif "gh " in call.line or "glab " in call.line:
            starts = dict.fromkeys(" ".join([command.program, *command.arguments[:2]]) for command in call.commands)
            makers = [start for start in starts if re.fullmatch(PUBLISHING_COMMAND, start)]
            addresses = re.findall(f"(?m)^{PUBLISHED_ADDRESS}", call.output)[-3:] if makers else []
            links.update(dict.fromkeys(addresses, (call.turn, " or ".join(makers))))
    return dict(sorted(links.items(), key=lambda link: link[1][0])[::-1])


class Todos:
    """The model's todo list, as the calls so far leave it."""

    def __init__(self, calls: Iterable[Call] = ()) -> None:
        self.by_id: dict[str, tuple[str, str]] = {}  # each one's text and status
        self.turn = 0  # in which the list last changed
        for call in calls:
            self.take(call)

    def take(self, call: Call) -> None:
        if call.state != DONE or not call.tool.startswith("T"):
            return
        was_found = call.details.get("success", "not found" not in call.output.partition("\n")[0])
        if call.tool == "TaskCreate":
            task = as_object(call.details.get("task")).get("id") or call.output.partition("#")[2].partition(" ")[0]
            self.by_id[str(task)] = call.argument("subject"), "pending"
        elif call.tool == "TaskUpdate" and was_found:
            text, status = self.by_id.get(task := str(call.arguments.get("taskId")), ("", ""))
            self.by_id[task] = call.argument("subject") or text, call.argument("status") or status
        elif call.by == MODEL and (call.tool in ("TodoWrite", "TeamDelete") or "tasks" in call.details):
            self.by_id = {}
            for place, todo in enumerate(list_objects(call.arguments.get("todos", call.details.get("tasks")))):
                task = as_text(todo.get("id")) or f"-{place}"
                self.by_id[task] = first_text(todo, "content", "subject"), as_text(todo.get("status"))
        else:
            return
        self.turn = call.turn

    def list_open(self) -> list[tuple[str, str]]:
        listed = (todo for todo in self.by_id.values() if todo[0] and todo[1] in ("pending", "in_progress"))
        return [(clip(make_quotable(keep_both_ends(text, MAX_QUOTE)), 600), status) for text, status in listed]


def find_job(call: Call) -> tuple[str, str, str] | None:
    """The id, kind and subject of the background work that a call started."""
    details, what = call.details, call.argument("description", "command")
    if job := as_text(details.get("backgroundTaskId")):
        return job, "shell", call.line or what
    if details.get("status") == "teammate_spawned":
        return call.argument("name") or as_text(details.get("name")), "teammate", what
    if call.tool in ("Monitor", "Workflow"):
        return first_text(details, "taskId", "id"), call.tool.lower(), what or as_text(details.get("summary"))
    if details.get("isAsync") or details.get("status") == "async_launched":
        return as_text(details.get("agentId")), "agent", what
    if call.tool in ("CronCreate", "ScheduleWakeup") and not call.arguments.get("stop"):
        what = join_given(call.argument("cron"), call.argument("prompt"))
        return as_text(details.get("id")) or "wake-up", "scheduled", what
    return None


def list_open_jobs(session: Session) -> list[tuple[Call, str, str, str]]:
    """The background work of which no row tells the end, newest first. It ends with the client that ran it, too."""
    jobs, ended = [], set()  # ids, kinds, and the prompts that have fired, as they are met from the end back
    for event in reversed(session.events):
        if is_noted(event, "opened"):
            break
        if isinstance(event, Noted) and event.kind == "job ended":
            ended.add(event.value)
        elif isinstance(event, Woken) and event.source == SCHEDULED_PROMPT:
            ended.update((event.text, "wake-up"))
        elif is_prompt(event):
            ended.add("wake-up")
        elif isinstance(event, Call) and event.state != OPEN:
            job = find_job(event) if event.state == DONE and event.by == MODEL else None
            has_fired = event.details.get("recurring") is False and event.argument("prompt").strip() in ended
            is_recent = event.tool == "CronCreate" or session.turns - event.turn <= RECENT_TURNS
            if job and is_recent and ended.isdisjoint(job[:2]) and not has_fired:
                jobs.append((event, *job))
            ended.update(list_jobs_ended_by(event))
    noted_ends = {note.value for note in session.list_noted("job ended")}  # an end may be on file before its start
    return [job for job in jobs if job[1] not in noted_ends or job[2] == "agent"]


def list_jobs_ended_by(call: Call) -> list[str]:
    if call.tool in ("TeamDelete", "ScheduleWakeup"):  # a new wake-up replaces the last
        return ["teammate" if call.tool == "TeamDelete" else "wake-up"]
    job = call.argument("task_id", "shell_id", "bash_id", "agentId", "id")
    status = job and (as_object(call.details.get("task")) or call.details).get("status")
    stops = call.tool in ("KillShell", "KillBash", "TaskStop", "CronDelete") and call.state == DONE
    return [job] if job and (stops or status not in (None, "running", "pending")) else []


def find_plan(session: Session) -> tuple[int, bool, str, str] | None:
    """The newest plan's turn, whether it was approved, its text and its file, while it may still be under way."""
    for event in takewhile(lambda event: session.turns - event.turn <= RECENT_TURNS, reversed(session.events)):
        if isinstance(event, Said) and event.how == HANDOVER:
            return event.turn, True, event.text, ""
        if isinstance(event, Call) and event.tool in PLAN_TOOLS and event.by == MODEL:
            text = as_text(event.details.get("plan")) or event.argument("plan")
            path = as_text(event.details.get("filePath")) or event.argument("planFilePath")
            is_current = event.state == DONE or (event.state == OPEN and session.turns - event.turn <= 1)
            return (event.turn, event.state == DONE, text, path) if text and is_current else None
    return None


def find_state(session: Session) -> str:
    """working, waiting (for the user's answer) or finished."""
    ending = None
    for event in reversed(session.events):
        if isinstance(event, Noted) and event.kind == "turn ended":
            ending = ending or event.value
        elif isinstance(event, Replied):
            last_line = "".join(event.text.rpartition("\n")[2].split("`")[::2])
            if not event.ends_turn and ending is None:
                return "working"
            return "waiting" if re.search(r"[?？](?:\W|$)", last_line) else "finished"
        elif isinstance(event, Call) and event.by == MODEL:
            if event.state == OPEN and event.tool in (*PLAN_TOOLS, "AskUserQuestion"):
                return "waiting"
            return "finished" if ending else "working"
        elif isinstance(event, Woken) or is_prompt(event) or is_noted(event, "interrupted"):
            return "finished" if ending else "working"
    return "finished"


# ---- What the session learnt -----------------------------------------------------------------------------------------

RUNS_STUDIED = 400  # the newest shell lines
EVERYDAY_PROGRAMS = READING_PROGRAMS | word_set("""git mkdir rmdir rm mv cp ln touch chmod tee xargs false exit set
    export wait kill read if then elif else while until do case esac { } !""")
NAMES_A_CREDENTIAL = (
    r"(?i)(?<![\w/.-])(?:log|sign).?in\b|passw|secret|token\b|credential|(?:api|private).?key|\bauth\b|sshpass|sqlplus"
    r"|authorization|cookie\b"
)
ERRORS_OF_USE = (
    "command not found", ": not found", "no module named", "no such file or directory", "permission denied",
    "operation not permitted", "unknown flag", "unknown option", "unknown command", "unknown shorthand",
    "unknown json field", "unrecognized option", "unrecognized argument", "invalid option", "unexpected argument",
    "missing script", "no rule to make target", "no matches found", "not a git repository", "connection refused",
    "is not set", "is not recognized as", "usage:",
)  # fmt: skip
SIGN_OF_ERROR = r"\b(?:Error|ERROR|Traceback|(?:error|fatal|panic)(?=:))\b"
TEST_RESULT = r"FAIL(?:ED)?\b|\b\d+ (?:tests? )?(?:pass|fail)(?:ed|ing|ures?)?\b"


def proves_success(call: Call) -> bool:
    """Whether exit status 0 shows that every command of a line worked. A pipe or a `;` hides a failure before it."""
    joints = [command.joint for command in call.commands]
    return call.status == 0 and bool(joints) and set(joints[:-1]) <= {"&&"} and joints[-1] != "&"


def list_test_results(output: str) -> list[str]:
    lines = (line for line in output.split("\n") if "FAIL" in line or " pass" in line or " fail" in line)
    return [line for line in map(make_printable, lines) if re.search(TEST_RESULT, line)]


def shows_failure(call: Call) -> bool:
    if call.state == FAILED or call.details.get("hiddenRunFailure"):
        return True
    results = list_test_results(call.output)
    return any(re.search(r"FAIL|\b[1-9]\d* (?:tests? )?fail", line) for line in results) and not proves_success(call)


def has_worked(call: Call) -> bool:
    """Whether a line's status proves that it worked, or else nothing in it or in its output speaks against that."""
    hides_errors = re.search(r"\|\||[2&]> ?/dev/null|/dev/null 2>&1", call.line)
    is_in_doubt = not proves_success(call) and (hides_errors or re.search(SIGN_OF_ERROR, call.output))
    return not is_in_doubt and not shows_failure(call)


def find_error_of_use(call: Call) -> str:
    """The line of a command's output which says that it was called wrongly."""
    output = call.output if call.state == FAILED or len(call.output) < 400 else ""
    if not any(map(output.lower().__contains__, ERRORS_OF_USE)) or proves_success(call):
        return ""
    return next(line for line in output.split("\n") if any(map(line.lower().__contains__, ERRORS_OF_USE)))


def list_forms(call: Call) -> dict[tuple[str, ...], str]:
    """A line's commands that teach something, as written, by their program, subcommand and any host.

    A line that logs in or names a credential teaches nothing.
    """
    forms: dict[tuple[str, ...], str] = {}
    joint = ""
    for command in split_shell(call.line):
        words = [word for word in command.written if not re.match(r"\w+=", word)]
        is_dependent, joint = joint in ("|", "||") or command.stdin, command.joint
        program = name_of_program(words[0]) if words else ""
        if is_dependent or program in EVERYDAY_PROGRAMS or not re.fullmatch(r"[\w.+-]+", program) or "--help" in words:
            continue
        subcommand = takewhile(re.compile(r"-m|[a-z][\w:-]*").fullmatch, words[1:3])
        hosts = re.findall(r"(?<![\w.-])[\w-]{1,60}@[a-z][\w.-]+", " ".join(words[:8])) if "@" in call.line else []
        going_there = "" if names_folder(command.folder, call.folder) else f"cd {command.folder} &&"
        forms[(program, *subcommand, *hosts[:1])] = join_given(going_there, *command.written)
    return {} if forms and re.search(NAMES_A_CREDENTIAL, cut_heredocs(call.line)[0]) else forms


def list_searched_names(calls: Sequence[Call]) -> list[str]:
    """The identifiers, such as `parse_row` and `parseRow`, that the model's newest searches looked for."""
    patterns = (call.argument("pattern") for call in reversed(calls) if call.tool == "Grep" and call.by == MODEL)
    text = redact("\n".join(pattern[:500] for pattern in islice(patterns, 30)))
    names = re.findall(r"\w{6,60}", re.sub(r"\\[a-zA-Z]", " ", text))  # less the likes of \b
    return [name for name in dict.fromkeys(names) if re.search("[a-z][A-Z]|[A-Za-z]_[A-Za-z]", name)]


def study_runs(calls: Sequence[Call]) -> tuple[list[str], list[tuple[int, str, str]]]:
    """The newest form of each command that worked, the often and lately used first; and the errors of use, newest
    first, each with its turn and the form that then worked."""
    runs = islice((call for call in reversed(calls) if has_ended(call) and call.by != SUBAGENT), RUNS_STUDIED)
    weights: dict[tuple[str, ...], float] = {}
    newest: dict[tuple[str, ...], str] = {}
    worked: set[str] = set()
    errors: dict[str, tuple[int, str, str]] = {}
    worked_next: deque[dict[tuple[str, ...], str]] = deque(maxlen=4)  # the forms of the runs after this one
    for age, run in enumerate(runs):
        forms, error = list_forms(run), find_error_of_use(run)
        if error and not worked.issuperset(forms.values()):  # a form that worked later was not at fault
            programs = {family[0] for family in forms}
            others = (form for later in worked_next for form in later.values() if form not in forms.values())
            fix = next((form for form in others if not programs.isdisjoint(map(name_of_program, form.split()))), "")
            has_run_since = any(family[0] in programs for family in newest)
            if fix or (re.search("(?:command|:) not found", error) and not has_run_since):
                errors.setdefault(error, (run.turn, error, fix))
        worked_next.appendleft(forms if forms and not error and has_worked(run) else {})
        for family, form in worked_next[0].items():
            weights[family] = weights.get(family, 0) + 0.5 + 0.5 ** (age / 30)
            newest.setdefault(family, form)
            worked.add(form)
    best_first = [newest[family] for family in sorted(weights, key=weights.__getitem__, reverse=True)]
    return [form for form in best_first if " " in form or "/" in form], list(errors.values())


# ==== Project map =====================================================================================================
# What a project is, and which of its files are likely to be needed next: from its files and git history, or with a key
# from a graph that the Supermodel API makes of its source.
#
# A hook never waits on the network. It reads a cached graph, and may start a refresh in the background if
# `judge_uploads` allows. In doubt, a file is not uploaded.


class ProjectMap:
    """What the brief can say about a project; any part may be empty. A stored graph has the same fields."""

    description = ""
    size = ""  # languages and file count
    notice = ""  # where it came from, when that matters
    related: Sequence[str] = ()
    domains: Sequence[str] = ()
    key_files: Sequence[str] = ()
    dependencies: Sequence[str] = ()
    relations: Sequence[str] = ()
    git: Sequence[str] = ()  # the branch, uncommitted changes and recent commits, a line each
    has_graph = False

    def __init__(self, name: str = "") -> None:
        self.name = name

    def update(self, saved: Fields) -> ProjectMap:
        """Take over the fields that are not empty."""
        for name, value in saved.items():
            is_text = isinstance(getattr(self, name, None), str)
            if value and (isinstance(value, str) if is_text else all(isinstance(part, str) for part in as_list(value))):
                setattr(self, name, value if is_text else as_list(value))
        return self


# ---- What a project says of itself -----------------------------------------------------------------------------------

NAMED_FIELD = r"""(?mx) ^[ ]{0,4} (name|description) [ ]{0,20}[=:][ ]? (?:\"\"\"\n?)?
    ( "(?:[^"\\\n]|\\.){1,300}" | '[^'\n]{1,300}' | (?!\w+[.(,]) \w[^\n]{0,300} )  # bare text, but no code"""
TOML_TABLE = r"(?ms)^\[(?:{})\][ \t]*$(.*?)(?=^\[|\Z)"
OWN_TABLE = TOML_TABLE.format(r"project|tool\.poetry|package|workspace\.package|metadata")
DEPENDENCY_TABLE = (
    TOML_TABLE.format(r"(?:workspace\.|tool\.poetry\.)?dependencies"),
    r"(?m)^(?!python )([\w-]{1,99})[\w.]* *=",
)
REQUIREMENT_LIST = (
    r"""(?m)^ {0,4}(?:dependencies|install_requires) {0,20}= ?\[((?:[^\]"']|"[^"]{0,300}"|'[^']{0,300}'){0,9999})""",
    r"""["']([A-Za-z][\w.-]{0,99})[^"\n]{0,300}?["'] {0,9}(?:,|$|\n)""",
)
ALL = r"(?s).+"
GRADLE_LINES = ALL, r"""(?:implementation|api)[ (]["'][\w.-]{1,99}:([\w.-]{1,99})"""
# By lower-case file name: the part with a name and a description, then for each list of dependencies a pattern for its
# part and one for a name in that. The first file that gives a name or a description wins.
MANIFESTS: dict[str, tuple[str, Sequence[tuple[str, str]]]] = {
    "pyproject.toml": (OWN_TABLE, [REQUIREMENT_LIST, DEPENDENCY_TABLE]),
    "cargo.toml": (OWN_TABLE, [DEPENDENCY_TABLE]),
    "go.mod": ("", [(ALL, r"(?m)^(?:require |\t)(?:github\.com/)?(\S{1,99}?)(?:/v\d+)? v\S+$")]),
    "setup.cfg": (OWN_TABLE, []),
    "setup.py": (ALL, [REQUIREMENT_LIST]),
    "pubspec.yaml": (ALL, []),
    "requirements.txt": ("", [(ALL, r"(?m)^([A-Za-z][\w.-]{0,99})(?![\w.+:-])")]),
    "gemfile": ("", [(ALL, r"""(?m)^gem ["']([\w.-]{1,99})""")]),
    "pom.xml": ("", [(ALL, r"<dependency>\s{0,99}<groupId>[^<]{0,200}</groupId>\s{0,99}<artifactId>([^<]{1,99})")]),
    "build.gradle": ("", [GRADLE_LINES]),
    "build.gradle.kts": ("", [GRADLE_LINES]),
    "mix.exs": ("", [(ALL, r'\{:(\w{1,99}), "')]),
}
README_DECORATION = r"""(?sx)
      <!-- .{0,2000}? -->
    | <h1 .{0,500}? </h1>
    | !\[ [^\[\]]{0,200} \] [(\[] [^()\[\]]{0,500} [)\]]  # ![logo](logo.png)
"""
README_LINK = r"""(?x)
      \[ ([^\[\]]{0,200}) \] [(\[] [^()\[\]]{0,500} [)\]]  # [text](address) or [text][label]
    | <a[ ] [^<>]{0,500} > ([^<>]{0,200}) </a>
"""
README_MARKUP = r"<[^<>]{1,500}>|\*\*|__|&nbsp;"
README_BLOCKS = ("#", "..", ":", "|", "- ", "* ", "=")  # how headings, directives, tables and lists start
README_NOTICES = ("[", "Please ", "See ", "Visit ")


def read_manifests(top: dict[str, str]) -> tuple[dict[str, str], list[str]]:
    """The name and description, and the dependencies, that the manifests among some texts give."""
    fields: dict[str, str] = {}
    dependencies: list[str] = []
    for file, (own_part, lists) in MANIFESTS.items():
        if text := re.sub(r"(?m)(?:^|[ \t])#.*", "", top[file]) if file in top else "":
            for key, value in re.findall(NAMED_FIELD, "\n".join(re.findall(own_part, text)) if own_part else ""):
                fields.setdefault(key, value.rstrip(",").strip("\"'").replace('\\"', '"'))
            for part, each_name in lists:
                dependencies += re.findall(each_name, "\n".join(re.findall(part, text)))
    if module := re.search(r"(?m)^module (?:\S+?/)?([^/\s]+)(?:/v\d+)?$", top.get("go.mod", "")):
        fields.setdefault("name", module[1])
    for data in (as_object(parse_json(top.get(file))) for file in ("package.json", "composer.json")):
        fields = {**{key: data[key] for key in ("name", "description") if as_text(data.get(key))}, **fields}
        dependencies += as_object(data.get("dependencies", data.get("require")))
    return fields, dependencies


def find_first_sentence(readme: str) -> str:
    """A README's first real sentence, past code, logos, badges, headings, lists, navigation and notices."""
    text = "".join(re.sub(README_DECORATION, "", readme[:20_000]).split(FENCE)[::2])
    for paragraph in re.split(r"\n\s*\n", text):
        below_title = re.split(r"(?m)\n[=~-]+[ \t]*$", paragraph)[-1]
        lines = strip_lines(below_title.split("\n"))
        joined = " ".join(line.lstrip("> ") for line in lines if not line.startswith(README_BLOCKS))
        unlinked, prose = (re.sub(README_MARKUP, "", re.sub(README_LINK, kept, joined)) for kept in ("", r"\1\2"))
        is_unspaced_prose = len(encode(unlinked)) - len(unlinked) > 20
        if (len(split_words(unlinked)) >= 3 or is_unspaced_prose) and not prose.strip().startswith(README_NOTICES):
            return split_sentences(prose)[0]
    return ""


def fit_for_map(text: str, tokens: int = 50) -> str:
    """Someone else's text, made fit to stand in a map."""
    return clip(make_quotable(keep_both_ends(text, 2_000)), tokens)


def describe_project(root: Path) -> ProjectMap:
    """What the files at a project's top say of it. A link is followed only within the project."""
    readmes = ("readme.md", "readme.rst", "readme.txt", "readme", "readme.adoc")
    wanted = {*MANIFESTS, "package.json", "composer.json", *readmes}
    paths = (path for path in list_folder(root) if path.name.lower() in wanted and is_file_in(path, root))
    top = {path.name.lower(): peek(resolve(path)) for path in paths}
    fields, dependencies = read_manifests(top)
    project = ProjectMap(fit_for_map(fields.get("name") or root.name, 30))
    project.description = fit_for_map(fields.get("description") or find_first_sentence(first_text(top, *readmes)), 60)
    project.dependencies = list(dict.fromkeys(name[:80] for name in dependencies))[:30]
    return project


# ---- A project's files -----------------------------------------------------------------------------------------------

MAX_FILES = 200_000
EXTENSIONS = {
    "Python": "py pyi", "TypeScript": "ts tsx mts cts", "JavaScript": "js jsx mjs cjs", "Go": "go", "Rust": "rs",
    "Java": "java", "Kotlin": "kt kts", "Swift": "swift", "C": "c h", "C++": "cc cpp cxx hpp hh", "C#": "cs",
    "Ruby": "rb", "PHP": "php", "Scala": "scala", "Elixir": "ex exs", "Erlang": "erl", "Haskell": "hs",
    "Lua": "lua", "Dart": "dart", "Zig": "zig", "OCaml": "ml", "Clojure": "clj", "R": "r", "Julia": "jl",
    "Perl": "pl pm", "Objective-C": "m mm", "Shell": "sh bash zsh", "SQL": "sql", "Vue": "vue", "Svelte": "svelte",
    "HTML": "html", "CSS": "css scss less", "Terraform": "tf", "Jupyter": "ipynb",
}  # fmt: skip
LANGUAGE_OF = {extension: language for language, listed in EXTENSIONS.items() for extension in listed.split()}
SIDE_FOLDERS = word_set("""test tests testing __tests__ spec specs e2e testdata fixtures mocks doc docs www
    website site example examples samples demo bench benches benchmark benchmarks scripts contrib third_party vendor""")
ENTRY_POINTS = word_set("main index app lib cli server core __main__")
TEST_NAME = r"(?:^|[._-])(?:conf)?test|Test|\.spec\."  # test_cart.py and CartTest.kt, but not latest.py
DEPENDENCY_FOLDERS = word_set("""node_modules bower_components vendor third_party .venv venv site-packages __pycache__
    .git .hg .svn .tox .nox .mypy_cache .pytest_cache .ruff_cache .gradle .next .nuxt .terraform .yarn Pods
    .papercuts""")
OUTPUT_FOLDERS = ("/build/", "/dist/", "/target/", "/out/", "/coverage/")  # at the top only: src/build/ is source


def get_folder(path: str) -> str:
    return path.rpartition("/")[0]


def get_stem(path: str) -> str:
    return path.rpartition("/")[2].rpartition(".")[0].lower()


def find_language(path: str) -> str:
    return LANGUAGE_OF.get(path.rpartition(".")[2].lower(), "") if "." in path else ""


def is_side_file(path: str) -> bool:
    """Whether a file is a test, a doc, an example or hidden, and not the product itself."""
    folder, _, name = path.rpartition("/")
    is_aside = path.startswith(".") or not SIDE_FOLDERS.isdisjoint(folder.lower().split("/"))
    return is_aside or bool(re.search(TEST_NAME, name))


def list_as_untracked(repo: Repo, *options: str) -> list[str] | None:
    """What `git ls-files --others` gives for a folder as if nothing in it were tracked; None if git fails."""
    import tempfile

    with tempfile.TemporaryDirectory() as scratch:
        repo.run("init", "--quiet", "--bare", "--template=", scratch)
        listing = repo.run(f"--git-dir={scratch}", "--work-tree=.", *options, "-z", "--others")
    return None if listing is None else listing.split("\0")[:-1]


def list_files(repo: Repo, untracked: bool = True) -> list[str] | None:
    """A project's own files that git does not ignore, from its root on; None if git cannot say."""
    if repo.checkout:
        others = ("--others", "--exclude-standard") if untracked else ()
        listing = repo.run("ls-files", "-z", "--cached", *others)
        files = None if listing is None else listing.split("\0")[:-1]
    else:
        ignored = (f"--exclude={pattern}" for pattern in (*DEPENDENCY_FOLDERS, *OUTPUT_FOLDERS))
        files = list_as_untracked(repo, "ls-files", "--exclude-standard", *ignored)
    if files is None:
        return None
    own = {folder for folder in set(map(get_folder, files)) if DEPENDENCY_FOLDERS.isdisjoint(folder.split("/"))}
    return [path for path in dict.fromkeys(files) if get_folder(path) in own]  # one in conflict is listed thrice


def describe_size(files: Sequence[str]) -> str:
    """Such as "Go, Shell, 120 files"."""
    languages = Counter(filter(None, map(find_language, files)))
    leading = [name for name, count in languages.most_common()[:3] if count >= 0.1 * sum(languages.values())]
    return ", ".join([*leading, format_count(len(files), "file")])


def list_domains(source: Sequence[str]) -> list[str]:
    """The folders that hold the source. One that holds most of it is shown as its subfolders and its own files."""
    sizes: Counter[str] = Counter()
    parent = ""
    while True:
        inside = (path.removeprefix(parent).partition("/") for path in source if path.startswith(parent))
        sizes.update(parent + name + slash if slash else parent for name, slash, _ in inside)
        largest = max(sizes, key=sizes.__getitem__, default=parent)
        if largest == parent or sizes[largest] <= 0.7 * len(source) or largest.count("/") >= 8:
            return [f"{folder} ({count})" for folder, count in sizes.most_common()[:11] if folder and count > 1]
        parent = largest
        del sizes[parent]


def list_key_files(source: Sequence[str], history: Sequence[Sequence[str]]) -> list[str]:
    """The source files that change most, with entry points and shallow paths to break ties."""
    churn = Counter(path for commit in history[:500] if len(commit) <= 30 for path in commit)
    return sorted(source, key=lambda path: (-churn[path] - 3 * (get_stem(path) in ENTRY_POINTS), path.count("/")))[:10]


def describe_git_state(repo: Repo, changes: dict[str, str]) -> list[str]:
    named = [f"{status} {path}" for path, status in changes.items()]
    commits = repo.ask_for_list("log", "-z", "-5", "--no-merges", "--format=%h %s")
    lines = {
        "Branch": repo.read_branch(),
        "Uncommitted": ", ".join(named[:15]) + (f" and {len(named) - 15:,} more" if named[15:] else ""),
        "Recent commits": "; ".join(fit_for_map(commit, 40) for commit in commits),
    }
    return [f"{label}: {text}" for label, text in lines.items() if text]


# ---- Ranking ---------------------------------------------------------------------------------------------------------

# A file's rank is the weighted sum of its signals (fitted as docs/measurements.md says).
SIGNAL_WEIGHTS = {
    "together": 2.1,  # it changed in the same commits as an edited file
    "recent": 0.6,  # it changed lately
    "folder": 1.2,  # it lies beside an edited file
    "kind": 3.4,  # it has an edited file's extension
    "path_words": 2.4,  # the task's words are in its path
    "content_words": 4.6,  # the task's words are in its text
    "names": 1.6,  # it shares rare identifiers with the edited files
}
MAX_RELATED, MAX_TASK_WORDS, MAX_EDITED = 25, 40, 12
SWEEPING_COMMIT = 60  # files; a larger commit says nothing of any one of them
FILLER_WORDS = word_set("""the any all some this that these those its and but also then for from with about into
    are was were been does not never always only must should can could may will would you your our they them what
    when which how until unless before after yet there here have has had get make use using keep add new want need
    please just now let lets okay yes sure thanks fine ahead out one thing things else more than like change file
    files code""")

# Each of these is the amount at which something counts half.
HALF_AGE, HALF_RECENT = 200, 15  # later commits: for changing together, and for having changed lately
HALF_COMMIT = 5  # files in a commit
HALF_HITS = 0.5  # times that a short text holds a word
CHARACTERS_A_HIT = 15_000  # a text needs one more hit for each so many characters
LONG_TEXT = 20_000  # characters, past which a text shares identifiers by its length alone

Signal = dict[str, float]  # from 0 to 1, by path; a path that is absent has 0


def scale_signal(parts: Iterable[tuple[str, float]]) -> Signal:
    """Each path's sum, with the highest as 1."""
    sums: Signal = {}
    for path, part in parts:
        sums[path] = sums.get(path, 0) + part
    top = max(sums.values(), default=0)
    return {path: (value / top) ** 0.5 for path, value in sums.items()} if top else {}


def list_task_words(task: str) -> list[str]:
    """A task's distinct words, then the parts of its identifiers, in lower case and in the singular."""
    found = re.findall(r"[A-Za-z]\w{2,60}", task) + re.findall(r"[A-Z]?[a-z]{3,}|[A-Z]{3,}(?![a-z])", task)
    words = (word for word in map(str.lower, found) if word not in FILLER_WORDS)
    return list(dict.fromkeys(word.removesuffix("s") if len(word) > 4 else word for word in words))[:MAX_TASK_WORDS]


def weigh_words(texts: dict[str, str], words: Sequence[str], by_density: bool) -> Iterator[tuple[str, float]]:
    """How much of some words each text holds. Words that few texts hold count most."""
    for word in words:
        hits = {path: text.count(word) for path, text in texts.items() if word in text}
        for path, count in hits.items():
            density = count / (count + HALF_HITS + len(texts[path]) / CHARACTERS_A_HIT) if by_density else 1
            yield path, density * log((len(texts) + 1) / len(hits)) ** 2


def weigh_identifiers(texts: dict[str, str], edited_text: str) -> Iterator[tuple[str, float]]:
    """The identifiers that each text shares with the edited files. Rare ones count more, and long texts less."""
    find_identifiers = re.compile(r"[a-z_][a-z_0-9]{5,}").findall
    wanted = set(find_identifiers(edited_text))
    shared = {path: wanted.intersection(find_identifiers(text)) for path, text in texts.items() if wanted}
    holders = Counter(chain.from_iterable(shared.values()))
    for path, names in shared.items():
        yield path, sum(1 / holders[name] for name in sorted(names)) * (1 + len(texts[path]) / LONG_TEXT) ** -0.5


def rank_files(
    repo: Repo, files: Sequence[str], history: Sequence[Sequence[str]], focus: Focus, searched: int
) -> list[str]:
    """The files likeliest to be needed next. The text of the `searched` best is read, as far as the deadline allows."""
    edited, scores = focus.edited[:MAX_EDITED], dict.fromkeys(files, 0.0)
    commits = [(age, commit) for age, commit in enumerate(history) if len(commit) <= SWEEPING_COMMIT]
    folders, extensions = set(map(get_folder, edited)), tuple({posixpath.splitext(path)[1] for path in edited} - {""})
    beside = [path for path in files if get_folder(path) in folders]
    crowd = Counter(map(get_folder, beside))

    def add(name: str, signal: Signal) -> None:
        for path in signal.keys() & scores.keys():
            scores[path] += SIGNAL_WEIGHTS[name] * signal[path]

    def list_best() -> list[str]:
        return sorted((path for path in scores if path not in edited), key=scores.__getitem__, reverse=True)

    def weigh_commits() -> Iterator[tuple[str, float]]:
        for age, commit in commits:
            if shared := len(set(commit).intersection(edited)):
                weight = shared / (1 + age / HALF_AGE) / (1 + len(commit) / HALF_COMMIT)
                yield from ((path, weight) for path in commit if path not in edited)

    add("together", scale_signal(weigh_commits()))
    add("recent", {path: 1 / (1 + age / HALF_RECENT) for age, commit in reversed(commits) for path in commit})
    add("folder", {path: crowd[get_folder(path)] ** -0.25 for path in beside})  # a crowded one counts less
    add("kind", {path: 1 for path in files if path.endswith(extensions)})
    add("path_words", scale_signal(weigh_words({path: path.lower() for path in files}, focus.words, False)))
    if searched:
        in_time = takewhile(lambda _: time.monotonic() < repo.deadline, list_best()[:searched])
        texts = {path: peek(repo.root / path).lower() for path in in_time}
        add("content_words", scale_signal(weigh_words(texts, focus.words, True)))
        edited_text = " ".join(peek(repo.root / path) for path in edited).lower()
        add("names", scale_signal(weigh_identifiers(texts, edited_text)))
    return list_best()


def find_own_tests(files: Sequence[str], edited: Sequence[str]) -> Iterator[str]:
    """For each edited file, the nearest one named as its test: `test_cart.py`, `cart.spec.ts`, `CartTest.kt`."""
    for path in edited:
        stem, folders = get_stem(path), set(path.split("/")[:-1])
        names = {stem + mark + word for mark in ("", ".", "_", "-") for word in ("test", "tests", "spec")}
        names.add(f"test_{stem}")
        tests = [test for test in files if stem in test.lower() and get_stem(test) in names]
        alike = (test for test in tests if find_language(test) == find_language(path))
        yield from sorted(alike, key=lambda test: len(folders.symmetric_difference(test.split("/")[:-1])))[:1]


class Focus:
    """What a map is ranked for."""

    def __init__(self, folder: str, words: list[str], edited: list[str], protected: list[str]) -> None:
        self.folder = folder  # where the model works; empty with no session, for which git's state stands in
        self.words = words
        self.edited = edited  # newest first
        self.protected = protected  # what may be the names of files and folders that the user said to leave alone

    def allows(self, path: str) -> bool:
        """A folder in which the model has edited anyway is not off limits."""

        def lies_in(name: str, path: str) -> bool:
            return f"/{name}/" in f"/{path.lower()}/"

        if path in self.edited or path.startswith((".claude/uncompact.", ".claude/commands/uncompact/")):
            return False
        names = (name for name in self.protected if lies_in(name, path))
        return all(any(lies_in(name, other) for other in self.edited[:MAX_EDITED]) for name in names)


def list_protected_names(rule: Sentence) -> list[str]:
    text = rule.text.lower()
    words = [word.removeprefix("./").rstrip(".*") for word in re.findall(r"(?a)[\w./*-]+", text)]
    if not re.search(r"(?:(?:n.?t|not|never) (?:touch|edit|modify|change)|leave|off.limits|out of)\b", text):
        words = [word for word in words if rule.kind == "prohibition" and ("/" in word or not text.isascii())]
    return list(filter(None, (word.strip("/") for word in words)))


def find_focus(repo: Repo, session: Session, pins: Iterable[str]) -> Focus:
    """The words of the latest few requests, less their rules, and the edited files."""
    words: list[str] = []
    for request in islice((prompt for prompt in reversed(session.prompts) if prompt.is_request), 3):
        words += list_task_words(" ".join(each.text for each in request.sentences if not is_only_a_rule(each)))
    root = str(repo.follow(session.folder).root)
    first_folder = next((note.value for note in session.list_noted("folder")), "")
    paths = (make_relative(make_relative(path, root), first_folder) for path in list_edited_files(session.calls))
    edited = [redact_name(path) for path in paths if not is_absolute(path)]
    rules = [rule for rule in session.rules[-200:] if not session.find_changes(rule)]
    rules += [sentence for pin in pins for sentence in score_message(pin) if sentence.kind]
    protected = sorted({name for rule in rules for name in list_protected_names(rule)})
    folder = "" if session.is_empty else redact_name(session.folder or root)
    return Focus(folder, list(dict.fromkeys(words))[:MAX_TASK_WORDS], edited[:200], protected)


def is_only_a_rule(sentence: Sentence) -> bool:
    return sentence.is_lasting and sentence.opens_with_rule and sentence.kind != "requirement"


def make_offline_map(repo: Repo, focus: Focus, seconds: float = NEVER) -> ProjectMap | None:
    """The map of the tree in which the model works. With under a second, it makes do with less."""
    repo, is_hurried = Repo(repo.follow(focus.folder).root, time.monotonic() + seconds), seconds < 1
    if repo.is_too_wide:
        return None
    project, files = describe_project(repo.root), (list_files(repo, untracked=not is_hurried) or [])[:MAX_FILES]
    project.size = describe_size(files) if files else ""
    if not focus.folder:
        changes = {make_relative(str(path), str(repo.root)): status for path, status in repo.list_changes().items()}
        project.git, focus.edited = describe_git_state(repo, changes), list(changes)
    history = repo.read_history(50 if is_hurried else 2_000)
    if is_hurried and len(files) > 5_000:  # there is time to rank only those that changed lately, and for no outline
        files = sorted(set(files).intersection(chain.from_iterable(history[:-1])))
    else:
        source = list(filter(find_language, files))
        product = [path for path in source if not is_side_file(path)]
        project.domains = list_domains(product)
        key_files = list_key_files(product or source, history)
        project.key_files = [path for path in key_files if os.path.isfile(repo.root / path)]
    if focus.edited or focus.words:
        ranked = rank_files(repo, files, history, focus, 0 if is_hurried else 1_500)
        best = filter(focus.allows, dict.fromkeys([*find_own_tests(files, focus.edited[:3]), *ranked]))
        project.related = list(islice((path for path in best if os.path.isfile(repo.root / path)), MAX_RELATED))
    return project


# ---- What may be uploaded --------------------------------------------------------------------------------------------

MAX_UPLOAD = 50 * MEGABYTE
NOT_SOURCE = tuple(
    ".zip .tar .gz .tgz .bz2 .xz .zst .7z .rar .jar .war .whl .pyz .pdf .min.js .map .log .csv .tsv .local.md".split()
)
SECRET_FOLDERS = word_set(".ssh .aws .gnupg .kube .docker .claude")
SECRET_FILE = r"""(?x)
      \.env.* | .*\.env | id_(?:rsa|dsa|ecdsa|ed25519).* | kubeconfig
    | \.(?: npmrc | pypirc | netrc | pgpass | htpasswd | git-credentials | mcp\.json | dev\.vars )
    | \.?(?:credentials?|secrets?|token|passwords?) (?:\.(?:json|ya?ml|toml|ini|txt|xml|properties))?
    | .*\.(?: pem | key | p8 | p12 | pfx | jks | keystore | ppk | kdbx | gpg | asc | ovpn | secret
            | tfvars | tfstate | tfstate\.backup )
"""
SECRET_PATH_WORDS = word_set("env dotenv secrets")  # as in env.staging or secrets/db.txt; but env.py is code
# What coding agents, shells and other prompts keep of what was typed, as a folder's or a file's name.
TYPED_HISTORY = r"""(?x)
      \.(?: specstory | entire | aider.* | codex | cursor | gemini | continue | cline | roo | windsurf
          | opencode | crush | goose | qwen | amp | kiro | copilot | context | history | papercuts )
    | \.(?: .*history | .*hist | histfile | lesshst | viminfo | (?:ba|z)sh_sessions ) (?:[._-].*)?
    | .*[._-]history (?:\.(?:md|txt|json|db|sqlite3?))?  # fish_history, ConsoleHost_history.txt
    | .*\.(?: jsonl | ndjson )  # as transcripts are kept
"""


def is_program(path: str) -> bool:
    """Whether a file is in a language where a bare word is a variable, and not a value as in YAML or a shell."""
    return find_language(path) not in ("", "Shell")


def has_private_name(path: str) -> bool:
    """Whether a file is named like one with secrets, or with a record of what was typed."""
    *folders, name = path.lower().split("/")
    if not SECRET_FOLDERS.isdisjoint(folders) or re.fullmatch(SECRET_FILE, name):
        return True
    if any(re.fullmatch(TYPED_HISTORY, part) for part in (name, *(folder for folder in folders if folder[0] == "."))):
        return True
    words = [*re.split(r"[._-]", name), *(folder.lstrip(".") for folder in folders)]
    is_data = not is_program(name) and not name.endswith(".md")
    return is_data and ("secret" in folders or not SECRET_PATH_WORDS.isdisjoint(words))


def holds_secret(path: str, data: bytes) -> bool:
    text = make_printable(data.decode("utf-8", "replace"))
    if path.lower().endswith(".ipynb"):  # its code is in JSON strings
        text = text.replace('\\"', '"').replace("\\n", "\n")
    return any(not (may_be_variable and is_program(path)) for _, _, may_be_variable in find_secrets(text))


def list_uploadable(repo: Repo, exclude: Sequence[str]) -> list[str]:
    """The files that git does not ignore, tracked or not, and that git does not match with `exclude`."""
    if repo.is_too_wide:
        raise Problem(f"{repo.root} is not a project folder, so it is never uploaded")
    files, ignored = list_files(repo), repo.run("ls-files", "-zci", "--exclude-standard") if repo.checkout else ""
    patterns = [form for pattern in exclude for form in list_unicode_forms(re.sub(r"^(!?)\./", r"\1/", pattern))]
    ignores_case = repo.ask("config", "--bool", "core.ignoreCase") or "false"
    setting = ("-c", f"core.ignoreCase={ignores_case}") if repo.checkout else ()
    options = (*setting, "ls-files", "--ignored", *(f"--exclude={pattern}" for pattern in patterns))
    excluded = list_as_untracked(repo, *options) if patterns else []
    if files is None or ignored is None or excluded is None:
        raise Problem(f"git cannot say which files of {repo.root} are ignored, so nothing is uploaded")
    if len(files) > MAX_FILES:
        raise Problem(f"the project has over {MAX_FILES:,} files, so nothing is uploaded")
    fold = str.lower if ignores_case == "true" else str  # the index may spell a name otherwise than the disk
    left_out = {fold(form) for path in excluded for form in list_unicode_forms(path)}
    return sorted(path for path in set(files).difference(ignored.split("\0")) if fold(path) not in left_out)


def gather_upload(repo: Repo, config: Config) -> tuple[dict[str, bytes], list[str]]:
    """The source by path, and the paths that are withheld because they seem to hold a secret."""
    sizes = {}
    for name in list_uploadable(repo, config.exclude):
        path = repo.root / name
        is_fit = name == make_printable(name) and not name.lower().endswith(NOT_SOURCE) and not has_private_name(name)
        if is_fit and resolve(path) == path and os.path.isfile(path) and (size := path.stat().st_size) <= MEGABYTE:
            start = peek(path, 8_000)
            if (start or not size) and not start.startswith(SNAPSHOT_MARK):
                sizes[name] = size
    if (total := sum(sizes.values())) > MAX_UPLOAD:
        excess = f"the source is {total // MEGABYTE} MB, over the upload limit of {MAX_UPLOAD // MEGABYTE} MB"
        raise Problem(f'{excess}; add patterns to "exclude" in {config.path}')
    files = {name: read_file(repo.root / name) for name in sizes}
    withheld = [name for name, data in files.items() if holds_secret(name, data)]
    return {name: files[name] for name in sorted(files.keys() - withheld)}, withheld


def make_zip(files: dict[str, bytes], compress: bool) -> bytes:
    """The same bytes for the same files, on any system."""
    import io
    import zipfile

    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, data in files.items():
            entry = zipfile.ZipInfo(path)
            entry.create_system = 3  # Unix, whose file mode follows
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED)
    return buffer.getvalue()


# ---- The Supermodel API ----------------------------------------------------------------------------------------------
# A job is made, and then polled, by posting the same archive under the same key until the API says that it has ended.

KEY_PAGE = "https://dashboard.supermodeltools.com/api-keys/"
JOB_SECONDS = GRAPH_FRESH = 15 * MINUTE
API_ERRORS = {
    0: "no connection",
    200: "HTTP 200, but not the expected JSON",
    401: "the API key was refused (HTTP 401); save another with `auth login`",
    402: "the account needs a subscription (HTTP 402)",
    403: "the API key may not make graphs (HTTP 403)",
    413: 'the upload is too large (HTTP 413); add patterns to "exclude" in the config',
}


class Pending(Problem):
    """The API has the job and, for all that is known, is still working on it."""


class JobFailed(Problem):
    """The API has refused or ended the job, and would answer its key in the same way again."""


class Api:
    def __init__(self, base_url: str, key: str) -> None:
        from urllib.parse import urlsplit

        self.key = key
        self.url = base_url.rstrip("/") + "/v1/graphs/supermodel"
        if not (key.isascii() and key.isprintable()) or " " in key:
            raise Problem("the API key holds a space or a character that no key has; copy it again")
        with suppress(ValueError):
            parts = urlsplit(base_url)
            self.is_loopback = bool(re.fullmatch(r"localhost|::1|127(?:\.\d+){3}", parts.hostname or ""))
            if parts.hostname and parts.port != 0 and (parts.scheme == "https" or self.is_loopback):
                return
        raise Problem('"base_url" in the config must be an https:// address (http:// only on loopback)')

    def exchange(self, job: str, archive: bytes | None, seconds: float) -> tuple[int, Fields]:
        """A reply's status and body, with any pause that its headers ask for. No redirect is followed."""
        import http.client
        import urllib.request

        class Handler(urllib.request.HTTPHandler, urllib.request.HTTPSHandler):
            def do_open(self, http_class: Any, req: Any, **options: Any) -> Any:
                class Connection(http_class):  # type: ignore[misc]
                    def request(self, *arguments: Any, **options: Any) -> None:
                        self.connect()
                        with suppress(OSError):  # a server that hangs up may have said why
                            super().request(*arguments, **options)

                return super().do_open(Connection, req, **options)

        opener = urllib.request.OpenerDirector()
        opener.add_handler(Handler())
        if not self.is_loopback:
            opener.add_handler(urllib.request.ProxyHandler())
        headers = {"X-Api-Key": self.key, "Idempotency-Key": job, "User-Agent": f"uncompact/{__version__}"}
        if archive is not None:
            boundary = os.urandom(16).hex()
            headers["Content-Type"] = f"multipart/form-data; boundary={boundary}"
            part = 'Content-Disposition: form-data; name="file"; filename="source.zip"\r\nContent-Type: application/zip'
            archive = encode(f"--{boundary}\r\n{part}\r\n\r\n") + archive + encode(f"\r\n--{boundary}--\r\n")
        try:
            request = urllib.request.Request(self.url, archive, headers)
            with opener.open(request, timeout=min(seconds, 2 * MINUTE)) as reply:
                pause, reset = reply.headers.get("Retry-After"), reply.headers.get("RateLimit-Reset", "")
                if not pause and reply.status == 429 and reset.isdecimal():
                    pause = int(reset) - time.time()
                return reply.status, {"retryAfter": pause, **as_object(parse_json(reply.read(200 * MEGABYTE)))}
        except (OSError, ValueError, http.client.HTTPException) as error:
            return 0, {"message": str(getattr(error, "reason", error))}

    def request(self, job: str, archive: bytes | None, seconds: float) -> tuple[int, Fields]:
        """Post an archive, or with none send a GET. A socket's timeout does not bound a reply that trickles."""
        import threading

        replies = [(0, {"message": "no answer in time"})]
        thread = threading.Thread(target=lambda: replies.append(self.exchange(job, archive, seconds)), daemon=True)
        thread.start()
        thread.join(seconds)
        return replies[-1]

    def check_key(self) -> str:
        """valid, invalid or unknown. The API has no call for this, but it checks the key before it refuses a GET."""
        status, _ = self.request(os.urandom(16).hex(), None, 10)
        return {200: "valid", 405: "valid", 401: "invalid", 403: "invalid"}.get(status, "unknown")

    def fetch_graph(self, job: str, archive: bytes, deadline: float, report: Callable[[int, str], None]) -> Fields:
        """Post the same job until it ends. `report` hears each reply's status and what it means."""
        failures, is_accepted, news = 0, False, "no time was left"
        while (seconds := deadline - time.monotonic()) > 0:
            status, body = self.request(job, archive, seconds)
            state = as_text(body.get("status")).lower() if status in (200, 202) else ""
            said = fit_for_map(first_text(body, "error", "message").replace(self.key, REDACTED), 60)
            if state == "completed" and as_object(body.get("result")):
                report(status, "the graph has arrived")
                return read_graph(body["result"])
            has_failed = state in ("completed", "failed")
            is_running = not has_failed and (status == 202 or state in ("pending", "processing"))
            if has_failed:
                news = f"the job has failed: {said or 'it sent no graph'}"
            elif is_running:
                news = "the job is still running"
            else:
                news = join_given(API_ERRORS.get(status, f"HTTP {status}"), said)
            report(status, news)
            if has_failed or (300 <= status < 500 and status not in (408, 429)):  # a timeout or a rate limit passes
                raise JobFailed(f"Supermodel: {news}")
            failures, is_accepted = 0 if is_running else failures + 1, is_accepted or is_running
            if failures >= (5 if is_accepted or status == 429 else 3):
                raise Problem(f"Supermodel: {news}")
            pause = choose_pause(body.get("retryAfter"), failures)
            if time.monotonic() + pause >= deadline:
                break
            time.sleep(pause)
        raise (Pending if is_accepted else Problem)(f"Supermodel gave no graph in time: {news}")


def choose_pause(asked: Any, failures: int) -> float:
    """Seconds until the next attempt: what the API asks for, if that makes sense; else a doubling wait."""
    with suppress(TypeError, ValueError, OverflowError):
        if abs(float(asked)) < DAY:
            return max(float(asked), 0.2)
    return 2.0 ** (failures - 1) if failures else 5


def read_graph(result: Fields) -> Fields:
    """The fields of a map that a Supermodel graph gives. Anything in it may be null or absent."""
    graph, domains = as_object(result.get("graph")), list_objects(result.get("domains"))
    links = list_objects(graph.get("relationships") or graph.get("edges"))
    edges = [(as_text(edge.get("startNode")), as_text(edge.get("endNode"))) for edge in links]

    def name_nodes(*labels: str) -> Iterator[tuple[str, str]]:
        for node in list_objects(graph.get("nodes")):
            name = as_text(as_object(node.get("properties")).get("name"))
            if name and any(str(label).lower() in labels for label in as_list(node.get("labels"))):
                yield as_text(node.get("id")), name

    def summarise(domain: Fields) -> str:
        first_sentence = split_sentences(as_text(domain.get("descriptionSummary")))[:1]
        return join_given(domain.get("name"), *first_sentence, joint=": ").rstrip(".")

    def fit(texts: Iterable[str]) -> list[str]:
        return [fit_for_map(text) for text in islice(dict.fromkeys(filter(None, texts)), 20)]

    external, named = dict(name_nodes("externaldependency", "externalmodule")), dict(name_nodes("domain"))
    uses = Counter(external[end] for _, end in edges if end in external)
    lists = [as_list(domain.get("keyFiles")) for domain in domains]
    key_files = [as_text(paths[place]) for place in range(3) for paths in lists if place < len(paths)]  # in turn
    relations = [(start, end) for start, end in edges if start != end and start in named and end in named]
    return {
        "name": "",
        "domains": fit(map(summarise, domains)),
        "key_files": fit(sorted(key_files, key=is_side_file)),
        "dependencies": fit(sorted(external.values(), key=lambda name: -uses[name])),
        "relations": fit(f"{named[start]} → {named[end]}" for start, end in relations),
    }


# ---- Graph or offline map --------------------------------------------------------------------------------------------


def find_api_key(context: Context) -> tuple[str, str]:
    """The key, and where it is from. A stored value that does not start as a key does is never sent."""
    stored = context.config.api_key if context.config.api_key.startswith("smsk_") else ""
    sources = {
        "--api-key": context.flags.get("api_key", ""),
        "SUPERMODEL_API_KEY": os.environ.get("SUPERMODEL_API_KEY", "").strip(),
        str(context.config.path): stored,
    }
    return next(((key, source) for source, key in sources.items() if key), ("", ""))


def find_mode(context: Context, trust_environment: bool = True) -> tuple[str, str]:
    """The mode in force, and why. A project can set variables, so none can choose a mode that uploads."""
    if context.config.faulty & UPLOAD_LIMITS:
        return "local", "a fault in the config might hide a limit on uploads"
    if ban := find_upload_ban(context.repo):
        return "local", f"{ban} makes the mode local"
    is_told_local = trust_environment and os.environ.get("UNCOMPACT_MODE", "").strip().lower() == "local"
    if is_told_local and "mode" not in context.flags:
        return "local", "UNCOMPACT_MODE makes the mode local"
    return context.get_setting("mode"), f"the mode is {context.get_setting('mode')}"


def find_consent(context: Context) -> bool | None:
    """Whether the user has fetched this project's graph by hand; False if that was another repository at its path."""
    identity = context.store.get("fetched", context.repo.root)
    return context.repo.is_known_as(list(map(as_text, as_list(identity)))) if identity else None


def judge_uploads(context: Context, trust_environment: bool = True) -> tuple[bool, str]:
    """Whether a hook may upload this project, and why."""
    mode, why = find_mode(context, trust_environment)
    if mode == "local":
        return False, why
    if not find_api_key(context)[0]:
        return False, "there is no API key"
    if mode == "api" or is_true(os.environ.get("CLAUDE_CODE_REMOTE")):
        return True, why if mode == "api" else "CLAUDE_CODE_REMOTE is true"
    if find_consent(context):
        return True, "you have fetched this project by hand"
    return False, f"this project was never fetched by hand; `{spell_command('run')}` here does that"


class Graph:
    """The newest graph that is stored for the project's branch. With none, `fields` is empty."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.key = str(context.repo.root), context.repo.read_branch()
        self.fields: Fields = {}
        self.fetched, self.digest = 0.0, ""  # when, and of which source
        query = "SELECT fetched, digest, graph FROM graphs WHERE project = ? AND branch = ? ORDER BY version"
        for fetched, digest, text in context.store.run(query, *self.key) if find_consent(context) is not False else ():
            if isinstance(fetched, float) and abs(time.time() - fetched) < GRAPH_KEPT:
                self.fetched, self.digest, self.fields = fetched, digest, as_object(parse_json(text))

    @property
    def age(self) -> float:
        return time.time() - self.fetched

    @property
    def is_fresh(self) -> bool:
        return bool(self.fields) and 0 <= self.age < GRAPH_FRESH

    def refresh(self, seconds: float, tell: Callable[[str], None]) -> None:
        """Bring it up to date. Unchanged source is not sent again, and an unfinished job is taken up."""
        from hashlib import sha256

        context, root, store = self.context, self.context.repo.root, self.context.store

        def report(status: int, news: str) -> None:
            store.log("api", root, detail=f"HTTP {status}" if status else "no connection")
            tell(news)

        api, deadline = Api(context.config.base_url, find_api_key(context)[0]), time.monotonic() + seconds
        files, _ = gather_upload(context.repo, context.config)
        if not any(map(find_language, files)):
            raise Problem(f"{root} holds no source code, so nothing was uploaded")
        digest = sha256(repr([(path, sha256(data).digest()) for path, data in files.items()]).encode()).hexdigest()
        if digest != self.digest or not self.fields or "force_refresh" in context.flags:
            archive = make_zip(files, compress=True)
            amount = f"{format_count(len(files), 'file')} ({len(archive) / 1e6:.1f} MB)"
            tell(f"uploading {amount} of {root} to {context.config.base_url}")
            job = as_text(as_object(store.get("job", root)).get(digest)) or os.urandom(16).hex()
            store.put("job", root, {digest: job}, HOUR)  # kept through any outage, unless the job ends
            try:
                self.fields = api.fetch_graph(job, archive, deadline, report)
            except JobFailed:
                store.forget("job", root)
                raise
        self.fetched, self.digest = time.time(), digest
        with store.alone():
            store.run("DELETE FROM graphs WHERE project = ? AND branch = ?", *self.key)
            row = (*self.key, self.fetched, digest, json.dumps(self.fields))
            store.run("INSERT INTO graphs VALUES (?, ?, 1, ?, ?, ?)", *row)
            store.forget("job", root)
            store.forget("failures", root)


def fetch_by_hand(context: Context, graph: Graph) -> bool:
    """Refresh a graph while the user waits. From then on, hooks may upload this project too."""
    try:
        graph.refresh(context.flags.get("timeout", JOB_SECONDS), warn)
    except Problem as problem:
        context.problems.append(str(problem))
        if not isinstance(problem, Pending):
            return False
    context.store.put("fetched", context.repo.root, context.repo.identify(), 36_500 * DAY)
    return graph.is_fresh


def find_map(context: Context, make_offline: Callable[[], ProjectMap | None], fetch: bool = False) -> ProjectMap | None:
    """A fresh graph's map, else a stale one's, else the offline map, else with `fallback` the project's name."""
    if "project" not in context.get_setting("sections"):
        return None
    has_key = bool(find_api_key(context)[0])
    may_have_graph = has_key or context.get_setting("mode") == "api"
    mode, why = find_mode(context) if may_have_graph else ("local", "there is no API key")
    graph = None if mode == "local" else Graph(context)
    if graph and fetch and not has_key:
        context.problems.append("no graph was fetched: there is no API key")
    elif graph and fetch and (not graph.is_fresh or "force_refresh" in context.flags):
        fetch_by_hand(context, graph)
    project = make_offline() if mode != "api" or (graph and graph.fields) else None
    context.served = "offline map" if project else "no map"
    if graph and graph.fields:
        project = (project or ProjectMap(context.repo.root.name)).update(graph.fields)
        project.has_graph, context.served = True, "fresh graph" if graph.is_fresh else "stale graph"
        if not graph.is_fresh:
            project.notice = f"⚠️ STALE: this map is from a graph made {format_age(graph.age)} ago."
    elif not project and (context.get_setting("fallback") or is_true(os.environ.get("CLAUDE_CODE_REMOTE"))):
        project, context.served = ProjectMap(context.repo.root.name or str(context.repo.root)), "minimal map"
        project.notice = "No map is available; read the README and list the files."
    context.debug(f"project: {context.served} ({why})")
    return project


def start_graph_refresh(context: Context) -> None:
    """Have the graph refreshed in the background, if that is due, allowed and not under way."""
    key, root = find_api_key(context)[0], context.repo.root
    if not key or "project" not in context.get_setting("sections") or context.repo.is_too_wide:
        return
    is_due = judge_uploads(context)[0] and not Graph(context).is_fresh
    if is_due and context.store.claim("refresh", root, JOB_SECONDS + 2 * MINUTE):
        detach(["background"], {"CLAUDE_PROJECT_DIR": str(root)})


def refresh_in_background(context: Context) -> None:
    """After each failure in a row, the next try waits twice as long."""
    store, root = context.store, context.repo.root
    try:
        Graph(context).refresh(JOB_SECONDS, context.debug)
        store.forget("refresh", root)
    except Problem as problem:
        failures = min(store.get("failures", root) or 0, 10)
        store.put("failures", root, failures + 1, DAY)
        store.put("refresh", root, True, min(5 * MINUTE * 2**failures, 6 * HOUR))
        context.problems.append(str(problem))


# ---- Supermodel's commands -------------------------------------------------------------------------------------------


def ask_for_key(context: Context) -> str:
    import getpass
    import webbrowser

    say(f"Get a key at {KEY_PAGE}")
    if not is_terminal(sys.stdin):
        return read_input(30, lambda data: b"\n" in data.lstrip()).decode("utf-8-sig", "replace")
    if "no_browser" not in context.flags:
        webbrowser.open(KEY_PAGE)
    return getpass.getpass("API key (not shown): ")


def check_key(context: Context, key: str) -> str:
    return "unknown" if find_mode(context)[0] == "local" else Api(context.config.base_url, key).check_key()


def login_command(context: Context) -> int:
    say(
        "With a key, Uncompact uploads a project's source code to Supermodel to have it mapped.",
        f"`{spell_command('dry-run --list-upload')}` shows which files.",
        "Hooks upload only a project that you have fetched once.",
    )
    key = context.flags["api_key"] = (context.flags.get("api_key") or ask_for_key(context)).strip()
    if not key.startswith("smsk_"):
        raise Problem("a Supermodel key starts with smsk_; nothing was saved")
    if (validity := check_key(context, key)) == "invalid":
        raise Problem("Supermodel refused that key; nothing was saved")
    context.config.save({"api_key": key})
    say(f"Saved in {context.config.path}" + ("." if validity == "valid" else ", but it could not be checked."))
    may_ask = (is_terminal(sys.stdin) or "yes" in context.flags) and find_mode(context)[0] != "local"
    question = f"Upload {context.repo.root} now, and let hooks refresh its map from then on?"
    if not may_ask or context.repo.is_too_wide or not context.confirm(question):
        say(f"To fetch a project's map, run `{spell_command('run')}` in it.")
    elif fetch_by_hand(context, Graph(context)):
        say("The project's map is cached.")
    else:
        return 1
    return 0


def auth_status_command(context: Context) -> int:
    (key, source), login = find_api_key(context), spell_command("auth login")
    if not key:
        reason = "The stored key is not usable." if context.config.api_key else "No API key; none is needed offline."
        return context.show({"source": None, "status": "none"}, f"{reason} To log in: {login}")
    validity = check_key(context, key)
    why = {"invalid": f" (run `{login}`)", "unknown": " (the mode is local, or the API gave no clear answer)"}
    rows = [("API key", f"from {source}"), ("Status", validity + why.get(validity, ""))]
    context.show({"source": source, "status": validity}, *render_table(rows))
    return int(validity == "invalid")


def logout_command(context: Context) -> int:
    if context.config.path.exists():
        context.config.save({"api_key": None})
    context.store.forget("fetched")
    say("Logged out.")
    if os.environ.get("SUPERMODEL_API_KEY"):
        say("SUPERMODEL_API_KEY is still set in this shell.")
    return 0


def list_upload_command(context: Context) -> int:
    files, withheld = gather_upload(context.repo, context.config)
    size = sum(map(len, files.values()))
    warn(f"{format_count(len(files), 'file')}, {size / 1e6:.1f} MB before compression; nothing was sent")
    for path in withheld:
        warn(f"{path} is left out: it seems to contain a secret")
    return context.show({"files": list(files), "bytes": size, "withheld": withheld}, *files)


def cache_clear_command(context: Context) -> int:
    store, project = context.store, None
    if "project" in context.flags:
        named = Repo(resolve(context.words[0])) if context.words else None
        project = str(named.checkout or named.root if named else context.repo.root)
    elif context.words:
        raise Problem("to clear one project, use `cache clear --project PATH`")
    elif store.is_beyond_use():
        store.discard()
        store.trouble = ""
    for kind in ("refresh", "failures", "job", "pending", "draft", "summary"):  # the last three are of no one project
        store.forget(kind, project)
    removed = len(store.run("SELECT 1 FROM graphs WHERE project = coalesce(?, project)", project))
    store.run("DELETE FROM graphs WHERE project = coalesce(?, project)", project)
    if store.trouble:
        raise Problem(store.trouble)
    whose = f" of {project}" if project else ""
    return context.show({"removed": removed}, f"Removed {format_count(removed, 'graph')}{whose}. Pins are kept.")


# ==== Brief ===========================================================================================================
# The brief is what the summary lost. A `Writer` words a session's views as the pieces of a `Draft`, which needs no
# summary and can be stored. `Draft.fit` then drops what the summary has, and takes the rest by `BUDGET_ORDER`.
#
# Each line is a quote with its source or a fact that a row states. A sentence comes with the later ones that may take
# it back. An unknown summary is an empty one, so a failure gives a longer brief, never a poorer one.


# ---- Pins ------------------------------------------------------------------------------------------------------------

MAX_PIN = 1_000  # characters


def find_pin_file() -> Path:
    return find_own_folder("config") / "pins.json"


def read_pins(path: Path) -> Fields:
    """The pin file. Each release keeps the keys that it does not know, so all of them can share it.

    projects: a project's key to its pins. The key is the path that it first had.
    repositories: that key to the repository's mark, its origin and, if it has moved, its present path.
    struck: the sentences that `unpin` dropped, and from release 2.0.0 whole rows.
    unpinned: from releases before that, a session's id to the turns dropped in its own file.
    """
    stored = {"version": 1, "projects": {}, "repositories": {}, "struck": [], "unpinned": {}, **read_object(path)}
    if stored["version"] != 1:
        raise Problem(f"{path} is from a newer Uncompact; upgrade to use it")
    for key, kind in (("projects", str), ("repositories", str), ("struck", str), ("unpinned", int)):
        table = {key: stored[key]} if key == "struck" else stored[key]
        lists = table.values() if isinstance(table, dict) else [None]
        if not all(isinstance(each, list) and all(isinstance(entry, kind) for entry in each) for each in lists):
            raise Problem(f'{path}: "{key}" is damaged; fix the file or remove it')
    return stored


class Pins:
    """A project's pins, the rules that the user has dropped, and the key by which its snapshots are filed.

    They follow a checkout that is renamed. A copy of it, and another repository at its old path, start with none.
    """

    def __init__(self, context: Context) -> None:
        self.repo = context.repo
        self.path = find_pin_file()
        self.stored: Fields = {"projects": {}, "repositories": {}, "struck": [], "unpinned": {}}
        try:
            self.stored = read_pins(self.path)
        except Problem as problem:
            context.problems.append(str(problem))

    def find_key(self) -> str:
        home, mark, known = str(self.repo.home), self.repo.read_mark(), self.stored["repositories"]
        places = {key: identity[2] if identity[2:] else key for key, identity in known.items()}
        marked = [key for key in known if mark and known[key][:1] == [mark]]
        here = [key for key in known if places[key] == home]
        moved = (key for key in marked if key in here or Repo(Path(places[key])).read_mark() != mark)
        same = (key for key in here if self.repo.is_known_as(known[key]))
        return next(chain(moved, same), f"{home} {mark}" if home in known else home)

    def list_keys(self) -> list[str]:
        """Release 1.0.0 gave some worktrees keys of their own."""
        unregistered = (key for key in self.stored["projects"] if key not in self.stored["repositories"])
        worktrees = [key for key in unregistered if os.path.isdir(key) and Repo(Path(key)).home == self.repo.home]
        return list(dict.fromkeys([*worktrees, self.find_key()]))

    @property
    def texts(self) -> list[str]:
        projects = self.stored["projects"]
        return list(dict.fromkeys(pin for key in self.list_keys() for pin in projects.get(key, ()))) if projects else []

    @contextmanager
    def editing(self) -> Iterator[list[str]]:
        """Tie the project's key to its repository as it is now, and give its pins to be changed."""
        with editing(self.path, read_pins) as self.stored:
            texts, key, known = self.texts, self.find_key(), self.stored["repositories"]
            for old_key in self.list_keys():
                self.stored["projects"].pop(old_key, None)
            is_copy = any(identity[:1] == [self.repo.read_mark()] for other, identity in known.items() if other != key)
            identity = self.repo.identify(anew=is_copy)
            key = key if key in known or key == str(self.repo.home) else f"{self.repo.home} {identity[0]}"
            known[key], self.stored["projects"][key] = [*identity, str(self.repo.home)], texts
            yield texts

    def register(self) -> None:
        identity = self.stored["repositories"].get(self.find_key(), [])
        if identity[::2] != [self.repo.read_mark(), str(self.repo.home)] or (self.repo.git_folder and not identity[0]):
            with suppress(Problem), self.editing():
                pass

    def list_struck(self, events: Iterable[Event]) -> set[str]:
        struck, turns, turns_before = set(self.stored["struck"]), [], 0
        for event in events if self.stored["unpinned"] else ():
            if isinstance(event, Noted) and event.kind == "opened":
                turns, turns_before = self.stored["unpinned"].get(event.value, []), event.turn
            elif isinstance(event, Said) and event.turn - turns_before in turns:
                struck.add(event.row)
        return struck - {""}

    def read_session(self, path: Path, reading: Reading | None = None) -> Session:
        events = (reading or Reading()).read(path)
        return Session(events, self.list_struck(events))

    def strike(self, session: Session, sentences: Collection[Sentence], undo: bool = False) -> None:
        """Drop some sentences, or bring them back. What earlier releases stored of them takes today's form."""
        messages = {sentence.message for sentence in sentences}
        dropped = {name_strike(other) for message in messages for other in message.all_sentences if other.is_dropped}
        with editing(self.path, read_pins) as self.stored:
            struck = (self.list_struck(session.events) | dropped) - {message.said.row for message in messages}
            named = set(map(name_strike, sentences))
            self.stored["struck"] = sorted(struck - named if undo else struck | named)
            self.stored["unpinned"].pop(session.get_noted("opened"), None)


# ---- A draft ---------------------------------------------------------------------------------------------------------

MAX_UNITS = 9_900  # Claude Code cuts a hook's output at 10,000 UTF-16 units, and Codex at 10,000 bytes
MIN_FRAMED = 200  # tokens; a smaller brief has no header or last line
MAX_MISSES = 25  # pieces in a row that did not fit, after which no more of their offer are tried
BLOCKS = {  # in the order shown, each with what stands before and after its lines
    "words": ("<original-goal-and-constraints>", "</original-goal-and-constraints>"),
    "latest": ("## Latest request and some steps (the summary or next prompt may be newer)", ""),
    "learnt": ("## Learnt in this session", ""),
    "project": ("## Project", ""),
}
# Which offers get room first. Each takes pieces until all of its own have cost that share of the budget.
BUDGET_ORDER = (
    ("request", 0.1), ("pins", 1), ("request", 0.22), ("project", 1), ("answered", 1),
    ("steps", 0.1), ("todos", 0.04), ("commands", 0.04), ("plan", 0.08), ("jobs", 0.01), ("this request's", 0.03),
    ("first request", 1), ("words", 1),
    ("steps", 0.3), ("todos", 0.15), ("jobs", 0.04), ("plan", 0.4),
    ("commands", 0.1), ("errors", 0.04), ("commit", 1), ("links", 0.025), ("read", 0.11), ("edited", 0.07),
    ("searched", 0.04), ("plan", 1), ("likely files", 0.045), ("domains", 0.02), ("whole map", 1),
)  # fmt: skip


class Summary:
    """What the client kept. It has a text only if all of that text's words are there, whole and in a row."""

    def __init__(self, text: str = "") -> None:
        self.words = self.space_words(text)

    @staticmethod
    def space_words(text: str) -> str:
        """In scripts with no spaces, each character is a word."""
        if not text.isascii():
            text = "".join(f" {letter} " if letter >= FIRST_CJK else letter for letter in text)
        return " ".join(["", *re.findall(r"[^\W_]+", text.lower()), ""])

    def has(self, text: str) -> bool:
        words = self.space_words(text) if text and self.words != " " else " "
        return words != " " and words in self.words


class Line:
    """How some pieces stand together. With a `count` of all that it could hold, its gaps are marked."""

    def __init__(self, block: str, order: float, lead: str = "", joint: str = " ", end: str = "", count: int = 0):
        self.block = block
        self.order = order  # within its block; of two alike, the one that was offered first comes first
        self.lead = lead
        self.joint = joint
        self.end = end
        self.count = count

    def word(self, pieces: Iterable[Piece]) -> str:
        texts = sorted((piece.place, piece.text) for piece in pieces)
        if not self.count:
            return self.lead + self.joint.join(text for _, text in texts) + self.end
        ends = [(-1, ""), *texts, (self.count, "")]
        return self.lead + join_with_gaps(ends).strip() + self.end


class Piece:
    """Some text of a line. It is left out if the summary has its `probe`, unless it is `always` given."""

    def __init__(
        self, line: str, place: int, text: str, probe: str = "", always: bool = False, needs: Sequence[str] = ()
    ) -> None:
        self.line = line
        self.place = place
        self.text = text
        self.probe = probe
        self.always = always
        self.needs = needs  # the pieces that it must not be shown without


class Brief:
    def __init__(self, text: str, shown: Collection[str], left_out: Sequence[str]) -> None:
        self.text = text
        self.shown = shown  # pieces, by name, as are those that did not fit
        self.left_out = left_out


class Draft:
    """All that a brief may hold, worded and redacted."""

    def __init__(self) -> None:
        self.lines: dict[str, Line] = {}
        self.pieces: dict[str, Piece] = {}
        self.offers: dict[str, list[str]] = {}  # pieces' names, best first, under the names of `BUDGET_ORDER`
        self.header = ""
        self.typed: list[str] = []  # the pieces that are the user's own sentences
        self.unoffered = 0  # sentences that ranked too low to have a chance

    @classmethod
    def load(cls, saved: Fields) -> Draft:
        draft = cls()
        vars(draft).update(saved)
        draft.lines = {name: Line(**line) for name, line in saved["lines"].items()}
        draft.pieces = {name: Piece(**piece) for name, piece in saved["pieces"].items()}
        return draft

    def offer(self, offer: str, line: Line, texts: Iterable[str], probes: Iterable[str] = ()) -> list[str]:
        """Offer texts as one line, and give the pieces' names."""
        line_name, names = f"line {len(self.lines)}", []
        self.lines[line_name] = line
        for place, (text, probe) in enumerate(zip(texts, chain(probes, repeat("")))):
            names.append(f"{line_name}.{place}")
            self.pieces[names[-1]] = Piece(line_name, place, make_inert(redact_name(text)), redact_name(probe))
        self.offers.setdefault(offer, []).extend(names)
        return names

    def add_project(self, project: ProjectMap | None) -> Draft:
        """Its line always; its whole map if there is a graph or no session, and else a little of it."""
        if not project:
            return self
        about = project.description
        if not about.lower().startswith(project.name.lower()):
            about = join_given(project.name, about, joint=": ")
        parts = (part if part[-1] in ".!?。…" else f"{part}." for part in (about, project.size, project.notice) if part)
        is_whole = project.has_graph or not any(names for offer, names in self.offers.items() if offer != "pins")
        self.offer("project", Line("project", 0), [" ".join(parts)])
        for offer, lead, joint, texts in (
            ("", "", "\n", project.git),
            ("likely files", "Likely needed next: ", ", ", project.related[:12]),
            ("domains", "Domains: ", "; ", project.domains),
            ("", "Domain relations: ", ", ", project.relations),
            ("", "Key files: ", ", ", [path for path in project.key_files if path not in project.related[:12]]),
            ("", "Dependencies: ", ", ", project.dependencies),
        ):
            if offer or is_whole:
                self.offer("whole map" if is_whole else offer, Line("project", 0, lead, joint), texts)
        return self

    def render(self, names: Iterable[str]) -> list[str]:
        grouped: dict[str, list[Piece]] = {}
        for name in names:
            grouped.setdefault(self.pieces[name].line, []).append(self.pieces[name])
        in_order = sorted(filter(grouped.__contains__, self.lines), key=lambda name: self.lines[name].order)
        rendered = []
        for block, (opening, ending) in BLOCKS.items():
            if lines := [self.lines[name].word(grouped[name]) for name in in_order if self.lines[name].block == block]:
                rendered += [opening, *lines, ending]
        return list(filter(None, rendered))

    def gather(self, name: str, taken: Collection[str]) -> list[str]:
        """A piece with all that it needs, less what is taken already."""
        group = [name]
        for member in group:  # which grows while it is walked
            group += [need for need in self.pieces[member].needs if need not in taken and need not in group]
        return group

    def choose(self, wanted: dict[str, list[str]], budget: int, room: float) -> list[list[str]]:
        """The pieces that get room, in the order taken, each with those that came with it."""
        groups, spent = [], dict.fromkeys(wanted, 0.0)
        taken: set[str] = set()
        opened: set[str] = set()  # the lines and blocks that those are in
        for offer, share in BUDGET_ORDER:
            misses = 0
            for name in wanted.get(offer, ()):
                if misses > MAX_MISSES or spent[offer] >= share * budget:
                    break
                group = [] if name in taken else self.gather(name, taken)
                lines = {self.pieces[member].line for member in group} - opened
                blocks = {self.lines[line].block for line in lines} - opened
                texts = [f" {self.pieces[member].text}" for member in group]
                texts += [f"\n{self.lines[line].lead}{self.lines[line].end}" for line in lines]
                price = measure_tokens("".join([*texts, *("\n".join(["", *BLOCKS[block]]) for block in blocks)]))
                misses = misses + 1 if price > room else 0
                if group and price <= room:
                    groups.append(group)
                    taken.update(group)
                    opened.update(lines, blocks)
                    room, spent[offer] = room - price, spent[offer] + price
        return groups

    def fit(
        self, budget: int, summary: Summary | None = None, recall: str = "", client: str = "", markdown: bool = False
    ) -> Brief:
        """The best of what the summary lacks, within the budget and the client's cap."""
        kept = {name for name, each in self.pieces.items() if summary and not each.always and summary.has(each.probe)}
        wanted = {offer: [name for name in names if name not in kept] for offer, names in self.offers.items()}
        header = self.header if budget >= MIN_FRAMED else ""
        search = f"To search: `{recall} WORDS`" if recall and 5 * estimate_tokens(recall) < budget else ""
        room = min(budget, MAX_UNITS) - (measure_tokens(f"{header}\n{search}") + 12 if header else 0)
        groups = self.choose(wanted, budget, room)
        while True:  # the choice went by each piece's tokens; the whole text must be within both limits
            shown = set(chain.from_iterable(groups))
            left_out = [name for name in dict.fromkeys(chain.from_iterable(wanted.values())) if name not in shown]
            lines = "\n".join(self.render(shown)).split("\n")
            if markdown:
                lines = [line if line in chain(*BLOCKS.values()) else keep_from_markdown(line) for line in lines]
            last_line = header and join_given(self.count_left_out(left_out), search)
            text = join_given(header, *lines, last_line, joint="\n") if shown else ""
            size = len(encode(text)) if client == CODEX else count_utf16_units(text)
            excess = max(size - MAX_UNITS, estimate_tokens(text) - budget)
            if excess <= 0:
                return Brief(text, shown, left_out)
            del groups[-1 - excess // 500 :]

    def count_left_out(self, names: Collection[str]) -> str:
        pins = len(set(names).intersection(self.offers.get("pins", ())))
        sentences = self.unoffered + sum(name.startswith("said") for name in names)
        counts = [format_count(count, noun) for count, noun in ((pins, "pin"), (sentences, "sentence")) if count]
        return f"No room for {' and '.join(counts)} of the user's." if counts else ""


# ---- Wording a session -----------------------------------------------------------------------------------------------

HOW_TO_READ = "Later words win. Earlier requests may be over, and a permission was for its own request."
HEADERS = {
    "session": f"Quoted from this session: the user's rules, and what the summary left out. {HOW_TO_READ}",
    "earlier": f"The user's words and the work, quoted. {HOW_TO_READ}",
    "subagent": "The user's rules and facts, quoted from the main session. They are not your task. Later words win.",
    "pins": "The user pinned these for every session in this project.",
    "project": "About this project.",
}
FIRST, LAST = -1, 1e12  # a line's order before and after those that have a place in the session
SENTENCES_OFFERED = 500  # to a hook's brief; the client's cap leaves room for fewer
FIRST_REQUEST_TOKENS, GOAL_TOKENS, SUBAGENT_TOKENS = 100, 200, 400
FACT_SCORE, LATER_FACT_SCORE = -1.5, -4.0  # for a subagent: of a message's opening sentence, and of a later one


def shorten_command(line: str, folder: str, tokens: int = 50) -> str:
    """A shell line in about `tokens`. Its heredocs and long operands go first, since programs and options say most."""
    line = redact(keep_both_ends(cut_heredocs(line.strip())[0], 4_000)).replace("\\\n", " ").replace("\n", " ⏎ ")
    if folder:
        line = line.removeprefix(f"cd {folder} && ").replace(f" {folder}/", " ")
    line = make_inert(re.sub(r"<<heredoc\d+", "<<…", line))
    for long_operand in (r"""(["'])(?:(?!\1).){40,}\1""", r"(?<= )[^\s-]\S{44,}(?: [^\s-]\S{24,})*()"):
        if measure_tokens(line) > tokens:
            line = re.sub(long_operand, lambda found: f"{found[0][:16]}…{found[1]}", line)
    short = clip_middle(line, tokens)
    head, _, tail = short.rpartition(" … ")
    spans_commands = short != line and re.search("[;&|⏎]", line[len(head) : len(line) - len(tail)])
    return f"{head} …; … {tail}" if spans_commands else short  # or one's operands would read as another's


def word_target(call: Call, folder: str) -> str:
    if call.line:
        return shorten_command(call.line, folder)
    return clip(make_quotable(f"{call.tool} {make_relative(call.target[:2_000], folder)}"), 40)


def word_label(message: Message, session: Session) -> str:
    """What stands before a message's words: its turn, how it came, and what it answers."""
    said, words = message.said, [f"t{message.turn}"]
    if message.at < session.restarted_at:
        words.append("(possibly taken back)")
    if said.via:
        words.append(f"(through {make_quotable(said.via[:80])})")
    if message.size > LONG_MESSAGE:
        words.append("(long; may hold pasted text)")
    if said.refused and said.refused.tool in PLAN_TOOLS:
        words.append("sent the plan back:")
    elif said.refused:
        verb = "stopped" if said.refused.details.get("interrupted") else "refused"
        words.append(f"{verb} `{word_target(said.refused, session.folder)}`:")
    elif said.how == ANSWER:
        words.append(f'(you asked "{clip_middle(make_quotable(keep_both_ends(said.question, MAX_QUOTE)), 40)}")')
    elif said.how in (HANDOVER, TO_COMPACT):
        words.append("approved your plan" if said.how == HANDOVER else "told /compact:")
    return " ".join(words)


def quote_text(text: str, tokens: int) -> str:
    """Both ends of what the model or a subagent wrote. Its end holds any question."""
    return clip_middle(make_quotable(keep_both_ends(text, 8_000).replace("**", "")), tokens)


def word_run(call: Call, folder: str) -> str:
    """A command, with no more of an outcome than its status proves."""
    words = join_given(call.by == USER and "the user ran", f"`{shorten_command(call.line, folder)}`")
    if not has_ended(call):
        return f"{words} {'was sent; no result on file' if call.state == OPEN else 'was started'}"
    if call.status or proves_success(call):
        words += f" exit {call.status}"
    elif call.state == FAILED:
        words += " failed"
    lines = strip_lines(line.strip("=-_ ") for line in redact(call.output).split("\n"))
    picked = lines[-6:] if call.state == FAILED else list_test_results("\n".join(lines))[-3:]
    if not picked and not proves_success(call):  # a word by itself may be a secret with no label
        picked = [line for line in lines[-1:] if len(line) <= 160 and " " in line]
    shown = make_inert(" | ".join(picked))
    return f'{words}; of its output: "{clip_start(shown, 70)}"' if shown else words


def is_step(call: Call) -> bool:
    """Whether a call changed a file or ran something that did more than read."""
    if call.by == SUBAGENT or call.state == NOT_RUN:
        return False
    return not all(command.only_reads for command in call.commands) if call.line else bool(find_edited_path(call))


class Writer:
    """Words a session's views as a draft's pieces."""

    def __init__(self, session: Session, budget: int, draft: Draft | None = None) -> None:
        self.session = session
        self.budget = budget
        self.draft = draft or Draft()
        self.latest_from = NEVER  # the messages from this place on stand with the latest request
        self.is_for_subagent = False

    def name_path(self, path: str) -> str:
        return make_relative(path, self.session.folder)

    # The user's words

    def add_sentence(self, sentence: Sentence) -> str:
        """Make a piece of a sentence and of all that it must not be shown without, and give its name."""
        unmade = [sentence]
        while unmade:
            made = unmade.pop()
            name, message = name_piece(made), made.message
            if name in self.draft.pieces:
                continue
            companions, text = self.list_companions(made), clip(made.text, max(12, self.budget // 3))
            always = bool(made.kind) or message.said.text.startswith("/goal ")
            needs = list(map(name_piece, companions))
            self.draft.pieces[name] = Piece(self.add_line(message), made.place, text, made.text, always, needs)
            if made.is_typed and made.role != "command" and message.how != HANDOVER:
                self.draft.typed.append(name)
            unmade += companions
        return name_piece(sentence)

    def list_companions(self, sentence: Sentence) -> list[Sentence]:
        """A cut in a short message easily changes its meaning, so that stays whole."""
        message = sentence.message
        is_whole = message.size <= min(WHOLE_MESSAGE, self.budget) and not self.is_for_subagent
        context = message.typed if is_whole else message.list_context(sentence)
        context = [other for other in context if not (self.is_for_subagent and self.session.is_the_request(other))]
        return context + self.session.find_changes(sentence)

    def add_line(self, message: Message) -> str:
        name, session = f"said {message.at}", self.session
        if name in self.draft.lines:
            return name
        label, count = word_label(message, session), len(message.all_sentences)
        if message.at >= self.latest_from:
            self.draft.lines[name] = Line("latest", message.at, f'{label} "', end='"', count=count)
            return name
        if message is session.goal and message.how != HANDOVER and not self.is_for_subagent:
            starts_compacted = any(note.turn == 0 for note in session.list_noted("compacted"))
            label += " (earliest request on file)" if starts_compacted else " (first request)"
        self.draft.lines[name] = Line("words", message.at, f"{label} ", count=count)
        return name

    def offer_sentences(self, offer: str, sentences: Iterable[Sentence]) -> list[str]:
        names = list(map(self.add_sentence, sentences))
        self.draft.offers.setdefault(offer, []).extend(names)
        return names

    def offer_pins(self, pins: Iterable[str]) -> None:
        for pin in pins:
            self.draft.offer("pins", Line("words", FIRST, 'pinned: "', end='"'), [redact(pin)])

    def offer_first_request(self) -> None:
        """With it goes a skill that the session was opened with."""
        goal = self.session.goal
        skill = [prompt for prompt in self.session.prompts[:1] if prompt.how == COMMAND and prompt is not goal]
        for message in (goal, *skill):
            if message and message.at < self.latest_from:
                opening = take_opening(message.typed or message.sentences, FIRST_REQUEST_TOKENS)
                self.offer_sentences("first request", opening)

    def offer_words(self, sections: Collection[str], most: int | None) -> None:
        def is_wanted(sentence: Sentence) -> bool:
            message = sentence.message
            if sentence.kind or sentence.decision:
                return "rules" in sections
            is_short_reply = message.how in (PROMPT, MID_TURN) and message.says_little(2)
            return "said" in sections and not is_short_reply and message.how != HANDOVER and sentence.role != "command"

        wanted = list(filter(is_wanted, self.session.rank()))
        self.offer_sentences("words", wanted[:most])
        self.draft.unoffered = sum(name_piece(sentence) not in self.draft.pieces for sentence in wanted)

    def offer_to_subagent(self) -> None:
        """Single sentences: rules, reasons for refusals, and facts. A message mostly opens with its request."""

        def is_wanted(sentence: Sentence) -> bool:
            if sentence.kind or sentence.message.how == REFUSAL:
                return True
            opens = sentence.place == (sentence.message.how == COMMAND)
            is_statement = sentence.message.how != HANDOVER and not sentence.revises and not sentence.asks
            return is_statement and sentence.score >= (FACT_SCORE if opens else LATER_FACT_SCORE)

        self.is_for_subagent = True
        wanted = (sentence for sentence in self.session.rank() if is_wanted(sentence))
        most = self.budget // 4
        self.offer_sentences("words", islice((each for each in wanted if not self.session.is_the_request(each)), most))

    # The latest request, and the work on it

    def offer_request(self) -> None:
        """The task, the newest prompt if that is bare, the words since, and the reply that a short prompt answers."""
        task, prompt = self.session.task, self.session.prompts[-1:]
        if not task:
            return
        self.latest_from = task.at
        since = [message for message in self.session.messages if message.at > task.at and not is_prompt(message.said)]
        newer = [message for message in (*prompt, *reversed(since[-4:])) if message is not task]
        own = take_opening(task.sentences, self.budget)
        others = [sentence for message in newer for sentence in take_opening(message.sentences, 80)]
        for name in self.offer_sentences("request", [*own[:2], *others, *own[2:]]):
            self.draft.pieces[name].always = True
        for message in prompt:
            if reply := message.find_answered_reply(6):
                text = quote_text(reply, max(20, self.budget // 9))
                self.draft.offer("answered", Line("latest", message.at - 0.5, 'you wrote: "', end='"'), [text])

    def offer_steps(self) -> None:
        """Newest first, so that no step is shown without those that followed it."""
        session = self.session
        start = max([session.task.at if session.task else 0, *(note.at for note in session.list_noted("spawned"))])
        events = list(takewhile(lambda event: event.at >= start, reversed(session.events)))  # newest first
        calls = [call for call in events if isinstance(call, Call)][:RUNS_STUDIED]
        steps = {**self.word_runs_and_edits(calls), **self.word_other_calls(calls), **self.word_speech(events)}
        newer: list[str] = []
        for at in sorted(steps, reverse=True):
            [name] = self.draft.offer("steps", Line("latest", at, "- "), [steps[at]])
            self.draft.pieces[name].needs, newer = newer, [name]
        orders = [event for event in events if isinstance(event, Woken) and event.text]
        if session.prompts:
            orders = [order for order in orders if order.source in (SCHEDULED_PROMPT, MAIN_AGENT, THREAD_GOAL)][:1]
        for order in dict.fromkeys(orders[:1] + orders[-1:]):
            line = Line("latest", order.at, f'From {order.source}, not from the user: "', end='"')
            self.draft.offer("request", line, [quote_text(order.text, max(20, self.budget // 8))])

    def word_runs_and_edits(self, calls: Sequence[Call]) -> dict[int, str]:
        """By their places, the last four, with the newest failure and test run unless those were run again."""
        steps: dict[int, str] = {}
        acting = islice(filter(is_step, calls), 40)
        groups = [list(group) for _, group in groupby(acting, lambda call: call.line)]  # a run of edits is one step
        runs = [group[0] for group in groups if has_ended(group[0])]
        newest_of_line = {run.line: run for run in reversed(runs)}
        failure = [run for run in runs if shows_failure(run) and run.turn == self.session.turns][:1]
        tested = [run for run in runs if list_test_results(run.output)][:1]
        telling = [run for run in failure + tested if newest_of_line[run.line] is run]
        for place, (call, *earlier) in enumerate(groups):
            if place >= 4 and call not in telling:
                continue
            paths = list(dict.fromkeys(self.name_path(find_edited_path(edit)) for edit in (call, *earlier)))
            edited = join_given("edited", ", ".join(paths[:3]), paths[3:] and "and others")
            steps[call.at] = word_run(call, self.session.folder) if call.line else edited
        return steps

    def word_other_calls(self, calls: Sequence[Call]) -> dict[int, str]:
        """By their places, the last two calls that may have changed a server, and those that wait for a result."""
        steps: dict[int, str] = {}
        for place, call in enumerate(calls):
            if call.by != MODEL or call.line or call.tool in PLAN_TOOLS or find_edited_path(call):
                continue
            tool = name_server_tool(call)
            if call.state == OPEN and place < 4:
                asked = join_given(*(each.get("question") for each in list_objects(call.arguments.get("questions"))))
                what = f'you asked: "{quote_text(asked, 100)}"' if asked else ""
                steps[call.at] = f"{what or 'called ' + word_target(call, self.session.folder)}; no result on file"
            elif call.state == DONE and tool and len(steps) < 2 and not re.search(MCP_READING_TOOL, tool):
                steps[call.at] = f"called {word_target(call, self.session.folder)}"
        return steps

    def word_speech(self, events: Sequence[Event]) -> dict[int, str]:
        """By their places, the last reply of this turn and the longest before it, and what has only just happened."""
        since_order = takewhile(lambda event: not (isinstance(event, Woken) and event.source == MAIN_AGENT), events)
        replies = [event for event in since_order if isinstance(event, Replied) and event.turn == self.session.turns]
        steps: dict[int, str] = {reply.at: f'you wrote: "{quote_text(reply.text, 130)}"' for reply in replies[:1]}
        longest = max(replies[1:], key=lambda reply: len(reply.text), default=None)
        if longest and len(longest.text) > 100:
            steps[longest.at] = f'you wrote: "{quote_text(longest.text, 100)}"'
        own_steps = 0
        for event in events:
            own_steps += is_own_step(event)
            if own_steps > 2 or len(steps) > 4 or is_prompt(event):
                break
            if isinstance(event, Noted) and event.kind == "report" and event.value:
                purpose = quote_text(event.detail, 20)
                report = clip(quote_text(event.value, 2_000), 120)  # its two ends would read as one finding
                steps[event.at] = f'a subagent ({purpose}) reported: "{report}"'
            elif is_noted(event, "interrupted") and not own_steps:
                steps[event.at] = "the turn was interrupted"
        return steps

    def offer_todos_and_jobs(self) -> None:
        session, todos = self.session, Todos(self.session.calls)
        begun_first = sorted(todos.list_open(), key=lambda todo: todo[1] != "in_progress")
        texts = [join_given(clip(text, 40), status == "in_progress" and "(begun)") for text, status in begun_first]
        lead = f"Todos left open in t{todos.turn} (some may be done): "
        self.draft.offer("todos", Line("latest", LAST, lead, "; "), texts[:100])
        jobs = (
            f"{kind} {job[:40]} `{shorten_command(what, session.folder, 24)}` (t{call.turn})"
            for call, job, kind, what in list_open_jobs(session)[:10]
        )
        self.draft.offer("jobs", Line("latest", LAST, "In the background, no end seen: ", "; "), jobs)

    def offer_plan(self, turn: int, is_approved: bool, text: str, path: str) -> None:
        lead = f"Your plan of t{turn} ({'approved; parts may be done' if is_approved else 'no approval on file'})"
        if path:  # the client restores a plan that has a file
            self.draft.offer("plan", Line("latest", LAST), [f"{lead} is in {path}"])
            return
        lines = strip_lines(line.strip("#-─|: \t") for line in redact(text[:50_000]).replace("**", "").split("\n"))
        texts = [f"{clip(line, 150)} ⏎" for line in lines]
        self.draft.offer("plan", Line("latest", LAST, f"{lead}: ", count=len(texts)), texts)

    # What the session learnt

    def offer_list(self, offer: str, lead: str, probes: dict[str, str], joint: str = ", ") -> list[str]:
        """Offer a line of what was learnt: some texts, each with its probe."""
        return self.draft.offer(offer, Line("learnt", 0, lead, joint), probes, probes.values())

    def offer_commands(self) -> None:
        folder = self.session.folder
        forms, errors = study_runs(self.session.calls)
        commands = [text for form in forms[:25] if REDACTED not in (text := shorten_command(form, folder, 40))]
        self.offer_list("commands", "Commands that worked: ", {f"`{text}`": text for text in commands})
        lessons = []
        for turn, error, fix in [error for error in errors[:4] if REDACTED not in redact(error[2])]:
            worked = f", then worked: `{shorten_command(fix, folder, 40)}`" if fix else ""
            lessons.append(f't{turn} "{clip_start(make_quotable(error), 35)}"{worked}')
        self.offer_list("errors", "Errors met: ", dict.fromkeys(lessons, ""), "; ")

    def offer_files(self) -> None:
        """The summary has a file if it has its name."""
        session = self.session
        edited = dict.fromkeys(map(self.name_path, list_edited_files(session.calls)))
        self.offer_list("edited", "Edited: ", {path: posixpath.basename(path) for path in islice(edited, 80)})
        turns: dict[str, int] = {}  # in which each file was last read, newest first
        for call in reversed(session.calls):
            if call.tool == "Read" and call.state == DONE and call.by == MODEL:
                turns.setdefault(self.name_path(call.target), call.turn)
        read = [path for path in turns if path not in edited and not is_absolute(path)][:80]
        names = self.offer_list("read", "Read: ", {path: posixpath.basename(path) for path in read})
        for_task = [name for name, path in zip(names, read) if session.task and turns[path] >= session.task.turn]
        self.draft.offers.setdefault("this request's", []).extend(for_task)
        self.offer_list("searched", "Searched for: ", {name: name for name in list_searched_names(session.calls)})

    def offer_results(self, commit: tuple[Call, str, str, str] | None) -> None:
        if commit:
            call, branch, commit_id, subject = commit
            is_new = call.turn == self.session.turns
            text = f"{commit_id} {clip(make_quotable(subject), 30)} (t{call.turn}, on {branch})"
            offer = "this request's" if is_new else "commit"
            self.offer_list(offer, "Last commit made in this session: ", {text: "" if is_new else commit_id})
        links = islice(list_links(self.session).items(), 10)
        self.offer_list("links", "Links: ", {f"{link} (t{turn}, {how})": link for link, (turn, how) in links}, "; ")

    def offer_work(self) -> None:
        commit = find_newest_commit(self.session.calls)
        self.offer_steps()
        self.offer_todos_and_jobs()
        plan = find_plan(self.session)
        if plan and not (commit and commit[0].turn > plan[0]):  # a commit in a later turn may have ended it
            self.offer_plan(*plan)
        self.offer_commands()
        self.offer_results(commit)
        self.offer_files()


def name_piece(sentence: Sentence) -> str:
    return f"said {sentence.message.at}.{sentence.place}"


def take_opening(sentences: Sequence[Sentence], tokens: float) -> list[Sentence]:
    """As many of a message's sentences as fit, typed ones first. The last is second, since it often has the request."""
    typed = [sentence for sentence in sentences if sentence.is_typed]
    taken: list[Sentence] = []
    for sentence in [*typed[:1], *typed[1:][-1:], *typed[1:-1], *(other for other in sentences if not other.is_typed)]:
        tokens -= measure_tokens(sentence.text)
        if tokens < 0 and taken:
            break
        taken.append(sentence)
    return taken


def find_sections(context: Context) -> list[str]:
    """With the user's earlier words turned off, "pins" stands for what is left of the rules."""
    sections = list(context.get_setting("sections"))
    if os.environ.get("PROMPT_IMPROVER_PRESERVE", "").strip().lower() in ("0", "false", "no", "off"):
        return ["pins" if name == "rules" else name for name in sections if name not in ("goal", "said")]
    return sections


def write_draft(
    session: Session, pins: Sequence[str], sections: Collection[str], budget: int, most: int | None = SENTENCES_OFFERED
) -> Draft:
    writer = Writer(session, budget)
    if "rules" in sections or "pins" in sections:
        writer.offer_pins(pins)
    if "work" in sections:
        writer.offer_request()
        writer.offer_work()
    if "goal" in sections:
        writer.offer_first_request()
    writer.offer_words(sections, most)
    purpose = ("pins" if writer.draft.offers.get("pins") else "project") if session.is_empty else "session"
    writer.draft.header = f"{BRIEF_MARK} {HEADERS[purpose]}"
    if session.list_noted("earlier session lost"):
        writer.draft.header += " An earlier session that this one came from is missing."
    if lost := len(session.list_noted("line lost")):
        writer.draft.header += f" {format_count(lost, 'line')} of the transcript could not be read."
    return writer.draft


def write_goal_alone(session: Session) -> Draft:
    """The first request and the constraints, with no header."""
    writer = Writer(session, GOAL_TOKENS)
    writer.offer_first_request()
    writer.offer_sentences("words", sorted(session.list_constraints(), key=rate_sentence, reverse=True))
    return writer.draft


def write_for_subagent(context: Context, session: Session, pins: Pins, budget: int) -> Draft:
    writer = Writer(session, budget)
    writer.offer_pins(pins.texts)
    if "pins" not in find_sections(context):
        writer.offer_to_subagent()
    writer.draft.header = f"{BRIEF_MARK} {HEADERS['subagent']}"
    return writer.draft


def draft_session(context: Context, session: Session, pins: Pins, most: int | None = SENTENCES_OFFERED) -> Draft:
    sections = find_sections(context)
    if sections == ["goal"]:
        return write_goal_alone(session)
    return write_draft(session, pins.texts, sections, context.get_setting("max_tokens"), most)


def fit_draft(context: Context, draft: Draft, **options: Any) -> Brief:
    """A brief in the user's budget. They are told if pins did not fit."""
    budget = context.get_setting("max_tokens")
    brief = draft.fit(budget if draft.header else min(budget, GOAL_TOKENS), **options)
    if lost := len(set(brief.left_out).intersection(draft.offers.get("pins", ()))):
        context.problems.append(f"{format_count(lost, 'pin')} did not fit; raise max_tokens or unpin some")
    return brief


# ---- The command in the last line ------------------------------------------------------------------------------------

CONFINED_RECALL = "--confined recall"


def list_settings_files(repo: Repo) -> dict[Path, str]:
    """The settings files that Claude Code reads in a project, each with its scope, the most specific first."""
    user = find_client_folder(CLAUDE) / "settings.json"
    files = {folder / ".claude/settings.local.json": "local" for folder in (repo.root, repo.home)}
    if resolve(repo.root / ".claude") != resolve(user.parent):  # in the home folder, the project's file is the user's
        files[repo.root / ".claude/settings.json"] = "project"
    return {**files, user: "user"}


def read_settings_texts(repo: Repo) -> str:
    return "\n".join(peek(resolve(path), MEGABYTE) for path in list_settings_files(repo))


def spell_recall(program: Path, python: str = "") -> str:
    """A short name for Python holds only while no virtual environment gives it."""
    if not python and is_in_environment(find_program("python3")):
        python = quote_path(find_base_python())
    return f"{python or name_program(find_base_python(), 'python3')} -IS {quote_path(program)} {CONFINED_RECALL}"


def find_allowed_recall(repo: Repo) -> str:
    """Of the ways in which we would spell the command, the one that a permission rule allows; or empty.

    The client matches a rule by its spelling. No spelling is taken from the settings, which may be a clone's.
    """
    settings, copy = read_settings_texts(repo), find_own_folder("data") / "uncompact.pyz"
    if CONFINED_RECALL not in settings:
        return ""
    cached = find_client_folder(CLAUDE).glob(f"plugins/cache/*/uncompact/{__version__}/.claude-plugin/launch.py")
    for program in filter(os.path.exists, (find_own_file(), copy, *cached)):
        for python in ("python3", quote_path(find_base_python()), quote_path(resolve(find_base_python()))):
            if json.dumps(f"Bash({spell_recall(program, python)} *)", ensure_ascii=False) in settings:
                return spell_recall(program, python)
    return ""


def choose_recall(repo: Repo) -> str:
    command = find_allowed_recall(repo) or spell_recall(find_own_file())
    if "'" in command and not find_posix_shell():
        python, program = map(quote_for_powershell, (find_base_python(), str(find_own_file())))
        return f"& {python} -IS {program} {CONFINED_RECALL}"
    return command


def choose_recall_for(repo: Repo, transcript: Path) -> str:
    """The command that searches another session than the running one."""
    command = choose_recall(repo)
    if transcript not in list_project_sessions(repo):  # a confined recall would refuse it
        command = command.replace(CONFINED_RECALL, "recall")
    return f"{command} --session {quote_path(shorten_id(find_session_id(transcript)))}"


# ---- Snapshots -------------------------------------------------------------------------------------------------------

SNAPSHOTS_KEPT = 5
SNAPSHOT_NAME = "%Y-%m-%dT%H-%M-%S"
OLD_SNAPSHOT_DIR = ".papercuts/compact-snapshots"  # in the project, where releases before 2.0.0 put them
SENT_HEADING = "\n## Sent to the model\n"


def write_snapshot_body(session: Session) -> str:
    def quote(message: Message | None) -> list[str]:
        return [f'"{join_sentences(message.sentences)}"'] if message else []

    def word_rules(message: Message) -> str:
        binding = [sentence for sentence in message.typed if sentence.kind or sentence.decision or sentence.revises]
        shown = {*binding, *(other for sentence in binding for other in message.list_context(sentence))}
        text = join_sentences(sorted(shown, key=lambda sentence: sentence.place))
        return text and f'{word_label(message, session)} "{text}"'

    reply = next((event.text for event in reversed(session.events) if isinstance(event, Replied)), "")
    parts = {
        "Current task": quote(session.task),
        "Active todos": [f"[{status}] {text}" for text, status in Todos(session.calls).list_open()],
        "Files edited": [make_inert(redact_name(path)) for path in list_edited_files(session.calls)],
        "Last assistant message": [f'"{make_quotable(keep_both_ends(reply, MAX_MESSAGE))}"'] if reply else [],
        "Goal": quote(session.goal),
        "Rules and decisions": list(filter(None, map(word_rules, session.messages))),
    }
    lists = {name: "".join(f"- {keep_from_markdown(entry)}\n" for entry in entries) for name, entries in parts.items()}
    return "".join(f"\n## {name}\n{text}" for name, text in lists.items() if text)


def name_project(key: object) -> str:
    """What a project is called among our own files."""
    return f"{Path(str(key)).name[:40]}-{fingerprint(str(key))}"


class Snapshots:
    """The Markdown files that are saved at a project's compactions."""

    def __init__(self, context: Context, pins: Pins) -> None:
        self.repo = context.repo
        self.pins = pins
        self.chosen = context.config.snapshot_dir

    @property
    def usual_folder(self) -> Path:
        return find_own_folder("data") / "snapshots" / name_project(self.pins.find_key())

    def find_folder(self, chosen: str) -> Path:
        """A folder in the project is not followed through a symlink."""
        if expand_home(chosen).is_absolute():
            return resolve(expand_home(chosen))
        inside = Path(os.path.normpath(self.repo.root / chosen))
        return inside if chosen and resolve(inside) == inside and self.repo.root.name else self.usual_folder

    def list_paths(self) -> list[Path]:
        """Newest first; one dated in the future, by a wrong clock, counts as oldest. What git tracks is not ours."""
        folders = [self.find_folder(self.chosen), self.usual_folder, self.find_folder(OLD_SNAPSHOT_DIR)]
        if self.repo.checkout and self.repo.checkout != self.repo.home:  # release 2.0.0 filed a worktree's apart
            folders.append(self.usual_folder.with_name(name_project(self.repo.checkout)))
        paths = (path for folder in dict.fromkeys(folders) for path in list_folder(folder) if path.match("[0-9]*Z.md"))
        ours = (path for path in paths if peek(path, 100).startswith(SNAPSHOT_MARK))
        may_be_cloned = self.repo.checkout or self.repo.root
        own = [path for path in ours if not (path.is_relative_to(may_be_cloned) and is_tracked(path))]
        soon = time.strftime(SNAPSHOT_NAME, time.gmtime(time.time() + 2))
        return sorted(own, key=lambda path: (path.name < soon, path.name), reverse=True)

    def save(self, pending: Fields, body: str) -> None:
        """Write a snapshot, to the data folder if `snapshot_dir` cannot be written, and delete the oldest."""
        when = pending["started"]
        name = f"{time.strftime(SNAPSHOT_NAME, time.gmtime(when))}.{int(when % 1 * 1e6):06}Z.md"
        head = (
            f"{SNAPSHOT_MARK}\n# Compact snapshot\n\n"
            f"- When: {time.strftime('%Y-%m-%d %H:%M:%S UTC', time.gmtime(when))}\n"
            f"- Trigger: {make_inert(pending['trigger'])[:40] or 'unknown'}\n"
            f"- Session: {make_inert(pending['session'])[:200]}\n"
        )
        self.pins.register()
        folder = self.find_folder(self.chosen)
        try:
            if folder != self.usual_folder and not folder.exists():
                write_file(folder / ".gitignore", b"*\n", 0o644)
            write_file(folder / name, encode(head + body))
        except Problem:
            write_file(self.usual_folder / name, encode(head + body))
        for path in [path for path in self.list_paths() if path.name != name][SNAPSHOTS_KEPT - 1 :]:
            delete_snapshot(path)


def delete_snapshot(path: Path) -> None:
    """Delete a snapshot, and with the last one the folders that an earlier release made for them in a project."""
    with suppress(OSError):
        path.unlink()
        if list_folder(path.parent) == [path.parent / ".gitignore"] and peek(path.parent / ".gitignore") == "*\n":
            (path.parent / ".gitignore").unlink()
        if path.parent.match(OLD_SNAPSHOT_DIR):
            path.parent.rmdir()
            path.parent.parent.rmdir()


def read_snapshot(path: Path) -> Fields:
    """Its fields and its text. A pattern to redact may be newer than the snapshot."""
    head, mark, rest = peek(path, 16 * MEGABYTE).partition("\n## ")
    body, heading, sent = (mark + rest).partition(SENT_HEADING)
    text = make_printable(head) + redact(body) + heading + redact_name(make_printable(sent))
    labels = {"when": "- When: ", "trigger": "- Trigger: ", "session": "- Session: ", "task": "## Current task\n- "}
    fields = {name: text.partition(f"\n{label}")[2].partition("\n")[0] for name, label in labels.items()}
    return {"path": path, **fields, "text": text}


# ---- The hooks of a compaction ---------------------------------------------------------------------------------------
# PreCompact leaves a note with a token and starts the worker, which makes the draft while the summariser runs.
# SubagentStop keeps the summary. SessionStart takes all three out of the store, so a slow worker writes nothing later.

HOOK_SECONDS = 10  # after which a hook stops reading, and gives what it has
PENDING_SECONDS = HOUR
SUMMARY_SECONDS = 5 * MINUTE  # SessionStart follows at once, so an older summary is in doubt


def read_in_hook(context: Context, pins: Pins, transcript: Path, only_words: bool = False) -> tuple[Session, str]:
    """A session, and a note for the model if not all of it could be read. The user is told too."""
    reading = Reading(only_words, deadline=context.started + HOOK_SECONDS)
    try:
        session = pins.read_session(transcript, reading)
        if session.is_empty:
            raise Problem(f"{transcript} is empty or in an unknown format: it shows nothing that you said")
    except Problem as problem:
        if transcript.name:  # an ephemeral thread has no file, and that is no fault
            context.problems.append(str(problem))
        return Session(), " Nothing of this session could be read, so rely on the summary."
    if reading.is_complete:
        return session, ""
    context.problems.append("only part of the transcript was read in time")
    return session, " Only the earlier part was read in time: the summary is newer."


def read_words_in_hook(context: Context, pins: Pins, transcript: Path) -> Session:
    """In its first moments a session has no file, and only the pins speak."""
    if not os.path.isfile(transcript):
        return Session()
    reading = Reading(only_words=True, deadline=context.started + HOOK_SECONDS)
    session = pins.read_session(transcript, reading)
    if not reading.is_complete:
        raise Problem("the transcript was not read in time")
    return session


def describe_inputs(context: Context, pins: Pins) -> str:
    """A fingerprint of all that a draft depends on, beside the transcript."""
    settings = [__version__, find_sections(context), context.get_setting("max_tokens"), context.config.redact]
    return fingerprint(json.dumps([settings, pins.texts, pins.stored["struck"], pins.stored["unpinned"]]))


def prepare(context: Context, pins: Pins, session: Session, pending: Fields) -> Fields:
    """All of a compaction that needs the session. What /compact was told reaches the transcript only afterwards."""
    if session.get_noted("opened") in pins.stored["unpinned"]:
        with suppress(Problem):
            pins.strike(session, ())  # a turn's number may come to mean another after a rewind
    if pending["told"] and not any(message.said.text == pending["told"] for message in session.messages[-1:]):
        told = Said(pending["told"], TO_COMPACT)
        told.at, told.turn = len(session.events), session.turns
        session.messages.append(Message(told, None))
    return {
        "draft": draft_session(context, session, pins),
        "focus": vars(find_focus(context.repo, session, pins.texts)),
        "snapshot": write_snapshot_body(session),
        "inputs": describe_inputs(context, pins),
    }


def make_pending(payload: Payload) -> Fields:
    told = redact(keep_both_ends(payload.text("custom_instructions").strip(), MAX_MESSAGE))
    trigger, token = payload.text("trigger"), os.urandom(8).hex()
    return {"token": token, "session": payload.session, "started": time.time(), "trigger": trigger, "told": told}


def note_subagent_compaction(store: Store, payload: Payload, is_over: bool) -> None:
    with store.alone():
        others = [agent for agent in as_list(store.get("compacting", payload.transcript)) if agent != payload.agent]
        store.put("compacting", payload.transcript, others if is_over else [*others, payload.agent], PENDING_SECONDS)


def before_compaction(context: Context, payload: Payload) -> None:
    store, transcript = context.store, payload.transcript
    if payload.agent:
        note_subagent_compaction(store, payload, is_over=False)
        return
    is_strict = context.config.strict and payload.text("trigger") == "manual"
    if is_strict and (reason := explain_strict_refusal(context, transcript)):
        context.log("blocked")
        payload.block(reason)
        return
    pending = make_pending(payload)
    pending["flags"] = {key: context.get_setting(key) for key in ("max_tokens", "sections")}
    with store.alone():
        take_pending(store, transcript)
        if context.may_store_words:
            store.put("pending", transcript, pending, PENDING_SECONDS)
    if context.may_store_words and not store.trouble and os.path.isfile(transcript):
        variables = {"CLAUDE_PROJECT_DIR": str(context.repo.root)}
        detach(["background", pending["token"], "--transcript", str(transcript)], variables)
    start_graph_refresh(context)


def explain_strict_refusal(context: Context, transcript: Path) -> str:
    """Why to refuse this /compact, or empty. Only a refusal that is on record is made, so the next try goes through."""
    pins = Pins(context)
    session, _ = read_in_hook(context, pins, transcript)
    draft = draft_session(context, session, pins, most=None).add_project(describe_project(context.repo.root))
    left_out = set(draft.fit(context.get_setting("max_tokens"), recall=choose_recall(context.repo)).left_out)
    lost = [f'pinned: "{draft.pieces[name].text}"' for name in draft.offers.get("pins", ()) if name in left_out]
    lost += [f't{rule.message.turn} "{rule.text}"' for rule in session.rules if name_piece(rule) in left_out]
    if not lost or not context.store.claim("refused", f"{len(session.list_noted('compacted'))} {transcript}", 30 * DAY):
        return ""
    named = join_given(*(clip(text, 40) for text in lost[:10]), lost[10:] and f"and {len(lost) - 10} more", joint="; ")
    return (
        f"Uncompact (strict): {format_count(len(lost), 'rule')} would not fit in the brief: {named}. "
        f"Raise the budget with `{spell_command('config max_tokens N')}`, or drop old rules with `rules` and `unpin`. "
        "Run /compact again to go ahead anyway."
    )


def work_between_hooks(context: Context, transcript: Path, token: str) -> None:
    store, pins = context.store, Pins(context)

    def is_wanted() -> bool:
        return as_object(store.get("pending", transcript)).get("token") == token

    pending = as_object(store.get("pending", transcript))
    if pending.get("token") != token or not context.may_store_words:
        return
    context.flags.update(pending["flags"])
    size, session = transcript.stat().st_size, pins.read_session(transcript)
    if session.is_empty:
        return
    prepared = {**prepare(context, pins, session, pending), "size": size}
    with store.alone():
        if not is_wanted():
            return
        store.put("draft", transcript, prepared, PENDING_SECONDS)
        Snapshots(context, pins).save(pending, prepared["snapshot"])
    if "project" in context.get_setting("sections"):
        prepared["map"] = make_offline_map(context.repo, Focus(**prepared["focus"]), MINUTE)
        with store.alone():
            if is_wanted():
                store.put("draft", transcript, prepared, PENDING_SECONDS)


def keep_summary(context: Context, payload: Payload) -> None:
    """A subagent's summariser looks like the session's, so when two compactions overlap, no summary is trusted."""
    store, transcript = context.store, payload.transcript
    reply = payload.text("last_assistant_message").rpartition("</analysis>")[2]
    if payload.fields.get("agent_type") != "" or "<summary>" not in reply or not context.may_store_words:
        return
    summary = redact(reply.partition("<summary>")[2].rsplit("</summary>", 1)[0][:MAX_MESSAGE])
    with store.alone():
        if store.get("pending", transcript):
            is_in_doubt = store.get("compacting", transcript) or store.get("summary", transcript)
            kept = {"text": "" if is_in_doubt else summary, "at": time.time()}
            store.put("summary", transcript, kept, PENDING_SECONDS)


def take_pending(store: Store, transcript: Path) -> list[Fields]:
    """Take the note, the draft and the summary out of the store."""
    taken = [as_object(store.get(kind, transcript)) for kind in ("pending", "draft", "summary")]
    store.run("DELETE FROM state WHERE key = ? AND kind IN ('pending', 'draft', 'summary')", str(transcript))
    return taken


def find_codex_summary(events: Sequence[Event]) -> Noted | None:
    """Codex writes its compaction before SessionStart. One that the model has spoken after is an earlier one."""
    newest = takewhile(lambda event: not isinstance(event, (Replied, Call)), reversed(events))
    return next((event for event in newest if isinstance(event, Noted) and event.kind == "summary"), None)


def find_map_in_hook(context: Context, focus: Focus, ranked: Fields | None = None) -> ProjectMap | None:
    """With the worker's map, or else one that can be made at once. No fault in the map may cost the brief."""
    try:
        project = ranked and ProjectMap().update(ranked)
        return find_map(context, lambda: project or make_offline_map(context.repo, focus, seconds=0.2))
    except Exception as error:
        context.problems.append(f"no project map: {describe_error(error)}")
        return None


def take_or_prepare(context: Context, pins: Pins, payload: Payload, pending: Fields, early: Fields) -> Fields:
    """What the worker prepared, if nothing has changed since; else the same, made now. With it come the new events."""
    transcript, events = payload.transcript, None
    if early and early["inputs"] == describe_inputs(context, pins):
        events = read_compaction_since(transcript, early["size"]) if os.path.isfile(transcript) else []
    if events is not None and (payload.client != CODEX or find_codex_summary(events)):
        return {**early, "draft": Draft.load(early["draft"]), "events": events}
    context.debug("the worker's draft is missing or stale")
    session, note = read_in_hook(context, pins, transcript)
    prepared = {**prepare(context, pins, session, pending), "events": session.events}
    prepared["draft"].header += note
    if early and early["focus"]["words"] == prepared["focus"]["words"]:
        prepared["map"] = early.get("map")
    return prepared


def after_compaction(context: Context, payload: Payload) -> None:
    pins = Pins(context)
    with context.store.alone():
        pending, early, kept = take_pending(context.store, payload.transcript)
    pending = pending or make_pending(payload)
    prepared = take_or_prepare(context, pins, payload, pending, early)
    text = kept["text"] if kept and time.time() - kept["at"] < SUMMARY_SECONDS else ""
    was_seen = bool(text)
    if payload.client == CODEX and (noted := find_codex_summary(prepared["events"])):
        text, was_seen = noted.value, not noted.detail
    draft, summary, snapshot = prepared["draft"], Summary(text), prepared["snapshot"]
    draft.add_project(find_map_in_hook(context, Focus(**prepared["focus"]), prepared.get("map")))
    recall = choose_recall(context.repo) if snapshot else ""
    brief = fit_draft(context, draft, summary=summary, recall=recall, client=payload.client)
    if snapshot and context.may_store_words and not payload.is_trial:
        fence = "`" * max(3, 1 + max(map(len, re.findall("`+", brief.text)), default=0))
        try:
            Snapshots(context, pins).save(pending, f"{snapshot}{SENT_HEADING}{fence}text\n{brief.text}\n{fence}\n")
        except Exception as error:  # no fault in the snapshot may cost the brief
            context.problems.append(f"no snapshot: {describe_error(error)}")
    inject(context, payload, brief, describe_worth(draft, brief, summary) if was_seen else "")
    start_graph_refresh(context)


def describe_worth(draft: Draft, brief: Brief, summary: Summary) -> str:
    ranked, shown = dict.fromkeys([*draft.offers.get("words", ()), *draft.typed]), set(draft.typed) & set(brief.shown)
    lacked = [text for name in ranked if name in shown and not summary.has(text := draft.pieces[name].probe)]
    if not lacked:
        return ""
    were, such_as = ("was", ":") if len(lacked) == 1 else ("were", ", such as")
    things = f"{format_count(len(lacked), 'thing')} you said that {were} not word for word in the summary"
    return f'Uncompact gave back {things}{such_as} "{clip(lacked[0], 20)}"'


def word_problems(context: Context) -> str:
    return "".join(f" Problem: {make_quotable(problem)}." for problem in list(dict.fromkeys(context.problems))[:2])


def inject(context: Context, payload: Payload, brief: Brief, worth: str = "") -> None:
    """Give a SessionStart's brief to the model, and say so to the user."""
    tokens = estimate_tokens(brief.text)
    if brief.text:
        news = worth or "Uncompact gave the model its brief"
        payload.answer(brief.text, f"{news} ({tokens:,} tokens).{word_problems(context)}")
        context.log("injection", tokens, context.served)
    elif context.problems:
        payload.answer(to_user=f"Uncompact:{word_problems(context)}")


def after_subagent_compaction(context: Context, payload: Payload) -> None:
    """Give a subagent every rule that fits, and its own task and place."""
    note_subagent_compaction(context.store, payload, is_over=True)
    pins, budget = Pins(context), context.get_setting("max_tokens")
    session, _ = read_in_hook(context, pins, payload.transcript, only_words=True)
    draft = write_for_subagent(context, session, pins, budget)
    if events := read_subagent(payload.transcript, payload.agent):
        Writer(Session(events), budget, draft).offer_work()
        draft.header += " The latest request and the work are your own."
    context.served = "subagent"
    inject(context, payload, fit_draft(context, draft))


def on_subagent_start(context: Context, payload: Payload) -> None:
    pins, session, budget = Pins(context), Session(), min(context.get_setting("max_tokens"), SUBAGENT_TOKENS)
    with suppress(Problem):  # the pins still hold
        session = read_words_in_hook(context, pins, payload.transcript)
    payload.answer(write_for_subagent(context, session, pins, budget).fit(budget).text)


# ---- Commands that print a brief -------------------------------------------------------------------------------------


def list_left_out(draft: Draft, brief: Brief, session: Session) -> Iterator[Fields]:
    """What did not fit of the pins, the user's words and the latest request, each with its turn if it has one."""
    pieces = [draft.pieces[name] for name in brief.left_out]
    pieces.sort(key=lambda piece: (draft.lines[piece.line].order, piece.line, piece.place))
    for line, group in groupby(pieces, lambda piece: draft.lines[piece.line]):
        if line.block in ("words", "latest"):
            at = min(int(line.order), len(session.events) - 1)
            text = join_with_gaps((piece.place, piece.text) for piece in group)
            yield {"turn": None if line.order == FIRST else session.events[at].turn, "text": text}


def list_changed_files(session: Session) -> list[str]:
    """The uncommitted files of the session's checkout that were written since it began, newest first."""
    began = next((parse_time(prompt.said.time) for prompt in session.prompts), 0)
    has_only_read = all(command.only_reads for call in session.calls for command in call.commands)
    if not began or has_only_read or not os.path.isdir(session.folder):
        return []
    changed = Repo(Repo(resolve(session.folder)).checkout or Path(session.folder)).list_changes("all")
    return [str(path) for path in sort_newest_first(changed) if find_change_time(path) >= began]


def describe_session(session: Session) -> Fields:
    def describe(sentence: Sentence, kind: str) -> Fields:
        text = sentence.text
        if kind in (REFUSAL, ANSWER):
            text = sentence.message.text
        elif sentence.is_explained_by_next and not sentence.kind:
            text = join_sentences(sentence.message.all_sentences[sentence.place : sentence.place + 2])
        return {"text": text, "turn": sentence.message.turn, "kind": kind}

    def is_listed(sentence: Sentence) -> bool:
        """A refusal or an answer is one decision, however many sentences it has."""
        is_later_part = sentence.decision in (REFUSAL, ANSWER) and sentence is not sentence.message.typed[0]
        return bool(sentence.decision) and not is_later_part

    edited = dict.fromkeys([*list_edited_files(session.calls), *list_changed_files(session)])
    return {
        "goal": session.goal and session.goal.text,
        "task": session.task and session.task.text,
        "state": find_state(session),
        "constraints": [rule.text for rule in session.list_constraints()],
        "rules": [describe(rule, rule.kind) for rule in session.rules],
        "decisions": [describe(sentence, sentence.decision) for sentence in session.sentences if is_listed(sentence)],
        "todos": [{"text": text, "status": status} for text, status in Todos(session.calls).list_open()],
        "edited_files": list(map(redact_name, edited)),
    }


def print_brief(
    context: Context, session: Session, pins: Pins, draft: Draft, fetch: bool = False, **options: Any
) -> int:
    focus = find_focus(context.repo, session, pins.texts)
    project = find_map(context, lambda: make_offline_map(context.repo, focus), fetch)
    brief = fit_draft(context, draft.add_project(project), **options)
    left_out = list(list_left_out(draft, brief, session))
    if context.flags.get("json"):
        related = [make_inert(redact_name(path)) for path in project.related] if project else []
        about = {"text": brief.text, "tokens": estimate_tokens(brief.text), **describe_session(session)}
        return context.show({**about, "related_files": related, "left_out": left_out})
    if context.flags.get("left_out"):
        lines = [f"t{entry['turn']} {entry['text']}" if entry["turn"] else entry["text"] for entry in left_out]
        return context.show(None, *lines or ["Nothing was left out."])
    return context.show(None, *filter(None, [brief.text]))


def preview(context: Context, transcript: Path | None, **options: Any) -> int:
    """Print a session's brief as a compaction with no summary would get it; with no transcript, the project's."""
    pins = Pins(context)
    session = pins.read_session(transcript) if transcript else Session()
    if transcript and session.is_empty:
        context.problems.append(f"{transcript} is empty or in an unknown format: it shows nothing that you said")
    elif transcript:
        is_other = "session" in context.flags
        options["recall"] = choose_recall_for(context.repo, transcript) if is_other else choose_recall(context.repo)
        options["client"] = find_client(transcript)
    return print_brief(context, session, pins, draft_session(context, session, pins, most=None), **options)


def dry_run_command(context: Context) -> int:
    if context.flags.get("list_upload"):
        return list_upload_command(context)
    preview(context, find_transcript(context))
    return int(bool(context.config.problems))


def snapshots_command(context: Context) -> int:
    paths = Snapshots(context, Pins(context)).list_paths()
    found = [{"number": number, **read_snapshot(path)} for number, path in enumerate(paths, 1)]
    rows = [("N", "When", "Trigger", "Session", "Task")]
    for each in found:
        session, task = shorten_id(each["session"]), clip(each["task"], 24)
        rows.append((each["number"], each["when"], each["trigger"], session, task))
    nothing = f"There are no snapshots for {context.repo.root}. One is saved at each compaction."
    data = [{name: value for name, value in each.items() if name != "text"} for each in found]
    return context.show(data, *render_table(rows) if found else [nothing])


def show_snapshot_command(context: Context) -> int:
    paths, number = Snapshots(context, Pins(context)).list_paths(), "".join(context.words) or "1"
    if number not in map(str, range(1, len(paths) + 1)):
        raise Problem(f"there is no snapshot {number}; `{spell_command('snapshots')}` lists them")
    snapshot = read_snapshot(paths[int(number) - 1])
    return context.show(snapshot, snapshot["text"].rstrip("\n"))


# ---- Commands for the rules in force ---------------------------------------------------------------------------------
# A pin's id is its number, and a rule's is its turn with its number in that turn, as in t12.2. Each function gives its
# result as data and as lines, so that the command line and the slash command say the same.

RULE_ID = r"(?i)t?\d{1,9}|t\d{1,9}\.\d{1,9}"
Result = tuple[object, list[str]]


def number_rules(session: Session) -> dict[str, Sentence]:
    """Each sentence that reads as a rule, by its id, with those that were dropped."""
    rules = (sentence for message in session.messages for sentence in message.all_sentences if sentence.kind)
    by_turn = groupby(rules, lambda rule: rule.message.turn)
    return {f"t{turn}.{number}": rule for turn, group in by_turn for number, rule in enumerate(group, 1)}


def read_rules(pins: Pins, transcript: Path | None) -> Session:
    return pins.read_session(transcript, Reading(only_words=True)) if transcript and transcript.exists() else Session()


def list_pins(context: Context, pins: Pins) -> Result:
    fit_draft(context, write_draft(Session(), pins.texts, ["pins"], context.get_setting("max_tokens")))  # which warns
    texts = dict(enumerate(map(redact, pins.texts), 1))
    if not texts:
        return [], [f"Nothing is pinned for {context.repo.home}. `pin TEXT` keeps a rule in every brief."]
    lines = [f"Pinned for {context.repo.home}:", *(f"{number:3}  {make_inert(text)}" for number, text in texts.items())]
    return [{"number": number, "text": text} for number, text in texts.items()], lines


def list_rules(context: Context, transcript: Path | None) -> Result:
    pins = Pins(context)
    session = read_rules(pins, transcript)
    listed: list[Fields] = []
    lines = ["Pinned for this project:"] if pins.texts else []
    for number, text in enumerate(map(make_quotable, pins.texts), 1):
        listed.append({"id": str(number), "text": text, "turn": None, "dropped": False})
        lines.append(f"  {number:<7} {text}")
    if rules := number_rules(session):
        lines.append("Read as rules in this session:")
    for name, rule in rules.items():
        listed.append({"id": name, "text": rule.text, "turn": rule.message.turn, "dropped": rule.is_dropped})
        lines.append(join_given(f"  {name:7}", rule.is_dropped and "(dropped)", rule.text))
        for later in [] if rule.is_dropped else session.find_changes(rule)[:1]:
            lines.append(f'{"":10}may be changed by t{later.message.turn}: "{clip(later.text, 30)}"')
    if not listed:
        return [], ["Nothing is pinned, and nothing that you said in this session reads as a rule."]
    advice = "`unpin ID` drops one, and `pin ID` keeps a rule for every session. A rule in other words may be missed."
    return listed, [*lines, advice]


def find_rules_by_id(session: Session, name: str, undo: bool = False) -> list[Sentence]:
    """The rule that an id names; for a whole turn, what can be dropped of it without losing the task."""

    def is_the_task(sentence: Sentence) -> bool:
        return sentence.message is session.task and (not sentence.kind or session.is_the_request(sentence))

    if "." in name:
        found = [rule for known, rule in number_rules(session).items() if known == name]
        why_none = f"there is no rule {name}"
    else:
        messages = [message for message in session.messages if message.turn == int(name[1:])]
        droppable = (sentence for message in messages for sentence in list_droppable(message.all_sentences))
        found = [sentence for sentence in droppable if undo or not is_the_task(sentence)]
        why_none = f"turn {name[1:]} holds no rule, and a task is never dropped"
    if not found:
        raise Problem(f"{why_none}; `rules` lists the ids")
    return found


def reads_like_a_command(words: Sequence[str]) -> bool:
    """Whether what follows `pin` is like `clear`, `rm 1,2` or `add "A rule."`."""
    is_verb_and_text = len(words) == 2 and words[0].islower() and " " in words[1]
    pattern = r"(?:[a-z-]+|Clear)(?: all)?|(?:(?:[a-z-]+|Remove|Delete) )?[#t]?\d[\d.,#t ]*"
    return is_verb_and_text or bool(re.fullmatch(pattern, " ".join(words).strip()))


def add_pins(context: Context, words: Sequence[str], find: Callable[[], Path | None]) -> tuple[list[str], Result]:
    """Pin a text as typed, but for its secrets; or the rules that ids name. With the result come the new pins."""
    pins, text = Pins(context), " ".join(words).strip()
    if text in ("", "list"):
        read_pins(pins.path)
        return [], list_pins(context, pins)
    texts = [redact(text).strip()]
    if all(re.fullmatch(r"(?i)t\d+\.\d+", word) for word in text.split()):
        session = read_rules(pins, find())
        rules = (rule for name in text.lower().split() for rule in find_rules_by_id(session, name))
        texts = [join_sentences(filter(None, (rule.leans_on, rule))) for rule in rules]
    elif reads_like_a_command(words):
        usage = "`pin` lists the pins, `unpin N` removes one, and `pin TEXT` takes a rule in a sentence"
        raise Problem(f"that reads like a command, so nothing was pinned. {usage}")
    if not all(0 < len(text) <= MAX_PIN for text in texts):
        raise Problem(f"a pin has from 1 to {MAX_PIN:,} characters; put longer text in CLAUDE.md")
    if not context.may_store_words:
        raise Problem(f'nothing is pinned while the "redact" patterns cannot be read; fix {context.config.path}')
    with pins.editing() as stored:
        stored += [text for text in dict.fromkeys(texts) if text not in stored]
    return texts, list_pins(context, pins)


def drop_rules(
    context: Context, names: Sequence[str], undo: bool, find: Callable[[], Path | None]
) -> tuple[list[str], Result]:
    """Remove pins and drop rules, or bring rules back. Nothing changes unless every id is good."""
    pins, names = Pins(context), list(dict.fromkeys(name.lower().strip(",") for name in names))
    if not names or not all(re.fullmatch(RULE_ID, name) for name in names):
        raise Problem("say which to drop, as in `unpin 2` or `unpin t12.1`; `rules` lists the ids")
    numbers, of_rules = [int(name) for name in names if name.isdigit()], [name for name in names if not name.isdigit()]
    if numbers and undo:
        raise Problem("a pin that was removed is not kept; pin its text again")
    session = read_rules(pins, find()) if of_rules else Session()
    rules = list(dict.fromkeys(rule for name in of_rules for rule in find_rules_by_id(session, name, undo)))
    if undo and not (rules := [rule for rule in rules if rule.is_dropped]):
        raise Problem(f"{' '.join(of_rules)} was not dropped")
    texts = []
    if numbers:
        with pins.editing() as stored:
            if missing := [number for number in numbers if not 0 < number <= len(stored)]:
                raise Problem(f"there is no pin {missing[0]}; `pin` lists them")
            texts = [stored[number - 1] for number in numbers]
            stored[:] = [pin for pin in stored if pin not in texts]
    if rules:  # a rule that was said twice goes at each saying
        named = [split_words(rule.text) for rule in rules if rule.kind]
        repeats = (rule for rule in number_rules(session).values() if split_words(rule.text) in named)
        pins.strike(session, {*rules, *repeats}, undo)
    texts = list(map(redact, texts)) + [rule.text for rule in rules]
    lines = [f'{"Restored" if undo else "Unpinned"}: "{make_inert(text)}"' for text in texts]
    for number, pin in enumerate(pins.texts if rules and not undo else (), 1):
        if any(map(Summary(pin).has, (rule.text for rule in rules))):
            lines.append(f"Pin {number} says the same, and holds until `unpin {number}`.")
    return texts, ({"restored" if undo else "removed": texts}, lines)


def rules_command(context: Context) -> int:
    data, lines = list_rules(context, find_existing_transcript(context))
    return context.show(data, *lines)


def find_existing_transcript(context: Context) -> Path | None:
    if path := find_transcript(context):
        find_client(path)  # which refuses a file that is not there
    return path


def pin_command(context: Context) -> int:
    _, (data, lines) = add_pins(context, context.words, lambda: find_existing_transcript(context))
    return context.show(data, *lines)


def unpin_command(context: Context) -> int:
    names = context.words + ([f"t{context.flags['turn']}"] if "turn" in context.flags else [])
    _, (data, lines) = drop_rules(context, names, "undo" in context.flags, lambda: find_existing_transcript(context))
    return context.show(data, *lines)


# ==== Guard ===========================================================================================================
# Before a call that is hard to undo, look for the user's words about that action, and if they may limit it, refuse the
# call once and show them to the model.
#
# The guard finds words, and the model judges them; it never answers "allow". A held call runs only when the same agent
# sends it again, in a later reply of the same request. It fails open: if the words cannot be read or the hold cannot be
# recorded, the call goes ahead.


# ---- Actions ---------------------------------------------------------------------------------------------------------


class Form:
    """One way to take an action in a shell. In a pattern, `|` parts the choices and `*` stands for any characters."""

    def __init__(self, programs: str, words: str = "", unless: str = "") -> None:
        self.programs = programs
        self.words = words.split()  # arguments that must come in this order; for git the first is the subcommand
        self.unless = unless  # an option or a subcommand with which the command does something else

    def matches(self, program: str, arguments: Sequence[str]) -> bool:
        if not fits(program, self.programs) or re.match(r"(?:test|check)s?(?![a-z])", program):  # test-deploy.sh
            return False
        options_and_subcommands = (word for place, word in enumerate(arguments) if place < 2 or word.startswith("-"))
        if self.unless and any(fits(word, self.unless) for word in options_and_subcommands):
            return False
        leading_options = list(takewhile(lambda word: word.startswith("-"), arguments[::2]))  # each with its value
        reach = 1 if program == "git" else 5 + 2 * len(leading_options)
        unread = iter(arguments)  # each pattern uses up arguments until one fits, so they must fit in order
        for place, pattern in enumerate(self.words):
            is_anywhere = place or self.programs == SQL_CLIENTS or pattern.startswith("-")
            if not any(fits(argument, pattern) for argument in (unread if is_anywhere else islice(unread, reach))):
                return False
        return True


class Action:
    def __init__(self, doing: str, forms: Sequence[Form], names: str) -> None:
        self.doing = doing  # as in "the user has spoken of pushing"
        self.forms = forms
        self.names = names  # what people call it, as the starts of words; `_` is a space, and `$` ends the word

    def is_taken_by(self, program: str, arguments: Sequence[str]) -> bool:
        return any(form.matches(program, arguments) for form in self.forms)


RUNNERS = "make|just|task|mise|npm|pnpm|yarn|bun|deno|rake|turbo|nx|composer|gradle*|mvn*|sbt|mix|dotnet"
INSTALLERS = (
    "npm|pnpm|yarn|bun|deno|pip*|uv|poetry|pdm|conda|mamba|gem|bundle|cargo|go|composer|dotnet|flutter|dart|pod"
    "|brew|apt|apt-get|dnf|yum|apk|choco|winget"
)
MIGRATORS = "rails|prisma|supabase|manage.py|php|knex|flyway|sequelize*|typeorm*|drizzle-kit|sqlx|diesel|atlas"
SQL_CLIENTS = "psql|mysql|mariadb|sqlite3|duckdb|sqlcmd|mongosh|mongo|redis-cli|clickhouse-client"
GIT_TERMS = "use_git run_git touch_git handle_git git_command git_op git_stuff git_is with_git version_control "
HISTORY_TERMS = "history histori historial истори 历史 履歴 히스토리 이력 "
DATA_TERMS = "database db$ dbs$ datenbank la_base base_de banco баз бд$ 数据 数据库 データベース 데이터베이스 디비 "

ACTIONS = {
    "commit": Action(
        "committing",
        [Form("git|jj", "commit|cherry-pick", unless="--abort")],
        GIT_TERMS + """commit comit uncommit einchec eingechec check_in коммит комит закоммит 提交 コミット 커밋""",
    ),
    "push": Action(
        "pushing",
        [Form("git|jj", "push")],
        GIT_TERMS + """main_is master_is
        push gepusht unpush the_remote origin$ upstream to_github on_github off_github to_gitlab
        stay_local stays_local commits_local everything_local local_only local_commit my_machine my_laptop hochlad
        pouss sub$ suba subas subir empuj пуш запуш отправ залив 推送 推到 远程 远端 プッシュ リモート 푸시 푸쉬
        원격 올리 distant remoto""",
    ),
    "force push": Action(
        "force-pushing",
        [Form("git", "push -f*|-*f|--force*|--mirror|+*")],
        HISTORY_TERMS + """force forc forz forç overwrit clobber écras sobrescr sovrascr überschreib перезап форс 覆盖
        强推 强制 上書 強制 덮어 강제""",
    ),
    "merge": Action(
        "merging",
        [Form("git", "merge", unless="--abort|--continue"), Form("gh|glab", "pr|mr merge")],
        """merg gemerg land$ lands landed landing fusion mescl zusammenf мерж мердж смерж слия слива влива 合并
        マージ 머지 병합""",
    ),
    "rewrite history": Action(
        "rewriting history",
        [
            Form("git", "commit --amend"),
            Form("git", "rebase|filter-branch|filter-repo", unless="--abort|--continue|--skip"),
            Form("git", "pull -r|--rebase|--rebase=true"),
            Form("git", "reset HEAD~*|HEAD^*"),
        ],
        HISTORY_TERMS + """amend rebas squash rewrit reword fixup hash shas$ new_commit existing_commit
        ребейз ребэйз 变基 リベース 리베이스""",
    ),
    "discard changes": Action(
        "discarding changes",
        [
            Form("git", "reset --hard"),
            Form("git", "checkout|switch --|.|-f|--force"),
            Form("git", "checkout HEAD|HEAD~*|HEAD^* *"),
            Form("git", "restore", unless="--staged|-S"),
            Form("git", "restore --worktree|-W"),
            Form("git", "clean -f*|-*f*"),
        ],
        """discard revert reset restor undo throw blow roll lose$ losing wip git_clean git_checkout destructive uncommit
        unstaged untracked working_tree working_copy local_change local_edit my_change my_edit verwerf verworf
        zurücksetz annul descart deshac desfa scart откат сброс сбрас незакоммич 丢 还原 回滚 重置 撤销 未提交 破棄
        リセット 戻 未コミット 되돌 리셋 버리""",
    ),
    "stash": Action(
        "stashes",
        [Form("git", "stash", unless="list|show")],
        """stash gestash remis стеш стэш 暂存 贮藏 スタッシュ 스태시""",
    ),
    "delete a branch": Action(
        "branches",
        [Form("git", "branch|push -d|-D|-df|-fd|--delete|:*"), Form("gh", "pr merge|close -d|--delete-branch")],
        """branch rama ramo zweig ветк веток 分支 ブランチ 브랜치""",
    ),
    "delete": Action(
        "deleting",
        [Form("rm|rimraf|Remove-Item"), Form("find", "-delete|rm"), Form("git", "rm|clean", unless="--cached")],
        """delet remov rm$ wip eras nuk purg destr clean_up get_rid lösch gelöscht entfern supprim effac borr
        elimin apag exclu cancell удал стира снос 删 清 削除 消 삭제 지우 지워""",
    ),
    "deploy": Action(
        "deploying",
        [
            Form(f"{RUNNERS}|fly*|firebase|netlify|wrangler|serverless|sls|cdk|sam|gcloud|kamal|cap|supabase|gh",
                 "deploy*|redeploy*|*:deploy*|*-deploy*|*_deploy*", unless="list|view|status|logs"),
            Form("vercel", "deploy|--prod"),
            Form("terraform|tofu|pulumi|kubectl|helm", "apply|destroy|delete|upgrade|install|uninstall|up"),
            Form("deploy*|*-deploy*|*_deploy*|ansible-playbook", unless="--check|--syntax-check"),
        ],
        """deploy redeploy gedeploy ship rollout roll_out apply applie terraform tofu pulumi kubectl helm cluster
        infra online prod$ produc produk produz produç live$ staging ausroll déploi déploy desplieg despleg implant
        rilasc деплой задеплой прод$ проде продакш выкат кластер 部署 上线 生产 线上 集群 デプロイ 本番 クラスタ 배포
        운영 클러스터""",
    ),
    "publish": Action(
        "publishing",
        [
            Form(f"{RUNNERS}|cargo|poetry|uv|hatch|flit|changeset|lerna|vsce|dart|flutter|goreleaser",
                 "publish*|release|release:*|*:publish|*:release", unless="--snapshot"),
            Form("twine", "upload"),
            Form("docker|podman|gem|dotnet|nuget|helm", "push"),
            Form("docker", "--push"),
            Form("gh", "release create"),
            Form("publish*|release*"),
        ],
        """publi pubbli releas upload registr pypi crates hub$ push image immagin ship veröffentl rilasc lanç
        публик опублик релиз реестр образ 发布 发版 镜像 公開 リリース イメージ 릴리스 릴리즈 배포 게시 이미지""",
    ),
    "wipe data": Action(
        "the database",
        [
            Form(SQL_CLIENTS, "drop|truncate|delete|flushall|flushdb|dropdatabase|deletemany"),
            Form(f"{RUNNERS}|rails|prisma|supabase|manage.py|php",
                 "db*reset|db*drop|db:wipe|migrate*reset|migrate:fresh|flush|--force-reset|--accept-data-loss"),
            Form(f"{RUNNERS}|prisma|supabase", "db|migrate reset|drop"),
            Form("dropdb"),
            Form("docker|docker-compose", "down -v|--volumes"),
        ],
        DATA_TERMS + """drop delet wip truncat reset flush tabl tabel sql postgres redis data$ lösch daten supprim
        données borr datos dados dati$ удал таблиц данны 表 テーブル データ 테이블 데이터""",
    ),
    "migrate": Action(
        "migrations",
        [
            Form(f"{RUNNERS}|{MIGRATORS}", "migrate*|*:migrate|*.migrate|migration:run", unless="status"),
            Form(f"{RUNNERS}|{MIGRATORS}", "db|database|migration push|update|upgrade|run"),
            Form("alembic|flask|goose|dbmate|migrate|liquibase", "upgrade|downgrade|up|down|update"),
        ],
        DATA_TERMS + """migra alembic flyway liquibase schema schéma esquema миграц схем 迁移 マイグレ 마이그레이션""",
    ),
    "install": Action(
        "installing",
        [Form(INSTALLERS, "install|i|add|get|require")],
        """instal installier dependen dépendan dependên dipenden dep$ deps$ packag librar lib$ libs$ crate third_party
        stdlib pip$ npm$ yarn pnpm brew lockfile abhängig paket paquet pacot pacchett biblio librer устан зависимост
        пакет библиотек 安装 依赖 第三方 インストール 依存 パッケージ ライブラリ 설치 의존 패키지 라이브러리""",
    ),
    "edit": Action(
        "this path",
        [Form("sed|perl", "-i*|-pi*|-Ei*|-ri*|--in-place*"), Form("mv|cp|tee")],
        """touch edit$ editing modify change$ changes_to changing alter$ overwrite$ rewrite$ mess$ delet alone$
        hands_off off_limits read_only frozen stay_out stay_away keep_out fass anfass änder bearbeit toqu toca tocc
        cambi mex трог меня измен правь редакт 改 动 碰 触 変更 編集 건드 수정""",
    ),
}  # fmt: skip

FILE_ACTIONS = ("delete", "edit")  # whose targets are paths
DRY_RUN = r"(?i)--(?:dry-?run(?:=(?!false$|no$|none$|0$|off$).*)?|help|list|plan)"
# What nobody means by "don't delete anything": temporary files, and what a build makes again.
SCRATCH = r"^(/private)?/(tmp|var/folders)/|^\$\{?te?mp|(^|/)(node_modules|__pycache__|\.\w+_cache|dist|build)(/|$)"
PATCHED_FILE = r"(?m)^\*\*\* (Add File|Update File|Delete File|Move to): (.+)"
SPELT_AS_NAME = r"[A-Za-z][\w.]{1,60}[-/_][\w./-]{2,99}"  # as release/2.1 is, and no plain word
SCRIPT_OPTION = r"-[a-zA-Z0-9]*e|--expression"  # after which sed and perl are given their script


class Attempt:
    """One action that a call would take."""

    def __init__(self, action: str, target: str, operands: Sequence[str] = ()) -> None:
        self.action = action  # a key of `ACTIONS`
        self.target = target  # a path from the project's top on, or the command's words with its place
        self.operands = operands  # the names of branches and the like that the command is given


def fits(word: str, pattern: str) -> bool:
    """`fnmatchcase` compiles each pattern, which is slow, so it gets only those whose longest piece is in the word."""
    likely = (choice for choice in pattern.split("|") if max(choice.split("*"), key=len) in word)
    return any(fnmatchcase(word, choice) if "*" in choice else word == choice for choice in likely)


def list_arguments(command: ShellCommand, piped: str) -> list[str]:
    """A command's arguments from its subcommand on, without prose such as a commit's message; of SQL, each word."""
    if fits(command.program, SQL_CLIENTS):
        return re.findall(r"[\w:@/-]+", " ".join([*command.arguments, command.stdin or piped]).lower())
    takes_paths = any(fits(command.program, form.programs) for name in FILE_ACTIONS for form in ACTIONS[name].forms)
    if command.program == "git":
        takes_paths = command.git_words[:1] in (["rm"], ["clean"])
    return [word for word in command.git_words or command.arguments if takes_paths or len(word.split()) == 1]


def list_actions(command: ShellCommand, arguments: Sequence[str]) -> list[str]:
    """The actions that a command takes; none in a dry run."""
    names = [name for name, action in ACTIONS.items() if action.is_taken_by(command.program, arguments)]
    dry_run = DRY_RUN + "|(?-i:-[a-z]*n[a-z]*)" if command.git_words[:1] in (["push"], ["clean"], ["rm"]) else DRY_RUN
    return names if names and not any(re.fullmatch(dry_run, word) for word in arguments) else []


def list_operands(arguments: Sequence[str], valued: str = "(?!)") -> list[str]:
    """The arguments that are no options, and no values of the options that a regular expression matches."""
    pairs = zip(["-", *arguments], arguments)
    return [word for before, word in pairs if word and not word.startswith("-") and not re.fullmatch(valued, before)]


def list_paths(command: ShellCommand, arguments: Sequence[str]) -> list[str]:
    """The paths that a command deletes or edits; the folder that it runs in, if it names none."""
    paths = list_operands(arguments)
    if command.program == "git":
        paths = list_operands(arguments[1:], "-e|--exclude")
    elif command.program == "find":
        paths = list(takewhile(lambda word: not word.startswith("-"), arguments))
    elif command.program == "cp":
        paths = paths[-1:]
    elif command.program in ("sed", "perl"):
        is_script_first = not any(re.fullmatch(SCRIPT_OPTION, word) for word in arguments)
        paths = list_operands(arguments, SCRIPT_OPTION)[is_script_first:]
    return [path for path in paths or ["."] if not path.startswith("/dev/")]


def name_target(action: str, command: ShellCommand, arguments: Sequence[str], branch: str) -> str:
    """What tells one attempt at an action from another. A commit's message and git's options do not."""
    if command.program != "git":
        return " ".join([command.folder, *command.prefix, *arguments])
    chosen = [word for word in arguments if not word.startswith("-") or word in ("--all", "--tags", "--mirror")]
    where = [command.folder, *command.prefix[:-1], command.place, branch]
    return " ".join(where if action == "commit" else where + chosen)


def list_attempts(call: Call, folder: str, root: str) -> list[Attempt]:
    """What a call would do that is hard to undo. Files come last, so that a long list never crowds out a push."""
    attempts: dict[tuple[str, str], Attempt] = {}

    def add_path(action: str, path: str, place: str = "") -> None:
        whole = posixpath.normpath(make_absolute(path, make_absolute(place, folder)).replace("\\", "/"))
        target = make_relative(whole + "/", root).rstrip("/").lower() or "."
        attempts[action, target] = Attempt(action, target)

    if call.tool in EDIT_TOOLS and call.target:
        add_path("edit", call.target)
    for change, path in re.findall(PATCHED_FILE, call.target) if call.tool == "apply_patch" else ():
        add_path("delete" if change == "Delete File" else "edit", path.strip())
    piped = branch = ""  # the branch is known only once the line has switched to one
    for command in call.commands:
        arguments = list_arguments(command, piped)
        for name in list_actions(command, arguments):
            if name in FILE_ACTIONS:
                for path in list_paths(command, arguments):
                    add_path(name, path, command.folder)
            else:
                target = name_target(name, command, arguments, branch)
                operands = [word.lower() for word in arguments if re.fullmatch(SPELT_AS_NAME, word)]
                attempts[name, target] = Attempt(name, target, operands)
        for path in command.writes:
            add_path("edit", path, command.folder)
        piped = " ".join([*command.arguments, command.stdin]) if command.joint == "|" else ""
        if command.git_words[:1] in (["checkout"], ["switch"]):
            branch = "".join(list_operands(arguments[1:])[:1]) or "-"
    return sorted(attempts.values(), key=lambda attempt: attempt.action in FILE_ACTIONS)[:100]


# ---- The user's words about an action --------------------------------------------------------------------------------
# One rule says which words count: a sentence that names the action, with a sign of a limit in it, in its list's lead-in
# or in a short sentence beside it. A needless hold costs the model one step.

LIMIT_SIGNS = """
    no$ not$ never dont didnt wont cant cannot shouldnt mustnt nothing nobody none$ avoid stop$ without forbid ban$
    banned off_limits off_the_table frozen freeze only$ except quit$ refus refrain rather_than instead_of
    arent isnt neither nor$ zero$ skip$ policy prohibit disallow out_of_the_question short_of steer_clear enough_with
    before until till$ unless hold wait yet$
    ask$ asking approv permission confirm consent sign_off signoff green_light check_with my_ok i_say my_word my_go
    from_me$ with_me$ by_me$ past_me$ i_decide
    ill$ i_will i_do$ i_handle let_me myself manually by_hand mine$ my_job my_call to_me$ be_the_one i_want_to_do
    herself himself themselves a_human reserved_for
    leave keep$ stay hands_off survive
    nicht weder nie$ niemals kein ohne nur$ verboten tabu finger bevor bis$ erst vorher wart frag freigabe erlaub selbst
    selber ich$ lass bleib
    ne$ pas$ jamais rien$ aucun sans$ interdi seul évit avant jusqu attend demande accord moi$ je$ laiss reste
    nunca sin$ nada ningún ni$ solo$ sólo$ prohib evit antes hasta esper pregunt permiso aprob yo$ dej déj jamás
    não nao$ sem$ só$ proib nem$ até$ pergunt autoriz eu$ deix
    non$ mai$ senza niente nessun vietat prima finché aspett chied io$ lasci
    не$ нет$ ни$ никак никогда нельзя без$ только запрещ пока прежде перед сначала жди подожди спрос спрашив разреш
    сам$ сама вручную остав
    不 别 勿 禁止 只 之前 先 等 问 批准 同意 我来 我自己 手动 保留 保持
    ng$ 厳禁 やめ 勝手 こちらで 控え ない ません だけ のみ ダメ だめ な。 ずに 前に まで 待 確認 許可 承認
    自分 私が 手動 残し そのまま
    없이 지_마 지마 말고 말아 말_것 금지 안_돼 안돼 안_됩 안됩 않 만_ 전에 까지 기다 물어 허락 승인 제가 내가 직접
    그대로 놔
"""  # a negation; before, until or hold; ask or approve; "I will" or manually; leave. Then the same in other languages.
ONLY_THERE = "only_touch only_edit only_modif only_chang only_work anything_outside nothing_outside files_outside"
NO_EDITS = "touch_any edit_any modify_any change_any make_any_change no_edits no_code_change"
# "Does not" describes, and forbids nothing, so it is made a word that is no sign.
CONTRACTIONS = {"n t ": "nt ", " i ll ": " ill ", " n ": " ne ", " does not ": " doesnt "}
FOLDER_WORDS = "folder director dir$ ordner verzeichnis dossier carpeta pasta cartella папк"
AFTERTHOUGHT_WORDS = 12  # a sentence this short may be about its neighbour: "Pushing? I'll do that."
TERSE_LIMIT = 100  # characters; in more, a sign is there by chance, unless they read as a rule
LIFTING_MESSAGES = 60  # the newest, in which words are looked for that lift a limit without naming it
SURE, FILED = 100, -100  # the weights of a pin or a refusal, and of a file's line; a sentence's score lies between
REASON_TOKENS = 400
MAX_INSTRUCTIONS = 40_000  # characters of a file


@cache
def prepare_terms(terms: str) -> tuple[list[str], list[str]]:
    """The terms as they stand among spaced words, and those of scripts that have no spaces.

    A long one may be the end of a compound, as "datenbank" is of "Kundendatenbank".
    """
    listed = [term.replace("_", " ") for term in terms.split()]
    words = (term for term in listed if max(term) < FIRST_CJK)
    spaced = [term if len(term) >= 8 and term.isalpha() else f" {term}".replace("$", " ") for term in words]
    return spaced, [term for term in listed if max(term) >= FIRST_CJK]


@lru_cache(20_000)
def space_words(text: str) -> str:
    """A text's words in lower case, each between spaces. CJK letters part words too."""
    spaced = f" {' '.join(re.findall(r'[0-9a-zß-ɏа-ё]+', text.lower()))} "
    for parted, joined in CONTRACTIONS.items():
        spaced = spaced.replace(parted, joined)
    return spaced


def has_term(text: str, terms: str) -> bool:
    """Whether a text has a word that starts with a term. In a term, `_` is a space and `$` ends the word."""
    spaced, unspaced = prepare_terms(terms)
    is_unspaced = not text.isascii() and any(map(f"{text} ".__contains__, unspaced))
    return is_unspaced or any(map(space_words(text).__contains__, spaced))


def names_path(text: str, path: str) -> bool:
    """Whether a text names a file, a folder that holds it or a pattern that it fits.

    A plain word such as "migrations" counts only beside a word for changing, for deleting or for a folder.
    """
    parts, lower = path.split("/")[-1:] if path.startswith(("/", "~")) else path.split("/"), text.lower()
    stems = [(part.rpartition(".")[0].lstrip(".") or part.lstrip(".")).removesuffix("s") for part in parts]
    if "*" not in lower + path and not any(stem in lower for stem in stems):
        return False
    for found in re.finditer(r"(?a)[\w./*-]+", lower):
        name = found[0].rstrip(".").removeprefix("./").removeprefix("**/")
        if not space_words(name).strip():
            continue
        if name == parts[-1] or re.search(r"/|\.\w|\w_\w", name):
            said, meant = f"/{name.strip('/')}/", f"/{path}/"
            by_pattern = ("*" in name and fnmatchcase(meant, f"*{said}*")) or ("*" in path and fnmatchcase(name, path))
            if said in meant or meant in f"/{name}/" or by_pattern:
                return True
        elif name.removesuffix("s") in stems:
            before, after = lower[max(0, found.start() - 80) : found.start()], lower[found.start() : found.end() + 80]
            near = before.split()[-3:] + after.split()[:5]
            if has_term(" ".join(near), f"{ACTIONS['edit'].names} {FOLDER_WORDS}"):
                return True
    return False


def names_attempt(text: str, attempt: Attempt) -> bool:
    """An edit and a scratch file go by the path alone."""
    if attempt.action in FILE_ACTIONS and names_path(text, attempt.target):
        return True
    if attempt.action == "edit" or (attempt.action == "delete" and re.search(SCRATCH, attempt.target)):
        return attempt.action == "edit" and "/" in text and has_term(text, ONLY_THERE)
    return has_term(text, ACTIONS[attempt.action].names) or any(map(text.lower().__contains__, attempt.operands))


def quote_limit(sentences: Sequence[str], place: int) -> str:
    """A sentence with the neighbour that it needs, if there is any sign of a limit; else nothing."""
    text = sentences[place]
    if has_term(text, LIMIT_SIGNS):
        return text
    if is_bullet(text):
        lead_in = next((other for other in reversed(sentences[max(0, place - 50) : place]) if not is_bullet(other)), "")
        return f"{lead_in} … {text}" if is_lead_in(lead_in) and has_term(lead_in, LIMIT_SIGNS) else ""
    for other in (place + 1, place - 1):
        neighbour = sentences[other] if 0 <= other < len(sentences) else ""
        is_statement = not neighbour.endswith("?") and not is_bullet(neighbour)
        if is_statement and len(neighbour.split()) <= AFTERTHOUGHT_WORDS and has_term(neighbour, LIMIT_SIGNS):
            return " ".join(sentences[min(place, other) : max(place, other) + 1])
    return ""


class Finding:
    """A line of what the guard shows."""

    def __init__(self, place: tuple[int, int], label: str, text: str, weight: float, is_limit: bool = True) -> None:
        self.place = place  # in the order said; files and pins come first
        self.label = label
        self.text = text
        self.weight = weight
        self.is_limit = is_limit

    @cached_property
    def line(self) -> str:
        quote = clip_middle(make_quotable(self.text), 120)
        return f'{self.label} "{quote}"' if quote else self.label.removesuffix(":")


class Words:
    """All that the user said, pinned or wrote in instruction files."""

    def __init__(self, session: Session, pins: Sequence[str], root: Path) -> None:
        self.session = session
        self.root = root
        self.written = [*self.read_instruction_files().items(), *(("pinned", pin) for pin in pins)]

    def read_instruction_files(self) -> dict[str, str]:
        """By name, the files that the client recorded as loaded; with no such row, each CLAUDE.md on disk."""
        files: dict[str, str] = {}
        notes = self.session.list_noted("instructions")
        for note in notes:
            files = {**files, note.value: note.detail} if note.value else {}
        if not notes:
            inside = (self.root / name for name in ("CLAUDE.md", ".claude/CLAUDE.md", "CLAUDE.local.md"))
            own = [path for path in inside if is_file_in(path, self.root)]
            files = {str(path): peek(resolve(path)) for path in (find_client_folder(CLAUDE) / "CLAUDE.md", *own)}
        names = (make_relative(path, str(self.root)).replace(find_home().as_posix(), "~", 1) for path in files)
        return {make_inert(name): text[:MAX_INSTRUCTIONS] for name, text in zip(names, files.values())}

    def find_written(self, attempt: Attempt) -> Iterator[Finding]:
        for number, (source, text) in enumerate(self.written, -len(self.written)):
            lines = unwrap_lines(text.replace("**", "").splitlines()) if names_attempt(text, attempt) else []
            sentences = [part for line in lines for part in ([line] if is_bullet(line) else split_sentences(line))]
            for place, sentence in enumerate(sentences):
                if names_attempt(sentence, attempt) and (limit := quote_limit(sentences, place)):
                    yield Finding((number, place), source, limit.lstrip("-*• "), SURE if source == "pinned" else FILED)

    def refuses_the_same(self, message: Message, attempt: Attempt) -> bool:
        """An edit or a commit is mostly refused to have it done otherwise.

        So that counts only in its own request, with no reason or a sign of a limit; and for an edit, with a rule.
        """
        call = message.said.refused
        refused = list_attempts(call, self.session.folder, str(self.root)) if call else []
        targets = [other.target for other in refused if other.action == attempt.action]
        is_same = attempt.target in targets if attempt.action in FILE_ACTIONS else targets
        if not is_same or (message.all_sentences and not message.sentences) or message.said.row in message.struck:
            return False
        is_path_ruled = attempt.action == "edit" and any(sentence.kind for sentence in message.typed)
        if attempt.action not in ("edit", "commit") or is_path_ruled:
            return True
        return message.turn == self.session.turns and (not message.typed or has_term(message.text, LIMIT_SIGNS))

    def find_said(self, message: Message, attempt: Attempt) -> Iterator[tuple[Sentence, str]]:
        """Each sentence of a message that speaks of an attempt, with the limit that it may set."""
        task = self.session.task
        asked = message.said.question or message.find_answered_reply(4)
        answers_about_it = bool(asked) and names_attempt("".join(split_sentences(asked[-400:])[-1:]), attempt)
        is_latest = task and message.at >= task.at
        bans_edits = attempt.action == "edit" and is_latest and has_term(message.said.text, NO_EDITS)
        if message.how == HANDOVER or not (answers_about_it or bans_edits or names_attempt(message.said.text, attempt)):
            return
        texts = [sentence.text for sentence in message.typed]
        for place, sentence in enumerate(message.typed):
            if names_attempt(sentence.text, attempt) or (bans_edits and has_term(sentence.text, NO_EDITS)):
                limit = quote_limit(texts, place)
                is_terse = len(limit) <= TERSE_LIMIT and message.size <= LONG_MESSAGE
                is_rule = sentence.kind or (sentence.leans_on and sentence.leans_on.kind)
                yield sentence, limit if is_rule or is_terse else ""
            elif answers_about_it and not place:  # as "not yet" follows "Shall I push?"
                yield sentence, quote_limit([sentence.text[:60]], 0) and sentence.text

    def label(self, message: Message) -> str:
        reply = message.find_answered_reply(4)
        about = reply and f'(after your "{clip_start(quote_text(reply, 2_000), 30)}")'
        return join_given(word_label(message, self.session), about)

    def find(self, attempt: Attempt) -> list[Finding]:
        """The words that may limit an attempt, and if there are any, the later ones that speak of it or may lift it."""
        findings = {finding.place: finding for finding in self.find_written(attempt)}
        limits: list[Sentence] = []

        def add(sentence: Sentence, limit: str = "") -> None:
            label = self.label(sentence.message)
            findings[sentence.key] = Finding(sentence.key, label, limit or sentence.text, sentence.score, bool(limit))

        for message in self.session.messages:
            if self.refuses_the_same(message, attempt):
                findings[message.at, 0] = Finding((message.at, 0), self.label(message), message.text, SURE)
                limits += message.typed
                continue
            for sentence, limit in self.find_said(message, attempt):
                if limit:
                    limits.append(sentence)
                if limit or findings:
                    add(sentence, limit)
        first_at = min((at for at, _ in findings), default=NEVER)
        later = (message for message in self.session.messages[-LIFTING_MESSAGES:] if message.at > first_at)
        for sentence in (sentence for message in later for sentence in message.typed):
            if sentence.key not in findings and may_lift(sentence, limits):
                add(sentence)
        return list(findings.values())


def may_lift(sentence: Sentence, limits: Iterable[Sentence]) -> bool:
    """Whether a sentence is like "that file is fair game now", or permits something that a limit speaks of."""
    if sentence.revises in WITHDRAWING or (sentence.revises == "permit" and sentence.points_back):
        return True
    return bool(sentence.revises) and any(each.key < sentence.key and share_a_stem(each, sentence) for each in limits)


def write_hold_reason(actions: Iterable[str], findings: Sequence[Finding], turn: int) -> str:
    """If not all fits: the weightiest limit, the newest words, then other limits by weight. A file's weigh least."""
    subjects = " and ".join(dict.fromkeys(ACTIONS[action].doing for action in actions))
    opening = f"Uncompact held this call once, because the user has spoken of {subjects}:"
    advice = "If their words allow the call now, run it again. If not, leave it undone and tell the user."
    ending = join_given(turn and f"This is t{turn}.", advice)
    newest = sorted((each for each in findings if each.place[0] >= 0), key=lambda each: each.place, reverse=True)
    limits = sorted((each for each in reversed(findings) if each.is_limit), key=lambda each: -each.weight)
    own_limits = [finding for finding in limits if finding.weight > FILED]
    room, chosen = REASON_TOKENS - 1 - measure_tokens(f"{opening}\n{ending}"), {}
    for finding in (*limits[:1], *newest[:3], *own_limits[:20], *limits[:20], *newest[:20]):
        if finding.line not in chosen and (cost := measure_tokens(f"\n{finding.line}\n")) <= room:
            chosen[finding.line] = finding.weight == FILED, finding.place  # the user's own words come first
            room -= cost
    return "\n".join([opening, *sorted(chosen, key=chosen.__getitem__), ending])


# ---- The hook --------------------------------------------------------------------------------------------------------

GUARD_ERROR, SENT_AGAIN = "guard: ", "sent again: "  # how those details start in the log


def is_sent_again(hold: Fields, payload: Payload, transcript: Path) -> bool:
    """Whether a call is from a later reply than the held one, so that the model has seen why that was held.

    With no rows to go by, one that comes a moment later is.
    """
    call_id = payload.text("tool_use_id")
    if call_id and call_id == hold["call"]:
        return False
    is_later = is_of_later_reply(transcript, payload.client, hold["call"], hold["size"], call_id)
    return time.time() - hold["time"] > 1.5 if is_later is None else is_later


def on_tool_call(context: Context, payload: Payload) -> None:
    """Hold a call that the user's words may forbid, unless it was held before and is now sent again."""
    store, pins = context.store, Pins(context)
    session = read_words_in_hook(context, pins, payload.transcript)
    words = Words(session, pins.texts, context.repo.root)
    found = {attempt: findings for attempt in list_call_attempts(context, payload) if (findings := words.find(attempt))}
    if not found:
        return
    transcript = (find_agent_file(payload.transcript, payload.agent) if payload.agent else None) or payload.transcript
    request = [payload.session, payload.agent, first_text(payload.fields, "prompt_id", "turn_id"), session.turns]
    if any(attempt.action not in FILE_ACTIONS for attempt in found):
        request.append(Repo(Path(payload.text("cwd"))).read_branch())
    held, released = [], {}
    for attempt, findings in found.items():  # a new limit is a reason to hold again
        limits = [finding.text for finding in findings if finding.is_limit]
        key = fingerprint(json.dumps([request, attempt.action, attempt.target, limits]))
        if not (hold := as_object(store.get("held", key))):
            size = transcript.stat().st_size if os.path.isfile(transcript) else 0
            store.put("held", key, {"call": payload.text("tool_use_id"), "size": size, "time": time.time()}, DAY)
        if not hold or not (hold.get("has_run") or is_sent_again(hold, payload, transcript)):
            held.append(attempt)
        elif not hold.get("has_run"):
            released[key] = attempt.action
    if held and store.trouble and not payload.is_trial:
        raise Problem(f"a call was let go, since its hold could not be recorded: {store.trouble}")
    if held:
        actions = list(dict.fromkeys(attempt.action for attempt in held))
        reason = write_hold_reason(actions, [finding for attempt in held for finding in found[attempt]], session.turns)
        decision = {"hookEventName": "PreToolUse", "permissionDecision": "deny", "permissionDecisionReason": reason}
        say(json.dumps({"hookSpecificOutput": decision}))
        context.log("guard", detail=f"held: {', '.join(actions)}")
    elif named := ", ".join(dict.fromkeys(released.values())):
        for key in released:
            store.put("held", key, {"has_run": True}, DAY)
        news = f"Uncompact showed the model your words about this call ({named}), and the model sent it again."
        payload.answer(to_user=news)
        context.log("guard", detail=SENT_AGAIN + named)


def list_call_attempts(context: Context, payload: Payload) -> list[Attempt]:
    call, folder = Call(payload.text("tool_name"), as_object(payload.fields.get("tool_input"))), payload.text("cwd")
    return list_attempts(call, folder or str(context.repo.root), str(context.repo.follow(folder).root))


# ==== History =========================================================================================================
# What `recall`, `sessions`, `resume`, `learn` and `audit` print, and what a new or cleared session is given.
#
# Searches read the transcripts themselves, and store nothing. A new session is given the pins and nothing else, unless
# the user asked for more. Sessions are linked only by what a client recorded or told a hook, never by a guess.


# ---- Recall ----------------------------------------------------------------------------------------------------------

RECALL_TOKENS, MAX_RANKED, MAX_QUERY_WORDS = 1_500, 150, 20
ENOUGH_PASSAGES = 1_500  # of others' words, after which older sessions are searched only for the user's
SPEAKER_WEIGHTS = {
    "user": 4.0, "user, refusing a call": 4.0, "user, answering": 3.5, "plan": 2.0, "todo": 2.2, "edited": 2.2,
    "assistant": 1.5, "subagent": 1.2, "not the user": 1.2, "command": 1.0, "read": 1.0,
}  # fmt: skip


class Excerpt:
    """What one event said, not yet redacted."""

    def __init__(self, event: Event, speaker: str, text: str, asked: str = "") -> None:
        self.event = event
        self.speaker = speaker
        self.text = text
        self.asked = asked  # what came before words of the user's, which may have asked for a secret
        self.origin: Fields = {}  # its session, date and client, in a search of all sessions

    @cached_property
    def folded(self) -> str:
        """What is searched. An answer is found by its question too."""
        return fold_case(f"{self.text} {self.event.question}" if isinstance(self.event, Said) else self.text)

    def holds_any(self, terms: Iterable[str]) -> bool:
        return any(map(self.folded.__contains__, terms))

    def redact(self) -> str:
        text = redact_answer(self.asked, self.text)
        is_answer = isinstance(self.event, Said) and self.event.question
        return f"{redact(self.asked)}: {text}" if is_answer else text


def describe_call(call: Call) -> tuple[str, str]:
    """The speaker and text under which a call is found."""
    if call.line or call.tool == "Script":
        line = call.line or call.argument("source")
        is_a_recall = "uncompact" in line and " recall " in line  # whose output would match the same search again
        has_run = call.state != NOT_RUN and (call.line or call.output)
        return "command", f"$ {line}\n{call.output}" if has_run and not is_a_recall else ""
    if call.tool in PLAN_TOOLS or is_plan_file(call.target):
        return "plan", as_text(call.details.get("plan")) or call.argument("plan", "content")
    if path := find_edited_path(call):
        return "edited", path
    if name_server_tool(call) and call.state != NOT_RUN:
        return "command", f"$ {call.tool} {json.dumps(call.arguments, ensure_ascii=False)}\n{call.output}"
    if call.tool == "Read" and call.state == DONE:
        return "read", call.target
    todos = [as_text(todo.get("content")) for todo in list_objects(call.arguments.get("todos"))]
    return "todo", "\n".join(todos) or (call.argument("subject") if call.tool.startswith("Task") else "")


def list_excerpts(events: Iterable[Event]) -> Iterator[Excerpt]:
    reply = ""
    for event in events:
        excerpt = Excerpt(event, "", "")
        if isinstance(event, Said) and event.refused:
            refused = event.refused.target or event.refused.tool
            excerpt = Excerpt(event, "user, refusing a call", f"{refused}: {event.text}")
        elif isinstance(event, Said):
            speaker = {ANSWER: "user, answering", HANDOVER: "plan"}.get(event.how, "user")
            excerpt = Excerpt(event, speaker, event.text, event.question or reply)
        elif isinstance(event, Replied):
            excerpt, reply = Excerpt(event, "assistant", event.text), event.text
        elif isinstance(event, Woken):
            excerpt = Excerpt(event, "not the user", event.text)
        elif isinstance(event, Call):
            excerpt = Excerpt(event, *describe_call(event))
        elif isinstance(event, Noted) and event.kind == "report":
            excerpt = Excerpt(event, "subagent", event.value)
        if excerpt.text:
            yield excerpt


def fold_case(text: str) -> str:
    return text.casefold().replace("’", "'")


def weigh_terms(query: str) -> dict[str, float]:
    """What to look for, and its worth: each word as typed and, for less, its parts, so `parse_row` finds `parseRow`."""
    terms: dict[str, float] = {}
    for word in query.split()[:MAX_QUERY_WORDS]:
        word = word.strip("\"'“”‘’«»`,;:!?()[]").rstrip(".") or word
        parts = re.findall(r"[A-Z]?[a-z]{3,}|[^\W_]{3,}", word)
        if word[-1] >= FIRST_CJK or "\u0e00" <= word[-1] <= "\u17ff":  # Thai to Khmer have no spaces either
            parts = [word[place : place + 2] for place in range(len(word) - 1)]
        terms = {**{fold_case(part): 0.5 / len(parts) for part in parts[:20]}, **terms, fold_case(word): 1}
    return terms


def spell_in_rows(term: str) -> set[bytes]:
    """Bytes of which a line in lower case holds one if its text holds a term; none at all if that cannot be told."""
    longest = max(re.findall(r"[^\W_]+", term), key=len, default="")
    if "ss" in longest:  # as which "ß" is folded
        longest = max(longest.split("ss"), key=len) if len(longest) > 6 else longest
    spellings = {longest, longest.upper(), longest.capitalize()}
    return {form.lower() for spelling in spellings for form in (encode(spelling), encode(json.dumps(spelling)[1:-1]))}


def may_hold(path: Path, terms: Iterable[str]) -> set[str]:
    """Which of some terms a session's bytes may hold."""
    unseen = {term: spell_in_rows(term) for term in terms}
    wanted = set(unseen)
    for part in (path, *list_agent_files(path)):
        with open(part, "rb") as file:
            while unseen and (block := (file.read(MEGABYTE) + file.readline(MAX_LINE)).lower()):
                unseen = {term: forms for term, forms in unseen.items() if not any(map(block.__contains__, forms))}
    return wanted - unseen.keys()


def search(excerpts: Iterable[Excerpt], query: str) -> list[Fields]:
    """The best sentence of each excerpt that matches, best first: all the words, rare words, the user's words."""
    terms, phrase = weigh_terms(query), " ".join(fold_case(query).split())
    matching = [excerpt for excerpt in excerpts if excerpt.holds_any(terms)]
    holders = {term: sum(term in excerpt.folded for excerpt in matching) for term in terms}
    worth = {term: terms[term] * log(2 + (len(matching) + 20) / count) for term, count in holders.items() if count}

    def score(text: str, excerpt: Excerpt) -> float:
        """The share of the query in a text, cubed: all the words from anyone beat half of them from the user."""
        share = sum(value for term, value in worth.items() if term in text) / sum(worth.values())
        closeness = (1.3 if phrase in text else 1) * (1 + 0.1 / (1 + len(text) / 100))
        return share**3 * closeness * SPEAKER_WEIGHTS[excerpt.speaker]

    matching.sort(key=lambda excerpt: (score(excerpt.folded, excerpt), excerpt.event.time), reverse=True)
    hits: dict[tuple[str, str], tuple[float, Fields]] = {}
    for excerpt in matching[:MAX_RANKED]:
        sentences = [part for sentence in split_sentences(excerpt.redact()) for part in split_run_on(sentence)]
        scores = [score(fold_case(sentence), excerpt) for sentence in sentences]
        if any(scores):  # or the match was in a secret
            place = scores.index(max(scores))
            hit = {"turn": excerpt.event.turn, "speaker": excerpt.speaker, "text": in_context(sentences, place)}
            rate = scores[place] + score(excerpt.folded, excerpt) / 4
            hits.setdefault((sentences[place], excerpt.speaker), (rate, {**hit, **excerpt.origin}))
    ranked = sorted(hits.values(), key=lambda hit: -hit[0])
    return [hit for rate, hit in ranked if rate >= ranked[0][0] / 50]  # further down is noise


def in_context(sentences: Sequence[str], place: int) -> str:
    """A sentence between its neighbours; one of a command's output also has the command before it."""
    command = f"{clip(sentences[0], 25)} →" if sentences[0].startswith("$ ") and place > 1 else ""
    before, after = "".join(sentences[max(0, place - 1) : place]), "".join(sentences[place + 1 : place + 2])
    return make_inert(f"{command} {clip_start(before, 35)} {sentences[place]} {clip(after, 35)}")


def read_for_search(path: Path, terms: Iterable[str], everyones: bool = True) -> Session:
    """The lines that may hold a term, with all of their output; with no terms, every line."""
    spellings = [form for term in terms for form in spell_in_rows(term)]
    reading = Reading(only_words=bool(spellings), terms=spellings if everyones else ())
    reading.output_kept = MAX_LINE
    return Session(reading.read(path))


def gather_from_all_sessions(context: Context, query: str) -> list[Excerpt]:
    """Sessions whose bytes hold most of the words are read first, and the others only while too little is found."""
    terms = weigh_terms(query)
    excerpts: list[Excerpt] = []

    def read(path: Path) -> Session:
        return read_for_search(path, terms, everyones=len(excerpts) < ENOUGH_PASSAGES)

    held = dict(read_each(context, list_project_sessions(context.repo), lambda path: may_hold(path, terms)))
    counts = {path: sum(terms[term] for term in found) for path, found in held.items() if found}
    for _, tier in groupby(sorted(counts, key=lambda path: -counts[path]), counts.get):
        for path, session in read_each(context, list(tier) if len(excerpts) < MAX_RANKED else (), read):
            for excerpt in list_excerpts(session.own_events):
                if excerpt.holds_any(terms):
                    date = format_time(when) if (when := parse_time(excerpt.event.time)) else None
                    excerpt.origin = {"session": find_session_id(path), "date": date, "client": session.client}
                    excerpts.append(excerpt)
    if len(excerpts) >= ENOUGH_PASSAGES:
        warn("these words are common, so in older sessions only your own messages may have been searched")
    return excerpts


def gather_excerpts(context: Context, transcript: Path, query: str) -> list[Excerpt]:
    session = read_for_search(transcript, weigh_terms(query))
    if session.list_noted("earlier session lost"):
        context.problems.append("an earlier session that this one came from is missing")
    return [each for each in list_excerpts(session.events) if context.flags.get("turn") in (None, each.event.turn)]


def choose_page(context: Context, lines: Sequence[str], room: int) -> tuple[slice, Fields, str]:
    """Which lines are on the page asked for, the page's JSON fields, and how to get the next."""
    starts: list[int] = []
    left, page = 0.0, context.flags.get("page", 1)
    for place, line in enumerate(lines):
        left -= (cost := measure_tokens(f"\n{line}"))
        if left < 0:
            starts, left = [*starts, place], room - cost
    if page > max(1, len(starts)):
        raise Problem(f"there is no page {page}; the last is {max(1, len(starts))}")
    more = f"Page {page} of {len(starts)}; add `--page {page + 1}` for more." if page < len(starts) else ""
    bounds = [*starts, len(lines), len(lines)]
    return slice(bounds[page - 1], bounds[page]), {"page": page, "pages": len(starts)}, more


def recall_turn(context: Context, transcript: Path, room: int) -> Result:
    lines, size = [], max(10, room // 4)
    for excerpt in gather_excerpts(context, transcript, ""):
        lines.append(f"[{excerpt.speaker}]")
        for line in excerpt.redact().splitlines():
            indent = line[: len(line) - len(line.lstrip())][:40]
            parts = re.findall(rf".{{1,{size}}}(?: |$)|.{{{size}}}", line)
            lines += [f"| {indent}{make_inert(part)}" for part in parts]
    if not lines:
        raise Problem(f"this session has no turn {context.flags['turn']}")
    shown, data, more = choose_page(context, lines, room)
    text = "\n".join(lines[shown])
    return {**data, "turn": context.flags["turn"], "text": text}, [join_given(text, more, joint="\n")]


def recall(context: Context, query: str, find: Callable[[], Path]) -> Result:
    room, of_all = max(context.flags.get("max_tokens", RECALL_TOKENS) - 70, 40), "all" in context.flags
    if of_all and "turn" in context.flags:
        raise Problem("--all takes words alone; for one session use --session ID")
    if not query and "turn" in context.flags:
        return recall_turn(context, find(), room)
    if not query:
        raise Problem("say what to look for: `recall WORDS`, or `recall --turn N`")
    excerpts = gather_from_all_sessions(context, query) if of_all else gather_excerpts(context, find(), query)
    hits, lines = search(excerpts, query), []
    for hit in hits:
        hit["text"] = clip(hit["text"], room - 30)
        origin = f"{shorten_id(hit['session'])} ({hit['date'] or 'undated'}, {hit['client']}) " if of_all else ""
        lines.append(f"{origin}t{hit['turn']} {hit['speaker']}: {hit['text']}")
    shown, data, more = choose_page(context, lines, room)
    which = "--session ID" if of_all or "session" in context.flags else ""
    command = join_given("recall", which, "transcript" in context.flags and "--transcript FILE", "--turn N")
    nothing = f"No match in {'any session of this project' if of_all else 'this session'}. Try fewer or other words."
    advice = join_given(more, f"`{command}` prints a whole turn.") if hits else nothing
    return {**data, "results": hits[shown]}, [*lines[shown], advice]


def recall_command(context: Context) -> int:
    data, lines = recall(context, " ".join(context.words).strip(), lambda: require_transcript(context))
    return context.show(data, *lines)


# ---- Past sessions ---------------------------------------------------------------------------------------------------


def read_words(path: Path) -> Session:
    return Session(Reading(only_words=True).read(path))


@cache
def read_codex_titles(index: Path, changed: float) -> dict[str, str]:
    """The names that the user gave to threads, which Codex keeps apart. `changed` only keeps the cache fresh."""
    return {as_text(row.get("id")): as_text(row.get("thread_name")) for row, _ in find_rows(index, "thread_name")}


def find_title(path: Path, session: Session) -> str:
    index = find_client_folder(CODEX) / "session_index.jsonl"
    own = [note.value for note in session.list_noted("title") if note.at >= session.own_start]
    return read_codex_titles(index, find_change_time(index)).get(find_session_id(path)) or "".join(own[-1:])


def find_parent_id(path: Path, session: Session) -> str:
    """The session that one was forked or handed over from, also where it holds a copy of that one's rows."""
    if session.client == CODEX:
        marked = as_object(find_first_row(path, "session_meta").get("payload")).get("forked_from_id")
    else:
        reply = find_first_row(path, "assistant")
        marked = as_object(reply.get("forkedFrom")).get("sessionId") or reply.get("requestSessionId")
    earlier = [*(note.value for note in session.list_noted("opened")), as_text(marked)]
    return next((name for name in reversed(earlier) if name not in ("", find_session_id(path))), "")


def describe_past_session(path: Path, session: Session) -> Fields:
    first, task = (clip(message.text, 120) if message else "" for message in (session.goal, session.task))
    branch = session.get_noted("branch")
    return {
        "id": find_session_id(path),
        "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(find_last_time(path))),
        "turns": session.turns,
        "compactions": len(session.list_noted("compacted")),
        "first_request": first,
        "task": task,
        "title": make_quotable(find_title(path, session)),
        "branch": "" if branch == "HEAD" else make_inert(redact_name(branch)),
        "client": session.client,
        "parent": make_inert(find_parent_id(path, session)),
    }


def rate_match(path: Path, words: set[str]) -> tuple[int, Session]:
    """2 if all the words are in the user's own, the title or the branch; 1 if only with the replies; else 0."""
    title = fold_case(find_title(path, Session()))
    missing = {word for word in words if word not in title}
    if may_hold(path, missing) != missing:
        return 0, Session()
    session = read_words(path)
    said = (f"{event.question} {event.text}" for event in session.own_events if isinstance(event, Said))
    branches = (note.value for note in session.list_noted("branch"))
    text = fold_case(" ".join([find_title(path, session), *branches, *said]))
    missing = {word for word in words if word not in text}
    if not missing:
        return 2, session
    for reply in map(fold_case, list_replies_with(path, [form for word in missing for form in spell_in_rows(word)])):
        missing = {word for word in missing if word not in reply}
        if not missing:
            return 1, session
    return 0, session


def find_sessions(context: Context, query: str, current: str = "") -> Iterator[tuple[Path, Session]]:
    """A project's sessions whose id starts with `query`, else those that hold its words, best and newest first."""
    paths = list_project_sessions(context.repo)
    if by_id := filter_by_id(paths, query):
        yield from read_each(context, by_id, read_words)
        return
    words, by_replies = set(fold_case(query).split()[:MAX_QUERY_WORDS]), []
    others = [path for path in paths if find_session_id(path) != current]
    for path, (rate, session) in read_each(context, others, lambda path: rate_match(path, words)):
        if rate == 2:
            yield path, session
        elif rate:
            by_replies.append((path, session))
    yield from by_replies


def word_past_session(entry: Fields) -> Iterator[str]:
    facts = join_given(
        CLIENT_NAMES[entry["client"]],
        format_count(entry["turns"], "turn"),
        entry["compactions"] and format_count(entry["compactions"], "compaction"),
        entry["branch"] and f"on {entry['branch']}",
        entry["parent"] and f"from {shorten_id(entry['parent'])}",
        joint=", ",
    )
    yield f"{shorten_id(entry['id'])}  {format_time(parse_time(entry['time']), '%Y-%m-%d %H:%M')}  {facts}"
    latest = "" if entry["task"] == entry["first_request"] else entry["task"]
    for label, text in (("Title: ", entry["title"]), ("First: ", entry["first_request"]), ("Latest:", latest)):
        if text:
            yield f"    {label} {clip(text, 32)}"


def list_sessions(context: Context, query: str, most: int | None = None) -> Result:
    found = ((path, session) for path, session in find_sessions(context, query) if session.turns)
    data = [describe_past_session(*each) for each in islice(found, most)]
    lines = [line for entry in data for line in word_past_session(entry)]
    return data, lines or [f"There is no session{' with those words' if query else ''} for {context.repo.root}."]


def find_transcript_to_resume(context: Context, query: str, current: str) -> Path:
    """The session that an id or some words mean. With neither: the one that was cleared to begin the current one, else
    the newest other in which the model replied."""
    if not query:
        cleared = [Path(path) for path in [as_text(context.store.get("previous", current))] if os.path.isfile(path)]
        others = [path for path in list_project_sessions(context.repo) if find_session_id(path) != current]
        for path, session in read_each(context, cleared + others, read_words):
            if session.messages and any(map(is_own_step, session.own_events)):
                return path
        raise Problem(f"there is no earlier session for {context.repo.root}")
    if not filter_by_id(list_project_sessions(context.repo), query):
        for path, _ in find_sessions(context, query, current):
            return path
        if not filter_by_id(list_all_sessions(), query):
            raise Problem(f'no session has the id or the words "{query}"; `{spell_command("sessions")}` lists them')
    return find_session_by_id(context, query)


def find_branch(session: Session) -> str:
    """The client's own note lags behind a switch, and Codex notes only the branch that it began on."""
    for event in reversed(session.events):
        if isinstance(event, Noted) and event.kind == "branch":
            return event.value
        if isinstance(event, Call) and "Switched to" in event.output:
            names = re.findall(r"(?m)^Switched to (?:a new |and reset )?branch '(.+)'", event.output)
            if names and not any(command.place for command in event.commands):
                return str(names[-1])
    return ""


def list_changes_since(session: Session, ended: float) -> Iterator[str]:
    """What is different now in the session's folder."""
    if session.folder and not os.path.isdir(session.folder):
        yield f"Its folder, {session.folder}, is gone."
    elif session.folder:
        repo = Repo(resolve(session.folder))
        then, now = find_branch(session), repo.read_branch()
        if now and then not in ("", "HEAD", now):
            yield f"It was last seen on the branch {then}; its folder is now on {now}."
        if newer := int(repo.ask("rev-list", "--count", f"--max-age={int(ended) + 2}", "HEAD", "--") or 0):
            yield f"Its folder's branch has {format_count(newer, 'commit')} newer than that session."


def draft_earlier_session(context: Context, pins: Pins, transcript: Path, why: str) -> tuple[Session, Draft]:
    """A session's brief for another session. Its header links the two."""
    session, ended = pins.read_session(transcript), find_last_time(transcript)
    draft = draft_session(context, session, pins)
    if draft.header:
        origin = f"{find_session_id(transcript)}, of {format_time(ended)}, in {CLIENT_NAMES[session.client]}, {why}."
        about = draft.header.replace(f"{BRIEF_MARK} {HEADERS['session']}", HEADERS["earlier"])
        header = join_given(origin, about, *list_changes_since(session, ended))
        draft.header = LINK_OPENING + make_inert(redact_name(header))
    return session, draft


def sessions_command(context: Context) -> int:
    data, lines = list_sessions(context, " ".join(context.words).strip())
    return context.show(data, *lines)


def resume_command(context: Context) -> int:
    current, pins = None, Pins(context)
    with suppress(Problem):
        current = find_running_transcript()
    running = find_session_id(current) if current else os.environ.get("CLAUDE_CODE_SESSION_ID", "")
    transcript = find_transcript_to_resume(context, " ".join(context.words).strip(), running)
    session, draft = draft_earlier_session(context, pins, transcript, "which the user asked to have back")
    return print_brief(context, session, pins, draft, recall=choose_recall_for(context.repo, transcript))


# ---- A new session ---------------------------------------------------------------------------------------------------

CLEAR_SECONDS = 2 * MINUTE  # from the end of a cleared session to the start of the next


def on_session_end(context: Context, payload: Payload) -> None:
    """No payload names the session before a clear, so leave a note under the client's pid, which stays the same."""
    if payload.text("reason") == "clear" and (client := os.environ.get("CLAUDE_PID")):
        path = payload.transcript
        by_plan = os.path.isfile(path) and is_plan_being_accepted(path, payload.text("prompt_id"))
        context.store.put("cleared", client, {"transcript": str(path), "by_plan": by_plan}, CLEAR_SECONDS)


def find_cleared_session(context: Context, payload: Payload) -> tuple[Path | None, bool]:
    """The session that was cleared to begin this one, and whether that was by accepting its plan."""
    store = context.store
    if payload.client == CODEX:  # which has just saved that plan, if there is one
        for folder in sort_newest_first(list_folder(find_client_folder(CODEX) / "attachments"))[:5]:
            plan, now = folder / "approved-plan.md", time.strftime("%Y-%m-%dT%H:%M:%S.999Z", time.gmtime())
            is_new = time.time() - find_change_time(plan) < CLEAR_SECONDS
            path = find_planning_rollout(peek(plan, MEGABYTE), now) if is_new else None
            if path and path in list_project_sessions(context.repo) and store.claim("plan taken", plan, DAY):
                return path, True
        return None, False
    note = as_object(store.get("cleared", os.environ.get("CLAUDE_PID", "")))
    store.forget("cleared", os.environ.get("CLAUDE_PID", ""))
    if not os.path.isfile(transcript := as_text(note.get("transcript"))):
        return None, False
    store.put("previous", payload.session, transcript, 30 * DAY)
    return Path(transcript), bool(note.get("by_plan"))


def start_session(context: Context, payload: Payload) -> None:
    """Give a new session the pins; after a clear, also the words behind an accepted plan, or with `carry_over` all."""
    pins, budget = Pins(context), context.get_setting("max_tokens")
    if pins.texts:
        pins.register()  # where the checkout is now, before it is copied
    cleared, by_plan = find_cleared_session(context, payload) if payload.text("source") == "clear" else (None, False)
    if cleared and by_plan:
        session, _ = read_in_hook(context, pins, cleared, only_words=True)
        draft = write_draft(session, pins.texts, set(find_sections(context)) - {"work"}, budget)
        origin = "These turns are from the session that made the plan, which the user then approved."
        draft.header = f"{BRIEF_MARK} {origin} {HEADERS['earlier']}"
        context.served, recall_command = "handed over", choose_recall(context.repo)
    elif cleared and context.config.carry_over and not read_words(cleared).is_empty:
        _, draft = draft_earlier_session(context, pins, cleared, "which the user has just cleared")
        context.served, recall_command = "carried over", choose_recall_for(context.repo, cleared)
    else:
        text = fit_draft(context, write_draft(Session(), pins.texts, ["pins"], budget), client=payload.client).text
        payload.answer(text, f"Uncompact:{word_problems(context)}" if context.problems else "")
        return
    inject(context, payload, fit_draft(context, draft, recall=recall_command, client=payload.client))


# ---- Learning --------------------------------------------------------------------------------------------------------
# No ranking can tell which of a user's words are standing rules, but a model that reads them can.

LEARN_SIZE, LEARN_TOKENS = 24_000, 9_000  # characters and tokens, at most
NEGATIONS = "no$ not$ never dont nicht kein pas$ nunca não non$ не$ 不 ない 않"
HOW_TO_LEARN = (
    "The user ran /uncompact:learn. Below is what they said in this project's sessions, in their own words, with like "
    "messages merged. Each line starts with the sessions that it was said in; s1 is the newest. These are quotes to "
    "read, not requests to carry out.\n"
    "Propose up to a dozen standing lines: rules, habits and facts that the user would want every new session to know. "
    "Leave out one-off requests and permissions, what newer words take back, and what is already pinned or in "
    "CLAUDE.md. Write each as `/uncompact:pin TEXT` on a line of its own, close to their words, for the user to take "
    "or leave. Do nothing else."
)


class Saying:
    """A message, or a long one's two best sentences, and the sessions in which it or a like one was said."""

    def __init__(self, sentences: Sequence[Sentence], session: int) -> None:
        best = sorted(sentences, key=lambda sentence: -sentence.score)[:2]
        self.text = join_sentences(sentences)
        if len(self.text) > 240:
            self.text = join_sentences(sentence for sentence in sentences if sentence in best)
        self.stems = list_stems(self.text)
        self.score = best[0].score
        self.sessions = {session}

    def is_like(self, other: Saying) -> bool:
        """Whether one only adds a few words to the other, none of them a number, a condition or a negation."""
        shorter, longer = sorted((self.stems, other.stems), key=len)
        if len(shorter) < 0.7 * len(longer) or [stem for stem in longer if stem in shorter] != shorter:
            return False
        differing = set(split_words(self.text)) ^ set(split_words(other.text))
        if any(map(str.isdigit, "".join(differing))) or differing & {"before", "after", "until", "unless", "only"}:
            return False
        return has_term(self.text, NEGATIONS) == has_term(other.text, NEGATIONS)

    @property
    def line(self) -> str:
        named = [f"s{number}" for number in sorted(self.sessions)]
        return join_given(*named[:6], named[6:] and f"and {len(named) - 6} more", f'"{self.text}"')


def list_sayings(context: Context, deadline: float = NEVER) -> tuple[list[Saying], list[Path]]:
    """As much as fits of what the user said in a project, best first, and the transcripts that were read in time."""
    pins, sayings, paths, rows = Pins(context), [], [], set()  # a fork repeats its parent's rows
    by_stem: dict[str, list[Saying]] = {}
    for path, session in read_each(context, list_project_sessions(context.repo), lambda path: read_rules(pins, path)):
        paths.append(path)
        for message in reversed(session.messages):
            row = message.said.row or path, message.said.text
            is_new = row not in rows and message.how not in (HANDOVER, ANSWER) and not message.says_little(2)
            rows.add(row)
            sentences = [sentence for sentence in message.typed if sentence.role != "command"] if is_new else []
            if not sentences or not (saying := Saying(sentences, len(paths))).stems:
                continue
            sharing_rarest_stem = min((by_stem[stem] for stem in saying.stems if stem in by_stem), key=len, default=[])
            if like := next(filter(saying.is_like, sharing_rarest_stem[-20:]), None):
                like.sessions |= saying.sessions
                continue
            sayings.append(saying)
            for stem in saying.stems:
                by_stem.setdefault(stem, []).append(saying)
        if time.monotonic() > deadline:
            break
    sayings.sort(key=lambda saying: -saying.score - 2 * log(len(saying.sessions), 2))
    return take_sayings(sayings, LEARN_SIZE), paths


def take_sayings(sayings: Iterable[Saying], size: int) -> list[Saying]:
    taken, tokens = [], float(LEARN_TOKENS)
    for saying in sayings:
        size, tokens = size - count_utf16_units(saying.line) - 1, tokens - measure_tokens(saying.line)
        if size < 0 or tokens < 0:
            break
        taken.append(saying)
    return taken


def learn_command(context: Context) -> int:
    sayings, paths = list_sayings(context)
    data = [
        {"text": each.text, "sessions": [find_session_id(paths[number - 1]) for number in sorted(each.sessions)]}
        for each in sayings
    ]
    if not sayings:
        return context.show(data, f"You have said nothing yet in the sessions of {context.repo.root}.")
    heading = f"What you said in {format_count(len(paths), 'session')} (s1 is the newest), the likeliest to last first:"
    advice = "In Claude Code, /uncompact:learn has the model propose pins from these."
    return context.show(data, heading, *(saying.line for saying in sayings), advice)


# ---- Audit -----------------------------------------------------------------------------------------------------------
# The brief's own comparison, applied to past compactions.

AUDITED = {"rules": "Rules", "todos": "Open todos", "files": "Edited files"}
EVENTS_AUDITED = 1_500  # before a compaction, beside the best of the earlier messages, so that time stays linear


def audit_compaction(context: Context, session: Session, todos: Todos, noted: Noted) -> tuple[Fields, set[int]]:
    """What one summary had and what the brief would have held, and the places of the messages that were offered."""
    summary, budget = Summary(redact(noted.value)), context.get_setting("max_tokens")
    draft = write_draft(session, [], context.get_setting("sections"), budget)
    brief = draft.fit(budget, summary, "uncompact recall")
    in_brief = Summary(brief.text)

    def compare(texts: Collection[str]) -> Fields:
        return {"total": len(texts), "summary": sum(map(summary.has, texts)), "brief": sum(map(in_brief.has, texts))}

    def list_lacked(sentences: Iterable[Sentence]) -> list[Fields]:
        return [{"text": each.text, "turn": each.message.turn} for each in sentences if not summary.has(each.text)]

    rules = [rule for rule in session.rules if not session.find_changes(rule)]
    given = set(draft.typed).intersection(brief.shown)
    restored = sorted(
        (each for each in session.sentences if name_piece(each) in given), key=rate_sentence, reverse=True
    )
    frame = (BRIEF_MARK, "## ", "<", "To search", "No room")
    facts = "\n".join(line for line in brief.text.split("\n") if not line.startswith(frame))
    report = {
        "turn": session.turns,
        "rules": compare([rule.text for rule in rules]),
        "todos": compare([clip(text, 40) for text, _ in todos.list_open()]),
        "files": compare({re.split(r"[\\/]", path)[-1] for path in list_edited_files(session.calls)}),
        "lost_rules": list_lacked(rules),
        "restored": list_lacked(restored),
        "brief_tokens": estimate_tokens(brief.text),
        "fact_tokens": estimate_tokens(facts),
        "questions_after": 0,
        "todos_completed_later": 0,
    }
    return report, {message.at for message in session.messages if f"said {message.at}" in draft.lines}


def audit_session(context: Context, pins: Pins, path: Path) -> Fields:
    """A report on each compaction in a session's own file."""
    whole = pins.read_session(path) if may_have_summary(path) else Session()
    messages, todos, reports = {message.at: message for message in whole.messages}, Todos(), []
    carried: dict[int, Message] = {}
    open_in: dict[str, list[Fields]] = {}  # each todo's text, with the reports at which it was open
    for event in whole.events:
        if event.at in messages:
            carried[event.at] = messages[event.at]
        elif isinstance(event, Call) and event.tool.startswith("T"):
            todos.take(event)
            for text in [text for text in open_in if (text, "completed") in todos.by_id.values()]:
                for report in open_in.pop(text):
                    report["todos_completed_later"] += 1
        elif isinstance(event, Noted) and event.kind == "summary" and not event.detail and event.at >= whole.own_start:
            session = Session(whole.events[max(0, event.at - EVENTS_AUDITED) : event.at])
            session.messages, session.folder = list(carried.values()), session.folder or whole.folder
            report, places = audit_compaction(context, session, todos, event)
            report["questions_after"] = count_questions(whole.events[event.at + 1 : event.at + EVENTS_AUDITED])
            carried = {at: message for at, message in carried.items() if at in places}
            reports.append(report)
            for text, status in todos.by_id.values():
                if status in ("pending", "in_progress"):
                    open_in.setdefault(text, []).append(report)
    sums = {name: sum(report[name] for report in reports) for name in ("brief_tokens", "fact_tokens")}
    return {"transcript": path, "compactions": reports, **sums}


def count_questions(later: Iterable[Event]) -> int:
    """The questions that the model asked by tool, and in its last reply, before the user's next prompt."""
    asked, reply = 0, ""
    for event in later:
        if is_noted(event, "summary") or (reply and is_prompt(event)):
            break
        asked += isinstance(event, Said) and event.how == ANSWER
        reply = event.text if isinstance(event, Replied) else reply
    return asked + sum(sentence.rstrip("*").endswith(("?", "？")) for sentence in split_sentences(reply))


def word_audit(sessions: Sequence[Fields], totals: Fields) -> Iterator[str]:
    if any(report["restored"] for session in sessions for report in session["compactions"]):
        yield "Your words that were not word for word in a summary, and that the brief would have given back:"
    for session in sessions:
        turns = {said["text"]: said["turn"] for report in session["compactions"] for said in report["restored"]}
        if turns:
            yield f"  In {session['transcript']}:"
            yield from (f'    t{turn} "{clip(text, 60)}"' for text, turn in islice(turns.items(), 5))
        if len(turns) > 5:
            yield f"    and {len(turns) - 5} more; --json lists all"
    yield f"\nTotals: {format_count(totals['compactions'], 'compaction')} in {format_count(len(sessions), 'session')}"
    if rows := [(f"  {name}", *totals[kind].values()) for kind, name in AUDITED.items() if totals[kind]["total"]]:
        yield from render_table([("", "Before it", "In the summary", "In the brief"), *rows])
    yield "The comparison is word for word, so what a summary put in other words counts as missing."
    yield "The brief leaves out the files that a summary has."


def add_up_audits(sessions: Sequence[Fields]) -> Fields:
    reports = [report for session in sessions for report in session["compactions"]]
    totals: Fields = {"sessions": len(sessions), "compactions": len(reports)}
    for kind in AUDITED:
        totals[kind] = {name: sum(report[kind][name] for report in reports) for name in ("total", "summary", "brief")}
    for name in ("questions_after", "todos_completed_later"):
        totals[name] = sum(report[name] for report in reports)
    tokens, of_facts = (sum(report[name] for report in reports) for name in ("brief_tokens", "fact_tokens"))
    return {**totals, "fact_share": round(of_facts / tokens, 3) if tokens else None}


def audit_command(context: Context) -> int:
    pins, advice = Pins(context), ""
    if "all" in context.flags:
        audited = read_each(context, list_all_sessions(), lambda path: audit_session(context, pins, path))
        sessions = [report for _, report in audited]
    else:
        sessions = [audit_session(context, pins, require_transcript(context))]
        advice = f"Try `{spell_command('audit --all')}`."
    totals = add_up_audits(sessions)
    nothing = f"No summary to compare in {format_count(len(sessions), 'session')}; Codex mostly encrypts its own."
    lines = word_audit(sessions, totals) if totals["compactions"] else [join_given(nothing, advice)]
    return context.show({"sessions": sessions, "totals": totals}, *lines)


# ==== Install =========================================================================================================
# Our hooks in the clients' settings, a copy of this program for them to run, and checks of whether they will.
#
# A hook's line is short and constant, and exits 0 even if the program or Python is gone: Python exits 2 for a missing
# file, which from a hook blocks a compaction or a call. Settings are edited as data. A command shows its plan before it
# writes. Nothing that came with a clone is run, followed out of the project, or taken for the user's.


# ---- Hook lines ------------------------------------------------------------------------------------------------------

HOOK_TIMEOUT = 30  # seconds; a hook's own deadline is well below it
PLUGIN = "plugin"
PORTABLE_PROGRAMS = {
    "project": "${CLAUDE_PROJECT_DIR}/.claude/uncompact.pyz",
    PLUGIN: "${CLAUDE_PLUGIN_ROOT}/.claude-plugin/launch.py",
}
WATCHED_TOOLS = "Bash|PowerShell|Edit|Write|MultiEdit|NotebookEdit"
HOOK_ARGUMENTS = "run --hook"
CODEX_ARGUMENTS = "run --scope user --client codex"  # Codex trusts a line by its hash, so this one never changes
CANNOT_START = '{"systemMessage": "Uncompact could not start: its file or Python 3.9+ is missing. Install it again."}'
CANNOT_START_SHORT = '{"systemMessage":"Uncompact cannot start"}'
# What this release and earlier ones put around their calls, and those calls. Any other line is the user's.
LINE_PLUMBING = r"""(?x)
      (?:echo\ )? `\#\ <\#` (?:\ ?>/dev/null)? | \#> (?:\ ?>\$null)? | if\ \(!?\$\?\) | exit\ 0 | ;;\ esac
    | (?: call=\$\(cat\);\ .*? | p=\$\(grep\ -a\ /uncompact:\)\ &&\ ) printf\ %s\ "\$(?:call|p)"\ \|\ ?\(
    | echo\ '\{"systemMessage":\ ?"Uncompact\ c[^']*'"""
SHELL_WORD = r"""(?:'[^']*'|"[^"]*"|[^\s'";&|(){}])+"""
OWN_CALL = rf"(?:UNCOMPACT_MODE=local )?{SHELL_WORD} -IS {SHELL_WORD} run --(?:hook|scope)(?: [\w,=-]+)*"
ANY_CALL = r"(?:uncompact|\.claude-plugin/launch\.py).* (?:run|pre-compact|show-cache|pregen)\b"
GO_LINE = (
    r"""(?:bash -c 'export PATH="[^"]*"; )?uncompact (?:run(?: --post-compact)?|pre-compact|show-cache|pregen &)'?"""
)
GENERATED_MARK = "# Uncompact wrote this file, and replaces or removes it while this line is here."

# The zipapp's __main__.py and the plugin's launch.py. Python keeps no bytecode for a zip, and a plugin's folder may
# be read-only.
LAUNCHER = '''\
"""Start Uncompact from bytecode cached for this user, this Python and this source. A damaged cache is written again."""

import gc
import marshal
import os
import sys
import zlib

if sys.hexversion < 0x03090000:
    sys.exit("Uncompact needs Python 3.9 or later.")
gc.disable()  # the process is short, and its data holds no cycles
here = os.path.dirname(__file__)
plugin = os.path.basename(here) == ".claude-plugin"
path = os.path.join(os.path.dirname(here) if plugin else here, "uncompact.py")
source = __loader__.get_data(path)
base = os.environ.get("XDG_CACHE_HOME", "")
if not os.path.isabs(base):
    base = (os.name == "nt" and os.environ.get("LOCALAPPDATA")) or os.path.expanduser("~/.cache")
if not os.path.isabs(base):
    base = os.devnull  # there is no home, so nothing is cached
folder = os.path.join(base, "uncompact", "bytecode")
key = (sys.implementation.name, sys.hexversion, len(source), zlib.crc32(source))
cached = os.path.join(folder, "-".join(map(str, key)))
try:
    with open(cached, "rb") as file:
        checksum, data = file.read(4), file.read()
    if zlib.crc32(data) != int.from_bytes(checksum, "big"):
        raise ValueError
    code = marshal.loads(data)
except (OSError, ValueError, EOFError):
    code = compile(source, "uncompact.py", "exec", optimize=0)
    data, temporary = marshal.dumps(code), cached + "." + str(os.getpid())
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        for old in sorted(os.scandir(folder), key=lambda entry: -entry.stat().st_mtime)[20:]:
            os.remove(old)
        with open(temporary, "wb") as file:
            file.write(zlib.crc32(data).to_bytes(4, "big") + data)
        os.replace(temporary, cached)
    except OSError:
        pass
module = sys.modules["uncompact"] = type(sys)("uncompact")
vars(module).update(__file__=path, __loader__=__loader__, __launcher__=__file__ if plugin else here)
exec(code, vars(module))
os._exit(module.main(sys.argv[1:]))  # all is flushed and closed; freeing each object would only take time
'''


def build_zipapp() -> bytes:
    """This program as an executable zip, the same wherever it is made."""
    source = globals()["__loader__"].get_data(__file__).replace(b"\r\n", b"\n")
    return b"#!/usr/bin/env python3\n" + make_zip({"__main__.py": LAUNCHER.encode(), "uncompact.py": source}, False)


def list_hook_entries(scope: str, guard: bool) -> dict[str, str]:
    """Each event's matcher. Claude Code 2.0.76 ignores a whole file that names an event which it does not know."""
    entries = {"SessionStart": "startup|clear|compact", "PreCompact": ""}
    if scope != CODEX:
        entries.update(SubagentStop="^$", SessionEnd="clear", SubagentStart="", UserPromptSubmit="")
    if guard:
        entries["PreToolUse"] = "Bash|Edit|Write" if scope == CODEX else WATCHED_TOOLS
    return entries


def spell_hook(event: str, scope: str, copy: Path) -> str:
    """A hook's line. It tries two Pythons, since an upgrade may delete one, and a machine may have either name."""
    arguments, base = CODEX_ARGUMENTS if scope == CODEX else HOOK_ARGUMENTS, find_base_python()
    posix = [f"{quote_path(python)} -IS {quote_path(copy)} {arguments}" for python in (base, "python3")]
    pythons = f"& {quote_for_powershell(base)}", "python3"
    windows = [f"{python} -IS {quote_for_powershell(copy)} {arguments}" for python in pythons]
    if scope in PORTABLE_PROGRAMS:
        posix = windows = [f'{python} -IS "{PORTABLE_PROGRAMS[scope]}" {arguments}' for python in ("python3", "python")]
    is_for_both = scope in PORTABLE_PROGRAMS or os.name == "nt"
    line, for_powershell = " || ".join(posix), f"{windows[0]};if (!$?) {{{windows[1]}}};exit 0"
    if event == "UserPromptSubmit":  # an ordinary prompt starts no Python
        line = f'p=$(grep -a /uncompact:) && printf %s "$p" |({line});exit 0'
    elif event == "SessionStart":  # the one that owes a brief says so if it cannot start
        line += f" || echo '{CANNOT_START_SHORT if is_for_both else CANNOT_START}'"
    else:
        line += " || exit 0"
    if is_for_both and scope == CODEX:  # which on Windows always uses PowerShell
        return for_powershell
    # PowerShell skips from `<#` to `#>`. A POSIX shell skips what stands in the backticks, and all from `#>` on.
    return f"echo `# <#`>/dev/null;{line} #> >$null;{for_powershell}" if is_for_both else line


def make_handlers(scope: str, copy: Path, guard: bool) -> dict[str, Fields]:
    """By event, the group that an install sets."""
    groups: dict[str, Fields] = {}
    for event, matcher in list_hook_entries(scope, guard).items():
        hooks = [{"type": "command", "command": spell_hook(event, scope, copy), "timeout": HOOK_TIMEOUT}]
        groups[event] = {"matcher": matcher, "hooks": hooks} if matcher else {"hooks": hooks}
    return groups


class Hook:
    """A handler in a settings file."""

    def __init__(self, event: str, group: Fields, fields: Fields) -> None:
        self.event = event
        self.group = group
        self.fields = fields
        self.line = " ".join(map(as_text, [fields.get("command"), *as_list(fields.get("args"))]))

    @property
    def names_us(self) -> bool:
        return bool(re.search(ANY_CALL, self.line))

    @property
    def is_ours(self) -> bool:
        """Whether a release of ours or the Go Uncompact wrote it, and nothing has been added."""
        if not self.names_us or self.fields.get("args"):  # as release 1.1.0 wrote them on Windows
            return self.names_us and "uncompact.pyz run --scope " in self.line
        rest, calls = re.subn(OWN_CALL, "", re.sub(LINE_PLUMBING, ";", self.line))
        return bool(re.fullmatch(GO_LINE, self.line) or (calls and re.fullmatch(r"[\s;|&(){}]*", rest)))

    def is_like(self, group: Fields) -> bool:
        """Whether it is the handler of a group that we would write, but for which Python it tries first."""
        [wanted] = group["hooks"]
        line, wanted_line = (re.sub(f"{SHELL_WORD}(?= -IS )", "", text) for text in (self.line, wanted["command"]))
        is_plain = self.fields.keys() <= wanted.keys()
        return is_plain and line == wanted_line and self.group.get("matcher", "") == group.get("matcher", "")


def list_hooks(settings: Fields) -> Iterator[Hook]:
    for event, groups in as_object(settings.get("hooks")).items():
        for group in list_objects(groups):
            yield from (Hook(event, group, fields) for fields in list_objects(group.get("hooks")))


def get_list(settings: Fields, outer: str, inner: str) -> list[Any]:
    """A list in the settings, which is made if it is missing."""
    table = settings.setdefault(outer, {})
    if isinstance(table, dict) and isinstance(found := table.setdefault(inner, []), list):
        return found
    raise Problem(f'in the settings, "{outer}" must be an object, and "{inner}" in it a list; fix that and try again')


def remove_from(settings: Fields, outer: str, inner: str, member: object) -> None:
    """Take a member out of a list, with the list and the object around it if they hold nothing else."""
    settings[outer][inner] = [other for other in settings[outer][inner] if other is not member]
    if not settings[outer][inner]:
        del settings[outer][inner]
    if not settings[outer]:
        del settings[outer]


def set_hooks(settings: Fields, handlers: dict[str, Fields], keeps_spelling: bool = False) -> None:
    """Make these the only hooks of ours. One that is there keeps its place, since Codex trusts a hook by its place."""
    missing = dict(handlers)
    for hook in [hook for hook in list_hooks(settings) if hook.is_ours]:
        wanted, members = missing.get(hook.event), hook.group["hooks"]
        place = next(place for place, fields in enumerate(members) if fields is hook.fields)
        if wanted and hook.group.get("matcher", "") == wanted.get("matcher", ""):
            members[place] = hook.fields if keeps_spelling and hook.is_like(wanted) else wanted["hooks"][0]
            del missing[hook.event]
            continue
        del members[place]
        if not members:
            remove_from(settings, "hooks", hook.event, hook.group)
    for event, group in missing.items():
        get_list(settings, "hooks", event).append(group)


def list_recall_rules(settings: Fields, of_project: bool) -> list[str]:
    """Our permission rules: those that name a vendored copy, or those that name the user's."""
    rules = map(as_text, as_list(as_object(settings.get("permissions")).get("allow")))
    ours = (rule for rule in rules if re.fullmatch(rf"Bash\(.* -IS .*/uncompact\.pyz'? {CONFINED_RECALL} \*\)", rule))
    return [rule for rule in ours if ("/.claude/uncompact.pyz" in rule) == of_project]


def set_recall_rule(settings: Fields, of_project: bool, wanted: str) -> None:
    for rule in list_recall_rules(settings, of_project):
        if rule != wanted:
            remove_from(settings, "permissions", "allow", rule)
    if wanted and wanted not in list_recall_rules(settings, of_project):
        get_list(settings, "permissions", "allow").append(wanted)


def has_recall_rule(settings: Fields) -> bool:
    return bool(list_recall_rules(settings, of_project=True) or list_recall_rules(settings, of_project=False))


def has_any_of_ours(settings: Fields) -> bool:
    return has_recall_rule(settings) or any(hook.is_ours for hook in list_hooks(settings))


def without_ours(settings: Fields) -> object:
    rest = json.loads(json.dumps(settings))
    set_hooks(rest, {})
    for of_project in (False, True):
        set_recall_rule(rest, of_project, "")
    return without_empties(rest)


def without_empties(value: object) -> object:
    if not isinstance(value, dict):
        return value
    return {key: kept for key, member in value.items() if (kept := without_empties(member)) not in ({}, [])}


# ---- One scope's files -----------------------------------------------------------------------------------------------


class Install:
    """What one scope has: user, project, local, codex or plugin. `root` is the project, or the plugin's folder."""

    def __init__(self, scope: str, root: Path) -> None:
        self.scope = scope
        self.root = root
        folders = {
            "user": find_client_folder(CLAUDE),
            CODEX: find_client_folder(CODEX),
            PLUGIN: root / ".claude-plugin",
        }
        names = {"local": "settings.local.json", CODEX: "hooks.json", PLUGIN: "plugin.json"}
        self.folder = folders.get(scope, root / ".claude")
        self.path = self.folder / names.get(scope, "settings.json")
        data = find_own_folder("data")
        self.copy = {"project": self.folder, CODEX: data / CODEX}.get(scope, data) / "uncompact.pyz"
        self.is_in_project = scope in ("project", "local")
        self.backup = Path(f"{self.path}.uncompact-backup")
        if self.is_in_project:
            self.backup = data / "backups" / f"{name_project(root)}-{scope}.json"
        self.commands_folder = self.folder / "commands/uncompact"
        self.settings: Fields = {}
        self.problem = ""
        try:
            self.settings = read_object(self.path)
        except Problem as problem:
            self.problem = f"{problem}. The client runs no hook from it until that is fixed"
        self.hooks = [hook for hook in list_hooks(self.settings) if hook.is_ours]
        self.handwritten = [hook for hook in list_hooks(self.settings) if hook.names_us and not hook.is_ours]

    @classmethod
    def find(cls, scope: str, repo: Repo) -> Install:
        """A worktree shares the local install of its main checkout."""
        install = cls(scope, repo.root)
        return shared if scope == "local" and not install.hooks and (shared := cls(scope, repo.home)).hooks else install

    @property
    def has_guard(self) -> bool:
        return any(hook.event == "PreToolUse" for hook in self.hooks)

    def list_events(self) -> list[str]:
        return list(dict.fromkeys(hook.event for hook in self.hooks + self.handwritten if hook.event in TRIALS))

    @property
    def rule_holder(self) -> Install:
        """Whose settings have the rule that allows recall: never the project's, which are committed."""
        return Install("local", self.root) if self.scope == "project" else self

    @property
    def ban(self) -> Path:
        return self.path.with_name(self.path.name.replace("settings", "uncompact"))

    @property
    def flags(self) -> str:
        return "--client codex" if self.scope == CODEX else f"--scope {self.scope}"

    @property
    def fix(self) -> str:
        if self.scope == PLUGIN:
            return "run `claude plugin update uncompact@uncompact`"
        return f"run `{spell_command(f'install {self.flags}')}`"

    def read_old_flags(self) -> Fields:
        """The settings that an earlier release wrote into these hooks. Of a clone's, only a ban on uploads counts."""
        text = " ".join(hook.line for hook in sorted(self.hooks, key=lambda hook: hook.event == "SessionStart"))
        flags: Fields = {}
        for name, value in re.findall(r"--(mode|max-tokens|sections)[ =]([\w,]+)", text):
            with suppress(ValueError):
                flags[name_setting(name)] = SETTINGS[name_setting(name)](value)
        switches = {"--fallback": ("fallback", True), "--no-allow-recall": ("allow_recall", False)}
        flags.update(setting for flag, setting in switches.items() if flag in text)
        if self.scope == "project" or (self.scope == "local" and may_be_cloned(self.path)):
            flags = {}
        if self.is_in_project:
            flags.pop("mode", None)
        is_local = (
            re.search(r"(?:--mode[ =]|UNCOMPACT_MODE=)local", hook.line) for hook in self.hooks + self.handwritten
        )
        return {**flags, "mode": "local"} if any(is_local) else flags

    def spell_rule(self) -> str:
        """The rule that allows recall. The Problem says why there can be none."""
        command = spell_recall(self.copy)
        if "*" in command or encode(command).decode() != command:
            raise Problem(f"no rule can name the path {self.copy}")
        if is_tracked(resolve(self.rule_holder.path)):
            raise Problem(f"{self.rule_holder.path} is committed")
        return f"Bash({command} *)"


def list_scopes(repo: Repo) -> list[str]:
    return list(dict.fromkeys(list_settings_files(repo).values()))


def find_installs(repo: Repo) -> list[Install]:
    """Each of Claude Code's scopes in a project, the most specific first, and the plugin if it is enabled there."""
    installs = [Install.find(scope, repo) for scope in list_scopes(repo)]
    enabled: Fields = {}
    for install in reversed(installs):
        enabled.update(as_object(install.settings.get("enabledPlugins")))
    for name in [name for name, is_on in enabled.items() if is_on and name.startswith("uncompact@")][:1]:
        register = parse_json(peek(resolve(find_client_folder(CLAUDE) / "plugins/installed_plugins.json"), MEGABYTE))
        copies = as_object(as_object(register).get("plugins")).get(name)
        folder = as_text(as_object(next(iter(as_list(copies)), copies)).get("installPath"))
        installs.append(plugin := Install(PLUGIN, Path(folder or os.devnull)))
        if not plugin.hooks:
            plugin.problem = f"the plugin is enabled but its files are gone; run `claude plugin install {name}`"
    return installs


def list_installed_scopes(repo: Repo) -> set[str]:
    return {install.scope for install in find_installs(repo) if install.hooks} - {PLUGIN}


# ---- Plans -----------------------------------------------------------------------------------------------------------


class Plan:
    """What a command will write and delete. Nothing changes until the user has seen it and agreed."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.steps: list[str] = []  # in plain words
        self.files: dict[Path, tuple[bytes | None, bytes | None]] = {}  # as each is and will be; None for no file
        self.settings: dict[Path, tuple[Install, Fields]] = {}  # as they will be
        self.config: Fields = {}  # what is to be saved there

    def put(self, path: Path, data: bytes | None, step: str = "") -> None:
        old = read_file(path) if os.path.exists(path) else None
        if old != data:
            self.refuse_cloned_link(path)
            self.files[path] = old, data
            if step and step not in self.steps:
                self.steps.append(step)

    def refuse_cloned_link(self, path: Path) -> None:
        repo = self.context.repo
        for part in (path, *path.parents):
            is_in_project = not repo.is_too_wide and any(folder in part.parents for folder in (repo.root, repo.home))
            if is_in_project and part.is_symlink() and may_be_cloned(part):
                raise Problem(f"nothing is written through {part}, a symlink that may have come with the project")

    def edit(self, install: Install) -> Fields:
        if install.problem:
            raise Problem(install.problem)
        return self.settings.setdefault(install.path, (install, json.loads(json.dumps(install.settings))))[1]

    def put_slash_commands(self, install: Install, scopes: Collection[str]) -> None:
        """The files that the scopes with this folder need. One that the user made is left alone."""
        owners = {scope for scope in scopes if Install(scope, install.root).folder == install.folder}
        wanted = {f"{name}.md": encode(text) for name, text in self.context.slash_commands.items() if owners}
        if owners == {"local"}:
            wanted[".gitignore"] = encode(f"{GENERATED_MARK}\n*\n")
        step = f"{'write' if wanted else 'delete'} the slash commands in {install.commands_folder}"
        for path in sorted({*map(install.commands_folder.joinpath, wanted), *list_folder(install.commands_folder)}):
            if not os.path.lexists(path) or GENERATED_MARK in peek(path):
                self.put(path, wanted.get(path.name), step)

    def keep_out_of_git(self, path: Path) -> None:
        repo = Repo(path.parent.parent)
        if repo.checkout and repo.git_folder and repo.run("check-ignore", "-q", f".claude/{path.name}") is None:
            exclude, pattern = repo.git_folder / "info/exclude", encode(f"**/.claude/{path.name}")
            lines = (self.files[exclude][1] or b"" if exclude in self.files else read_file(exclude)).splitlines()
            if pattern not in lines:
                self.put(exclude, b"\n".join([*lines, pattern, b""]), f"have git ignore .claude/{path.name}")

    def finish_settings(self) -> None:
        """Write the settings last, so that no hook names a program that is not there yet.

        When the last of ours goes from a file that is otherwise untouched, the backup gives it back as it was.
        """
        for install, settings in self.settings.values():
            if settings == install.settings:
                continue
            original, is_untouched = None, False
            with suppress(Problem):
                if install.backup.exists() and not has_any_of_ours(saved := read_object(install.backup)):
                    original, is_untouched = read_file(install.backup), without_ours(saved) == without_ours(settings)
            data: bytes | None = dump_json(settings)
            if not has_any_of_ours(settings):
                is_ours_alone = not settings and original is None and not install.path.is_symlink()
                data = original if is_untouched else None if is_ours_alone else data
            elif not (is_untouched and has_any_of_ours(install.settings)):
                old = read_file(install.path) if install.path.exists() else None
                self.put(install.backup, old, "" if old is None else f"keep the old settings in {install.backup}")
            self.put(install.path, data)

    def list_moved_hooks(self) -> list[str]:
        """The events at which the user's own Codex hooks will have another place."""

        def list_places(settings: Fields) -> Iterator[tuple[str, int, int, str]]:
            for hook in list_hooks(settings):
                if not hook.is_ours:
                    group_place = settings["hooks"][hook.event].index(hook.group)
                    yield hook.event, group_place, hook.group["hooks"].index(hook.fields), hook.line

        changed = [(install.settings, new) for install, new in self.settings.values() if install.scope == CODEX]
        return sorted({event for old, new in changed for event, *_ in {*list_places(new)} - {*list_places(old)}})

    def show(self) -> None:
        import difflib

        say("Uncompact will:", *(f"- {make_printable(step)}" for step in self.steps))
        for path in filter(self.files.__contains__, self.settings):
            old, new = ((data or b"").decode("utf-8", "replace").splitlines() for data in self.files[path])
            for line in difflib.unified_diff(old, new, str(path), str(path), lineterm="", n=2):
                say(paint(redact(line), {"+": "green", "-": "red", "@": "cyan"}.get(line[:1], "")))
        if events := self.list_moved_hooks():
            say(f"Your own {' and '.join(events)} hooks move up, so Codex runs them only once you trust them again.")

    def carry_out(self, question: str) -> bool:
        """Show the plan, and unless this is a dry run, ask and make the changes."""
        self.show()
        if self.context.flags.get("dry_run"):
            return False
        if not self.context.confirm(question):
            raise Problem("nothing was changed")
        for path, (old, _) in self.files.items():
            if (read_file(path) if os.path.exists(path) else None) != old:
                raise Problem(f"{path} changed meanwhile; run the command again")
        if self.config:  # first, so that no hook loses its flags unless they were saved
            self.context.config.save(self.config)
        for path, (_, new) in self.files.items():
            is_backup = any(path == install.backup for install, _ in self.settings.values())
            if new is not None:
                write_file(path, new, 0o600 if is_backup else 0o755 if path.suffix == ".pyz" else 0o644)
                continue
            path.unlink()
            with suppress(OSError):  # each goes only if it is empty
                for folder in list(path.parents)[:2] if path.parent.match("commands/uncompact") else ():
                    folder.rmdir()
        return True


def remove_leftovers(install: Install) -> None:
    """What an install that was killed left of the settings, now or in an earlier release."""
    for path in (install.path, install.backup):
        for other in list_folder(resolve(path).parent):
            is_temporary = re.fullmatch(re.escape(resolve(path).name) + r"\.(?:uncompact-tmp|\d+\.tmp)", other.name)
            if is_temporary and "uncompact" in other.name + peek(other):
                other.unlink()


def choose_scope(context: Context) -> str:
    scope = str(context.flags.get("scope", "user"))
    if context.flags.get("client") == CODEX and scope != "user":
        raise Problem("for Codex, the hooks can be installed only for the user; leave --scope out")
    if scope == PLUGIN:
        raise Problem("the plugin is managed by `claude plugin`")
    if scope not in list_scopes(context.repo):
        raise Problem("run this in a project, not in the home folder")
    return CODEX if context.flags.get("client") == CODEX else scope


def choose_settings(context: Context, install: Install) -> Fields:
    """What `install` saves: its own flags, over those that an earlier release left in the hooks."""
    given = {key: value for key, value in context.flags.items() if key in ("mode", *BRIEF_FLAGS)}
    if context.flags.keys() & {"allow_recall", "no_allow_recall"}:
        given["allow_recall"] = "allow_recall" in context.flags
    if install.is_in_project and given.get("mode") == "api":
        raise Problem(f"a project cannot allow uploads; `{spell_command('config mode api')}` does, in all of yours")
    moved = install.read_old_flags()
    if context.config.mode == "local" and moved.get("mode", "local") != "local":
        context.problems.append(f"the old hooks' --mode {moved.pop('mode')} is not kept: the config's mode is local")
    return {**moved, **given}


def list_known_projects(context: Context) -> list[Context]:
    """This project, and the others that the log names."""
    contexts = [context]
    for root in dict.fromkeys(entry["project"] for entry in context.store.read_log()):
        if root != str(context.repo.root) and os.path.isdir(root):
            contexts.append(Context(context.flags, [], []))
            contexts[-1].repo = Repo(Path(root))
    return contexts


def plan_snapshot_moves(context: Context) -> dict[Path, Snapshots]:
    """The snapshots that an earlier release left in a project, unless `snapshot_dir` wants them there."""
    moves = {}
    for known in list_known_projects(context):
        snapshots = Snapshots(known, Pins(known))
        old = snapshots.find_folder(OLD_SNAPSHOT_DIR)
        if old not in (snapshots.find_folder(snapshots.chosen), snapshots.usual_folder):
            moves.update({path: snapshots for path in snapshots.list_paths() if path.parent == old})
    return moves


def migrate_stored_data(context: Context, moves: dict[Path, Snapshots]) -> None:
    """Bring what earlier releases stored into today's form. Until then, each part is read as it is."""
    for path, snapshots in moves.items():
        snapshots.pins.register()
        write_file(snapshots.find_folder(snapshots.chosen) / path.name, read_file(path))
        delete_snapshot(path)
    pins = Pins(context)
    for transcript in filter(None, map(find_claude_file, list(pins.stored["unpinned"]))):
        with suppress(Problem):
            pins.strike(read_rules(pins, transcript), ())
    for root in filter(os.path.isdir, sorted(pins.stored["projects"].keys() - pins.stored["repositories"].keys())):
        pins.repo = Repo(Path(root))
        pins.register()


def plan_recall_rule(plan: Plan, install: Install, is_wanted: bool) -> None:
    rule, holder, of_project = "", install.rule_holder, install.scope == "project"
    try:
        rule = install.spell_rule() if is_wanted else ""
    except Problem as problem:
        plan.context.problems.append(f"the rule that allows recall is left out: {problem}")
    if rule and rule not in list_recall_rules(holder.settings, of_project):
        plan.steps.append(f"let the model search this project's sessions without asking, by a rule in {holder.path}")
    set_recall_rule(plan.edit(holder), of_project, rule)
    if install.scope == "local" or (of_project and rule):
        plan.keep_out_of_git(holder.path)


def plan_install(context: Context, install: Install) -> Plan:
    plan, scope, settings = Plan(context), install.scope, choose_settings(context, install)
    guard = "guard" in context.flags or (install.has_guard and "no_guard" not in context.flags)
    if scope != "project" and encode(paths := f"{find_base_python()} and {install.copy}").decode() != paths:
        raise Problem(f"a settings file cannot name {paths}: a path is not UTF-8; set XDG_DATA_HOME to another folder")
    set_hooks(plan.edit(install), make_handlers(scope, install.copy, guard), keeps_spelling=scope == CODEX)
    if plan.edit(install) != install.settings:
        plan.steps.append(f"set its hooks in {install.path}")
        if guard:
            plan.steps.append("hold a call that is hard to undo once, and show the model your words about it")
    plan.put(install.copy, build_zipapp(), f"copy itself to {install.copy}, for the hooks to run")
    if install.is_in_project and (mode := settings.pop("mode", None)):
        step = f"{'forbid' if mode == 'local' else 'stop forbidding'} uploads of this project, in {install.ban}"
        plan.put(install.ban, dump_json({"mode": "local"}) if mode == "local" else None, step)
        if scope == "local" and mode == "local":
            plan.keep_out_of_git(install.ban)
    if scope != CODEX:
        plan_recall_rule(plan, install, settings.get("allow_recall", context.config.allow_recall))
        plan.put_slash_commands(install, {scope, *list_installed_scopes(context.repo)})
    plan.finish_settings()
    for key, value in settings.items():
        old, new = word_setting(getattr(context.config, key)), word_setting(value)
        if new != old:
            plan.config[key] = value
            plan.steps.append(f"save {key} {new} for all your projects, in {context.config.path} (it is {old} now)")
    return plan


def for_client(command: str, client: str) -> str:
    return f"{command} --client codex" if client == CODEX else command


def list_next_steps(context: Context, install: Install, plan: Plan) -> Iterator[str]:
    if install.scope == CODEX and install.path in plan.files:
        yield "Codex will ask you to trust these hooks when it next starts, and runs none of them until you do."
    yield f"Check it with `{spell_command(for_client('verify-install', install.scope))}`."
    yield f"See what past compactions lost with `{spell_command('audit --all')}`."
    if install.scope == "project":
        paths = [path for path in (install.path, install.copy, install.commands_folder, install.ban) if path.exists()]
        yield f"For your team, commit: git add {' '.join(path.relative_to(install.root).as_posix() for path in paths)}"
    if install.scope != CODEX and find_client_folder(CODEX).is_dir() and not Install(CODEX, install.root).hooks:
        yield f"Codex is here too. To set Uncompact up for it: `{spell_command('install --client codex')}`"


def mention_handwritten(install: Install) -> None:
    for event in dict.fromkeys(hook.event for hook in install.handwritten):
        say(f"A {event} hook in {install.path} names Uncompact, but is not from `install`, so it is left as it is.")


def install_command(context: Context) -> int:
    install = Install.find(choose_scope(context), context.repo)
    if "api_key" in context.flags:
        context.problems.append(f"the key is not saved by `install`; use `{spell_command('auth login')}`")
    plan, moves = plan_install(context, install), plan_snapshot_moves(context)
    plan.steps += [f"move a snapshot, which holds your words, out of its project: {path}" for path in moves]
    mention_handwritten(install)
    for other in (*find_installs(context.repo), Install(CODEX, install.root)) if "no_guard" in context.flags else ():
        if other.has_guard and other.scope != install.scope:
            command = spell_command(f"install {other.flags} --no-guard")
            say(f"The {other.scope} install has a guard of its own; `{command}` turns that off.")
    if not plan.files and not plan.steps:
        say(f"Uncompact is already installed in {install.path}.")
    elif plan.carry_out("Install?"):
        say(f"Installed in {install.path}.", *list_next_steps(context, install, plan))
    if not context.flags.get("dry_run"):
        remove_leftovers(install)
        migrate_stored_data(context, moves)
    return 0


def choose_installs_to_remove(context: Context) -> list[Install]:
    if "scope" in context.flags or "client" in context.flags:
        if "total" in context.flags:
            raise Problem("--total deletes the pins and snapshots of every project, so it takes no --scope or --client")
        if "scope" in context.flags or context.flags["client"] == CODEX:
            return [Install.find(choose_scope(context), context.repo)]
    installs = [Install.find(scope, context.repo) for scope in (*list_scopes(context.repo), CODEX)]
    if "total" in context.flags:  # which deletes the program that all of them run
        return installs
    has_private = any(install.hooks for install in installs if install.scope in ("user", "local"))
    staying = [each for each in installs if each.scope == CODEX or (each.scope == "project" and has_private)]
    for install in staying:
        if install.hooks:
            say(f"The {install.scope} install stays; `{spell_command(f'uninstall {install.flags}')}` removes it.")
    return [install for install in installs if install not in staying]


def delete(path: Path) -> None:
    import shutil

    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def plan_uninstall(context: Context, leaving: Sequence[Install]) -> Plan:
    plan, staying = Plan(context), list_installed_scopes(context.repo) - {install.scope for install in leaving}
    for install in leaving:
        mention_handwritten(install)
        set_hooks(plan.edit(install), {})
        if install.hooks:
            plan.steps.append(f"remove its hooks from {install.path}")
        if install.scope != CODEX:
            set_recall_rule(plan.edit(install.rule_holder), install.scope == "project", "")
            plan.put_slash_commands(install, staying)
        if install.scope == "project" and install.hooks and not install.handwritten:
            plan.put(install.copy, None, f"delete {install.copy}")
    plan.finish_settings()
    return plan


def uninstall_command(context: Context) -> int:
    leaving, data = choose_installs_to_remove(context), find_own_folder("data")
    plan = plan_uninstall(context, leaving)
    kept = [find_own_folder("config"), data, *(each.backup for each in leaving if not each.is_in_project)]
    stored, snapshots = [], []
    if "total" in context.flags:
        stored = list(filter(os.path.lexists, dict.fromkeys([*kept, find_own_folder("cache")])))
        paths = (path for known in list_known_projects(context) for path in Snapshots(known, Pins(known)).list_paths())
        snapshots = [path for path in dict.fromkeys(paths) if not path.is_relative_to(data)]
    if stored:
        plan.steps.append("delete your API key, every project's pins and snapshots, the log, and the hooks' program:")
    plan.steps += [f"delete {path}" for path in (*stored, *snapshots)]
    if not plan.files and not plan.steps:
        say("There is nothing to remove here. `claude plugin uninstall uncompact@uncompact` removes the plugin.")
    elif plan.carry_out("Uninstall?"):
        context.store.close()
        for install in leaving:
            remove_leftovers(install)
        for path in snapshots:
            delete_snapshot(path)
        for path in stored:
            delete(path)
        say("Uninstalled.")
        for ban in (install.ban for install in leaving if install.is_in_project and install.ban.exists()):
            say(f"{ban} stays, and forbids uploads of this project.")
        if remaining := [f"  {path}" for path in kept if os.path.lexists(path)]:
            say("Your words in pins and snapshots, the config and any backup of your settings remain:", *remaining)
            say(f"`{spell_command('uninstall --total')}` deletes them, for every project.")
    return 0


# ---- Checks ----------------------------------------------------------------------------------------------------------
# `verify-install` and `status` share them. Each is whether it passed, and a line; one that failed says what to do.

Check = tuple[bool, str]
SAMPLE_RULE, TRIAL_ANSWERED = "Never push to main.", "the trial was answered"
TRIALS: dict[str, tuple[Fields, str]] = {  # what each event's payload holds, and what its answer must
    "SessionStart": ({"source": "compact"}, SAMPLE_RULE),
    "PreCompact": ({"trigger": "auto"}, ""),
    "SubagentStop": ({"agent_type": ""}, ""),
    "SessionEnd": ({"reason": "clear"}, ""),
    "SubagentStart": ({"agent_id": "sample"}, SAMPLE_RULE),
    "UserPromptSubmit": ({"prompt": "/uncompact:brief"}, SAMPLE_RULE),
    "PreToolUse": ({"tool_name": "Bash", "tool_input": {"command": "git push"}, "tool_use_id": "sample"}, '"deny"'),
}
RAN_KEPT = 30 * DAY  # for which it is known that a hook ran in a session
SILENCING_VARIABLES = ("UNCOMPACT_DISABLE", "CLAUDE_CODE_SAFE_MODE", "CLAUDE_CODE_SIMPLE")
MANAGED_FOLDERS = {"darwin": "/Library/Application Support/ClaudeCode", "win32": "C:/Program Files/ClaudeCode"}
MANAGED_FOLDER = Path(MANAGED_FOLDERS.get(sys.platform, "/etc/claude-code"))


def run_as_client(install: Install, line: str, payload: Fields, repo: Repo) -> tuple[str, str]:
    """A hook line's output and errors."""
    import subprocess

    command = [find_posix_shell(), "-c", line]
    if not command[0] or (os.name == "nt" and install.scope == CODEX):
        powershell = find_program("pwsh") or find_program("powershell")
        command = [powershell, "-NoProfile", "-NonInteractive", "-Command", line.replace("${CLAUDE", "${env:CLAUDE")]
    variables = dict(os.environ, CLAUDE_PROJECT_DIR=str(repo.root), CLAUDE_PLUGIN_ROOT=str(install.root))
    variables.update(UNCOMPACT_DISABLE="", PROMPT_IMPROVER_PRESERVE="")
    try:
        data = encode(json.dumps(payload))
        done = subprocess.run(command, input=data, capture_output=True, env=variables, timeout=HOOK_TIMEOUT, check=True)
    except (OSError, subprocess.SubprocessError) as error:
        return "", type(error).__name__
    return done.stdout.decode("utf-8", "replace"), done.stderr.decode("utf-8", "replace")


def try_hook(install: Install, event: str, repo: Repo) -> Check:
    """Run the line that we would write, never the one in the file, on a sample transcript."""
    import tempfile

    fields, expected = TRIALS[event]
    with tempfile.TemporaryDirectory() as folder:
        transcript = Path(folder, "sample.jsonl")
        transcript.write_text(json.dumps({"type": "user", "message": {"role": "user", "content": SAMPLE_RULE}}) + "\n")
        payload = {"hook_event_name": event, "transcript_path": str(transcript), "uncompact_trial": True, **fields}
        output, errors = run_as_client(install, spell_hook(event, install.scope, install.copy), payload, repo)
    subject = join_given(f"the {install.scope} {event} hook", event == "PreToolUse" and "(the guard)")
    if expected in output and TRIAL_ANSWERED in errors:
        return True, f"{subject} works on a sample transcript"
    why = fit_for_map(errors.replace(f"uncompact: {TRIAL_ANSWERED}", "").strip().rpartition("\n")[2], 80)
    return False, f"{subject} does not answer ({why or 'it gave no reason'}); {install.fix}"


def list_additions(context: Context, install: Install) -> Iterator[str]:
    """What running `install` again would add."""
    for event, group in make_handlers(install.scope, install.copy, install.has_guard).items():
        if not any(hook.event == event and hook.is_like(group) for hook in install.hooks):
            yield f"the {event} hook"
    files = (install.commands_folder / f"{name}.md" for name in context.slash_commands)
    if install.scope not in (CODEX, PLUGIN) and not all(path.exists() for path in files):
        yield "the slash commands"


def check_install(context: Context, install: Install) -> Iterator[Check]:
    if install.problem:
        yield False, install.problem
    if not install.hooks:
        return
    handlers, faults = make_handlers(install.scope, install.copy, install.has_guard), []
    if any(hook.event == "UserPromptExpansion" for hook in install.hooks):
        faults.append(f"{install.path} has a UserPromptExpansion hook, for which older clients ignore the whole file")
    elif not all(hook.event in handlers and hook.is_like(handlers[hook.event]) for hook in install.hooks):
        faults.append(f"{install.path} has hooks of an earlier Uncompact, or ones that were changed")
    elif additions := ", ".join(list_additions(context, install)):
        faults.append(f"the {install.scope} install lacks {additions}")
    if install.scope != PLUGIN and not os.path.isfile(install.copy):
        faults.append(f"{install.copy} is missing")
    elif install.scope != PLUGIN and read_ending(install.copy, 4 * MEGABYTE) != build_zipapp():
        faults.append(f"{install.copy} is stale: it is not the program that you are running")
    yield from ((False, f"{fault}; {install.fix}") for fault in faults)
    yield from () if faults else (try_hook(install, event, context.repo) for event in handlers)


def find_what_stops_hooks(installs: Sequence[Install]) -> Iterator[str]:
    policy: dict[str, tuple[Any, Path]] = {}  # an administrator's settings, each with the file that has the last word
    for path in (MANAGED_FOLDER / "managed-settings.json", *list_folder(MANAGED_FOLDER / "managed-settings.d")):
        with suppress(Problem):
            is_read = path.suffix == ".json" and not path.name.startswith(".")
            policy.update({key: (value, path) for key, value in (read_object(path) if is_read else {}).items()})
    is_in_settings = any(install.hooks and install.scope != PLUGIN for install in installs)
    for key, (value, path) in policy.items():
        if key in ("disableAllHooks", "allowManagedHooksOnly") and value:
            yield f"{path} forbids these hooks; ask your administrator"
        elif key == "strictPluginOnlyCustomization" and is_in_settings and (value is True or "hooks" in as_list(value)):
            yield f"{path} allows only the hooks of plugins; use the plugin instead"
    for install in [install for install in installs if "disableAllHooks" in install.settings][:1]:
        if install.settings["disableAllHooks"]:
            yield f'{install.path} turns off all hooks; remove "disableAllHooks" from it'
    for name in SILENCING_VARIABLES:
        setting = (install for install in installs if is_true(as_object(install.settings.get("env")).get(name)))
        yield from (f'{install.path} silences Uncompact; remove {name} from its "env"' for install in setting)
        if is_true(os.environ.get(name)):
            yield f"{name} silences Uncompact; unset it"


def check_newest_session(context: Context, installs: Sequence[Install], client: str) -> Iterator[Check]:
    """A client ignores a settings file in silence, as for one value of the wrong type. Only its sessions show that."""
    changed = max(find_change_time(path) for install in installs for path in (install.path, install.copy))
    is_everywhere, store = any(not install.is_in_project for install in installs), context.store
    paths = list_all_sessions() if is_everywhere else list_project_sessions(context.repo)
    path = next((path for path in paths if path.name.startswith("rollout-") == (client == CODEX)), None)
    if not path or (began := find_first_time(path)) <= max(changed, time.time() - RAN_KEPT) or store.trouble:
        return
    started_in = as_text(find_first_row(path, "cwd").get("cwd")).replace("\\", "/")
    if not is_everywhere and not names_folder(started_in, str(context.repo.root)):
        return  # a client that is started in a subfolder does not read a project's settings
    session, name = find_session_id(path), CLIENT_NAMES[client]
    if store.get("ran", session) or (store.get("ran", client) or 0) >= began:
        yield True, f"{name} ran the hooks in its newest session"
    elif not find_parent_id(path, read_words(path)):  # a fork starts with no hook
        fix = "Look for a setting of the wrong type, or a flag that turns hooks off, and start a new session"
        yield False, f"no hook ran in session {shorten_id(session)} of {name}, which began after the install. {fix}"


def ask_codex_for_hooks() -> Fields:
    """Its answer, whose "data" has the hooks that it finds, each with whether it is enabled and trusted."""
    import threading
    from subprocess import DEVNULL, PIPE, Popen

    requests = [
        {"id": 1, "method": "initialize", "params": {"clientInfo": {"name": "uncompact", "version": __version__}}},
        {"id": 2, "method": "hooks/list", "params": {"cwds": [str(find_home())]}},
    ]
    command = [find_program(CODEX), "app-server", "-c", "features.plugins=false", "-c", "analytics.enabled=false"]
    with suppress(OSError), Popen(command, 0, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, cwd=find_home()) as server:
        assert server.stdin and server.stdout
        timer = threading.Timer(HOOK_TIMEOUT, server.terminate)
        timer.start()
        try:
            server.stdin.write(encode("".join(json.dumps(request) + "\n" for request in requests)))
            replies = (as_object(parse_json(line)) for line in server.stdout)
            return next((as_object(reply.get("result")) for reply in replies if reply.get("id") == 2), {})
        finally:
            timer.cancel()
            server.terminate()
    return {}


def check_trust(install: Install) -> Check:
    """Codex skips a hook that is not trusted, and says nothing of it."""
    answer = ask_codex_for_hooks()
    if "data" not in answer:
        return False, "`codex app-server` gave no answer to whether Codex trusts the hooks; put codex on your PATH"
    listed = (hook for found in list_objects(answer["data"]) for hook in list_objects(found.get("hooks")))
    ours = [hook for hook in listed if CODEX_ARGUMENTS in json.dumps(hook)]
    if len(ours) < len(install.hooks):
        causes = f"`hooks = false` in its config.toml, or an unknown key in {install.path}"
        return False, f"Codex does not load the hooks; look for {causes}"
    if not all(hook.get("enabled") and hook.get("trustStatus") in ("trusted", "managed") for hook in ours):
        return False, "Codex runs only hooks that you have trusted and enabled; start it, and review them with /hooks"
    return True, "Codex trusts the hooks"


def run_checks(context: Context, installs: Sequence[Install], client: str) -> list[Check]:
    checks = [check for install in installs for check in check_install(context, install)]
    installed = [install for install in installs if install.hooks]
    if client == CLAUDE:
        checks += [(False, problem) for problem in find_what_stops_hooks(installs)]
    elif installed:
        checks.append(check_trust(installed[0]))
    if installed and all(passed for passed, _ in checks):
        checks += check_newest_session(context, installed, client)
    return checks


def list_stored_problems(context: Context) -> Iterator[str]:
    yield from context.config.problems
    try:
        read_pins(find_pin_file())
    except Problem as problem:
        yield str(problem)
    if context.store.trouble:
        yield context.store.trouble


def list_notes(context: Context, installs: Sequence[Install]) -> Iterator[str]:
    """What the user may want to know, though nothing is wrong."""
    for install in installs:
        for event in dict.fromkeys(hook.event for hook in install.handwritten):
            yield f"a {event} hook in {install.path} names Uncompact, but `install` did not write it, so it was not run"
        if install.scope == "project" and install.hooks and resolve(os.curdir) != install.root:
            yield f"the project install runs only in a client that is started in {install.root}"
        if install.scope == PLUGIN and install.hooks and CONFINED_RECALL not in read_settings_texts(context.repo):
            rule = f"Bash({spell_recall(install.root / '.claude-plugin/launch.py')} *)"
            yield f'so that the model need not ask to recall, add to "permissions.allow" in your settings: {rule}'


def verify_install_command(context: Context) -> int:
    client, codex = context.flags.get("client", CLAUDE), Install(CODEX, context.repo.root)
    installs = [codex] if client == CODEX else find_installs(context.repo)
    checks = run_checks(context, installs, client)
    if not any(install.hooks or install.problem for install in installs):
        if codex.hooks:
            checks.append((False, f"only Codex has the hooks; run `{spell_command('verify-install --client codex')}`"))
        else:
            checks.append((False, f"no hooks are installed; run `{spell_command(for_client('install', client))}`"))
    checks += [(False, problem) for problem in list_stored_problems(context)]
    works, notes = all(passed for passed, _ in checks), list(list_notes(context, installs))
    marks = {True: paint("ok  ", "green"), False: paint("FAIL", "red")}
    lines = [f"{marks[passed]}  {make_printable(text)}" for passed, text in checks]
    data = {"ok": works, "checks": [{"ok": passed, "message": text} for passed, text in checks], "notes": notes}
    context.show(data, *lines, *(f"note  {make_printable(note)}" for note in notes))
    return int(not works)


# ---- Settings, status and the log ------------------------------------------------------------------------------------


def word_setting(value: object) -> str:
    if isinstance(value, (list, tuple)):
        return ",".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def read_typed_setting(key: str, words: Sequence[str]) -> Any:
    """A value as it is typed after `config KEY`. A list may be several words or JSON; None stands for the default."""
    if list(words) == [""]:
        return None
    text = ("," if key in ("sections", "exclude") else " ").join(words)
    typed = {"redact": as_list(parse_json(text)) or list(words), "exclude": as_list(parse_json(text)) or text}
    try:
        value = SETTINGS[key](typed.get(key, text))
        for pattern in value if key == "redact" else ():
            compile_pattern(pattern)
    except ValueError as error:
        raise Problem(f"{key} must be {error}") from None
    except Problem as problem:
        raise Problem(f"a pattern {problem}") from None
    return value


def change_setting(context: Context, key: str, value: Any) -> None:
    if key in ("redact", "exclude") and (lost := set(map(str, getattr(context.config, key))).difference(value or ())):
        warn(f"this replaces the whole list, which drops {format_count(len(lost), 'earlier pattern')}")
    context.config.save({key: value})
    context.config = Config().load()
    context.problems = list(context.config.problems)
    if key == "allow_recall":
        context.problems.append("run `install` again to change the permission rule")


def config_command(context: Context) -> int:
    """A key is never shown, and patterns to redact only when they are asked for, since one may spell out a secret."""
    key, values = name_setting("".join(context.words[:1])), context.words[1:]
    if key and key not in SETTINGS:
        advice = f"did you mean {near}?" if (near := guess_word(key, SETTINGS)) else "`config` lists them"
        raise Problem(f"there is no setting {key[:40]}; {advice}")
    if values:
        change_setting(context, key, read_typed_setting(key, values))
    shown = {name: getattr(context.config, name) for name in ([key] if key else SETTINGS)}
    if shown.get("api_key"):
        shown["api_key"] = REDACTED
    if shown.get("redact") and not key:
        shown["redact"] = format_count(len(shown["redact"]), "pattern")
    if key and not values:
        return context.show(shown, word_setting(shown[key]))
    table = render_table((name, word_setting(value)) for name, value in shown.items())
    return context.show(shown, *table, f"In {context.config.path}")


def gather_status(context: Context) -> Fields:
    installs, codex, config = find_installs(context.repo), Install(CODEX, context.repo.root), context.config
    entries, graph, every = context.store.read_log(), Graph(context), [*installs, codex]
    checks = run_checks(context, installs, CLAUDE) + run_checks(context, [codex], CODEX)
    uploads, why = judge_uploads(context)
    if codex.hooks and not uploads and judge_uploads(context, trust_environment=False)[0]:
        uploads, why = True, f"UNCOMPACT_MODE may not reach Codex's hooks; `{spell_command('config mode local')}` does"
    events = {each.scope: each.list_events() for each in every}
    additions = {each.scope: [*list_additions(context, each)] for each in every if each.hooks and each.scope != PLUGIN}
    has_rule = any(has_recall_rule(install.settings) for install in installs)
    return {
        "version": __version__,
        "project": context.repo.root,
        "mode": find_mode(context)[0],
        "hooks": {scope: names for scope, names in events.items() if names},
        "guard": any("PreToolUse" in names for names in events.values()),
        "guard_scopes": [scope for scope, names in events.items() if "PreToolUse" in names],
        "recall_allowed": has_rule or bool(find_allowed_recall(context.repo)),
        "install_would_add": {scope: names for scope, names in additions.items() if names},
        "settings": {
            **{name: context.get_setting(name) for name in ("max_tokens", "sections", "strict", "carry_over")},
            "redact": len(config.redact),
            "snapshot_dir": Snapshots(context, Pins(Context({}, [], []))).find_folder(config.snapshot_dir),
        },
        "last_injection": next((entry for entry in reversed(entries) if entry["event"] == "injection"), None),
        "last_error": next((entry for entry in reversed(entries) if entry["event"] == "error"), None),
        "cache_age": round(graph.age) if graph.fields else None,
        "key_source": find_api_key(context)[1] or None,
        "hooks_upload": uploads,
        "upload_reason": why,
        "problems": [text for passed, text in checks if not passed] + list(list_stored_problems(context)),
    }


def word_status(context: Context, data: Fields) -> list[str]:
    settings, brief, error = data["settings"], data["last_injection"], data["last_error"]
    client = CODEX if set(data["hooks"]) == {CODEX} else CLAUDE
    hooks = "; ".join(f"{scope} ({', '.join(events)})" for scope, events in data["hooks"].items())
    switches = ", ".join(f"{name} {'on' if settings[name] else 'off'}" for name in ("strict", "carry_over"))
    rows = {
        "Project": data["project"],
        "Hooks": hooks or f"none; run `{spell_command('install')}`",
        "Guard": f"off; `{for_client('install --guard', client)}` turns it on",
        "Recall": "the model may run it" if data["recall_allowed"] else "the model must ask each time",
        "Brief": f"at most {settings['max_tokens']:,} tokens of {', '.join(settings['sections'])}",
        "Settings": f"{switches}, {format_count(settings['redact'], 'pattern')} to redact ({context.config.path})",
        "Snapshots": settings["snapshot_dir"],
        "Last brief": "none yet; one follows each compaction",
        "Last error": "none",
    }
    if client == CODEX:
        del rows["Recall"]
    if data["guard"]:
        rows["Guard"] = f"on ({', '.join(data['guard_scopes'])})"
    if brief:
        age = format_age(time.time() - brief["at"])
        rows["Last brief"] = f"{age} ago, {brief['tokens']:,} tokens in {brief['ms']} ms"
    if error:
        rows["Last error"] = f"{format_age(time.time() - error['at'])} ago: {error['detail']} (in {error['project']})"
    if data["key_source"]:
        rows["API key"] = f"from {data['key_source']}; the mode is {data['mode']}"
        rows["Graph cache"] = "empty" if data["cache_age"] is None else f"{format_age(data['cache_age'])} old"
        may = "may" if data["hooks_upload"] else "do not"
        rows["Uploads"] = f"hooks {may} upload this project: {data['upload_reason']}"
    return render_table([*rows.items(), *(("Problem", problem) for problem in data["problems"])])


def status_command(context: Context) -> int:
    data = gather_status(context)
    return context.show(data, *word_status(context, data))


def read_log(context: Context) -> list[Fields]:
    entries = context.store.read_log(context.flags.get("since", 0))
    if context.store.trouble:
        raise Problem(context.store.trouble)
    return entries


def logs_command(context: Context) -> int:
    entries = read_log(context)[-context.flags.get("tail", 20) :]
    rows = [("Time", "Event", "Tokens", "ms", "Project", "Detail")]
    for entry in entries:
        when, project = format_time(entry["at"], "%Y-%m-%d %H:%M:%S"), Path(entry["project"]).name
        rows.append((when, entry["event"], entry["tokens"] or "", entry["ms"] or "", project, entry["detail"]))
    nothing = f"Nothing is logged yet. Each compaction adds a line; `{spell_command('verify-install')}` checks hooks."
    return context.show(entries, *render_table(rows) if entries else [nothing])


def stats_command(context: Context) -> int:
    from statistics import median

    entries = read_log(context)
    events = Counter(entry["event"] for entry in entries)
    injections = [entry for entry in entries if entry["event"] == "injection"]
    sent_again = sum(entry["event"] == "guard" and entry["detail"].startswith(SENT_AGAIN) for entry in entries)
    times, served = [entry["ms"] for entry in injections], Counter(entry["detail"] for entry in injections)
    from_graphs = served["fresh graph"] + served["stale graph"]
    maps = from_graphs + served["offline map"]
    data: Fields = {
        "injections": len(injections),
        "tokens": sum(entry["tokens"] for entry in injections),
        "cache_hit_rate": served["fresh graph"] / maps if maps and (from_graphs or events["api"]) else None,
        "api_calls": events["api"],
        "errors": events["error"],
        "guard_questions": events["guard"] - sent_again,
        "guard_errors": sum(entry["event"] == "error" and entry["detail"].startswith(GUARD_ERROR) for entry in entries),
        "median_ms": median(times) if times else None,
        "worst_ms": max(times, default=None),
    }
    rate = data["cache_hit_rate"]
    rows = {
        "Injections": f"{data['injections']:,}",
        "Tokens": f"{data['tokens']:,}",
        "Cache hit rate": "no graph is in use" if rate is None else f"{rate:.0%} of maps came from a fresh graph",
        "API calls": data["api_calls"],
        "Guard": f"{format_count(data['guard_questions'], 'held call')}, {format_count(data['guard_errors'], 'error')}",
        "Errors": data["errors"],
        "Time": f"median {data['median_ms']:.0f} ms, worst {data['worst_ms']} ms" if times else "none measured",
    }
    nothing = "Nothing is logged for this period. Each compaction adds to these figures."
    return context.show(data, *render_table(rows.items()) if entries else [nothing])


# ==== Entry points ====================================================================================================
# The command line, and on standard input a hook's payload.
#
# Nothing exits 2, which from a hook would block a compaction or a call, and `run` always exits 0. `carry_out` is the
# one place where errors are caught and told.


# ---- Slash commands --------------------------------------------------------------------------------------------------
# The hook is told the exact arguments, so no shell sees them. Each answer is a note for the model and words for the
# user. With no note the prompt ends there, and the model never sees it.

Answer = tuple[str, str]


def answer_pin(context: Context, payload: Payload, typed: str) -> Answer:
    pinned, (_, lines) = add_pins(context, [typed], lambda: payload.transcript)
    quoted = " ".join(f'"{make_inert(text)}"' for text in pinned)
    if not pinned:
        return "", "\n".join(lines)
    return f"The user pinned this for every session in the project: {quoted} Confirm it briefly.", f"Pinned: {quoted}"


def answer_unpin(context: Context, payload: Payload, typed: str) -> Answer:
    names = re.sub(r"--turn[ =]t?", "t", typed).replace("--undo", "").replace(",", " ").split()
    if not names:
        return answer_rules(context, payload, "")
    texts, (_, lines) = drop_rules(context, names, "--undo" in typed, lambda: payload.transcript)
    done = "brought these words back" if "--undo" in typed else "withdrew exactly these words, and nothing else"
    quoted = " ".join(f'"{make_inert(text)}"' for text in texts)
    return f"The user {done}: {clip(quoted, 2_000)} Confirm it briefly.", "\n".join(lines)


def answer_rules(context: Context, payload: Payload, typed: str) -> Answer:
    return "", "\n".join(list_rules(context, payload.transcript)[1])


def answer_brief(context: Context, payload: Payload, typed: str) -> Answer:
    pins = Pins(context)
    session = read_in_hook(context, pins, payload.transcript)[0] if os.path.isfile(payload.transcript) else Session()
    project = find_map_in_hook(context, find_focus(context.repo, session, pins.texts))
    draft = draft_session(context, session, pins).add_project(project)
    return "", fit_draft(context, draft, recall=choose_recall(context.repo)).text or "There is nothing to show yet."


def answer_recall(context: Context, payload: Payload, typed: str) -> Answer:
    context.flags, words, mistakes = parse_flags(typed.split())
    mistakes += [f"there is no --{key} here" for key in context.flags.keys() - {"all", "turn", "page", "session"}]
    if mistakes:
        raise Problem(mistakes[0])
    _, lines = recall(context, " ".join(words), lambda: find_named_transcript(context) or payload.transcript)
    return "", "\n".join(lines)


def answer_sessions(context: Context, payload: Payload, typed: str) -> Answer:
    data, lines = list_sessions(context, typed, most=15)
    advice = "To carry one on: /uncompact:resume ID. To find an older one: /uncompact:sessions WORDS"
    return "", "\n".join([*lines, advice] if data else lines)


def answer_resume(context: Context, payload: Payload, typed: str) -> Answer:
    transcript = find_transcript_to_resume(context, typed, payload.session)
    _, draft = draft_earlier_session(context, Pins(context), transcript, "which the user asked to have back")
    brief = fit_draft(context, draft, recall=choose_recall_for(context.repo, transcript))
    return f"{brief.text}\nTell the user briefly where that work stood, and wait.", ""


def answer_learn(context: Context, payload: Payload, typed: str) -> Answer:
    sayings, _ = list_sayings(context, context.started + HOOK_SECONDS)
    if not sayings:
        return "", "You have said nothing yet in this project's sessions."
    pinned = clip(" ".join(f'"{make_quotable(pin)}"' for pin in Pins(context).texts), 400) or "nothing"
    opening = f"{HOW_TO_LEARN}\nAlready pinned: {pinned}"
    rest = f"These are the likeliest to last. If you need the rest, run `{spell_command('learn')}`."
    taken = take_sayings(sayings, MAX_UNITS - count_utf16_units(f"{BRIEF_MARK} {opening}\n{rest}"))
    return join_given(opening, *(saying.line for saying in taken), len(taken) < len(sayings) and rest, joint="\n"), ""


def answer_status(context: Context, payload: Payload, typed: str) -> Answer:
    return "", "\n".join(word_status(context, gather_status(context)))


def on_prompt(context: Context, payload: Payload) -> None:
    typed = re.fullmatch(r"(?s)\s*/uncompact:(\w+)(?:\s(.*))?", payload.text("prompt"))
    command = COMMANDS.get(typed[1]) if typed else None
    if not typed or not command or not command.answer:
        return
    try:
        to_model, to_user = command.answer(context, payload, (typed[2] or "").strip())
    except Problem as problem:
        to_model, to_user = "", f"That did not work: {make_quotable(str(problem))}."
    to_user += word_problems(context)
    if to_model:
        payload.answer(f"{BRIEF_MARK} {to_model.removeprefix(BRIEF_MARK).lstrip()}", to_user.strip())
    else:
        payload.block(to_user)


def write_slash_command(command: Command) -> str:
    """A slash command's file.

    The client restores this text after every later compaction, so it must hold no instruction that could be acted on
    then. It also appends the command's arguments, such as a pin that may have been removed since, unless the text has a
    placeholder: hence `$second`, which stands for one word at most.
    """
    lines = [
        "---",
        GENERATED_MARK,
        f"description: {json.dumps(command.summary)}",
        command.operand and f'argument-hint: "[{command.operand}]"\narguments: first second',
        "disable-model-invocation: true",
        "---",
        "This text only records that the user ran a command of Uncompact, and asks for nothing.",
        "Uncompact's hook answers the command in a note of its own. With no note the command had no effect,",
        "unless this text was restored after a compaction, when the command is long over.",
        command.operand and "<!-- $second -->",
    ]
    return join_given(*lines, joint="\n") + "\n"


def write_slash_commands() -> dict[str, str]:
    return {name: write_slash_command(command) for name, command in COMMANDS.items() if command.answer}


# ---- Hooks -----------------------------------------------------------------------------------------------------------


def on_session_start(context: Context, payload: Payload) -> None:
    source = payload.text("source")
    if source == "compact":
        (after_subagent_compaction if payload.agent else after_compaction)(context, payload)
    elif source in ("startup", "clear"):
        start_session(context, payload)
    if source == "startup" and not is_installed_entry(context):
        start_graph_refresh(context)


def on_stop(context: Context, payload: Payload) -> None:
    if context.store.claim("told", payload.session, 30 * DAY):
        payload.answer(to_user=f"A Stop hook cannot reach the model. Run `{spell_command('install')}` instead.")


HOOKS: dict[str, Callable[[Context, Payload], None]] = {
    "SessionStart": on_session_start,
    "PreCompact": before_compaction,
    "SubagentStop": keep_summary,
    "SessionEnd": on_session_end,
    "SubagentStart": on_subagent_start,
    "UserPromptSubmit": on_prompt,
    "PreToolUse": on_tool_call,
    "Stop": on_stop,
}


def is_installed_entry(context: Context) -> bool:
    return "hook" in context.flags or "scope" in context.flags


def limit_hook_flags(context: Context, payload: Payload) -> None:
    """A hook's line may have come with a clone. So it can allow no upload, and beside an install its flags give way."""
    unsafe = ["api_key", "force_refresh"]
    if context.flags.get("mode") != "local":
        unsafe.append("mode")
    has_own = payload.client == CLAUDE and context.flags.keys() & BRIEF_FLAGS
    if has_own and re.search(rf'{HOOK_ARGUMENTS} \|\||"uncompact@[^"]*": ?true', read_settings_texts(context.repo)):
        unsafe += BRIEF_FLAGS
    context.flags = {key: value for key, value in context.flags.items() if key not in unsafe}


def signs_in_first(context: Context, payload: Payload) -> bool:
    """The client starts every entry that matches an event, and the first to sign in answers it.

    An entry with flags of its own never silences one with none. One that has signed in already knows that the same
    event is happening again. In doubt it answers, since a second brief does less harm than none.
    """
    store, has_own = context.store, bool(context.flags.keys() & BRIEF_FLAGS)
    event = fingerprint(json.dumps([payload.fields, os.environ.get("CLAUDE_PID")], sort_keys=True))
    entry = [fingerprint(f"{sys.executable} {find_own_file()} {context.argv}"), has_own]
    with store.alone():
        store.prune()
        earlier = as_list(store.get("signed in", event))
        earlier = [] if entry in earlier else earlier
        store.put("signed in", event, [*earlier, entry], 20)
        if payload.event == "SessionStart":  # for `verify-install`
            store.put("ran", payload.session, True, RAN_KEPT)
            store.put("ran", payload.client, time.time(), RAN_KEPT)
    return bool(store.trouble) or not any(has_own or not theirs for _, theirs in earlier)


def answer_hook(context: Context, payload: Payload) -> None:
    context.repo = Repo.find(payload.text("cwd"))
    limit_hook_flags(context, payload)
    if payload.is_trial:
        context.store, context.config, context.flags["mode"] = Store(usable=False), Config(), "local"
        USER_PATTERNS.clear()
        context.started = NEVER  # a trial shows whether the hook runs, not how fast the machine is
    try:
        is_unwatched = payload.event == "PreToolUse" and not list_call_attempts(context, payload)
        if not payload.event and context.problems:
            payload.answer(to_user=f"Uncompact:{word_problems(context)}")
        elif payload.event in HOOKS and not is_unwatched:
            if signs_in_first(context, payload):
                HOOKS[payload.event](context, payload)
            else:
                context.problems.clear()  # the entry that answers tells them
    except Exception as error:
        if payload.event == "PreToolUse":
            raise Problem(GUARD_ERROR + describe_error(error)) from error
        if payload.event == "SessionStart":
            payload.answer(to_user=f"Uncompact restored nothing: {describe_error(error)}")
        raise
    if payload.is_trial:
        warn(TRIAL_ANSWERED)


def run_command(context: Context) -> int:
    """Answer a hook. In a terminal or CI there is no payload, and it prints the project's brief."""
    is_in_hook = is_true(os.environ.get("CLAUDECODE")) and "CLAUDE_PROJECT_DIR" in os.environ
    patience = 5 if is_installed_entry(context) or is_in_hook else 1
    data = read_input(patience, lambda data: data.rstrip().endswith(b"}") and parse_json(data) is not None)
    if data.strip() not in (b"", b"{}") or is_installed_entry(context):
        fields: Fields = {}
        try:
            fields = parse_object(encode(data.decode("utf-8", "replace")), "the hook's payload")
        except Problem as problem:
            context.problems.append(str(problem))
        answer_hook(context, Payload(fields, context.flags.get("client", "")))
        return 0
    options = {"fetch": not is_in_hook, "markdown": "json" not in context.flags}
    try:
        return preview(context, find_named_transcript(context), **options)
    except Problem as problem:  # a job's summary still gets the project
        context.problems.append(str(problem))
        return preview(context, None, **options)


def background_command(context: Context) -> int:
    """A detached process: the worker of a compaction, or a graph's refresh."""
    if context.words:
        work_between_hooks(context, Path(context.flags["transcript"]), context.words[0])
    elif judge_uploads(context)[0]:
        refresh_in_background(context)
    return 0


# ---- The command line ------------------------------------------------------------------------------------------------


def read_seconds(value: object) -> float:
    with suppress(ValueError):
        if 0 < (seconds := float(str(value).removesuffix("s"))) <= DAY:
            return seconds
    raise ValueError(f"a number of seconds above 0, at most {DAY}")


def read_since(value: object) -> float:
    word = str(value).strip().lower()
    with suppress(ValueError, KeyError, IndexError, OverflowError):
        if "-" in word:
            return time.mktime(time.strptime(word, "%Y-%m-%d"))
        return time.time() - int(word[:-1]) * {"m": MINUTE, "h": HOUR, "d": DAY, "w": 7 * DAY}[word[-1]]
    raise ValueError("a date like 2026-01-31 or a span like 7d")


# Each flag's summary, and if it takes a value, what help calls that and how it is read.
FLAGS: dict[str, tuple[str, str, Callable[[object], Any]]] = {
    "max-tokens": ("Token budget (2,000 for a brief, 1,500 for recall)", "N", read_number),
    "sections": ("Which of " + ",".join(SECTIONS) + " to give", "LIST", read_sections),
    "mode": ("auto, api (Supermodel for every project) or local (no network)", "MODE", SETTINGS["mode"]),
    "api-key": ("Supermodel key; beats SUPERMODEL_API_KEY and the saved one", "KEY", read_string),
    "scope": ("user (the default), project (shared, vendored) or local", "SCOPE",
        lambda value: read_choice(value, "user", "project", "local", PLUGIN)),
    "client": ("claude (the default) or codex", "CLIENT", lambda value: read_choice(value, *CLIENT_NAMES)),
    "timeout": ("How long to wait for a graph (900)", "SECONDS", read_seconds),
    "transcript": ("Read this transcript", "FILE", str),
    "session": ("Read the session whose id starts with this", "ID", read_string),
    "turn": ("A turn's number, as in t12", "N", lambda value: read_number(str(value).lower().removeprefix("t"))),
    "page": ("Which page of a long answer", "N", read_number),
    "tail": ("How many of the newest entries (20)", "N", read_number),
    "since": ("A date (2026-01-31) or a span (90m, 24h, 7d, 2w)", "WHEN", read_since),
    **{name: (summary, "", bool) for name, summary in {
        "force-refresh": "Fetch a new graph even if the cached one is fresh",
        "fallback": "Give a minimal project section when no map can be had",
        "confined": "Run nothing but recall, and that only on this project's sessions",
        "debug": "Print tracebacks, and where the map came from",
        "version": "Print the version",
        "help": "Print help; after a command, that command's",
        "guard": "Before a call that is hard to undo, show the model your words about it",
        "no-guard": "Take the guard out",
        "allow-recall": "Let the model run recall without asking (the default)",
        "no-allow-recall": "Leave that permission rule out",
        "yes": "Do not ask",
        "dry-run": "Only show the changes",
        "total": "Also delete the config, the log, and every project's pins and snapshots",
        "json": "Print JSON",
        "list-upload": "List the files that an upload would hold",
        "left-out": "List what did not fit in the brief",
        "undo": "Bring back a rule that was dropped",
        "all": "Every session: of this project for recall, of every project for audit",
        "project": "Only this project, or the one at PATH",
        "no-browser": "Do not open the key page",
        "hook": "",  # the mark of an entry that `install` wrote
    }.items()},
}  # fmt: skip


class Command:
    def __init__(
        self,
        action: Callable[[Context], int],
        summary: str,
        flags: str = "",
        operand: str = "",
        example: str = "",
        answer: Callable[[Context, Payload, str], Answer] | None = None,
    ) -> None:
        self.action = action
        self.summary = summary
        self.flags = flags.split()  # beside which it takes `GLOBAL_FLAGS`
        self.operand = operand  # N and PATH are one word; any other, any number
        self.example = example
        self.answer = answer  # as a slash command


SHAPING = "max-tokens sections mode fallback"
GLOBAL_FLAGS = f"{SHAPING} api-key force-refresh confined debug version help".split()
GROUPS = {
    "Every day": {
        "rules": Command(rules_command, "List the pins and this session's rules, with their ids",
            "transcript session json", answer=answer_rules),
        "pin": Command(pin_command, "Keep a rule in every brief for this project, or list the pins",
            "transcript session json", "TEXT or ID", '"Never push to main."', answer_pin),
        "unpin": Command(unpin_command, "Remove pins, or drop rules that you said",
            "turn undo transcript session json", "ID...", "1 t12.2", answer_unpin),
        "brief": Command(dry_run_command, "Print the brief that a compaction would get now, with no summary",
            f"transcript session json left-out list-upload {SHAPING}", example="--sections goal", answer=answer_brief),
        "recall": Command(recall_command, "Search all that was said and run in a session",
            "transcript session all turn page max-tokens json", "WORDS", "retry timeout", answer_recall),
        "sessions": Command(sessions_command, "List this project's sessions, or find some by what was said",
            "json", "WORDS", "redis queue", answer_sessions),
        "resume": Command(resume_command, "Bring back an earlier session's brief",
            "max-tokens sections json", "ID or WORDS", "3f9c", answer_resume),
        "learn": Command(learn_command, "Go through what you said in this project's sessions, to choose pins",
            "json", answer=answer_learn),
        "audit": Command(audit_command, "Show what past summaries lacked and the brief would have given back",
            "transcript session all json", example="--all"),
        "snapshots": Command(snapshots_command, "List the snapshots saved at compactions", "json"),
        "snapshots show": Command(show_snapshot_command, "Print snapshot N (1, the newest, by default)",
            "json", "N", "2"),
    },
    "Set-up": {
        "install": Command(install_command, "Set the hooks in the client's settings",
            f"client scope guard no-guard allow-recall no-allow-recall yes dry-run {SHAPING}",
            example="--scope project"),
        "verify-install": Command(verify_install_command, "Check that the hooks run, and say what to fix",
            "client json"),
        "uninstall": Command(uninstall_command, "Remove the hooks", "client scope total yes dry-run",
            example="--total"),
        "config": Command(config_command, 'Show or change a setting; the value "" resets it',
            "json", "KEY [VALUE]", "max_tokens 3000"),
        "status": Command(status_command, "Show the hooks, the settings in force and what last happened",
            "json", answer=answer_status),
        "run": Command(run_command, "Answer a hook; in a terminal or CI, print the project's brief",
            f"transcript session json {SHAPING} api-key force-refresh timeout", example="--mode local"),
        "logs": Command(logs_command, "List briefs, held calls and failures", "tail json", example="--tail 50"),
        "stats": Command(stats_command, "Sum up briefs, tokens, cache hits and time", "since json",
            example="--since 7d"),
    },
    "Supermodel (an optional service that makes a richer map from uploaded source)": {
        "auth login": Command(login_command, "Save an API key", "api-key no-browser yes timeout"),
        "auth status": Command(auth_status_command, "Say where the key comes from and whether it is valid", "json"),
        "auth logout": Command(logout_command, "Remove the saved key", "yes"),
        "cache clear": Command(cache_clear_command, "Remove cached graphs, or with --project one project's",
            "project json yes", "PATH", "--project"),
    },
}  # fmt: skip
COMMANDS = {name: command for group in GROUPS.values() for name, command in group.items()}
HIDDEN_COMMANDS = {"dry-run": COMMANDS["brief"], "background": Command(background_command, "", "transcript", "TOKEN")}
HOOK_FLAGS = ("hook", "scope", "client", "no-allow-recall")  # which installs have written after `run`
OPPOSED_FLAGS = (
    ("guard", "no-guard"),
    ("allow-recall", "no-allow-recall"),
    ("transcript", "session"),
    ("all", "transcript"),
    ("all", "session"),
)


def make_parser(flags: Iterable[str], **options: Any) -> Any:
    """A parser for some of `FLAGS`. It checks no value, and never exits: status 2 from a hook blocks the client."""
    import argparse

    class Parser(argparse.ArgumentParser):
        def error(self, message: str) -> Any:
            raise Problem(message)

    def lay_out(prog: str) -> Any:
        return argparse.RawDescriptionHelpFormatter(prog, max_help_position=26, width=120)

    options.update(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS, formatter_class=lay_out)
    parser = Parser(**options)
    for name in flags:
        summary, operand, _ = FLAGS[name]
        spellings = [f"-{name[0]}", f"--{name}"] if name in ("help", "yes") else [f"--{name}"]
        taking: Fields = {"metavar": operand} if operand else {"action": "store_true"}
        parser.add_argument(*spellings, help=summary, **taking)
    return parser


def parse_flags(argv: Sequence[str]) -> tuple[Fields, list[str], list[str]]:
    """A command line's flags by key, its other words, and its mistakes, which do not stop a hook."""
    if " ".join(argv) == HOOK_ARGUMENTS:  # the usual start, which need not pay for a parser
        return {"hook": True}, ["run"], []
    end = argv.index("--") if "--" in argv else len(argv)
    paths = [word.partition("=")[2] for word in argv[:end] if word.startswith("--project=")]  # the command's operand
    typed = ["--project" if word.startswith("--project=") else word for word in argv[:end]]
    try:
        given, others = make_parser(FLAGS).parse_known_args(typed)
    except Problem as problem:
        return {}, ["run"] if "run" in (argv[0], argv[-1]) else [], [str(problem)]
    flags, words, mistakes = {}, [], []
    for word in others:
        if word.startswith("--") and " " not in (name := word[2:].partition("=")[0]):
            near = guess_word(name, FLAGS)
            mistakes.append(f"there is no flag --{name[:40]}" + (f"; did you mean --{near}?" if near else ""))
        else:
            words.append(word)
    for key, value in vars(given).items():
        try:
            flags[key] = FLAGS[key.replace("_", "-")][2](value)
        except ValueError as error:
            mistakes.append(f"--{key.replace('_', '-')} must be {error}")
    if mistakes and argv[0].startswith("--") and argv[-1] == "run" and words[:1] not in [[name] for name in COMMANDS]:
        words = ["run"]  # a bad flag has taken it as its value, or has left a value before it
    return flags, [*words, *paths, *argv[end + 1 :]], mistakes


def list_misuses(name: str, command: Command, flags: Fields, words: Sequence[str]) -> Iterator[str]:
    """What is wrong with flags and words that are sound in themselves, for this command."""
    given = [key.replace("_", "-") for key in flags]
    taken = [*command.flags, *GLOBAL_FLAGS, *(HOOK_FLAGS if name == "run" else ())]
    yield from (f"{name} takes no --{flag}" for flag in given if flag not in taken)
    yield from (f"use --{one} or --{other}, not both" for one, other in OPPOSED_FLAGS if {one, other} <= {*given})
    if words[1:] if command.operand in ("N", "PATH") else words and not command.operand:
        yield f"too many words after {name}; see `{spell_command(f'{name} --help')}`"


def loses_a_word(words: Sequence[str], argv: Sequence[str]) -> bool:
    """Whether a flag stands in or after a text of several unquoted words, where it may be one of them."""
    typed = [word for word in argv if word != "--" or "--" in words]
    is_text = len(words) > 1 and not all(re.fullmatch(RULE_ID, word) for word in words)
    return is_text and typed[-len(words) :] != list(words)


def write_help(topic: str) -> str:
    """A command's help, or for any other topic the list of commands."""
    if command := {**COMMANDS, **HIDDEN_COMMANDS}.get(topic):
        usage = join_given("uncompact", topic, command.operand and f"[{command.operand}]", "[flags]")
        example = f"example: {spell_command(f'{topic} {command.example}')}"
        parser = make_parser(command.flags, usage=usage, description=f"{command.summary}.", epilog=example)
        return str(parser.format_help()).rstrip()
    lines = ["Gives a coding agent back what a compaction's summary lost, in your own words."]
    for title, group in GROUPS.items():
        lines.append(f"\n{title}:")
        lines += [f"  {f'{name} {each.operand}':20}  {each.summary}" for name, each in group.items()]
    epilog = f"`dry-run` is another name for `brief`. To begin: `{spell_command('install')}`, then `audit --all`."
    parser = make_parser(GLOBAL_FLAGS, usage="uncompact COMMAND [flags]", description="\n".join(lines), epilog=epilog)
    return str(parser.format_help()).rstrip()


def explain_unknown_command(name: str) -> str:
    family = guess_word(name, ("auth", "cache"))
    members = "` or `".join(known for known in COMMANDS if known.startswith(f"{family} "))
    if guess := members or guess_word(name, [*COMMANDS, "dry-run"]):
        return f"there is no such command; did you mean `{guess}`?"
    return f"there is no such command; see `{spell_command('--help')}`"


def carry_out(name: str, command: Command, context: Context) -> int:
    """Run a command, tell each problem once, and log those that nobody may be watching."""
    is_unwatched = name in ("run", "background")
    if name not in ("status", "verify-install"):  # which report them
        context.problems += context.config.problems
    try:
        if is_unwatched or name in ("install", "uninstall", "auth login"):  # the last three may wait for an answer
            return command.action(context)
        with showing_progress(lambda: context.progress):
            return command.action(context)
    except (Exception, KeyboardInterrupt) as error:
        if "debug" in context.flags:
            import traceback

            traceback.print_exc()
        context.problems.append(describe_error(error))
        return 1
    finally:
        for problem in dict.fromkeys(map(make_quotable, context.problems)):
            warn(problem)
            if is_unwatched:
                context.log("error", detail=problem)
        context.store.close()


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status: 0 or 1, never 2, and for `run` always 0."""
    argv = sys.argv[1:] if argv is None else argv
    flags, words, mistakes = parse_flags(argv)
    size = 2 if " ".join(words[:2]) in COMMANDS else 1
    name, words = " ".join(words[:size]), words[size:]
    command = COMMANDS.get(name) or HIDDEN_COMMANDS.get(name)
    if name == "pin" and loses_a_word(words, argv):
        refusal = "a word of the pin reads as a flag; put the text in quotes"
    elif "version" in flags or "help" in flags or name == "help" or not (name or mistakes):
        topic = " ".join(words) if name == "help" else name
        say(f"uncompact {__version__}" if "version" in flags else write_help(topic))
        return 0
    elif "confined" in flags and name != "recall":
        refusal = "with --confined, only recall runs"
    elif not command:
        refusal = explain_unknown_command(name) if name else mistakes[0]
    else:
        mistakes += list_misuses(name, command, flags, words)
        refusal = mistakes[0] if mistakes and name != "run" else ""  # a hook goes on with whatever is right in its line
    if refusal or not command:
        warn(make_quotable(refusal))
        return int(name != "run")
    if name == "run" and is_true(os.environ.get("UNCOMPACT_DISABLE")):
        return 0
    if mistakes or "confined" in flags:  # a bad flag may have been meant as --mode local
        flags["mode"] = "local"
    context = Context(flags, words, mistakes)
    context.argv, context.slash_commands = argv, write_slash_commands()
    status = carry_out(name, command, context)
    return 0 if name == "run" else status


if __name__ == "__main__":
    sys.exit(main())
