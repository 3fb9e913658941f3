"""Uncompact gives Claude Code the user's goal, rules and place in the work back after a compaction.

The main job: a transcript's rows become events, events fold into a session, the session offers items, and the
items that fit the budget are the brief. Each section below has one job and uses only the sections above it.

             Named tuples      a light stand-in for those of `typing`
    pure     Records           constants, shared records, the one user-facing error
             Text              token estimate, clipping, quoting
             Secrets           redaction
             Pastes            which lines of a message the user wrote themselves
             Cues              the short list of phrases that a score cannot replace
             Weights           the fitted table that scores a sentence
             Sentences         a message to scored sentences
             Shell             a shell line to its commands
             Checks            which commands are tests, builds or linters, and how they ended
             Events            a record for each thing that a transcript can tell
             Lines             a transcript's bytes to rows
             Typed text        which text in the user's role the user typed
             Tool results      what a call and its result prove
             Transcript        rows to events
             Replies           what the assistant found, asks or means to do
             Messages          what the user said, and what each sentence is worth
             Session           events folded into the state of the work
             Actions           which calls are hard to undo
             Guard             what the user's words say of such a call
             Manifests         what a project's top files say of it
             Map               a project's size, domains and key files
             Ranking           the files likeliest to be needed next
             Record            which sentences come first, and which stand together
             Items             the facts offered to the brief
             Wording           items to Markdown
             Brief             what gets the budget
             Recall            a search of all that was said and run
             Audit             what each compaction's summary kept
             Flags             what a flag or a config key may hold; a command line to flags and words
             JSON text         a member added to or removed from JSON, with every other byte kept
             Hook entries      the table of our hooks, their commands for each shell, the slash commands
             Hook settings     our hooks and our allow rule, found in or written to a settings file's text
    I/O      System            folders, atomic writes, locks
             Config            the config file and the pins
             Processes         starting programs, this one included; standard input
             Checkouts         repositories and worktrees, read without git
             Git               owns the git process
             Files             a project's own files
             Project           the offline map
             Store             owns sqlite3
             Links             the client's folder: sessions, their ancestors and subagents
             Snapshots         the Markdown file saved at each compaction
             Upload            which files may be sent
             Supermodel        owns the API and urllib
             Installation      the zipapp, where our hooks are set, the recall command
             Rival entries     which of several installs answers an event, and with which flags
             Set-up changes    what install and uninstall would do to each file
             Verification      whether the installed hooks will run and answer
    wiring   Context           what one invocation knows
             Scan              transcript files to a session, from the saved offset on
             Map sources       graph or offline map, and when to fetch
             Pins              a project's pins
             Briefing          the one path to a brief, for hook, terminal and preview
             Past sessions     the session that a command means; digests for lists
             Compaction        its two hooks, and the worker between them
             Guard hook        the guard's answer to a call
             Slash commands    pin, brief and resume, inside the client
             Hooks             what `run` does for each event
             Terminal          tables, colours and questions
             Set-up commands   install, uninstall
             Status commands   verify-install, status
             Log commands      logs, stats, cache clear
             Account commands  auth
             Brief commands    run, dry-run, sessions, resume, snapshots
             Recall command    recall
             Pin commands      pin, unpin
             Audit command     audit
             Command line      the command table, the parser, `main` and the error boundary

A hook runs in tens of milliseconds, so costly modules are imported, and patterns compiled, where they are used.
"""

from __future__ import annotations

import json
import os
import re
import stat
import sys
import time
import zlib
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, cached_property, lru_cache, partial
from itertools import chain, groupby, islice, takewhile
from math import log
from operator import itemgetter

__all__ = ["__version__", "estimate_tokens", "main"]
__version__ = "1.1.0"


# ==== Named tuples ====================================================================================================

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, BinaryIO, NamedTuple
else:
    Any = object

    class NamedTuple(tuple):
        """As much of typing.NamedTuple as is used here. Importing that and making a hundred classes with it would take
        a hook longer than starting Python does."""

        __slots__ = ()

        def __init_subclass__(cls):
            cls._fields = tuple(vars(cls).get("__annotations__", ()))
            cls._field_defaults = {name: vars(cls)[name] for name in cls._fields if name in vars(cls)}
            for index, name in enumerate(cls._fields):
                setattr(cls, name, property(itemgetter(index)))

        def __new__(cls, *values, **named):
            if named or len(values) != len(cls._fields):
                rest = cls._fields[len(values) :]
                known = {**cls._field_defaults, **named}
                if len(values) > len(cls._fields) or named.keys() - rest or not all(map(known.__contains__, rest)):
                    raise TypeError(f"{cls.__name__} takes {', '.join(cls._fields)}")
                values += tuple(map(known.get, rest))
            return tuple.__new__(cls, values)

        @classmethod
        def _make(cls, values):
            return tuple.__new__(cls, values) if len(values) == len(cls._fields) else cls(*values)

        def _asdict(self):
            return dict(zip(self._fields, self))

        def _replace(self, **changes):
            values = list(self)
            for name, value in changes.items():
                values[self._fields.index(name)] = value
            return tuple.__new__(type(self), values)


# ==== Records =========================================================================================================

SECTIONS = ("goal", "rules", "work", "said", "project")
MAX_UNITS = 9_900  # the client cuts a hook's output at 10,000 UTF-16 units
MEGABYTE = 1 << 20
MAX_LINE = 8 * MEGABYTE  # bytes in one transcript line; a longer line is skipped
MAX_MESSAGE = 200_000  # characters of one message; past it only both ends are read
MINUTE, HOUR, DAY = 60, 3_600, 86_400
NEVER = float("inf")  # as a deadline


class Problem(Exception):
    """Something the user can mend. The message names the cause, and the mend where there is one."""


class Config(NamedTuple):
    """The config file's keys and their defaults."""

    api_key: str = ""
    base_url: str = "https://api.supermodeltools.com"
    max_tokens: int = 2000
    mode: str = "auto"
    sections: tuple[str, ...] = SECTIONS
    strict: bool = False
    snapshot_dir: str = ".papercuts/compact-snapshots"
    exclude: tuple[str, ...] = ()
    carry_over: bool = False
    redact: tuple[str, ...] = ()


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


def _text(value: object) -> str:
    """A JSON value if it is a string, else the empty string."""
    return value if isinstance(value, str) else ""


def _first_text(values: dict[str, Any], *keys: str) -> str:
    """The first string that is not empty under any of `keys`."""
    return next((text for key in keys if (text := _text(values.get(key)))), "")


def _object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _array(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _id(value: object) -> bytes:
    return _text(value).encode("utf-8", "replace")


_PRIME = 0xC96C_5795_D787_0F75


def _fingerprint(text: str) -> int:
    return int.from_bytes(text.encode("utf-8", "replace"), "big") % _PRIME


# ==== Text ============================================================================================================

# UTF-8 bytes by class. A character outside ASCII is classed by its lead byte, which tells the script.
_BYTE_CLASSES = {
    ".": range(128), "-": range(128, 256), " ": b" ", "n": b"\n\r\t", "0": b"0123456789", "A": range(65, 91),
    "v": b"aeiou", "c": b"bcdfghlmnprstwy", "k": b"jkqxzv",
    "L": b"\xc2\xc3", "X": range(0xC4, 0xCE),  # accented Latin: common, rarer
    "G": b"\xce\xcf", "C": b"\xd0\xd1", "D": range(0xD2, 0xD7), "H": range(0xD7, 0xE0),  # Greek to Arabic
    "I": b"\xe0", "r": b"\xa8\xa9\xac\xad\xb2\xb3\xba\xbb\xbc\xbd",  # Indic and Thai; second bytes of the costly ones
    "V": b"\xe1", "S": b"\xe2", "J": b"\xe3", "Z": range(0xE4, 0xEA), "K": range(0xEA, 0xEE),  # Vietnamese to Hangul
    "F": b"\xee\xef", "E": range(0xF0, 256),  # full-width forms, emoji
}  # fmt: skip
_CLASS_OF = bytes({byte: ord(name) for name, members in _BYTE_CLASSES.items() for byte in members}.values())

# Tokens for each class and run of classes, fitted by bounded least squares (docs/measurements.md).
_TOKEN_COSTS = {
    b"v": 0.4, b"c": 0.11, b"k": 1.02, b"A": 0.6, b"0": 0.3, b" ": 0.07, b"n": 1.36, b".": 0.66,
    b"L": 2.2, b"X": 1.55, b"G": 0.81, b"C": 0.49, b"D": 1.39, b"H": 0.84, b"I": 0.97, b"Ir": 1.2, b"V": 1.0,
    b"S": 1.31, b"J": 0.79, b"Z": 1.04, b"K": 1.4, b"F": 2.28, b"E": 3.0,
    b"0c": 1.64, b"0v": 1.63, b"0A": 3.0, b"0.": 0.9, b"0 ": 1.84, b"A0": 2.38, b"c.": 0.82, b".c": 0.17,
    b"nA": 2.53, b"n.": 0.91, b" A": 1.44, b"vv": 0.89, b"vvv": 3.0, b"vvn": 3.0, b"ccc": 0.88,
}  # fmt: skip

_pattern: Callable[[str], re.Pattern[str]] = cache(re.compile)


def _cost(text: str) -> float:
    classes = text.encode("utf-8", "replace").translate(_CLASS_OF)
    return sum([classes.count(run) * cost for run, cost in _TOKEN_COSTS.items()])


def estimate_tokens(text: str) -> int:
    """About how many tokens Claude's tokenizer makes of `text`."""
    return int(_cost(text) + 0.999)


def _units(text: str) -> int:
    """The length in UTF-16, where a character of four UTF-8 bytes counts twice."""
    return len(text) + text.encode("utf-8", "replace").translate(_CLASS_OF).count(b"E")


def _clip(text: str, tokens: int) -> str:
    """The start of `text` in at most `tokens`, cut between words where it has any, and then ending in `…`."""
    end = min(len(text), 8 * tokens)
    cost = _cost(text[:end])
    if end == len(text) and cost <= tokens:
        return text
    while end > 0 and cost > tokens - 2:
        end = min(end - 1, int(end * (tokens - 2) / cost))
        cost = _cost(text[: max(end, 0)])
    if end <= 0:
        return "…"
    space = text.rfind(" ", 0, end + 1)
    return text[: space if space > max(0, end - 60) else end].rstrip() + "…"


def _clip_start(text: str, tokens: int) -> str:
    """The end of `text` in about `tokens`."""
    return _clip(text[::-1], tokens)[::-1]


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _age(seconds: float) -> str:
    for unit, name in ((DAY, "day"), (HOUR, "hour"), (MINUTE, "minute")):
        if seconds >= unit:
            return _count(int(seconds // unit), name)
    return _count(max(0, int(seconds)), "second")


def _is_plain(text: str) -> bool:
    """Whether a text is letters and spaces alone, as many messages are; those need no patterns."""
    return text.replace(" ", "").isalpha()


def _words(text: str) -> list[str]:
    """Lower-case words, without apostrophes: "Don't" and "dont" are one word."""
    text = text.lower().replace("'", "").replace("’", "").rstrip(".?")
    return text.split() if _is_plain(text) else _pattern(r"\w+").findall(text)


# A number ends a sentence where it follows a word, as in "Do step 2. Then stop." A German ordinal follows an article.
_CLOSING_NUMBER = r"(?<=[^\W\d] )(?<!\b(?:der|die|das|dem|den|vom|zum|zur) )(?<!\b[ai]m )(\S{0,30}\d\.)[ \t]+"


def _sentences(text: str) -> list[str]:
    if _is_plain(text.rstrip(".?")):
        return [text.strip()]
    is_inline_list = " 2. " in text and " 1. " in f" {text}"
    if ". " in text and not is_inline_list:
        text = _pattern(_CLOSING_NUMBER).sub("\\1\n", text)
    ends = r"\n|(?<=[.!?])(?<!e\.g\.)(?<!i\.e\.)(?<!\d\.)(?<!vs\.)[ \t]+" + ("" if text.isascii() else "|(?<=[。！？])")
    return [sentence for part in _pattern(ends).split(text) if (sentence := part.strip())]


def _printable(text: str) -> str:
    """`text` without colour codes, control characters, direction overrides or lone surrogates."""
    if text.replace("\n", "").isprintable():
        return text
    hidden = (
        r"\x1b\[[0-9;?]{0,30}[A-Za-z]|[\0-\x08\x0e-\x1f\x7f-\x9f\u200b\u202a-\u202e\u2060-\u2069\ufeff\ud800-\udfff]"
    )
    return _pattern(hidden).sub("", text)


def _inert(text: str) -> str:
    """`text` on one line, where it can start no heading, with tags that could pose as ours or the client's defused."""
    line = " ".join(_printable(text).replace("\\\n", "\n").split())
    if "<" not in line:
        return line
    return _pattern(
        r"(?i)<(?=[ /]{0,3}(?:original.goal|system|human|assistant|user\b|function_|antml|invoke|tool_"
        r"|task-not|local-command|command-|bash-|ide_|!--|\|))"
    ).sub("‹", line)


def _both_ends(text: str, size: int) -> str:
    """`text`, or past `size` characters its start and its end, cut between words, around a count of the rest."""
    if len(text) <= size:
        return text
    head, tail = text[: size * 2 // 3], text[-size // 3 :]
    head, tail = head[:-100] + head[-100:].rpartition(" ")[0], tail[:100].partition(" ")[2] + tail[100:]
    return f"{head} [… {len(text) - len(head) - len(tail):,} characters left out …] {tail}"


def _relative(path: str, folder: str) -> str:
    """`path` from `folder` on, if it lies there. Under a drive letter, letter case does not count."""
    path, folder = path.replace("\\", "/"), folder.replace("\\", "/").rstrip("/")
    if folder[1:2] == ":" and path[: len(folder)].lower() == folder.lower():
        folder = path[: len(folder)]
    return path.removeprefix(folder + "/") if folder else path


# ==== Secrets =========================================================================================================
# A secret is found in one of three ways: by a form that only secrets have, by being random, or by a name beside it.
# The surer the name and the closer its tie to a value, the less the value has to look like a secret.

REDACTED = "[redacted]"


class Look:
    """How much a value looks like a secret, from least to most."""

    CODE = 0  # a placeholder, a path, a call or a keyword: never a secret
    WORD = 1  # swordfish, created_at, my-cert-v2, 8080
    NUMBERED = 2  # hunter2
    MIXED = 3  # Hunter2024, p@ssword
    OPAQUE = 4  # long, and not made of words


class Needs(NamedTuple):
    """The least `Look` that makes a value a secret, for each way in which it can be tied to a name."""

    literal: int  # NAME=value, name: "value", <name>value</name>
    stated: int  # name: value, name = value, the name is value, --name value
    near: int  # a few words from the name


class Secret(NamedTuple):
    start: int
    end: int
    maybe_variable: bool = False  # a bare word, which in source code is a variable or prose


class SecretName(NamedTuple):
    """An identifier or word such as `DB_PASSWORD`, and where it is in a text."""

    start: int
    end: int
    needs: Needs


class SecretForm(NamedTuple):
    hints: tuple[str, ...]  # the pattern is tried only if the lower-case text holds one of these
    pattern: str  # verbose; group 1 is the secret


_PASSWORD_NEEDS = Needs(literal=Look.WORD, stated=Look.WORD, near=Look.MIXED)
_CREDENTIAL_NEEDS = Needs(literal=Look.WORD, stated=Look.NUMBERED, near=Look.OPAQUE)  # API_KEY, JWT_SECRET
_TOKEN_NEEDS = Needs(literal=Look.NUMBERED, stated=Look.NUMBERED, near=Look.OPAQUE)  # it may be a parser's
_KEY_NEEDS = Needs(literal=Look.MIXED, stated=Look.MIXED, near=Look.OPAQUE)  # it may be a table's
_LOGIN_NEEDS = Needs(literal=Look.MIXED, stated=Look.MIXED, near=Look.MIXED)  # a user's name may come first

_PASSWORD_WORDS = (
    *"password passwd passphrase passcode passwort kennwort wachtwoord contraseña senha hasło lösenord şifre".split(),
    *"pasword passowrd passwrd pw psk mdp пароль パスワード 密码 密碼 口令 비밀번호".split(),
    *("mot de passe", "mật khẩu", "seed phrase", "recovery phrase", "identified by"),
)
_SHORT_PASSWORD_WORDS = ("pass", "pwd")  # they have other meanings
_SECRET_WORDS = {
    **dict.fromkeys(_PASSWORD_WORDS, _PASSWORD_NEEDS),
    **dict.fromkeys(_SHORT_PASSWORD_WORDS, _PASSWORD_NEEDS._replace(stated=Look.NUMBERED)),
    **dict.fromkeys("secret token bearer jeton токен トークン 令牌 토큰 密钥 clave".split(), _TOKEN_NEEDS),
    **dict.fromkeys("key salt chave clé schlüssel ключ キー 키".split(), _KEY_NEEDS),
    **dict.fromkeys(("credential", "creds", "auth", "login", "log in", "sign in", "sudo", "account"), _LOGIN_NEEDS),
}
# Before "key", "token" or "secret", these say that it opens something.
_CREDENTIAL_KINDS = tuple(
    "api access auth secret private signing encryption master license refresh bot admin client jwt".split()
)
_STAGES = _set("prod production staging stage dev test local live old new base value")  # as in DB_PASSWORD_PROD
# After one of these words, a random string is no secret.
_PUBLIC_LABELS = _set("""id ids uid sid uuid guid sha hash digest checksum integrity commit revision fingerprint etag
    nonce h base public pub publishable rsa ed address version file path name cursor idempotency cache branch
    toolu srvtoolu msg req call chatcmpl price prod cus sub pi ch cs evt acct pk dpl prj""")
_FUNCTION_WORDS = _set("""a an the this that it its my your our their i you we is are was be been not no and or but so
    if when to of in on at by for from with as into via must should can will may has have do does please then""")
# What is said of a password, or stands in its place, without being one.
_NOT_PASSWORDS = _FUNCTION_WORDS | _set("""true false none null nil undefined yes off string str text int bool boolean
    number any bytes varchar char optional required empty blank same wrong right correct incorrect invalid valid weak
    strong long short safe unsafe secure insecure fine ok okay good bad set unset hidden unknown known sent gone lost
    there here below above mandatory necessary plain plaintext public private new old different stale random unique
    input field value prompt stdin env vault ask reset shown forgotten broken too also now still what todo tbd n/a
    redacted placeholder bcrypt scrypt skip continue later cancel stop done sure thanks nope yeah yep proceed flag
    option argument falsch leer erforderlich obligatoire obligatorio obligatoria incorrecta requis""")

_VENDOR_PREFIXES = tuple(
    """sk- smsk_ sk_live_ sk_test_ rk_live_ rk_test_ whsec_ sb_secret_ ghp_ gho_ ghu_ ghs_ ghr_ github_pat_ glpat-
    xoxb- xoxp- xoxa- xapp- pypi-AgE AIza ya29. SG. dop_v1_ shpat_""".split()
)


def _password_flag(command: str, flag: str) -> SecretForm:
    """The form of a password after a command's short flag, as in `redis-cli -h cache -a PASSWORD`."""
    argument = r"(?:\ [^\s|;&-][^\s|;&]{0,60})?"
    other_flags = rf"(?:\ -[^\s|;&]{{1,60}} {argument}){{0,8}}?"
    password = r"""["']? (?![$<{\[-]|\d+:\d) ([^\s"'`]{3,})"""
    return SecretForm((command,), rf"\b{command}[a-z]{{0,7}} {argument} {other_flags} \ {flag}\ ? {password}")


_MYSQL_FLAG = r"-p(?!\ |(?:ort|rotocol|assword)\b)"  # after a space comes the database; a long option may lack a dash
_SECRET_FORMS = (
    SecretForm(
        ("private key",),
        r"""(?s)( -----BEGIN[ A-Z]{1,20}PRIVATE\ KEY[ A-Z]{0,9}-----
            (?: (?:(?!-----).){16,9000} -----END[ A-Z]{1,40}-----
              | (?: (?:\s|\\n){1,9} [A-Za-z0-9+/=]{16,} )+ ) )  # a paste that was cut short""",
    ),
    SecretForm(
        ("://",),  # scheme://user:password@host, scheme://token@host
        r"""(?: ://[^\s:/?\#"']{0,99}: (?![<{\[*]|%[sv(]|\$[{(A-Z]) | ://(?=\w{20}) )
            (?!\d*[/?\#]) ( (?<=:)[^\s"`]{1,200} | [^\s/"`]{1,200} ) @  # a password may hold "/" and "@" """,
    ),
    SecretForm(
        ("app password", "app_password"),  # Google's, which are shown in four groups
        r"""(?i:app.password) (?:\ is|\ ?[:=]) \ ?["']? ( (?:[a-z]{4}\ ){3} [a-z]{4} )\b""",
    ),
    SecretForm(("@tcp(",), r"\w: (?![<{\[*$%]) ([^\s:]{1,200}) @tcp\("),  # Go's MySQL addresses
    SecretForm(
        ("hooks.slack.com", "/api/webhooks/"),
        r"(?: hooks\.slack\.com/services/ | /api/webhooks/\d{9,30}/ ) ([\w/-]{20,})",
    ),
    SecretForm(
        tuple(map(str.lower, _VENDOR_PREFIXES)),
        r"(?a) (?<![\w/.-]) ( (?:{}) (?=[\w.-]{{0,60}}[A-Z0-9]) [\w.-]{{9,}}[\w-] )".format(
            "|".join(_VENDOR_PREFIXES).replace(".", r"\.")
        ),
    ),
    SecretForm(("akia", "asia"), r"(?a) \b( (?:AKIA|ASIA) [A-Z0-9]{16} )\b"),  # AWS
    SecretForm(("eyj",), r"(?a) (?<![\w-]) ( eyJ[\w-]{8,} \. [\w-]{8,} \. [\w-]* )"),  # JWT
    SecretForm(
        ("authorization",),
        r"""(?ai) authorization ["']?[:=]\ ?["']? (?: (?:basic|bearer|token|apikey)\ | (?=[\w+/.=-]{16}) )
            (?![a-z_.-]*(?:token|key|header)\b) ([\w.~+/=:-]{8,})""",
    ),
    SecretForm(("cookie:",), r"""(?i) cookie:\ ? ( [\w.-]{1,60}= (?![<{$]) [^\s"';]{8,} (?:;\ [^\s"';]+)* )"""),
    SecretForm(
        ("login", "log in", "sign in", "cred"),  # "log in with user / password"
        r"""(?i) \b(?:log\ ?in|sign\ in|creds|credentials) (?:\ [\w-]{1,20}){0,4}? (?::|\ (?:is|are|with|as))
            \ [\w.@-]{1,60} \ ?[/:]\ ? (?=[^\s/]{0,40}\d) ([a-z][^\s/"'`.,;()]{5,60}) (?![\w/(]|\.\w)""",
    ),
    SecretForm(
        (" -u ", " --user"),  # curl -u user:password
        r"""\ (?:-u|--user)[ =]["']? [\w.@-]{1,60}: (?![$<{\[]|\d+\b|//) ([^\s"'`]{3,})""",
    ),
    SecretForm(
        ("pin", "otp", " code"),
        r"""(?i) (?<![a-z]) (?: pin | otp | (?:pin|backup|recovery|2fa|mfa)\ code ) (?:\ is\ |:\ ?|=)
            (\d{4}[\d-]{0,20}) (?![\w-]|\.\d)""",
    ),
    _password_flag("mysql", _MYSQL_FLAG),
    _password_flag("mariadb", _MYSQL_FLAG),
    _password_flag("mongo", "-p"),
    _password_flag("sshpass", "-p"),
    _password_flag("login", "-p"),
    _password_flag("redis-cli", "-a"),
    _password_flag("sqlcmd", "-P"),
    _password_flag("ldap", "-w"),
)

_GENERATED_PASSWORD = r"""(?x)
    (?=.*[a-z]) (?=.*[A-Z]) (?=.*\d) (?!.*(?:[\s/]|\*\*|\$\{)) [^$%]
    .*(?: [!\#^~*]  # a symbol that code seldom has inside a word
        | [(\[{<] [^\W_]*\d[A-Za-z][^\W_]*$ )  # or a bracket that opens no call
"""
_SYMBOL_IN_WORD = r"""(?x)
      [\w!][!@\#$%^&*?~]+\w | \d\+\w  # p@ss; but not Ctrl+P
    | \d[!@\#$%^&*?] | [a-z][@\#$%^&]$  # pass1!, pass$
    | ^[!@\#$%^&*].*\d  # $ecret1
"""
_MIXED_WORD = r"""(?x) (?=.{8}) (?=.*[a-z]) (?=.*[A-Z])
    .*(?: [A-Za-z]\d{3} | \d[a-z] | \d[A-Z].*\d )  # Hunter2024, Hunt3ress; but not Windows11
"""
_NUMBERED_WORD = r"""(?x) (?=.{6}) (?=.*\d)
    (?: [^\W_]+$  # hunter2
      | .*[a-z][0134][a-z]{2}  # c0ffee-beans
      | (?=.*[a-z]) (?=.*[A-Z]) .*\d\d )  # Blue-Kettle-42
"""
_NOT_A_VALUE = r"""(?x)
      [<{\[(] | [$%]\W | \$[A-Z_][A-Z0-9_]*(?![a-z]) | \$[A-Za-z_:]+$ | %\w+%?$ | [*&@:!\#-]{1,2}[A-Za-z_.-]+$
    | .*(?: \.\.\. | … | \*\*\* | (?i:xxxx) | \$\{ | \{\{ | :// | \[redacted )  # a placeholder, or an address
    | (?: ~ | \.{1,2} )?/[A-Za-z.]?[a-z_.-]*(?:/|$) | [A-Z]:\\ | [\w.-]+(?:/[a-z_.-]+)+/?$  # a path
    | [\w./@+-]+\.[a-z]{1,7}(?::\d+)*$  # a file, a host or an e-mail address
    | [A-Za-z_]\w*(?: (?:\??\.|::|->)[A-Za-z_]+ )+!?$  # an attribute
    | [&*]?[A-Za-z_][\w.:!?]*(?: [(\[{] | <[A-Za-z] )  # a call, an index or a generic type
    | (?i: argon|sha|md|base|utf|oauth|auth|pbkdf|aes|rsa|[her]s|ed|x|u?int|[uif]|float|ipv|ntlmv|v )-?\d+[a-z]{0,2}$
    | \d{1,4}(?:-[a-z]+|[a-z]{1,5})$  # a quantity
"""
# What follows a name: a mark that ties it to a value, if there is one, and the value.
_TIE = r"""(?x)
    (?P<mark>
        ["'`\]*]{0,3} (?: :\ ?[&A-Za-z][\w.\[\]' ]{1,20}? | \ +string )?  # the name's closing quote, and a type
        [ \t]{0,40} (?: := | => | =(?!=) )
      | ["']? ,? \s{1,40} ["']?value["']?\ ?[:=]  # Kubernetes: a name, then its value
      | (?: ["'], | \( ) (?=\ ?["'])  # define('NAME', 'value'), setName('value')
      | >(?=[^<>\s]{1,200}</)  # XML
      | \ {0,40}\| (?=\ {0,40}[^\s|]{1,200}\ {0,40}\|)  # a table
      | (?: \ (?:for|to|of|on|del?|d[aou]|für) (?:\ [^\s:=,]{1,30}){1,4}?  # "for the VPN"
          | \ \([\w ]{1,30}\) )?  # "(staging)"
        (?: ["'`*]{0,3}\ ?[:：](?!:)\*{0,2} (?:\ ?\r?\n){0,2}
          | \ (?:is|was|to|ist|lautet|es|est|é|è|->|[=—–→-]) (?:\ now)? :? [ ] )
      | \ ?[は是为는은]
    )?
    [ \t]{0,40}
    (?: [bru]?(?P<quote>["'`]) (?P<quoted>(?:(?!(?P=quote)).){1,500}) (?P=quote)
      | ["'`“「]? (?P<bare>[^\s"'`”\u3000-\ud7ff\uff00-\uffef]{1,200}) )
"""
_CLAUSE_END = r"""(?x)
    ["'`.,:;!)]* [ \t]* (?: $ | [\r\n|\#(—。] | (?<=[.,:;!)]\ ) | \w+[:=] | (?:and|but|for|if|so|on|by|btw|though)\b )
"""
_OPAQUE_LENGTH = 12  # characters; a shorter value is too short to tell
_LONG_VALUE = 200  # characters of a bare value that are judged
_REDACT_PASSES = 4  # hiding one secret can uncover its neighbour
_NAME_LENGTH = 30  # characters on each side of a secret's word that are read as its name
_QUESTION_READ, _QUESTION_SENTENCES = 1_500, 4  # characters and sentences at the end of a question that may ask
_NAME_REACH = 60  # characters on each side of a name in which a value is near it
_ALPHANUMERIC = bytes(byte if bytes([byte]).isalnum() else ord(" ") for byte in range(256))  # all else to spaces
_IDENTIFIER_CHARACTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-"
_user_patterns: list[re.Pattern[str]] = []


def _name_parts(identifier: str) -> list[str]:
    """The words and numbers of `DB_PASSWORD2` or `apiKey`."""
    return _pattern(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+").findall(identifier)


def _alphanumeric_runs(text: str) -> list[bytes]:
    return text.encode("ascii", "replace").translate(_ALPHANUMERIC).split()


def _is_opaque(value: str) -> bool:
    """Whether much of a value is in parts that cannot be spoken, as in a random string."""
    parts = _name_parts(value)
    speakable = _pattern(r"(?i)(?=.*[aeiouy])(?!.*[^aeiouy]{5})[a-z]{3,20}$").match
    spoken = [len(part) for part in parts if speakable(part)]
    if sum(length >= 6 for length in spoken) >= 2:  # two long words do not come by chance
        return False
    has_long_run = any(len(run) >= 8 and not run.isdigit() for run in _alphanumeric_runs(value))
    return has_long_run and sum(spoken) < 0.6 * sum(map(len, parts))


def _is_numbered_name(value: str) -> bool:
    """Whether a value is several words with one digit among them, like `LoginFormV2`."""
    words = [part for part in _name_parts(value) if part.isalpha()]
    return sum(map(str.isdigit, value)) == 1 and len(words) > 2 and min(map(len, words[:-1])) > 2


def _word_look(value: str) -> int:
    """The look of a value that is neither code nor opaque, by the kinds of characters in it."""
    if _pattern(_SYMBOL_IN_WORD).search(value):
        return Look.MIXED
    if value.isdigit() or _is_numbered_name(value):
        return Look.WORD
    if _pattern(_MIXED_WORD).match(value):
        return Look.MIXED
    if _pattern(_NUMBERED_WORD).match(value):
        return Look.NUMBERED
    return Look.WORD


@lru_cache(maxsize=256)
def _look(value: str) -> int:
    if "***" not in value and "**" in (value[:2], value[-2:]):  # Markdown's emphasis is no part of it
        value = value.strip("*").rstrip(".,:")
    if len(value) < 3 or value.lower() in _NOT_PASSWORDS or not any(map(str.isalnum, value)):
        return Look.CODE
    if _pattern(_GENERATED_PASSWORD).match(value):
        return Look.OPAQUE if len(value) >= _OPAQUE_LENGTH else Look.MIXED
    if _pattern(_NOT_A_VALUE).match(value):
        return Look.CODE
    if " " in value:
        return Look.WORD
    if len(value) >= _OPAQUE_LENGTH and _is_opaque(value):
        return Look.OPAQUE
    return _word_look(value)


def _is_labelled_public(text: str, start: int) -> bool:
    """Whether the word before `start` says that a hash or an id follows."""
    before = text[max(0, start - _NAME_LENGTH) : start].rpartition("\n")[2]
    words = [part.lower() for part in _name_parts(before) if part.isalpha()]
    words = [word for word in words if word not in ("is", "key")]
    return bool(words) and words[-1] in _PUBLIC_LABELS


def _has_random_run(text: str) -> bool:
    """A quick sign of a random string, which needs no pattern."""
    runs = [run for run in _alphanumeric_runs(text) if len(run) >= _OPAQUE_LENGTH]
    return any(not (run.isalpha() or run.islower() or run.isupper() or run.isdigit()) for run in runs)


def _is_random(value: str) -> bool:
    """Whether a value is a secret with no name beside it. Hashes and UUIDs have one letter case, and are not."""
    changes = len(_pattern(r"[a-z][A-Z]|[A-Za-z]\d").findall(value))
    is_id = value.partition("_")[0] in _PUBLIC_LABELS or _pattern(r"sha\d+-|0x|AAAA|.*(?i:abcdefghij)").match(value)
    return not is_id and changes >= len(value) / 8 and _has_random_run(value) and _look(value) == Look.OPAQUE


def _random_secrets(text: str) -> Iterator[Secret]:
    if not _has_random_run(text):
        return
    whole_run = r"(?a)(?:(?<=\\n)|(?<![\w+/\\%-]))[A-Za-z0-9][\w+/-]{23,200}={0,2}(?![\w+/-]|\.[a-z]{1,5}\b)"
    for match in _pattern(whole_run).finditer(text):
        start = match.start()
        in_address = "/" in match[0] and text[start - 1 : start] in (".", ":")
        if _is_random(match[0]) and not in_address and not _is_labelled_public(text, start):
            yield Secret(*match.span())


def _formed_secrets(text: str, lower: str) -> Iterator[Secret]:
    for form in _SECRET_FORMS:
        if any(hint in lower for hint in form.hints):
            for match in _pattern("(?x)" + form.pattern).finditer(text):
                yield Secret(*match.span(1))


def _occurrences(text: str, word: str) -> Iterator[int]:
    start = text.find(word)
    while start >= 0:
        yield start
        start = text.find(word, start + len(word))


def _is_credential(head: str, word: str) -> bool:
    """Whether what comes before a vague word makes it sure, as in "api key", `JWT_SECRET` and `DB_PASS`."""
    if word in ("key", "token", "secret") and head.lower().rstrip("_- ").endswith(_CREDENTIAL_KINDS):
        return True
    return word in ("secret", *_SHORT_PASSWORD_WORDS) and head.endswith("_") and head.isupper()


@lru_cache(maxsize=256)
def _name_needs(head: str, word: str, tail: str) -> Needs | None:
    """What a secret's word means in the identifier `head + word + tail`, if anything."""
    rest = {part.lower() for part in _name_parts(tail) if part.isalpha()} - _STAGES
    if rest & _PUBLIC_LABELS or head.lower().rstrip("_- ").endswith(("public", "publishable", "idempotency")):
        return None
    if rest:  # PASSWORD_HASHER is about a password
        return _KEY_NEEDS
    if not _is_credential(head, word):
        return _SECRET_WORDS[word]
    return _PASSWORD_NEEDS if word in _SHORT_PASSWORD_WORDS else _CREDENTIAL_NEEDS


def _is_inside_word(head: str, spelling: str, tail: str) -> bool:
    """Whether a secret's word is only part of another, as in "keyboard" and "bypass", but not `apikey`."""
    if not spelling.isascii():
        return False
    if tail[:1].isalpha() and tail[0].isupper() == spelling[-1].isupper():
        return True
    is_glued = head[-1:].isalpha() and (spelling[0].islower() or head[-1].isupper())
    return is_glued and len(spelling) <= 4 and not head.lower().endswith((*_CREDENTIAL_KINDS, "db", "ssh", "store"))


def _name_at(text: str, start: int, word: str) -> SecretName | None:
    """The name around the secret's word at `start`, if it is one."""
    end = start + len(word)
    if word == "credential" and text.startswith(("s", "S"), end):
        end += 1
    before, after = text[max(0, start - _NAME_LENGTH) : start], text[end : end + _NAME_LENGTH]
    head = before.removeprefix(before.rstrip(_IDENTIFIER_CHARACTERS))
    tail = after.removesuffix(after.lstrip(_IDENTIFIER_CHARACTERS))
    if _is_inside_word(head, text[start:end], tail):
        return None
    needs = _name_needs(head or before, word, tail)
    return needs and SecretName(start - len(head), end + len(tail), needs)


def _secret_names(text: str, lower: str) -> list[SecretName]:
    places = [(start, word) for word in _SECRET_WORDS if word in lower for start in _occurrences(lower, word)]
    return sorted({name for start, word in places if (name := _name_at(text, start, word))})


def _trimmed(value: str) -> str:
    """A bare value without the punctuation, closing tag or next parameter that follows it."""
    value = _pattern(r"</|\\n|[&;,][\w ]+=").split(value)[0]
    return value if value.endswith(("-...", "_...")) else value.rstrip(".,;:)]}>\\")


def _is_stand_in(name: str, value: str) -> bool:
    """Whether a word names a secret instead of being one: `new_password`, `your-key-here`, `DB_PASS`."""
    parts = [part.lower() for part in _name_parts(value)]
    if len(parts) == 1:
        return value.lower() in name.lower() and not name.isupper()
    is_about_secrets = any(part in _SECRET_WORDS for part in parts) and not name.isupper()
    return is_about_secrets or "your" in parts or (value.isupper() and "_" in value)


def _is_given(tie: re.Match[str], name: str, value: str) -> bool:
    """Whether a bare word after a name is its value, and not the sentence going on."""
    mark = tie["mark"] or ""
    if mark == "=" or (not mark and name.startswith("--")):
        return True
    after_user = _pattern(r"(?i)\buser(?:name)?:? \S+(?:,|,? and| with) \w+$")  # "user bob, password …"
    if not mark and not after_user.search(tie.string, max(0, tie.start() - _NAME_REACH), tie.start()):
        return False
    describes = _pattern(r"[a-z-]{3,}(?:ed|ing|ly|[ai]ble|ive|less|only)$|[a-z]+_[a-z_]+$|\d{1,3}$").match(value)
    ends_clause = _pattern(_CLAUSE_END).match(tie.string, tie.start("bare") + len(value))
    return bool(ends_clause) and not describes and not mark.endswith((" to ", "- ", "|"))


def _is_mention(tie: re.Match[str], name: str) -> bool:
    """Whether quoted words after a name are a message, the next item of a list or a piece of code."""
    mark, words = tie["mark"] or "", tie["quoted"].lower().split()
    if name.isupper() or name.startswith("set"):
        return False
    is_sentence = not _FUNCTION_WORDS.isdisjoint(words)
    return is_sentence or mark.endswith((",", "(")) or (not mark and tie["quote"] == "`")


def _quoted_secret(tie: re.Match[str], name: str, needs: Needs) -> Secret | None:
    look = _look(tie["quoted"])
    if look < (needs.literal if tie["mark"] else needs.stated):
        return None
    if look == Look.WORD and (_is_mention(tie, name) or _is_stand_in(name, tie["quoted"])):
        return None
    return Secret(*tie.span("quoted"))


def _is_literal(tie: re.Match[str], name: str) -> bool:
    """Whether a bare value cannot be a variable: it is in XML, or follows `NAME=`, `--name=` or a URL's `&name=`."""
    if tie["mark"] != "=":
        return tie["mark"] == ">"
    in_url = tie.string.endswith(("?" + name, "&" + name), 0, tie.start())
    return name.isupper() or name.startswith("-") or in_url


def _value_end(text: str, end: int, length: int) -> int:
    """Where a value really ends, if only its start was judged."""
    rest = length == _LONG_VALUE and _pattern(r"""[^\s"'`]+""").match(text, end)
    return rest.end() if rest else end


def _bare_secret(tie: re.Match[str], name: str, needs: Needs) -> Secret | None:
    value, start = _trimmed(tie["bare"]), tie.start("bare")
    look, is_literal = _look(value), _is_literal(tie, name)
    if look < (needs.literal if is_literal else needs.stated):
        return None
    if look == Look.WORD and (_is_stand_in(name, value) or not (is_literal or _is_given(tie, name, value))):
        return None
    maybe_variable = not is_literal and look < Look.OPAQUE and value.isidentifier()
    return Secret(start, _value_end(tie.string, start + len(value), len(value)), maybe_variable)


def _tied_secret(text: str, name: SecretName) -> Secret | None:
    """The value that is given to a name, if it is a secret."""
    spelling = text[name.start : name.end]
    if spelling.lower().endswith("phrase"):
        words = _pattern(r"(?m)(?: is| ?[:=]) ?((?:[a-z]{3,12} ){2,23}[a-z]{3,12})(?=[.,]|\r?$)").match(text, name.end)
        if words and _FUNCTION_WORDS.isdisjoint(words[1].split()):
            return Secret(*words.span(1), maybe_variable=True)
    tie = _pattern(_TIE).match(text, name.end)
    if not tie or (not tie["mark"] and text[name.end] not in " \t"):
        return None
    if tie["quoted"]:
        return _quoted_secret(tie, spelling, name.needs)
    return _bare_secret(tie, spelling, name.needs)


def _loose_secrets(text: str, start: int, end: int, least: int) -> Iterator[Secret]:
    """The whole words between two places that look at least so much like a secret."""
    word = r"""(?<![^\s"'`“「=:,|\u3000-\ud7ff\uff00-\uffef])[!#-&(-+\--9;<>-_a-{}~]{6,200}={0,2}"""
    for match in _pattern(word).finditer(text, start, end + _LONG_VALUE):
        if match.start() >= end:
            return
        value = _trimmed(match[0])
        if _look(value) >= least and not _is_labelled_public(text, match.start()):
            yield Secret(match.start(), match.start() + len(value), maybe_variable=True)


def _secrets_near(text: str, name: SecretName) -> Iterator[Secret]:
    """Secrets in the sentence around a name, as in "log in as bob with Hunter2024!".

    Hashes, UUIDs and the numbers of issues stay.
    """
    stops = _pattern(r"\n|[.?;] |\[redacted\]")
    before = stops.split(text[max(0, name.start - _NAME_REACH // 2) : name.start])[-1]
    after = stops.split(text[name.end : name.end + _NAME_REACH])[0]
    reference = _pattern(r"(?i)[0-9a-f]{7,12}|[0-9a-f]{40}|[0-9a-f]{8}-[0-9a-f-]{27}|(?:\*\*)?#\d{1,5}(?:[.,:]?\*\*)?")
    for secret in _loose_secrets(text, name.start - len(before), name.end + len(after), name.needs.near):
        is_name = secret.start <= name.start < secret.end
        if not is_name and not reference.fullmatch(text, secret.start, secret.end):
            yield secret


def _secret_after_is(text: str, name: SecretName) -> Secret | None:
    """The value in "the password that I set up for the admin user is VALUE". So far off, a plain word is none."""
    gap = r" (?:for|to|of|on|in|at|that|which|I|i|you|we|they)(?: [^\s.,;:=]{1,30}){1,12}? (?:is|was) (?=\S)"
    if tie := _pattern(gap).match(text, name.end):
        return next(_loose_secrets(text, tie.end(), tie.end() + 2, max(name.needs.stated, Look.NUMBERED)), None)
    return None


def _named_secrets(text: str, lower: str) -> Iterator[Secret]:
    covered = 0
    for name in _secret_names(text, lower):
        if name.end <= covered:
            continue
        if secret := _tied_secret(text, name) or _secret_after_is(text, name):
            covered = secret.end
            yield secret
        else:
            covered = name.end
            yield from _secrets_near(text, name)


def _lower_in_place(text: str) -> str:
    """Lower case with every character where it was: "İ" alone would become two."""
    return text.replace("İ", "i").lower()


def _user_secrets(text: str) -> Iterator[Secret]:
    for pattern in _user_patterns:
        yield from (Secret(*match.span()) for match in pattern.finditer(text) if match[0])


def _find_secrets(text: str) -> Iterator[Secret]:
    """Every secret in a text, in no order. They may overlap."""
    yield from _user_secrets(text)
    lower = _lower_in_place(text)
    is_words_alone = _is_plain(lower.rstrip(".?")) and text.isascii() and "akia" not in lower
    if is_words_alone and not any(word in lower for word in _PASSWORD_WORDS):
        return
    yield from _formed_secrets(text, lower)
    yield from _random_secrets(text)
    yield from _named_secrets(text, lower)


def _hide(text: str, secrets: Iterable[Secret]) -> str:
    """`text` with one marker for each run of overlapping secrets. A marker that is already there stays whole."""
    spans = list(secrets)
    if not spans:
        return text
    spans += [Secret(start, start + len(REDACTED)) for start in _occurrences(text, REDACTED)]
    pieces, done = [], 0
    for secret in sorted(spans):
        if secret.start >= done:
            pieces += [text[done : secret.start], REDACTED]
        done = max(done, secret.end)
    return "".join(pieces) + text[done:]


def _redact(text: str) -> str:
    """`text` with its secrets replaced. Redact before clipping: half a secret is not recognised."""
    text = _printable(text)
    for _ in range(_REDACT_PASSES):
        redacted = _hide(text, _find_secrets(text))
        if redacted == text:
            break
        text = redacted
    return text


def _redact_names(text: str) -> str:
    """For paths and branches only the user's own patterns apply, since many such a name looks like a secret."""
    return _hide(text, _user_secrets(text)) if _user_patterns else text


def _quotable(text: str) -> str:
    return _inert(_redact(text))


def _asks_for(sentence: str, name: SecretName) -> bool:
    """Whether a sentence asks for a secret itself, and not how to hash it or where to keep it."""
    about = r"(?i)\W*(?:should|shall|how|where|why|(?:do|would) you (?:want|like|prefer)|want)\b"
    request = r"(?i)[?？:]\W*$|\b(?:paste|provide|send|enter|give|share|need|tell|type|know)\b|ください|请"
    next_word = _pattern(r" ([a-z]+)").match(sentence, name.end)
    is_english = sentence[name.start : name.end].lower().endswith(("password", "phrase", "key", "token", "secret"))
    if is_english and next_word and next_word[1] not in _FUNCTION_WORDS:  # "which password library"
        return False
    return bool(_pattern(request).search(sentence)) and not _pattern(about).match(sentence)


def _answer_needs(question: str) -> Iterator[int]:
    """For each secret that the end of a question names, the least `Look` that makes an answer that secret."""
    ending = "\n".join(_sentences(question[-_QUESTION_READ:])[-_QUESTION_SENTENCES:])
    if not _secret_names(ending, _lower_in_place(ending)):
        return
    for sentence in _redact(ending).split("\n"):  # as a saved scan has it
        for name in _secret_names(sentence, _lower_in_place(sentence)):
            yield name.needs.stated if _asks_for(sentence, name) else name.needs.near


def _redact_answer(question: str, answer: str) -> str:
    """`answer` without the password or token that `question` may have asked for. Any other is left to `_redact`."""
    least = min(_answer_needs(question), default=None)
    if least is None:
        return answer
    answer = _redact(answer)
    secrets = list(_loose_secrets(answer, 0, 300, max(least, Look.NUMBERED)))
    one_word = r"""(?i)\s*(?:(?:sure|ok|yes|it['’]?s|it is|use|try|just)[,:]? ){0,3}["'`]?(\S+?)["'`.]{0,2}\s*"""
    bare = _pattern(one_word).fullmatch(answer[:300])
    if bare and _look(bare[1]) >= least:
        secrets.append(Secret(*bare.span(1)))
    return _hide(answer, secrets)


def _compile_user_pattern(source: str) -> re.Pattern[str]:
    try:
        pattern = re.compile(source, re.MULTILINE)
    except (re.error, OverflowError, RecursionError, ValueError) as error:
        raise Problem(f"is not a regular expression: {error}") from None
    if any(not match[0] for sample in ("", "Some words, 12.") for match in pattern.finditer(sample)):
        raise Problem("matches the empty string")
    return pattern


def _set_redact_patterns(sources: Iterable[str]) -> list[str]:
    """Have the user's patterns redacted from now on, and say what is wrong with each that cannot be used.

    A pattern is named by its number, since it may spell out a secret.
    """
    _user_patterns.clear()
    problems = []
    for number, source in enumerate(sources, 1):
        try:
            _user_patterns.append(_compile_user_pattern(source))
        except Problem as problem:
            problems.append(f'pattern {number} of "redact" {problem}')
    return problems


# ==== Pastes ==========================================================================================================

_MACHINE_LINE = r"""(?x)
    \s{0,9} (?:
        [>$│|⎿●⏺❯✗✓×{}] | @@ | \+\+\+                     # a quotation, a shell prompt, a table, a diff
      | // | /\* | \#[ ][a-z]                             # a comment
      | (?:def|class|func|fn|const|import) [ ] \S{1,60} (?: $ | [ (:]\W )
      | at[ ]\S{1,99}[ ]\( | File[ ]" | Traceback | E[ ]{3}
      | \S{1,200} :\d+ [:)]                               # src/app.py:12:
      | \[? \d\d(?:\d\d)? [-:/] \d\d [-:/] \d\d           # a date or a time
      | \[ (?: \w{2,12} | [\d. ]{3,14} ) \] [ ] (?![Dd]o|[Nn]ever)  # [worker] started
      | (?i: [\w.]{0,40} (?:error|warning|exception) | fatal|panic|hint|help|remote|usage|info|debug )
        (?: \[\w{1,9}\] )? :                              # KeyError: or error[E0382]:
      | (?: ERROR | WARN(?:ING)? | INFO | DEBUG | FAIL(?:ED)? | PASS(?:ED)? ) \b
      | npm [ ] (?:WARN|ERR|warn|err)
    )
  | (?: [ ]{4} | \t ) \s{0,40} [^\s\d*•-]                 # indented, and no list item
"""
# What stands before a colon when the words after it are someone else's, or a text that the user wants written.
_RELAYING_VERBS = _set("said says wrote writes suggested suggests recommended recommends replied answered sent")
_NOT_RELAYING = _set("i ive we weve you it as have just already that error log")  # before such a verb: "as I said:"
_LETTERS = _set("this email mail message reply answer letter back")  # before "from"
_DICTATING = (
    " should say", " should read", " to say", " to read", " text to", " message to", " label to", " banner to",
    " copy to", " title to", " tooltip to", " wording to", " string to", " prompt to",
)  # fmt: skip
_GREETINGS = ("hi ", "hi,", "hello", "dear ", "hey ")
_SIGN_OFFS = ("regards", "best", "kind regards", "thanks", "cheers", "sincerely")
_FENCE = "```"
_LONGEST_LETTER = 60  # lines
_LONGEST_INTRODUCTION = 70  # characters before the colon of relayed words
_SHOWN_PASTE_LINES = 5  # a paste with more lines or more characters than these becomes a pointer
_SHOWN_PASTE_SIZE = 400
_POINTER_TOKENS = 24


class Passage(NamedTuple):
    """Neighbouring lines of a message that have one source."""

    source: str  # own, relayed (someone else's prose) or machine (code, a log, or marked as a paste)
    lines: list[str]


def _is_machine_line(line: str) -> bool:
    """Whether a line of a message looks like a log, a trace, a diff, code or quoted text."""
    return bool(_pattern(_MACHINE_LINE).match(line)) or line.rstrip().endswith(("{", ");", "};"))


def _is_prose(line: str) -> bool:
    return bool(line.strip()) and _FENCE not in line and not _is_machine_line(line)


def _relayed_length(following: Sequence[str]) -> int:
    """How many lines are the relayed text: a letter up to its sign-off, else a paragraph. Machine output is neither."""
    lines = [line.lower() for line in following]
    start = next((index for index, line in enumerate(lines) if line.strip()), 0)
    if lines and lines[start].startswith(_GREETINGS):
        start = next((index for index, line in enumerate(lines) if line.startswith(_SIGN_OFFS)), start)
    return start + len(list(takewhile(_is_prose, following[start:])))


def _is_relaying(before_colon: str) -> bool:
    """Whether words are like "Support wrote back", "the email from the bank" or "the tooltip should say"."""
    words = _words(before_colon[-_LONGEST_INTRODUCTION:])
    if "translate" in words or " ".join(words).endswith(_DICTATING):
        return True
    return any(
        (word in _RELAYING_VERBS and previous not in _NOT_RELAYING) or (word == "from" and previous in _LETTERS)
        for previous, word in zip(words, words[1:])
    )


def _unfenced_passages(lines: list[str]) -> list[Passage]:
    passages = [Passage("own", [])]
    last_relayed = 0
    for number, line in enumerate(lines, 1):
        source = "own"
        if not line.strip():
            source = passages[-1].source
        elif _is_machine_line(line):
            source = "machine"
        elif number <= last_relayed:
            source = "relayed"
        elif line.rstrip().endswith(":") and _is_relaying(line):
            last_relayed = number + _relayed_length(lines[number : number + _LONGEST_LETTER])
        if source != passages[-1].source:
            passages.append(Passage(source, []))
        passages[-1].lines.append(line)
    return passages


def _typed_passages(text: str) -> Iterator[Passage]:
    """The passages of a text in which the client marked no paste."""
    lines: list[str] = []
    fenced = False
    for line in text.splitlines():
        if line.count(_FENCE) % 2 == 0:
            lines.append(line)
            continue
        before, _, after = line.partition(_FENCE)
        if fenced:
            yield Passage("machine", [*lines, before + _FENCE])
            lines = [after]
        else:
            yield from _unfenced_passages([*lines, before])
            lines = [_FENCE + after]
        fenced = not fenced
    if fenced:
        yield Passage("machine", lines)
    else:
        yield from _unfenced_passages(lines)


def _pasted_passages(text: str) -> list[Passage]:
    """What the client marked as a paste. Words typed right after a paste often land inside it, as its last line."""
    lines = text.strip().split("\n")
    if _is_prose(lines[-1]) and len(lines[-1]) <= _SHOWN_PASTE_SIZE:
        return [Passage("machine", lines[:-1]), Passage("own", lines[-1:])]
    return [Passage("machine", lines)]


def _passages(message: str) -> Iterator[Passage]:
    """A message's lines, all of them and in order, by who wrote them."""
    message = message.replace("\\\n", "\n")
    parts = [message]
    if "pasted_content" in message:
        parts = _pattern(r"</?pasted_content\b[^<>]{0,60}>").split(message)
    if not "".join(parts[::2]).strip():  # a paste with nothing around it is the message
        parts = ["\n".join(parts)]
    for index, part in enumerate(parts):
        yield from _pasted_passages(part) if index % 2 else _typed_passages(part)


def _filled(lines: Iterable[str]) -> list[str]:
    return list(filter(None, map(str.strip, lines)))


def _shown_lines(passage: Passage) -> list[str]:
    """The lines to quote of a passage that the user did not write: one pointer, if it is a long paste."""
    lines = _filled(passage.lines)
    short = len(lines) <= _SHOWN_PASTE_LINES and sum(map(len, lines)) <= _SHOWN_PASTE_SIZE
    if short or passage.source == "relayed":
        return lines
    first = next((line for line in lines if _FENCE not in line), "")
    opening = _clip(_quotable(first[:2000]), _POINTER_TOKENS)
    return [f"[paste, {_count(len(lines), 'line')}: {opening}]"]


# ==== Cues ============================================================================================================

# A sentence is read as terms: its words in lower case, without apostrophes and cut to six letters, single CJK
# characters, and these marks.
_OPENING = "^"  # before the word that opens a clause, where an imperative would stand
_PAUSE = ","  # any punctuation between clauses
_END = "$"
_TERM_LETTERS = 6
_FIRST_CJK = "\u3040"  # from here on, scripts put no spaces between words, or join endings to them

# Words that may stand before the opening of a clause.
_LEAD_INS = _set("""please pls plz ok okay also oh yes yeah yep well so now just hey btw fyi actually again important
    note remember rule reminder kindly ideally basically really simply definitely seriously still first lets good great
    cool thanks hmm ah alright right absolutely generally otherwise instead bitte""")
_CLAUSE_STARTS = _set(", and but then so though however or und aber et mais y pero mas и но а")
_BEFORE_OPENING = {word[:_TERM_LETTERS] for word in _LEAD_INS}
_BEFORE_CLAUSE = _set("please pls lets") | {word[:_TERM_LETTERS] for word in _CLAUSE_STARTS}
_RESPELT = {
    "dnt": "dont", "donot": "dont", "dotn": "dont", "nver": "never", "nevr": "never", "allways": "always",
    "alway": "always", "alwyas": "always", "alwasy": "always", "shoudl": "should", "shoud": "should", "onyl": "only",
    "u": "you", "ur": "your", "everytime": "every time", "shouldnt": "should not", "mustnt": "must not",
    "cannot": "cant", "nevermind": "never mind",
}  # fmt: skip
_QUOTATION_MARKS = {"`": "CODE", '"': "QUOTE"}
_SIGNS_OF_NAMES = (
    ("://", "URL"),
    *((sign, "PATH") for sign in "/\\"),
    *((sign, "CODE") for sign in "_.=({@"),
    *((sign, "NUMBER") for sign in "0123456789"),
)
_PAUSE_MARKS = ",;:.!?()—–。，、；：！？"
_WRAPPING = _PAUSE_MARKS + "*_[]<>¿¡…-"

# Phrases and what they suggest. `a/b` is either word, `…` is any words in between, and `|` or a line's end ends a
# phrase. An idiom suggests nothing and hides its words from the other rows. Of several kinds, the upper one counts.
_CUES = {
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
        anymore | after all | actually ^/,/lets | ^ switch … to/back | ^ forget/scratch/scrap/disregard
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
_FOREIGN_CUES = {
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
_RULE_KINDS = ("hold", "gate", "prohibition", "keep", "scope", "reserved", "habit", "preference", "requirement")
_REVISIONS = ("withdrawal", "retraction", "correction", "permit")
_GAP = "…"

# A message of these words alone agrees, thanks or greets: it asks for nothing by itself.
_NOD_WORDS = _LEAD_INS | _set("""y n no yup ya yea k kk nope nah sure let us go on ahead continue proceed carry keep
    going do it that this them both all one the a b c d option with and for sounds looks seems is its thats was fine
    perfect nice awesome excellent amazing brilliant lgtm approved agreed agree correct exactly thank you thx ty cheers
    much very lot work job done works worked try retry push ship commit merge apply next resume to me i like idea plan
    hi hello there claude yo morning got indeed makes sense lovely love way second third last why not course of fix
    start wait thing where left off make by your recommendation suggestion nicely appreciated helpful im lunch back in
    an hour minute minutes later tomorrow today bye night see brb ja weiter danke oui merci vas sí si dale gracias
    sim obrigado да давай спасибо продолжай 好 好的 继续 可以 是 谢谢 はい 続けて お願いします ありがとう 네 응 계속""")
_LONGEST_NOD = 80
_STOP_WORDS = _LEAD_INS.union(
    _CLAUSE_STARTS,
    _set("""the a an any all some this that these those it its to of in on at for from with by as about into is are was
    be been do does dont no not never always only must should can could may will would you your we our us i me my im ill
    ive they them what when if until unless before after yet there here have has had get make use using keep leave let
    add new want need said sure fine go ahead up out one thing things anything else more than ever forget scratch ignore
    earlier feel free anymore longer mind change file files code id like ask were youre which how"""),
)


class Cue(NamedTuple):
    """One phrase of the tables above."""

    rank: int  # its row's place
    label: str
    phrase: str
    foreign: bool


def _word_terms(word: str) -> list[str]:
    """The terms of one word in lower case."""
    if word in _RESPELT:
        return _RESPELT[word].split()
    if word.isascii() or max(word) < _FIRST_CJK:
        return [word[:_TERM_LETTERS]]
    spaced = "".join(f" {letter} " if letter >= _FIRST_CJK else letter for letter in word)
    return [part[:_TERM_LETTERS] for part in spaced.split()]


def _letter_or_break(character: str) -> str:
    if character.isalnum():
        return character
    return f" {_PAUSE} " if character in _PAUSE_MARKS else " "


def _bare_terms(bare: str) -> list[str]:
    """The terms of a chunk without the punctuation around it. All names of one sort, such as paths, are one term."""
    if bare.isalpha():
        return _word_terms(bare)
    if max(bare) < _FIRST_CJK:
        for sign, sort in _SIGNS_OF_NAMES:
            if sign in bare:
                return [sort]
    spaced = "".join(map(_letter_or_break, bare))
    return [term for word in spaced.split() for term in _word_terms(word)]


@lru_cache(50_000)
def _chunk_terms(chunk: str) -> tuple[str, ...]:
    """The terms of what stands between two spaces."""
    if chunk in _QUOTATION_MARKS.values():
        return (chunk,)
    chunk = chunk.lower().replace("'", "").replace("’", "")
    bare = chunk.strip(_WRAPPING)
    if not bare:
        return (_PAUSE,)
    terms = _bare_terms(bare)
    if chunk[0] == "(":
        terms.insert(0, _PAUSE)
    if chunk.rstrip("*_")[-1] in _PAUSE_MARKS:
        terms.append(_PAUSE)
    return tuple(terms)


def _without_quotations(text: str) -> str:
    """`text` with one word for each piece of code and each quotation: what they say is not the user's say."""
    text = text.replace("“", '"').replace("”", '"')
    for mark, name in _QUOTATION_MARKS.items():
        if mark in text and text.count(mark) % 2 == 0:
            text = f" {name} ".join(text.split(mark)[::2])
    return text


def _sentence_terms(text: str) -> list[str]:
    """A sentence's terms: "OK, don't touch src/db." gives `ok , ^ dont touch PATH $`."""
    terms = []
    opening = True
    for term in chain.from_iterable(map(_chunk_terms, _without_quotations(text).split())):
        if term in _BEFORE_CLAUSE:
            opening = True
        elif opening and term not in _BEFORE_OPENING:
            terms.append(_OPENING)
            opening = False
        terms.append(term)
    if terms[-1:] == [_PAUSE]:
        terms.pop()
    terms.append(_END)
    return terms


def _grams(terms: list[str]) -> set[str]:
    """Each term, and each pair of neighbours as `one+other`."""
    return {*terms, *map("+".join, zip(terms, terms[1:]))}


def _wordings(phrase: str) -> list[list[str]]:
    """The terms of each way to say a cue's phrase."""
    wordings: list[list[str]] = [[]]
    for slot in phrase.split():
        choices = [_word_terms(word) for word in slot.split("/")]
        wordings = [start + choice for start in wordings for choice in choices]
    return wordings


@cache
def _cue_index() -> dict[str, list[Cue]]:
    """The cues, by the term or pair of terms that they start with."""
    index: dict[str, list[Cue]] = {}
    for rank, (label, phrases) in enumerate(_CUES.items()):
        for foreign, row in (False, phrases), (True, _FOREIGN_CUES.get(label, "")):
            for phrase in filter(str.strip, row.replace("\n", "|").split("|")):
                cue = Cue(rank, label, phrase, foreign)
                for terms in _wordings(" ".join(phrase.partition(_GAP)[0].split()[:2])):
                    index.setdefault("+".join(terms[:2]), []).append(cue)
    return index


@cache
def _cue_parts(phrase: str) -> list[list[str]]:
    """A phrase's parts before and after its gap, each as the runs of terms that match it."""
    return [[f" {' '.join(terms)} " for terms in _wordings(part)] for part in phrase.split(_GAP)]


def _matching_run(phrase: str, line: str) -> str:
    """The terms of `line` that a phrase starts with, if all of the phrase is there."""
    starts, *later = _cue_parts(phrase)
    for start in starts:
        if start in line:
            rest = " " + line.partition(start)[2]
            if not later or any(end in rest for end in later[0]):
                return start
    return ""


def _cues(terms: list[str], grams: set[str]) -> list[Cue]:
    """The cues in a sentence, in the order of their rows."""
    index = _cue_index()
    starts = index.keys() & grams
    if not starts:
        return []
    line = f" {' '.join(terms)} "
    found = []
    for cue in sorted({cue for start in starts for cue in index[start]}):
        run = _matching_run(cue.phrase, line)
        if run and cue.label in ("idiom", "retraction"):  # "never mind" forbids nothing
            line = line.replace(run, " ")
        if run and cue.label != "idiom":
            found.append(cue)
    return found


def _is_nod(text: str) -> bool:
    """Whether a message only agrees, thanks, greets or says to go on."""
    return len(text) < _LONGEST_NOD and all(map(str.isdigit, set(_words(text)) - _NOD_WORDS))


@lru_cache(20_000)
def _word_stems(word: str) -> tuple[str, ...]:
    if word[-1] >= _FIRST_CJK:
        return tuple(word[index : index + 2] for index in range(len(word) - 1))
    if word in _STOP_WORDS:
        return ()
    return (word.removesuffix("ing").removesuffix("ed").rstrip("se")[:_TERM_LETTERS] or word,)


def _stems(text: str) -> set[str]:
    """What a sentence is about, roughly: its rarer words without their endings, and pairs of CJK characters."""
    return set().union(*map(_word_stems, _words(text)))


# ==== Weights =========================================================================================================

# Written by `make fit`; do not edit. After each number stand the features that add so many tenths to a score.
_WEIGHTS = """
+13: cue:rule
+12: cue:prohibition
+11: develo
+10: possib
+9: cue:fact cue:habit cue:requirement machin meanin use
+8: copilo cue:gate deploy is keep pro projec repo size:sentence1
+7: cue:keep outcom plans sequen size:message1 you
+6: antes ask before de expect github has once only window your
+5: ^+be ^+you approv are as automa be codex cue:step dev do docker each end:stop forked gh go implem longer
    need over para public reposi requir tdd throug typesc unless users utiliz workfl youre
+4: ^+for ^+we agains always any asking assume backen betwee build carefu chance checke client creden
    cue:permit das delega disagr discus do+not during em end:exclamation ensure env follow for+now git good
    ill in+PATH intern just+^ me meanin+commit mentio mirror not não page pr runner said ser servic
    size:message2 stays stick task tasks terms things to toolin trabal transf using web where why
+3: ,+lets ^+any ^+make ^+no ^+not ^+não about accept ainda along antes+de archit auto beside btw cada cat
    class classe code commit compat contex cue:redirect cycles data databa delive deprec during+the else
    encoun esta etc ever every finali focus for glance go+throug going hard harnes heres host i+have in+terms
    includ indivi is+CODE is+a its javasc later less lintin mainta mid mind mobile models names need+it needs
    no+longer note nothin number oh on onelin opus other others pipeli port positi pra precis primar privac
    procee produc projet questi ram really record redis report safe saved scale setup single size:message3
    size:sentence3 size:sentence4 softwa source stop strong style subage testes thats the+produc thinki thread
    to+change to+not track until user uv valida vc very way we+do were while work worker works yet+$ é か よ
+2: ,+please ,+so PATH+is URL ^+URL ^+cant ^+codex ^+e ^+each ^+follow ^+if ^+ignore ^+ill ^+im ^+includ
    ^+keep ^+nothin ^+plan ^+procee ^+redis ^+step ^+thats ^+typesc ^+use ^+utiliz a+new a+positi accoun act
    adapt add+$ addres agent+$ agents ai altera am am+the amount and and+then app app+, approa as+much ask+me
    at+the automa+$ availa avoid backwa be+part behavi+is being believ benchm bias binary branch+, branch+name
    browse bump camelc can+only change+when checke+out claude+code cluste come commit+$ commun concer consol
    consta contra coordi corres couple covere create+the criter cue:preference dashes days defini develo+$ did
    dont dont+have drop drop+the dry e each+other each+time easily eat edit else+$ emails endpoi engine englis
    entire+is errado erro etc+$ eventu everyw except execut facing faça featur featur+$ flow folder
    follow+this forgot forwar free fricti friend from from+there front fronte fyi got+a guidel handle has+to
    has:capitals hash helpin hope howeve html i+said id id+, if+it if+you ignore implem+this implme import in
    in+any in+mind instru interf into is+NUMBER is+checke is+curren is+deploy is+now is+where it+, it+for
    it+right item its+just just+got keep+going kept key+$ know langua larger leave level librar linux macos
    made main make make+sure manage master materi me+questi minor models+, most much+as name necess need+to
    never new+branch no nodes note+^ nothin+else now+, o of+data of+work often only+implem or org os our
    outcom+$ own passes per phase plan planni play port+NUMBER possib+$ possib+for presen princi privat
    projec+$ push+to put querie range rate react ready refer refere repo+, reques reusab review rode round
    rule run+CODE run+git runner+$ same+pr scope scratc second second+$ see+the send senten server servic+,
    servin sets should+run showca simple simpli sistem size:sentence5 small solid solve sounds stat state
    state+and step store suffic system só tablet tabs taken talks terms+of that+CODE the+benchm the+dev
    the+expect the+gh the+only the+plan the+repo the+source the+test the+way the+work there+are think+we
    this+in ticket time time+we to+CODE to+go truth upon urls usar use+PATH via we+are we+should week weve
    when when+you wherea whole will window+$ with words work+it work+to workfl+$ worktr write you+create
    you+do you+need you+try youll yourse youve zero こ そ や 使 境 意 方 環 直
+1: ,+also ,+well CODE CODE+of CODE+on CODE+that NUMBER+NUMBER NUMBER+or PATH PATH+but QUOTE+instea ^+assume
    ^+connec ^+contin ^+data ^+discus ^+entire ^+green ^+hard ^+heres ^+i ^+id ^+leave ^+list ^+lookin ^+read
    ^+reques ^+stick ^+using ^+valida ^+want ^+were ^+work ^+write a+consta a+good a+pr accept+$ ad adding
    addres+this agente along+the also+want always+use ambigu analyt anythi anythi+$ api+key apis are+made
    as+is as+possib as+you asking+me at at+a attach attach+to attack basic be+found be+great be+very become
    bit+more bound branch+from budget by+NUMBER can+also can+easily can+see change cheape check+it checkp+$
    ci+, claim cloud code+$ codeba collea commit+anythi compla compon connec contro conven cue:foreign
    cue:hold dashbo data+and data+for day db decomp design deskto detail+, deve did+you diff differ+is displa
    displa+$ do+in do+it e+a end ends entity env+, exactl execut+a experi+$ explic+$ fill fix+NUMBER
    follow+the for+URL for+future for+this front+end fronte+$ fuckin genera+a goal going+forwar got grab green
    guide has:name have have+to have+zero hey i+am i+can i+got i+will ideas im in+one in+our inspec instea
    instea+of instru+$ integr+it into+PATH is+as is+for is+instal is+really is+requir is+runnin issue+,
    it+didnt it+to just just+a known la launch leaks legacy lets+just lettin level+$ level+, list+,
    make+change make+that margin markdo+file mas match+the me+to meant+to meta minima minimu mocks mode+$
    moment moment+$ monito naming needs+to new+change not+an not+edit notes number+in of+QUOTE of+my of+truth
    off+the only+have orches others+$ our+own over+the packag+name page+is part+of patter plan+and platfo
    please please+^ pr+$ pr+, pr+and prefix proble+, projec+, proof propos protot rather reckon recomm+on
    redesi refer+to relati review+$ review+, same+for self sem serial should+be someti sounds+good source+of
    starts state+$ style+$ sub subjec sure sync+$ system+$ takes taking task+$ team tests+, that+are that+in
    that+its that+will the+diff the+implem the+projec the+public the+servic the+tests the+versio them+$ this+,
    this+as this+way those throug+the to+build to+check to+do to+genera to+main to+my to+prompt to+resear
    to+restar to+store todas todos touch traces truth+$ try try+to tudo up+to update+all update+this
    user+facing uses+CODE using+CODE using+QUOTE want we+can we+ensure we+know we+not we+were weight well+^
    when+it why+its with+me work+in write+the yeah+^ yes+^ yet you+dont you+just you+see you+should け ち は
-1: CODE+as CODE+is NUMBER+for QUOTE+, ^+NUMBER ^+PATH ^+a ^+could ^+everyt ^+git ^+give ^+on ^+open ^+que
    ^+remove ^+should ^+since ^+tell ^+that ^+update ^+where ^+will ^+would a+CODE a+little able+to accord
    add+a add+the adopt again+$ again+, agora ah aligne all all+$ alread and+also anymor apps around arquiv
    attemp attrib audit back+to based+on behind better bit black brains branch+and bring bugs built call
    can+find captur cards carry cases charts check+if claude cli click cloned closed collec coming commit+,
    consis contin contin+$ copy couldn count criar cue:reserved data+is deleti depois direct+$ disabl discov
    distin do+you doc docs easy either email enhanc entire+cli errors especi este eu exerci exist expand
    explan expose extern fazer feels fields find first fixing for+CODE found full gitign give+me given
    go+ahead go+with gone good+^ havent head hit how+to http human i i+need if+its if+there implem+$ improv
    incorr index inside instea+^ integr is+it is+just is+there it+seems keep+the learni likely line+NUMBER llm
    local logic lost main+$ main+, make+the makes making matche maybe me+a merge migrat minha mise nas new
    not+have now+$ now+^ npm null of+CODE offeri ok ok+^ old one+$ open operat otherw out outlin outro outsta
    overal page+$ parent parse pass passed persis places plan+, player please+$ promis promot quick quite ran
    raw recomm redact redund ref regula reliab removi rename replay repo+$ repres rework rewrit saying says
    screen scroll securi seems+to severi short should+we sim simula size size:message4 size:sentence6 slow so
    someon soon sort space split ssh steps super tab tem test+, the+follow the+latest the+result the+second
    the+sessio the+table then+^ theyre this+one times timest to+make to+see to+this today tracke tracki unnece
    up updati use+CODE verbos way+to we+just we+need what+is when+the white wire wonder workin+in writin yep
    yes+, え せ た で ど れ ッ 存 示
-2: CODE+in NUMBER PATH+and QUOTE ^+CODE ^+all ^+before ^+check ^+commit ^+go ^+have ^+how ^+implem ^+is
    ^+move ^+see ^+when ^+which a above agree all+of alrigh also also+^ anyway aparec appear argume artifa
    away axis b backgr basica been below best bootst both bottom bug cache calcul card chat circle clean
    cleanu colors como conden confli confus contai covera create+a cue:withdrawal custom decide deep delete
    descri determ dialog differ dispat does doesnt dont+need double down dropdo empty enviro exampl exists
    exit extrac fact fetch few files findin flag fresh frozen funcio functi gemini groups guess had have+a
    health home i+think idle if+the indica initia instal is+the is:list is:prose issue it it+$ it+in ive json
    lets lets+^ lint loaded logo logs look+at lot make+it match may means medium merged mergin method module
    mostra move multi multip next nice not+be notice okay one option ou passin person plugin point por post
    pre previo progra provid push re refs releas remain remove+the render reset respec respon resume right
    risk root sandbo search seen separa set should+not showin shown shows side simila size:message5 skip smoke
    so+^ someho someth somewh sorry stale status strate stuck such summar suppor sync tables tell ter testin
    tests+$ thanks that+we the+QUOTE the+agent the+curren the+data the+first the+last the+new timeou to+a
    to+add to+create to+fix toggle top trace trigge true turn use+the ux value values visibl vs wait wanted
    warnin when+i with+the work+on worked worth writte yaml yeah yes い き く す も ー 実
-3: ,+, ,+or BIAS ^+create ^+push able add again ahead apenas calls check checkp checks clear close column
    config confir correc cue:retraction da date draft duplic enable explai fail feel field file fine fix
    for+the get header high image in+the intera invest is+not left lines little looks manual mean metada
    modifi more now object of+the output prompt proper rebase relate return revert row seeing settin show
    succes table tela text the the+CODE thing this+$ to+the tool total type um valid view was we+have x さ て の
    ま を
-4: NUMBER+, ^+can added agent an anothe back based can+you color comman compar curren define ele even failed
    filter give group hook hooks inform last log missin na remote runs see since some still take then there
    transc update whats wrong
-5: but case conten could create gettin help latest like messag they think this would
-6: cue:hearsay end:question if look select target which
-7: button error how is:item remove seems sessio size:sentence2 these
-8: end:colon what
-9: cue:doubt
-10: $
-13: ^
-17: is:question
"""


# ==== Sentences =======================================================================================================

_NOT_THE_USERS = -20.0  # the score of a machine's or someone else's words, below any of the user's own
_RULE_SCORE = -1.5  # from here on, a sentence with a cue reads as a rule
_LASTING_SCORE = 0.0
_LONGEST_LASTING = 200  # characters, as are the next three
_LONGEST_SENTENCE = 400
_LONGEST_JOINED_LIST = 360
_LONGEST_HARD_RULE = 300
_MOST_JOINED_ITEMS = 6
_MOST_HARD_RULES = 6
_MEMORY_READ = 40_000  # characters of a CLAUDE.md
_USUAL_FEATURES = 25
_PULL_OF_MESSAGE = 0.3  # how far a score moves towards its message's mean: what matters comes in company
_LEANING_TERMS = 7  # a pronoun this early in a sentence points at the sentence before

_ASKING = _set("what why how where which who whats hows is are was does did has should shall am isnt arent doesnt")
_ENDINGS = {".": "end:stop", "!": "end:exclamation", "?": "end:question", ":": "end:colon"}
_POLITE = _set("can+you could+you would+you can+we could+we please")
_PRONOUNS = _set("it its them they theyre otherw")
_POINTING = _set("^+this ^+that ^+thats ^+these ^+those this+$ that+$ those+$ there+$")


class Sentence(NamedTuple):
    """One sentence of a message, or a short list with its lead-in, and what it means for later work."""

    text: str  # verbatim, but a long paste is a pointer
    score: float  # the log-odds that the model will need it later
    kind: str = ""  # one of `_RULE_KINDS`, if it reads as a rule
    revises: str = ""  # one of `_REVISIONS`, if it may take something back
    lasting: bool = False  # plainly worded as a constraint, and not for one step
    leans: bool = False  # needs the sentence before it, or its list's lead-in


class Piece(NamedTuple):
    """A sentence that is cut out but not yet judged."""

    text: str
    role: str = "prose"  # or list (with its lead-in), item (under a lead-in), bullet (under none) or other (not own)


class Reading(NamedTuple):
    """What the wording of one of the user's own sentences shows."""

    terms: list[str]
    labels: list[str]  # of its cues, in the order of their rows
    asks: bool
    features: set[str]


def _is_bullet(line: str) -> bool:
    if line[:1].isdigit():
        return line[:5].lstrip("0123456789").startswith((". ", ") "))
    return line.startswith(("- ", "* ", "• "))


def _is_lead_in(line: str) -> bool:
    return line.rstrip("*").endswith((":", "：")) or line.startswith("#")


def _split_run_on(sentence: str) -> list[str]:
    """A sentence in parts that are short enough to quote, cut between clauses where it has any."""
    if len(sentence) <= _LONGEST_SENTENCE:
        return [sentence]
    parts = []
    start = 0
    while len(sentence) - start > _LONGEST_SENTENCE:
        low, high = start + _LONGEST_SENTENCE // 3, start + _LONGEST_SENTENCE * 3 // 4
        cuts = (sentence.find(mark, low, high) for mark in ("; ", ", and ", ", but ", " and ", ", ", "，", " "))
        end = next((cut + 1 for cut in cuts if cut >= 0), high)
        parts.append(sentence[start:end])
        start = end
    parts.append(sentence[start:])
    return _filled(parts)


def _line_pieces(line: str, role: str) -> Iterator[Piece]:
    """A line's sentences. Those within a quotation, or after words that pass something on, are not the user's."""
    paired = line.count('"') % 2 == 0
    quoted = False
    for sentence in _sentences(line):
        if _passes_on_a_rule(sentence):
            role = "other"
        toggles = paired and sentence.count('"') % 2 == 1
        within = quoted or (toggles and sentence[0] == '"')
        for part in _split_run_on(sentence):
            yield Piece(part, "other" if within else role)
        quoted ^= toggles


def _passes_on_a_rule(sentence: str) -> bool:
    """Whether a sentence is like "The tooltip should say: never leave the oven on"."""
    introduction, colon, rest = sentence.partition(": ")
    if not (colon and _is_relaying(introduction)) or " from now" in introduction:
        return False
    return bool(_first_of(_read_wording(rest[:_LONGEST_SENTENCE]).labels, _RULE_KINDS))


def _list_pieces(line: str, items: list[str]) -> Iterator[Piece]:
    """A line and the list items after it. A short list is one piece with its lead-in, since neither stands alone."""
    *before, last = _line_pieces(line, "bullet" if _is_bullet(line) else "prose")
    yield from before
    joined = "\n".join([last.text, *items])
    if 0 < len(items) <= _MOST_JOINED_ITEMS and len(joined) <= _LONGEST_JOINED_LIST:
        yield Piece(joined, "list")
        return
    yield last
    for item in items:
        yield from _line_pieces(item, "item")


def _own_pieces(passage: Passage) -> Iterator[Piece]:
    lines = _filled(passage.lines)
    start = 0
    while start < len(lines):
        end = start + 1
        if _is_lead_in(lines[start]):
            while end < len(lines) and _is_bullet(lines[end]):
                end += 1
        yield from _list_pieces(lines[start], lines[start + 1 : end])
        start = end


def _message_pieces(message: str) -> list[Piece]:
    if message[:1].isalpha() and "\n" not in message and ":" not in message and "<" not in message:
        return list(_line_pieces(message, "prose"))  # the usual message, which can hold no paste
    pieces: list[Piece] = []
    for passage in _passages(message):
        if passage.source == "own":
            pieces += _own_pieces(passage)
        else:
            pieces += [Piece(line, "other") for line in _shown_lines(passage)]
    return pieces


def _only_asks(text: str, terms: list[str], grams: set[str]) -> bool:
    """Whether a sentence is a question. "Can you keep it small?" is a request."""
    opening = terms[terms.index(_OPENING) + 1] if _OPENING in grams else ""
    if text.rstrip("!) ").endswith(("?", "？", "吗", "か。")):
        return _POLITE.isdisjoint(grams) and opening not in ("dont", "never")
    return opening in _ASKING and not text.endswith((".", "!", ":"))


def _form_features(text: str) -> Iterator[str]:
    """What the terms do not show: how a sentence ends, and whether it names something or shouts."""
    if text[-1:] in _ENDINGS:
        yield _ENDINGS[text[-1]]
    rest = text.partition(" ")[2]
    if not rest.islower():
        words = [word for word in rest.split() if len(word) > len("OK")]
        if any(map(str.istitle, words)):
            yield "has:name"
        if any(map(str.isupper, words)):
            yield "has:capitals"


def _cue_features(cues: list[Cue], asks: bool) -> Iterator[str]:
    if asks:
        yield "is:question"
    for cue in cues:
        yield f"cue:{cue.label}"
        if cue.label in _RULE_KINDS and not asks:
            yield "cue:rule"
            if cue.foreign:
                yield "cue:foreign"


def _read_wording(text: str) -> Reading:
    unmarked = text
    if _is_bullet(text) or text.startswith("/"):  # a clause opens after a list marker or a slash command
        unmarked = text.partition(" ")[2]
    terms = _sentence_terms(unmarked)
    features = _grams(terms)
    cues = _cues(terms, features)
    asks = _only_asks(text, terms, features)
    features.update(_form_features(unmarked))
    features.update(_cue_features(cues, asks))
    return Reading(terms, [cue.label for cue in cues], asks, features)


def _readings(pieces: list[Piece]) -> Iterator[Reading]:
    """A reading of each piece, with features for its own size and its message's, in powers of two."""
    message_size = f"size:message{len(pieces).bit_length()}"
    for piece in pieces:
        if piece.role == "other":
            yield Reading([], [], False, set())
            continue
        reading = _read_wording(piece.text)
        reading.features.update((message_size, f"size:sentence{len(reading.terms).bit_length()}", f"is:{piece.role}"))
        yield reading


def _feature_value(features: set[str]) -> float:
    """What one feature of a sentence counts for. Among many it counts less, or length alone would decide."""
    return float((_USUAL_FEATURES / len(features)) ** 0.5)


def _log_odds(features: set[str]) -> float:
    weights = _weights()
    evidence = sum(filter(None, map(weights.get, features)))
    return (weights["BIAS"] + evidence * _feature_value(features)) / 10


@cache
def _weights() -> dict[str, int]:
    """Each feature's weight in tenths."""
    weights = {}
    weight = 0
    for word in _WEIGHTS.split():
        if word.endswith(":"):
            weight = int(word[:-1])
        else:
            weights[word] = weight
    return weights


def _first_of(labels: list[str], wanted: Sequence[str]) -> str:
    for label in labels:
        if label in wanted:
            return label
    return ""


def _points_back(reading: Reading) -> bool:
    return not (_PRONOUNS.isdisjoint(reading.terms[:_LEANING_TERMS]) and _POINTING.isdisjoint(reading.features))


def _rule_kind(labels: list[str], score: float) -> str:
    if score < _RULE_SCORE or _first_of(labels, ("withdrawal", "retraction", "hearsay")):
        return ""
    return _first_of(labels, _RULE_KINDS)


def _is_lasting(text: str, labels: list[str], score: float) -> bool:
    """Whether a rule is plain, whole, and not limited to one step."""
    if score < _LASTING_SCORE or len(text) > _LONGEST_LASTING or _is_lead_in(text.rpartition("\n")[2]):
        return False
    return not _first_of(labels, ("step", "hold", "doubt"))


def _judge_piece(piece: Piece, reading: Reading, follows: bool) -> Sentence:
    """What a piece means. It `follows` another of the same message."""
    if piece.role == "other":
        return Sentence(piece.text, _NOT_THE_USERS)
    score = _log_odds(reading.features)
    leans = piece.role == "item" or (follows and _points_back(reading))
    if reading.asks or not reading.labels:
        return Sentence(piece.text, score, leans=leans)
    kind = _rule_kind(reading.labels, score)
    lasting = bool(kind) and _is_lasting(piece.text, reading.labels, score)
    return Sentence(piece.text, score, kind, _first_of(reading.labels, _REVISIONS), lasting, leans)


def _judged_alone(text: str) -> list[Sentence]:
    """A message's sentences, each scored by its own words or by its list's lead-in."""
    pieces = _message_pieces(text)
    sentences: list[Sentence] = []
    lead_in = Sentence("", _NOT_THE_USERS)
    for piece, reading in zip(pieces, _readings(pieces)):
        sentence = _judge_piece(piece, reading, follows=bool(sentences))
        if piece.role != "item":
            lead_in = sentence
        elif lead_in.kind:  # under "Never:", each item is worth as much as a rule
            sentence = sentence._replace(score=max(sentence.score, lead_in.score))
        sentences.append(sentence)
    return sentences


def _read_message(text: str) -> list[Sentence]:
    """All of a message, in order, as judged sentences."""
    sentences = _judged_alone(text)
    own = {index: sentence.score for index, sentence in enumerate(sentences) if sentence.score > _NOT_THE_USERS}
    if len(own) > 1:
        mean = sum(own.values()) / len(own)
        for index, score in own.items():
            sentences[index] = sentences[index]._replace(score=score + _PULL_OF_MESSAGE * (mean - score))
    return sentences


def _redirects(text: str) -> bool:
    """Whether a message typed during a turn changes the course of the work, and is not a request on the side."""
    readings = _readings(_message_pieces(text))
    return any(_first_of(reading.labels, ("redirect", "retraction")) for reading in readings)


def _opens_without_a_rule(sentence: str) -> bool:
    """Whether a sentence has a second clause, and no rule's cue starts in its first."""
    terms = _sentence_terms(sentence)
    openings = [place for place, term in enumerate(terms) if term == _OPENING]
    if len(openings) < 2:
        return False
    first, rest = " ".join(terms[: openings[1]]), " ".join(terms)
    cues = [cue for cue in _cues(terms, _grams(terms)) if cue.label in _RULE_KINDS]
    return not any(_matching_run(cue.phrase, f" {rest} ") in f" {first} " for cue in cues)


def _hard_rules(memory: str) -> list[str]:
    """The firmest rules of a CLAUDE.md, in its order."""
    sentences = _judged_alone(memory[:_MEMORY_READ].replace("**", ""))
    rules = [sentence for sentence in sentences if sentence.kind and len(sentence.text) < _LONGEST_HARD_RULE]
    firmest = sorted(rules, key=lambda rule: -rule.score)[:_MOST_HARD_RULES]
    return [_quotable(rule.text.lstrip("-*• ")) for rule in rules if rule in firmest]


# ==== Shell ===========================================================================================================

_SUBSTITUTION = r"\$\((?:[^()]|\([^()]*\)?)*\)?"
# Every closing quote and bracket is optional, so a match never fails and never backtracks.
_SHELL_TOKEN = rf"""(?sx)
      \#[^\n]* | \\\r?\n                                          # a comment, or a line that goes on
    | (?P<redirect> [\d&]? (?: >[>&|]? | <<< | <[<&]? ) )
    | (?P<joint> && | \|\| | [;&|\n()] ) &?
    | (?P<word> (?: [^\s"'\\;&|()<>$]+ | {_SUBSTITUTION} | \$ | \\[^\r\n] | '[^']*'?
                  | " (?: [^"\\$]+ | {_SUBSTITUTION} | \$ | \\. )* "? )+ )
"""
# A backslash before a letter, digit or dot stays, since it is more often part of a Windows path than an escape.
_SHELL_QUOTING = r"""(?s)'([^']*)'?|"((?:[^"\\]|\\.)*)"?|\\([^\w.])"""
_HEREDOC = r"""(?<!<)<<-?[ \t]*(['"\\]?)([A-Za-z_][\w.-]*)['"]?"""
_MAX_SHELL_LINE = 20_000  # characters that are read, outside heredocs
_MAX_SHELL_DEPTH = 4  # shells within shells

_SHELLS = _set("sh bash zsh dash ksh fish pwsh powershell")
# What only starts another command, with those of its options that take a value.
_WRAPPERS = {
    **dict.fromkeys("if then elif else while until do ! { } time nohup exec command builtin xvfb-run".split(), ""),
    **dict.fromkeys(("poetry run", "pipenv run", "pdm run", "hatch run", "bundle exec", "coverage run"), ""),
    **dict.fromkeys(("npx", "bunx", "npm exec", "pnpm exec", "pnpm dlx", "yarn exec", "yarn dlx"), "-p --package"),
    **dict.fromkeys(("uv run", "uvx"), "-p --python --with --from --extra --group --project --directory --package"),
    **dict.fromkeys(("mise exec", "mise x", "dotenv"), "-e -C"),
    **dict.fromkeys(("python", "py"), "-W -X"),
    **dict.fromkeys(_SHELLS, "-o -eo -euo"),
    "sudo": "-u -g",
    "env": "-u -C",
    "nice": "-n",
    "timeout": "-k -s",
    "xargs": "-I -n -P -L -d",
}
# What starts a command on the machine that its first operand names, with those of its options that take a value.
_REMOTE_WRAPPERS = {
    "ssh": "-i -p -o -l -F -J -L -R",
    "docker exec": "-e -u -w --env --user --workdir",
    "docker compose exec": "-e -u -w --env --user --workdir",
    "docker-compose exec": "-e -u -w --env --user --workdir",
    "kubectl exec": "-n -c --namespace",
}
_WRAPPER_STARTS = frozenset(name.partition(" ")[0] for name in (*_WRAPPERS, *_REMOTE_WRAPPERS))

_LOOKERS = _set("""ls cat head tail grep egrep rg ag find fd tree wc pwd cd echo printf which type file stat du df diff
    cmp sort uniq cut tr awk sed jq nl less basename dirname realpath readlink date ps lsof test [ [[ true sleep for
    done fi xxd od column printenv whoami uname""")
_GIT_LOOKERS = _set("""status log diff show blame grep ls-files ls-tree ls-remote rev-parse rev-list cat-file describe
    shortlog merge-base reflog check-ignore for-each-ref show-ref""")
# Subcommands of git that only list when they stand alone or before one of `_LISTING_WORDS`.
_GIT_LISTERS = _set("branch tag remote worktree config")
_LISTING_WORDS = _set("list show view diff status checks -a -r -v -vv -l --list --show-current --contains --get")
_WRITING_OPTIONS = {"sed": ("-i", "--in-place"), "find": ("-delete", "-exec", "-ok"), "sort": ("-o",)}


class ShellCommand(NamedTuple):
    """One simple command of a shell line."""

    program: str  # without its wrappers, folder or `.exe`; empty if there are only assignments or redirects
    arguments: tuple[str, ...] = ()  # unquoted
    prefix: tuple[str, ...] = ()  # the assignments and wrappers before the program, and the program as it was spelt
    text: str = ""  # as written, without redirects
    folder: str = ""  # where the line had gone with `cd`
    joint: str = ";"  # what follows it: `&&`, `||`, `|`, `&` or `;`
    writes: tuple[str, ...] = ()  # the targets of `>` and `>>`, /dev/null too
    stdin: str = ""  # the body of its heredoc


def _cut_heredocs(line: str) -> tuple[str, dict[str, str]]:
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
        bodies[key] = "\n".join(takewhile(lambda row: row.strip() != mark, unread))
        return f"<<{key}"

    return "\n".join([_pattern(_HEREDOC).sub(cut, row) for row in unread]), bodies


def _unquote(word: str) -> str:
    if "'" not in word and '"' not in word and "\\" not in word:
        return word
    return _pattern(_SHELL_QUOTING).sub(lambda part: part[1] or part[3] or (part[2] or "").replace('\\"', '"'), word)


def _program_name(word: str) -> str:
    name = word.replace("\\", "/").rpartition("/")[2]
    if name.lower().endswith((".exe", ".cmd", ".bat")):
        name = name.lower().rpartition(".")[0]
    return "python" if name.rstrip("0123456789.") == "python" else name


def _past_options(words: Sequence[str], start: int, valued: str) -> int:
    """The place of the first word from `start` that is no option, no number and no value of an option in `valued`."""
    while start < len(words) and _pattern(r"-|[\d.]+[smh]?$").match(words[start]):
        if words[start] in valued.split():
            start += 1
        start += 1
    return start


def _past_wrapper(words: Sequence[str], start: int) -> int:
    """The place after the assignment or wrapper at `start`, or `start` if there is none."""
    if _pattern(r"\w+=").match(words[start]):
        return start + 1
    program = _program_name(words[start])
    if program not in _WRAPPER_STARTS or (program, *words[start + 1 : start + 2]) == ("command", "-v"):
        return start
    for end in range(start + 1, start + 4):
        name = " ".join([program, *words[start + 1 : end]])
        if name in _REMOTE_WRAPPERS:
            host = _past_options(words, end, _REMOTE_WRAPPERS[name])
            return _past_options(words, host + 1, "")
        if name in _WRAPPERS:
            after = _past_options(words, end, _WRAPPERS[name])
            runs_code = program == "python" and (after >= len(words) or words[after - 1] in ("-c", "-"))
            return start if runs_code else after
    return start


def _simple_command(written: list[str], redirects: list[tuple[str, str]], bodies: dict[str, str]) -> ShellCommand:
    words = [_unquote(word) for word in written]
    start = 0
    while start < len(words) and (after := _past_wrapper(words, start)) > start:
        start = after
    writes, stdin = [], ""
    for sign, target in redirects:
        if "<<" in sign:
            stdin = bodies.get(target, target)
        elif ">" in sign and not sign.endswith("&"):
            writes.append(target)
    program = _program_name("".join(words[start : start + 1]))
    arguments, prefix = tuple(words[start + 1 :]), tuple(words[: start + 1])
    return ShellCommand(program, arguments, prefix, " ".join(written), writes=tuple(writes), stdin=stdin)


def _split_shell(line: str) -> Iterator[tuple[ShellCommand, list[str], str]]:
    """Each stretch of a line between two joints: its command, its words as written, and the joint after it."""
    line, bodies = _cut_heredocs(line)
    words: list[str] = []
    redirects: list[tuple[str, str]] = []
    pending = ""
    for redirect, joint, word in (*_pattern(_SHELL_TOKEN).findall(line[:_MAX_SHELL_LINE]), ("", "\n", "")):
        if joint:
            yield _simple_command(words, redirects, bodies), words, joint
            words, redirects = [], []
        elif word and pending:
            redirects.append((pending, _unquote(word)))
        elif word:
            words.append(word)
        pending = redirect


def _inner_script(command: ShellCommand) -> str:
    """The shell line that a command hands to another shell, as `bash -c`, `ssh` and `bash <<EOF` do."""
    wrappers = set(map(_program_name, command.prefix))
    if "ssh" not in wrappers and wrappers.isdisjoint(_SHELLS):
        return ""
    if not command.prefix or _pattern(r"[\s;]").search(command.prefix[-1]) is None:
        return "" if command.program else command.stdin
    return command.prefix[-1]


def _substitutions(words: list[str]) -> Iterator[str]:
    for word in words:
        if "$(" in word and not word.startswith("'"):
            yield from (found[2:] for found in _pattern(rf"(?<!\\){_SUBSTITUTION}").findall(word))


def _with_inner_commands(command: ShellCommand, words: list[str], depth: int) -> Iterator[ShellCommand]:
    """What runs for one command: its `$(…)`, then itself or the script that it hands on."""
    if depth >= _MAX_SHELL_DEPTH:
        return
    for script in _substitutions(words):
        yield from _parse_shell(script, command.folder, depth + 1)
    if script := _inner_script(command):
        for inner in _parse_shell(script, command.folder, depth + 1):
            yield inner._replace(prefix=command.prefix[:-1] + inner.prefix, writes=inner.writes + command.writes)
    elif command.program or command.writes:
        yield command


def _changed_folder(command: ShellCommand) -> str:
    import posixpath

    target = "".join(command.arguments[-1:]).replace("\\", "/")
    if target.startswith(("~", "$")) or ":" in target:
        return target
    return posixpath.normpath(posixpath.join(command.folder, target))


def _parse_shell(line: str, folder: str, depth: int) -> list[ShellCommand]:
    commands: list[ShellCommand] = []
    outer_folders = []
    for command, words, joint in _split_shell(line):
        if folder:
            command = command._replace(folder=folder)
        commands += _with_inner_commands(command, words, depth)
        if command.program in ("cd", "pushd"):
            folder = _changed_folder(command)
        if joint == "(":
            outer_folders.append(folder)
        elif joint == ")" and outer_folders:
            folder = outer_folders.pop()
        elif joint in ("&&", "||", "|", "&") and commands:
            commands[-1] = commands[-1]._replace(joint=joint)
    return commands


@lru_cache(256)
def _shell_commands(line: str) -> list[ShellCommand]:
    """The commands that a shell line runs, in order. The list is shared between callers, who must not change it."""
    return _parse_shell(line, "", 0)


def _git_words(command: ShellCommand) -> tuple[str, ...]:
    """A git command's words from its subcommand on."""
    return command.arguments[_past_options(command.arguments, 0, "-C -c --git-dir --work-tree") :]


def _git_commands(line: str) -> list[tuple[str, ...]]:
    if "git" not in line:
        return []
    return [words for command in _shell_commands(line) if command.program == "git" and (words := _git_words(command))]


def _written_files(command: ShellCommand) -> list[str]:
    return [target for target in command.writes if not target.startswith("/dev/") and target.lower() != "nul"]


def _git_only_looks(subcommand: str = "", first: str = "", *_: str) -> bool:
    if subcommand == "stash":
        return first in ("list", "show")
    return subcommand in _GIT_LOOKERS or (subcommand in _GIT_LISTERS and (not first or first in _LISTING_WORDS))


def _command_only_looks(command: ShellCommand) -> bool:
    if _written_files(command):
        return False
    if command.program == "git":
        return _git_only_looks(*_git_words(command))
    if command.program == "gh":
        return not _LISTING_WORDS.isdisjoint(command.arguments[:2])
    writing = _WRITING_OPTIONS.get(command.program, ())
    return command.program in _LOOKERS and not any(word.startswith(writing) for word in command.arguments)


def _only_looks(line: str) -> bool:
    """Whether every command of a line only reads."""
    return all(map(_command_only_looks, _shell_commands(line)))


def _subjects(line: str) -> set[str]:
    """What a line works on: the operands that look like a file's or another thing's name, without their folders."""
    operands = (
        word.rpartition("=")[2].replace("\\", "/").rstrip("/").rpartition("/")[2]
        for command in _shell_commands(line)
        if not _command_only_looks(command)
        for word in command.arguments
    )
    return set(filter(_pattern(r"(?=.*[A-Za-z])(?=.*\w[._:@-]\w)[\w.@][\w.:@-]{3,79}\Z").match, operands))


# ==== Checks ==========================================================================================================

# Programs that are a check by themselves, and what they check.
_CHECKERS = {
    **dict.fromkeys("pytest py.test unittest tox nox jest vitest mocha ava karma rspec phpunit pest ctest bats "
                    "gotestsum playwright cypress".split(), "test"),
    **dict.fromkeys("ruff flake8 pylint mypy pyright black eslint biome prettier stylelint golangci-lint staticcheck "
                    "rubocop phpstan shellcheck swiftlint pre-commit".split(), "lint"),
    **dict.fromkeys("tsc vue-tsc ninja javac rustc gcc g++ clang webpack xcodebuild msbuild".split(), "build"),
}  # fmt: skip
# Programs whose target or subcommand says whether they are a check. A task runner may stand for any other tool.
_TASK_RUNNERS = _set("make just task mise npm pnpm yarn bun rake turbo nx composer")
_TOOLCHAINS = _set("""go cargo deno dotnet mvn mvnw gradle gradlew swift mix zig flutter dart bazel cmake sbt stack
    cabal next vite rails manage.py node""")
# Programs with other work too, which are a check only by their first word.
_SUBCOMMAND_CHECKERS = _set("docker podman terraform tofu helm dbt mkdocs")
_CHECK_PROGRAMS = frozenset((*_CHECKERS, *_TASK_RUNNERS, *_TOOLCHAINS, *_SUBCOMMAND_CHECKERS))
_TARGETS = {
    **dict.fromkeys("test tests nextest spec e2e check ci verify --test".split(), "test"),
    **dict.fromkeys("lint vet clippy typecheck type tsc analyze validate".split(), "lint"),
    **dict.fromkeys("build compile all package assemble --build".split(), "build"),
}
_TARGET_REACH = 4  # a target is among this many first arguments
# Commands whose first two words mean something else than their target says. Empty: no check.
_ODD_TARGETS = {("npm", "ci"): "", ("cargo", "check"): "build", ("ruff", "format"): ""}
_NOT_A_RUN = _set("""--version version --help install i add remove get --write --collect-only --co --fixtures --no-run
    --list -list --listTests --list-tests --dry-run --showConfig -DskipTests""")
_QUIET_FLAGS = ("-v", "-q", "-x", "-s", "--tb", "--no-", "--verbose", "--quiet", "--color", "--reporter", "-count",
                "--silent", "--noEmit", "--run", "--all", "--workspace", "-j", "-race",
                "-timeout", "--maxfail")  # fmt: skip
_NAME_FILTERS = _set("-k -run -t -m")  # options that choose tests by name
_SETTING_UP = _set("cd pushd export set source .")  # commands that are never the reason why a line failed
_MAX_CHECK_OUTPUT = 100_000  # characters; past it only both ends are read
_MAX_FAILURES = 50

# What names a failure: the kind of check, a hint that must be in the output, and a pattern whose group is the name.
_FAILURE_NAMES = (
    ("test", "FAILED ", r"(?m)^FAILED (\S{1,200}\.py\S{0,200})"),  # pytest
    ("test", "ERROR ", r"(?m)^ERROR (\S{1,200}\.py\S{0,200})"),
    ("test", ": test", r"(?m)^(?:FAIL|ERROR): (test\w{0,200})"),  # unittest
    ("test", "--- FAIL", r"--- FAIL: (\S{1,200})"),  # go test
    ("test", "... FAILED", r"(?m)^test (\S{1,200}) \.\.\. FAILED"),  # cargo test
    ("test", "● ", r"(?m)^ {0,4}● (?!Console)(.{1,200})"),  # jest
    ("test", "FAIL ", r"(?m)^ {0,2}FAIL {1,3}(\S.{0,200})"),  # jest, vitest
    ("test", "not ok ", r"(?m)^ {0,8}not ok \d{1,6} (?:- )?(.{1,200})"),  # TAP
    ("test", "rspec ./", r"(?m)^rspec (\./\S{1,200})"),
    ("test", " FAILED", r"(?m)^(\w{1,99} > .{1,99}) FAILED"),  # gradle
    ("test", "Failed ", r"(?m)^ {2}Failed ([\w.]{1,200}) \["),  # dotnet
    ("build", "error TS", r"(?m)^(\S{1,200})(?::| -) error TS"),  # tsc
    ("build", "--> ", r"(?m)^error.{0,300}\n {0,9}--> (\S{1,200})"),  # rustc
    ("build", ".go:", r"(?m)^(?:vet: )?(\S{1,200}\.go:\d{1,7}):\d{1,5}: "),
    ("lint", ": error", r"(?m)^(\S{1,200}:\d{1,7})(?::\d{1,5})?: error"),  # mypy, gcc, javac
    ("lint", "--> ", r"(?m)^[A-Z]{1,4}\d{3}.{0,300}\n {0,9}--> (\S{1,200})"),  # ruff
    ("lint", ".py:", r"(?m)^(\S{1,200}\.py:\d{1,7}):\d{1,5}: [A-Z]{1,4}\d"),  # flake8
    ("lint", "  error  ", r"(?m)^(\S{1,200}\.\w{1,6})\n {1,6}\d{1,7}:\d{1,5} {2,6}error"),  # eslint
)
# These three are searched in lower-case output, with a new line put before it.
_FAILURE_SIGN = r"""(?x)
      \n(?: fail\b | error(?:\[\w{1,9}\])?: | npm\ err | panic: )
    | \ (?<=[\d]\ )(?<!\D0\ ) (?: fail(?:ed|ing|ures?)? | errors? )\b     # a count that is not 0
    | \*\*\*\ .{0,200}error | build\ fail | task\ failed | \*\*\ test\ failed | elifecycle
"""
# A line that a tool prints once, when all of its run has passed.
_PASS_SIGNS = {
    "test": r"""(?x) \n[= ]*\d+\ pass(?:ed|ing)?\b | \n\ *tests:?\ +(?:\d+\ skipped,\ )?\d+\ passed | all\ tests\ passed
                   | \nok(?:\ \(.*)?\s*(?:\n|$) | ,\ 0\ failures | \n[#ℹ]\ fail\ 0 | \npassed! | build\ success
                   | \ndone\ \d+\ tests | 100%\ tests\ passed | test\ succeeded""",
    "lint": r"all checks passed|no issues found|\b0 (?:issues|errors|problems)|no offenses|\n *finished |all matched",
    "build": r"build succe|compiled successfully|built in \d|\n *finished |build complete|\b0 errors",
}
# A line that says so of one package or file. It counts only if no later failure can have been cut off.
_PARTIAL_PASS_SIGN = r"\n(?:ok\s|pass\b|test result: ok)"
_NEVER_RAN = ("command not found", ": not found", "is not recognized as", "missing script", "no rule to make target",
              "could not determine executable", "failed to spawn", "no tests ran", "no tests to run")  # fmt: skip


class Check(NamedTuple):
    """One test, build or lint command, cut out of a shell line."""

    command: str
    tool: str
    kind: str  # test, lint or build
    folder: str  # where the line went with `cd`
    scope: tuple[str, ...]  # the arguments that narrow it; none when it checks everything


class CheckRan(NamedTuple):
    """What a shell line proved about one check."""

    check: Check
    failures: tuple[str, ...] | None  # None if it visibly passed; empty if it failed and named nothing


def _target_kind(word: str) -> str:
    """What a target such as `test`, `test:unit` or `lint-go` checks, if anything."""
    return _TARGETS.get(word) or _TARGETS.get(_pattern(r"[-_:]").split(word)[0]) or _CHECKERS.get(word, "")


def _tool_and_kind(program: str, words: list[str]) -> tuple[str, str, list[str]]:
    """The tool that does the checking, what it checks (empty if nothing), and the words that are left to narrow it."""
    if program in _CHECKERS:
        return program, _CHECKERS[program], words
    target = next(filter(_target_kind, words[:_TARGET_REACH]), "")
    rest = [word for word in words if word != target]
    if target in _CHECKERS:
        return target, _target_kind(target), rest
    if target:
        return program, _target_kind(target), rest if target in _TARGETS else words
    default_target = program == "make" and _past_options(words, 0, "-C") >= len(words)
    return program, "build" if default_target else "", words


def _check_scope(words: list[str]) -> tuple[str, ...]:
    narrowing = (word for word in words if not word.startswith(_QUIET_FLAGS))
    paths = (word.removeprefix("./").removesuffix("...").rstrip("/") for word in narrowing)
    return tuple(path for path in paths if path not in ("", ".", "check"))


def _parse_check(command: ShellCommand) -> Check | None:
    if command.program not in _CHECK_PROGRAMS or not _NOT_A_RUN.isdisjoint(command.arguments):
        return None
    if command.program == "make" and "-n" in command.arguments:
        return None
    if command.program in _SUBCOMMAND_CHECKERS and "".join(command.arguments[:1]) not in _TARGETS:
        return None
    words = [word for word in command.arguments if word not in ("run", "--")]
    tool, kind, rest = _tool_and_kind(command.program, words)
    if "--check" not in words:
        kind = _ODD_TARGETS.get((command.program, "".join(command.arguments[:1])), kind)
    return Check(command.text, tool, kind, command.folder, _check_scope(rest)) if kind else None


def _checks_in_line(line: str) -> dict[int, Check]:
    """A line's checks, by their place among its commands. Most lines name no such program and are not parsed."""
    if _CHECK_PROGRAMS.isdisjoint(_pattern(r"manage\.py|py\.test|[\w+-]+").findall(line)):
        return {}
    return {place: check for place, command in enumerate(_shell_commands(line)) if (check := _parse_check(command))}


def _last_chain(commands: list[ShellCommand]) -> range:
    """The places of the commands that must all have succeeded if the line did."""
    pipefail = any(command.program == "set" and "pipefail" in command.arguments for command in commands)
    passing_on = ("&&", "|") if pipefail else ("&&",)
    start = len(commands) - 1
    if commands[start].joint == "&":
        return range(0)
    while start > 0 and commands[start - 1].joint in passing_on:
        start -= 1
    if start > 0 and commands[start - 1].joint == "||":
        start += 1
    return range(start, len(commands))


def _checks_own_failure(commands: list[ShellCommand], chain: range, checks: dict[int, Check]) -> bool:
    """Whether only a check can have made the line fail."""
    suspects = {place for place in chain if commands[place].program not in _SETTING_UP}
    return bool(suspects) and suspects.issubset(checks)


def _failure_names(output: str) -> dict[str, str]:
    """Each failing test or place that an output names, with the kind of check that prints it so."""
    found = ((kind, _pattern(pattern).findall(output)) for kind, hint, pattern in _FAILURE_NAMES if hint in output)
    return {name: kind for kind, names in found for name in names}


def _keeps_failures(pipe: ShellCommand, output: str) -> bool:
    """Whether a failure would still show after a check's output went through this command."""
    options = " ".join(pipe.arguments).lower()
    if pipe.program == "head":
        limit = _pattern(r"(?:-n ?|-)(\d{1,9})").fullmatch(options or "-10")
        return limit is not None and output.strip().count("\n") + 1 < int(limit[1])
    if pipe.program in ("grep", "egrep", "rg"):
        return "fail" in options and "-v" not in pipe.arguments
    return pipe.program in ("tail", "tee", "cat")


def _shows_pass(check: Check, commands: list[ShellCommand], shown: str) -> bool:
    """Whether an output without failures shows that the check, the first of `commands`, passed."""
    if _pattern(_PASS_SIGNS[check.kind]).search(shown):
        return True
    piped = len(list(takewhile(lambda command: command.joint == "|", commands)))
    if not all(_keeps_failures(pipe, shown) for pipe in commands[1 : piped + 1]):
        return False
    if check.kind == "test":
        return bool(_pattern(_PARTIAL_PASS_SIGN).search(shown))
    diverted = any(command.writes or command.joint == "&" for command in commands[: piped + 1])
    silent = shown.strip() in ("", "(bash completed with no output)")
    return piped > 0 and silent and not diverted  # builds and linters pass in silence


def _never_ran(checks: Iterable[Check], shown: str) -> bool:
    missing = (sign for check in checks for sign in (f"no module named {check.tool}", f"{check.tool}: no such file"))
    return any(sign in shown for sign in (*_NEVER_RAN, *missing))


def _blame(checks: list[Check], names: dict[str, str]) -> CheckRan:
    suspects = [check for check in checks if check.kind in names.values()] or checks
    command = " && ".join(check.command for check in suspects)  # of several, it is not known which one failed
    return CheckRan(suspects[-1]._replace(command=command), tuple(names)[:_MAX_FAILURES])


def _visible_passes(commands: list[ShellCommand], checks: dict[int, Check], shown: str) -> list[CheckRan]:
    passed: set[int] = set()
    for place in reversed(checks):
        let_next_run = commands[place].joint == "&&" and place + 1 in passed
        if let_next_run or _shows_pass(checks[place], commands[place:], shown):
            passed.add(place)
    return [CheckRan(checks[place], None) for place in sorted(passed)]


def _verdicts_from_output(line: str, checks: dict[int, Check], output: str | None, failed: bool) -> list[CheckRan]:
    """What the output proves about checks that no exit status of 0 vouches for. `failed`: one of them failed."""
    if output is None:
        return [_blame(list(checks.values()), {})] if failed else []
    output = _printable(_both_ends(output, _MAX_CHECK_OUTPUT))
    names, shown = _failure_names(output), "\n" + output.lower()
    if not names and _never_ran(checks.values(), shown):
        return []
    if names or failed or _pattern(_FAILURE_SIGN).search(shown):
        return [_blame(list(checks.values()), names)]
    return _visible_passes(_shell_commands(line), checks, shown)


def _verdicts(line: str, output: str | None, failed: bool) -> list[CheckRan]:
    """What a shell line proves about its checks. `output` is None where it was not seen, as for a background job.

    The exit status counts only where it is the check's own. Behind a pipe or another command, only the output does.
    """
    checks = _checks_in_line(line)
    if not checks:
        return []
    commands = _shell_commands(line)
    chain = _last_chain(commands)
    if failed:
        return _verdicts_from_output(line, checks, output, _checks_own_failure(commands, chain, checks))
    passed = [CheckRan(checks.pop(place), None) for place in chain if place in checks]
    if not checks:
        return passed
    return _verdicts_from_output(line, checks, output, failed=False) + passed


def _same_job(old: Check, new: Check) -> bool:
    """Whether two checks do the same work in the same place, whatever their scope."""
    if old.folder and new.folder and os.path.basename(old.folder) != os.path.basename(new.folder):
        return False
    if old.kind == new.kind:
        return old.tool == new.tool or not _TASK_RUNNERS.isdisjoint((old.tool, new.tool))
    return old.tool == new.tool and (old.kind, new.kind) == ("build", "test")  # tests that ran were built


def _scope_covers(new: tuple[str, ...], old: tuple[str, ...]) -> bool:
    if set(new).issubset(old):
        return True
    if not old or not _NAME_FILTERS.isdisjoint(new):
        return False
    inside = tuple(part + mark for part in new for mark in "/:")
    return all(part in new or part.startswith(inside) for part in old)


def _names_run(scope: tuple[str, ...]) -> list[str]:
    """The pieces of test names or paths that a narrowed run chose."""
    filters = [value for option, value in zip(scope, scope[1:]) if option in _NAME_FILTERS]
    pieces = "|".join(filters[:1] or scope).split("|")
    return [piece.strip("^$") for piece in pieces if len(piece) > 3 and not piece.startswith("-")]


def _still_failing(old: Check, names: Sequence[str], new: Check) -> list[str] | None:
    """The names of an earlier failure that a later run did not repeat, or None if it ran all of them again."""
    if not _same_job(old, new):
        return list(names)
    if _scope_covers(new.scope, old.scope):
        return None
    pieces = _names_run(new.scope)
    left = [name for name in names if not any(piece in name for piece in pieces)]
    return None if names and not left else left


# ==== Events ==========================================================================================================
# What a transcript can tell. Texts are as found: whoever stores or prints one redacts it.


class Said(NamedTuple):
    text: str
    how: str  # prompt, command (a skill's), goal (one that a Stop hook enforces), mid-turn, or compact (its argument)


class Unsaid(NamedTuple):
    """A queued message was taken back, or is about to arrive another way."""

    said_at: int


class Refused(NamedTuple):
    reason: str
    tool: str
    target: str  # the command, path or address
    while_running: bool


class Answered(NamedTuple):
    question: str
    answer: str


class HandedOver(NamedTuple):
    """The client made an approved plan the first prompt of a cleared context."""

    plan: str


class GoalCleared(NamedTuple):
    """The user ended what /goal had set."""


class Interrupted(NamedTuple):
    """The user stopped the assistant."""


class Woken(NamedTuple):
    """Something other than the user set the assistant going."""

    by_stop_hook: bool


class Replied(NamedTuple):
    text: str


class Called(NamedTuple):
    """The assistant called a tool, which may put a question to the user."""

    question: str = ""


class FileRead(NamedTuple):
    path: str


class FileEdited(NamedTuple):
    path: str


class ShellRan(NamedTuple):
    line: str
    failed: bool


class Committed(NamedTuple):
    id: str  # empty if git was told to be quiet
    subject: str
    amends: bool = False


class StashChanged(NamedTuple):
    change: str  # pushed, dropped or cleared


class SkillUsed(NamedTuple):
    name: str


class Todo(NamedTuple):
    id: str
    text: str  # this and the status are empty where an update leaves them as they were
    status: str


class TodosChanged(NamedTuple):
    todos: Sequence[Todo]
    whole_list: bool


class JobStarted(NamedTuple):
    id: str
    kind: str  # shell, agent, teammate, monitor or scheduled
    what: str


class JobEnded(NamedTuple):
    id: str
    status: str
    output: str | None = None  # None if it was not seen


class PlanChanged(NamedTuple):
    state: str  # draft, rejected or approved; empty when only its file was edited
    text: str = ""
    path: str = ""


class ModeSeen(NamedTuple):
    planning: bool


class Moved(NamedTuple):
    folder: str


class BranchSeen(NamedTuple):
    branch: str


class Began(NamedTuple):
    """The time of the first prompt, as the client wrote it."""

    timestamp: str


class FileOpened(NamedTuple):
    """The rows of a session's file start here; those before it are of the sessions that it came from."""

    session: str


class Compacted(NamedTuple):
    """The client replaced the conversation by a summary."""


class LineLost(NamedTuple):
    cause: str  # damaged or oversize


class LinkLost(NamedTuple):
    """The file of a session that this one came from is gone."""


class Output(NamedTuple):
    """What a command printed or a subagent reported."""

    source: str
    text: str


class Summarised(NamedTuple):
    text: str


class Moment(NamedTuple):
    """An event in its place."""

    at: int  # counts up from 1, and so serves as an id
    turn: int
    event: Any  # one of the records above, or a CheckRan; tell them by type, since equal tuples compare equal


# ==== Lines ===========================================================================================================
# A transcript's bytes to its rows.

_UNUSED_OPENINGS = (b'{"type":"api-request', b'{"type":"file-history-snapshot"')
_UNUSED_KINDS = rb'"(?:data|attachment)":\{"type":"(?:bash_progress|hook_progress|prompt_snapshot)"'
_HEAD_SIZE = 500  # bytes at the start of a row that say what it is
# Many rows end in a copy of a whole file or conversation. What starts such an end, and what closes the row without it.
_BULKY_ENDS = {
    b',"toolUseResult":{"filePath":': b"}",
    b',"toolUseResult":{"type":"text","file":': b"}",
    b',"normalizedMessages":': b"}}",
}
_BULKY_FROM = 3_000  # bytes in a row
_ROW_START, _UUID_KEY = b'{"parentUuid":', b'"uuid":"'
_IMAGE_DATA = rb'("(?:data|base64)": ?")[^"\\]+'  # a quote inside a JSON string is escaped, so no text can pose as this
_decode_json = json.JSONDecoder().raw_decode


def _lines(file: BinaryIO) -> Iterator[tuple[bytes | None, int]]:
    """Each line from the file's position on, with its size in the file; None for a line past the limit."""
    while line := file.readline(MEGABYTE):
        if len(line) < MEGABYTE or line.endswith(b"\n"):
            yield line, len(line)
        elif long_line := _rest_of_long_line(file, line):
            yield long_line


def _rest_of_long_line(file: BinaryIO, line: bytes) -> tuple[bytes | None, int] | None:
    """A long line without its images, which are dropped as they are read; None if it has no end yet."""
    size, piece = len(line), line
    while not piece.endswith(b"\n") and (piece := file.readline(MEGABYTE)):
        size += len(piece)
        if len(line) <= MAX_LINE:
            line = re.sub(_IMAGE_DATA, rb"\1", line + piece)
    if len(line) <= MAX_LINE:
        return line, size
    return (None, size) if piece else None


@cache
def _find_unused_kind() -> Callable[[bytes, int, int], object]:
    return re.compile(_UNUSED_KINDS).search


def _is_unused(line: bytes) -> bool:
    """Whether a row's first bytes show that the brief has no use for it. Most of a transcript's bytes are such rows."""
    return line.startswith(_UNUSED_OPENINGS) or bool(_find_unused_kind()(line, 0, _HEAD_SIZE))


def _last_uuid(line: bytes) -> str:
    """The id of a row that is not parsed; the client writes it after the row's body."""
    start = line.rfind(_UUID_KEY) + len(_UUID_KEY)
    return line[start : line.find(b'"', start)].decode("utf-8", "replace") if start >= len(_UUID_KEY) else ""


def _rows(line: bytes) -> list[dict[str, Any]] | None:
    """The rows on a line, where a client now and then writes two; None if the line is damaged."""
    text, rows = line.decode("utf-8", "replace"), []
    while text := text.lstrip("\ufeff \t\r\n"):
        try:
            row, end = _decode_json(text)
        except (ValueError, RecursionError):
            return None
        if not isinstance(row, dict):
            return None
        rows.append(row)
        text = text[end:]
    return rows


def _needed_rows(line: bytes) -> list[dict[str, Any]] | None:
    """The same, but a whole row of the client's is parsed only up to its bulky end."""
    if len(line) > _BULKY_FROM and line.startswith(_ROW_START) and line.endswith(b"}\n"):
        for opening, closing in _BULKY_ENDS.items():
            end = line.find(opening)
            if end > 0 and line.find(_ROW_START, end) < 0:
                rows = _rows(line[:end] + closing)
                if rows and "type" in rows[-1]:
                    rows[-1].setdefault("uuid", _last_uuid(line))
                    return rows
    return _rows(line)


def _row_of(line: bytes) -> dict[str, Any]:
    return next(iter(_rows(line) or ()), {})


def _row_at(file: BinaryIO, offset: int) -> dict[str, Any]:
    """An earlier row, read again."""
    position = file.tell()
    file.seek(offset)
    line, _ = next(_lines(file), (None, 0))
    file.seek(position)
    return _row_of(line or b"")


# ==== Typed text ======================================================================================================
# Which text in the user's role the user typed.

_CLIENT_OPENINGS = (
    "<local-command-", "<bash-", "<task-notification", "<agent-notification", "<teammate-message", "<tick>",
    "<cross-session-message", "<channel ", "<scheduled-task", "<ci-monitor", "<original-goal-and-constraints>",
    "[Request interrupted by", "[Image: ", "[Uncompact]", "[SYSTEM NOTIFICATION", '{"task_id"', "Tool loaded.",
    "Caveat: The messages below", "This session is being continued from", "Operation stopped by hook",
    "Stop hook feedback:", "SessionStart hook ", "SessionStart:", "Base directory for this skill:",
    "Unknown slash command:", "Unknown skill:", "Continue from where you left off.", "API Error:",
    "Another Claude session sent a message",
)  # fmt: skip
_CLIENT_TAGS = (
    "system-reminder", "ide_opened_file", "ide_selection", "ide_diagnostics", "user-prompt-submit-hook",
    "session-start-hook", "system_instruction", "system-instruction", "task-notification",
)  # fmt: skip
_HANDOVER = "Implement the following plan:"


def _between(text: str, tag: str) -> str:
    return text.partition(f"<{tag}>")[2].partition(f"</{tag}>")[0].strip()


def _texts(content: object) -> list[str]:
    """The texts in a message's content, which is a string or a list of blocks."""
    if isinstance(content, str):
        return [content]
    return [text for block in _array(content) if (text := _text(_object(block).get("text")))]


def _content_text(content: object) -> str:
    return "\n".join(_texts(content))


def _without_element(text: str, tag: str) -> str:
    """`text` less the elements of one tag, except those in the middle of a line, where the user may be quoting one."""
    head, *parts = text.split(f"<{tag}>")
    kept = [head]
    for part in parts:
        _, closed, after = part.partition(f"</{tag}>")
        in_mid_line = kept[-1].rstrip(" ")[-1:] not in ("", "\n", ">") and after.partition("\n")[0].strip()
        if closed and not in_mid_line:
            kept.append(after)
        else:
            kept.append(f"<{tag}>{part}")
    return "".join(kept)


def _without_client_tags(text: str) -> str:
    if "<" in text:
        for tag in _CLIENT_TAGS:
            text = _without_element(text, tag)
    return text.strip()


def _typed_part(block: str, vouched: bool) -> str:
    text = _without_client_tags(block)
    if text.startswith("<command-") and (name := _between(text, "command-name")):
        return f"/{name.lstrip('/')} {_between(text, 'command-args')}".strip()
    if text.startswith("<user-memory-input>"):
        return _between(text, "user-memory-input")
    if text.startswith("<bash-input>") and text.endswith("</bash-input>"):
        return ""
    if not vouched and (text.startswith(_CLIENT_OPENINGS) or block.lstrip().startswith("<task-notification")):
        return ""
    return text


def _typed(content: object, vouched: bool = False) -> str:
    """What the user typed in a message, a slash command as `/name arguments`.

    Older clients do not mark their own texts, so these are known by their openings, unless the client has `vouched`.
    """
    return "\n".join(filter(None, [_typed_part(block, vouched) for block in _texts(content)]))


def _is_marked_typed(row: dict[str, Any]) -> bool:
    marked = row.get("promptSource") == "typed" or _object(row.get("origin")).get("kind") == "human"
    return marked and not row.get("isMeta")


def _is_marked_untyped(row: dict[str, Any]) -> bool:
    return bool(
        row.get("isMeta")
        or row.get("isVisibleInTranscriptOnly")
        or row.get("promptSource") == "system"
        or _object(row.get("origin")).get("kind", "human") != "human"
    )


def _is_slash_command(text: str) -> bool:
    return text.startswith("/") and text.split(None, 1)[0].count("/") == 1


def _handed_over_plan(row: dict[str, Any], text: str) -> str:
    """The plan, if this is the prompt that the client writes when a plan is accepted with "clear context"."""
    if not text.startswith(_HANDOVER):
        return ""
    plan, footer, _ = text[len(_HANDOVER) :].partition("If you need specific details from before exiting plan mode")
    worded_as_the_clients = (footer or plan.startswith("\n\n#")) and not _is_marked_typed(row)
    return plan.strip() if row.get("planContent") or worded_as_the_clients else ""


# ==== Tool results ====================================================================================================
# What a call and its result prove.

WAKE_UP = "wake-up"  # the id of the one wake-up that the assistant can schedule
TEAM = "team"  # as a job's id, every teammate
MAX_OUTPUT = 20_000  # characters kept from the end of a background job's output
MAX_COMMAND = 2_000  # characters kept of a command
_EDIT_TOOLS = _set("Edit Write MultiEdit NotebookEdit")
_SHELL_TOOLS = _set("Bash PowerShell")
_PLAN_TOOLS = _set("ExitPlanMode exit_plan_mode")
_JOB_READERS, _JOB_ENDERS = (
    _set("BashOutput TaskOutput AgentOutputTool"),
    _set("KillShell KillBash TaskStop CronDelete"),
)
_REFUSALS = (
    "The user doesn't want to proceed with this tool use",
    "The user doesn't want to take this action",
    "Permission for this tool use was denied",
)
_WISH_TO_CLARIFY = "The user wants to clarify these questions"  # the client's words, given as the user's reason
_COMMIT_REPORT = r"(?m)^\[[^\]\n]{1,200} ([0-9a-f]{7,40})\] (.*)"  # [main 3f9c2ab] Add receipts
_SWITCH_REPORT = r"(?m)^Switched to (?:a new |and reset )?branch '(.{1,200})'"


class Result(NamedTuple):
    """A call with its outcome."""

    tool: str
    arguments: dict[str, Any]
    output: str
    details: dict[str, Any]  # the client's own record of the outcome

    def argument(self, *names: str) -> str:
        return _first_text(self.arguments, *names)


_CALLED = Called()


def _call_events(tool: str, arguments: dict[str, Any]) -> list[Any]:
    """What a call shows before it has a result."""
    if tool in _PLAN_TOOLS:
        draft = PlanChanged("draft", _text(arguments.get("plan")), _text(arguments.get("planFilePath")))
        return [draft, Called("Is the plan approved?")]
    if tool == "AskUserQuestion":
        return [Called(" ".join(_text(_object(asked).get("question")) for asked in _array(arguments.get("questions"))))]
    return [_CALLED]


def _refusal_reason(row: dict[str, Any], output: str) -> str | None:
    """The user's reason for refusing a call (empty if they gave none), or None if the error is no refusal."""
    if output.startswith(_REFUSALS):
        reason = _pattern(r"(?:[Tt]he user said|reason for the rejection):").split(output, maxsplit=1)[1:]
        said = "".join(reason).partition("\n\nNote: The user")[0]
        return _text(row.get("userFeedback")) or _without_client_tags(said)
    if _object(row.get("permissionDecision")).get("source") == "user_reject":
        return output  # through the SDK, the bare message
    if row.get("toolDenialKind") == "user-rejected":
        return _text(row.get("userFeedback"))
    return None


def _error_events(result: Result, row: dict[str, Any]) -> Iterator[Any]:
    yield _CALLED  # whatever it asked is no longer open
    reason = _refusal_reason(row, result.output)
    was_blocked = row.get("toolDenialKind") or result.output.startswith(
        ("<tool_use_error>", "Permission", "PreToolUse")
    )
    if reason is not None and reason.strip().startswith(_WISH_TO_CLARIFY):
        return
    if reason is not None:
        if result.tool in _PLAN_TOOLS:
            yield PlanChanged("rejected")
        target = result.argument("command", "file_path", "notebook_path", "url", "description")
        yield Refused(reason.strip(), result.tool, target, "stopped while running" in result.output.partition("\n")[0])
    elif result.tool in _SHELL_TOOLS and not was_blocked:
        yield from _ran_events(result, failed=True)
    elif result.tool in _JOB_READERS | _JOB_ENDERS and ("not running" in result.output or "found" in result.output):
        yield JobEnded(_job_id(result), "gone")


def _shell_events(result: Result) -> Iterator[Any]:
    if job := _text(result.details.get("backgroundTaskId")):
        yield JobStarted(job, "shell", result.argument("command")[:MAX_COMMAND])
    elif not (result.details.get("interrupted") or result.arguments.get("run_in_background")):
        yield from _ran_events(result, failed=False)


def _ran_events(result: Result, failed: bool) -> Iterator[Any]:
    line = result.argument("command")
    yield Output(line, result.output)
    yield ShellRan(line[:MAX_COMMAND], failed)
    for verdict in _verdicts(line, result.output, failed):
        if verdict.failures is None and result.details.get("hiddenRunFailure"):
            verdict = verdict._replace(failures=())
        yield verdict
    if "git" in line and any(word in line for word in ("commit", "stash", "checkout", "switch", "revert", "cherry")):
        commands = _git_commands(line)
        yield from _commit_events(commands, result.output, failed)
        yield from _branch_events(commands, result.output, failed)
        yield from _stash_events(commands, result.output, failed)


def _is_quiet(command: Sequence[str]) -> bool:
    return any(word == "--quiet" or (word.startswith("-") and word[1:].isalpha() and "q" in word) for word in command)


def _commit_events(commands: Sequence[Sequence[str]], output: str, failed: bool) -> list[Committed]:
    committing = [command for command in commands if command[:1] in (("commit",), ("revert",), ("cherry-pick",))]
    if not committing:
        return []
    amends = all("--amend" in command for command in committing)
    reported = [Committed(name, subject, amends) for name, subject in _pattern(_COMMIT_REPORT).findall(output)]
    if reported or failed or "nothing to commit" in output:
        return reported
    return [Committed("", "", amends) for command in committing if _is_quiet(command)]


def _branch_events(commands: Sequence[Sequence[str]], output: str, failed: bool) -> list[BranchSeen]:
    """The client's own note of the branch lags behind a checkout."""
    switching = [command for command in commands if command[:1] in (("checkout",), ("switch",))]
    if not switching:
        return []
    branches = _pattern(_SWITCH_REPORT).findall(output)
    if not (branches or failed or "fatal:" in output or "error:" in output):
        for command in switching:
            names_a_branch = command[0] == "switch" or "-b" in command or "-B" in command
            if names_a_branch:
                branches += [word for word in command[1:] if not word.startswith(("-", "$"))][:1]
    return [BranchSeen(branch) for branch in branches[-1:]]


def _stash_events(commands: Sequence[Sequence[str]], output: str, failed: bool) -> Iterator[StashChanged]:
    pushed = "Saved working directory" in output or not (failed or "No local changes" in output)
    dropped = "Dropped " in output or not (failed or "stash entry is kept" in output or "No stash" in output)
    for command in commands:
        if command[:1] != ("stash",):
            continue
        action = "".join(command[1:2])
        if pushed and (action in ("", "push", "save") or action.startswith("-")):
            yield StashChanged("pushed")
        elif dropped and action in ("pop", "drop", "branch"):
            yield StashChanged("dropped")
        elif action == "clear" and not failed:
            yield StashChanged("cleared")


def _is_plan_file(path: str) -> bool:
    folders = path.replace("\\", "/").split("/")[-3:-1]
    return path.endswith(".md") and folders[1:] == ["plans"] and folders[0].startswith(".") and "claude" in folders[0]


def _edit_events(result: Result) -> Iterator[Any]:
    if path := result.argument("file_path", "notebook_path"):
        yield FileEdited(path)
        if _is_plan_file(path):
            yield PlanChanged("draft" if result.tool == "Write" else "", result.argument("content"), path)


def _read_events(result: Result) -> Iterator[Any]:
    if path := result.argument("file_path"):
        yield FileRead(path)


def _agent_events(result: Result) -> Iterator[Any]:
    details, what = result.details, result.argument("description")
    if details.get("status") == "teammate_spawned":
        yield JobStarted(result.argument("name") or _first_text(details, "name", "teammate_id"), "teammate", what)
    elif details.get("isAsync") or details.get("status") == "async_launched":
        yield JobStarted(_text(details.get("agentId")), "agent", what)
    else:
        yield Output(f"agent: {what}", result.output)
        yield JobEnded(_text(details.get("agentId")), "completed")


def _monitor_events(result: Result) -> Iterator[Any]:
    job = _first_text(result.details, "taskId", "backgroundTaskId", "id")
    yield JobStarted(job, "monitor", result.argument("description", "command"))


def _schedule_events(result: Result) -> Iterator[Any]:
    job = WAKE_UP if result.tool == "ScheduleWakeup" else _text(result.details.get("id"))
    yield JobStarted(job, "scheduled", f"{result.argument('cron')} {result.argument('prompt', 'reason')}".strip())


def _job_id(result: Result) -> str:
    return result.argument("task_id", "shell_id", "bash_id", "agentId", "id")


def _job_report_events(result: Result) -> Iterator[Any]:
    report = _object(result.details.get("task")) or result.details
    status = _text(report.get("status")) or _between(result.output, "status")
    if status == "completed" and report.get("exitCode"):
        status = "failed"
    yield from _job_status_events(_job_id(result), status, result.output)


def _job_status_events(job: str, status: str, output: str | None = None) -> Iterator[JobEnded]:
    if job and status not in ("", "running", "pending"):
        yield JobEnded(job, status, output and output[-MAX_OUTPUT:])


def _notice_events(text: str) -> Iterator[JobEnded]:
    """The background work whose end a notification, or a teammate's message, announces."""
    for notice in text.split("-notification>")[1::2]:
        job = _between(notice, "task-id") or _between(notice, "agent-id") or _between(notice, "shell-id")
        status = _between(notice, "status")
        if status == "completed" and _pattern(r"exit code [1-9]").search(_between(notice, "summary")):
            status = "failed"
        yield from _job_status_events(job, status)
    for message in text.split('<teammate-message teammate_id="')[1:]:
        if '"shutdown_approved"' in message:
            yield JobEnded(message.partition('"')[0], "completed")


def _todo_write_events(result: Result) -> Iterator[Any]:
    listed = map(_object, _array(result.arguments.get("todos", result.details.get("newTodos"))))
    todos = [Todo(f"-{n}", _text(todo.get("content")), _text(todo.get("status"))) for n, todo in enumerate(listed)]
    yield TodosChanged(todos, whole_list=True)


def _task_list_events(result: Result) -> Iterator[Any]:
    if "tasks" in result.details:
        tasks = map(_object, _array(result.details["tasks"]))
        todos = [Todo(_text(task.get("id")), _text(task.get("subject")), _text(task.get("status"))) for task in tasks]
        yield TodosChanged(sorted(todos, key=lambda todo: (len(todo.id), todo.id)), whole_list=True)


def _task_create_events(result: Result) -> Iterator[Any]:
    task = _object(result.details.get("task")).get("id") or result.output.partition("#")[2].partition(" ")[0]
    yield TodosChanged([Todo(str(task), result.argument("subject"), "pending")], whole_list=False)


def _task_update_events(result: Result) -> Iterator[Any]:
    if result.details.get("success", "not found" not in result.output.partition("\n")[0]):
        todo = Todo(str(result.arguments.get("taskId")), result.argument("subject"), result.argument("status"))
        yield TodosChanged([todo], whole_list=False)


def _answer_events(result: Result) -> Iterator[Any]:
    """Each answer, with the note typed beside it."""
    answers, annotations = _object(result.details.get("answers")), _object(result.details.get("annotations"))
    for question in {**answers, **annotations}:
        chosen = _text(answers.get(question)) or ", ".join(map(_text, _array(answers.get(question))))
        note = _text(_object(annotations.get(question)).get("notes"))
        if answer := "\n".join(dict.fromkeys(filter(None, (chosen, note)))):
            yield Answered(question, answer)
    if response := _text(result.details.get("response")):
        yield Said(response, "mid-turn")
    yield Called()  # the question is no longer open


def _plan_approval_events(result: Result) -> Iterator[Any]:
    yield PlanChanged("approved", _text(result.details.get("plan")), _text(result.details.get("filePath")))
    yield Called()


_SUCCESS_READERS: dict[str, Callable[[Result], Iterable[Any]]] = {
    **dict.fromkeys(_EDIT_TOOLS, _edit_events),
    **dict.fromkeys(_SHELL_TOOLS, _shell_events),
    **dict.fromkeys(_PLAN_TOOLS, _plan_approval_events),
    **dict.fromkeys(("Agent", "Task"), _agent_events),
    **dict.fromkeys(("CronCreate", "ScheduleWakeup"), _schedule_events),
    **dict.fromkeys(_JOB_READERS, _job_report_events),
    **dict.fromkeys(_JOB_ENDERS, lambda result: [JobEnded(_job_id(result), "stopped")]),
    "TeamDelete": lambda result: [JobEnded(TEAM, "stopped")],
    "Monitor": _monitor_events,
    "Read": _read_events,
    "Skill": lambda result: [SkillUsed(result.argument("skill", "command"))],
    "TodoWrite": _todo_write_events,
    "TaskList": _task_list_events,
    "TaskCreate": _task_create_events,
    "TaskUpdate": _task_update_events,
    "AskUserQuestion": _answer_events,
    "EnterPlanMode": lambda result: [ModeSeen(planning=True)],
}


def _counts_for_parent(event: object) -> bool:
    """Whether what a subagent did belongs to the session's own state. Its TodoWrite list, for one, does not."""
    if isinstance(event, TodosChanged):
        return not event.whole_list
    return isinstance(event, (FileEdited, CheckRan, Committed, StashChanged, Refused, Answered, Output))


# ==== Transcript ======================================================================================================
# Rows to events.

MAX_QUEUED, MAX_OPEN_CALLS = 20, 200  # remembered while they wait for their delivery or result
_WAKING_OPENINGS = (
    "<task-notification", "<agent-notification", "<bash-notification", "<teammate-message", "<scheduled-task", "<tick>",
    "<system-", "[SYSTEM", "Another Claude session sent a message", "Stop hook feedback:",
)  # fmt: skip


class Rewound(Exception):
    """A rewind reaches back before the place where this reader started; read again from the top."""


class Queued(NamedTuple):
    """A message typed mid-turn."""

    at: int
    fingerprint: int
    waiting: bool


class HeldCommand(NamedTuple):
    """A slash command whose next rows have yet to show whose it is."""

    offset: int
    has_output: bool  # the client ran it itself


class Fork(NamedTuple):
    """The state before a prompt, to which a rewind returns."""

    moments: int
    turn: int


def _is_for_the_brief(moment: Moment) -> bool:
    return not isinstance(moment.event, (Output, Summarised))


def _unwrapped(row: dict[str, Any]) -> dict[str, Any]:
    """The subagent's row inside a progress row."""
    return _object(_object(row.get("data")).get("message"))


def _blocks(row: dict[str, Any]) -> list[dict[str, Any]]:
    content = _object(row.get("message")).get("content")
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [block for block in _array(content) if isinstance(block, dict)]


class Reader:
    """Reads rows into moments, in one pass, from the top or from where an earlier reader stopped.

    Only the moments that `keep` accepts are kept. `subagent_events` gives what a subagent's own file shows, by its id.
    With `of_subagent` the file is a subagent's, and its rows are the conversation.
    """

    file: BinaryIO

    def __init__(
        self,
        keep: Callable[[Moment], bool] = _is_for_the_brief,
        subagent_events: Callable[[str], Iterable[Any]] = lambda agent: (),
        of_subagent: bool = False,
    ) -> None:
        self.keep, self.subagent_events, self.of_subagent = keep, subagent_events, of_subagent
        self.moments: list[Moment] = []
        self.offset = self.at = self.turn = 0
        self.parsed_rows = 0
        self.folder = self.branch = ""
        self.queue: list[Queued] = []
        self.held: HeldCommand | None = None
        self.seen: set[int] = set()  # fingerprints of rows' ids, and of prompts' parents
        self.call_offsets: dict[str, int] = {}  # of the calls that have no result yet
        self.calls: dict[str, dict[str, Any]] = {}  # those of them that this reader has parsed
        self.forks: dict[int, Fork] = {}  # by the fingerprint of the prompt's parent
        self.resumed = False

    _SAVED = ("offset", "at", "turn", "parsed_rows", "folder", "branch", "queue", "held", "call_offsets")

    def save(self) -> dict[str, Any]:
        """All that `resume` needs besides `seen`; it holds none of the user's words."""
        return {name: getattr(self, name) for name in self._SAVED}

    def resume(self, saved: dict[str, Any], seen: Iterable[int]) -> None:
        vars(self).update({name: saved[name] for name in self._SAVED})
        self.queue = list(map(Queued._make, self.queue))
        self.held = self.held and HeldCommand._make(self.held)
        self.seen, self.resumed = set(seen), True

    def begin_file(self, session: str, subagent_events: Callable[[str], Iterable[Any]]) -> None:
        """Go on with the next file of a chain. The rows that it copied from the earlier ones count once."""
        self.offset, self.held, self.call_offsets, self.calls = 0, None, {}, {}
        self.subagent_events = subagent_events
        self.note(FileOpened(session))

    def read(self, file: BinaryIO, must_stop: Callable[[], bool] = lambda: False, end: float = NEVER) -> bool:
        """Read on, up to the offset `end`; False if it had to stop first."""
        self.file = file
        file.seek(self.offset)
        next_look = self.offset + MEGABYTE
        for line, size in _lines(file):
            if self.offset >= end or not self._take_line(line):
                break
            self.offset += size
            if self.offset > next_look:
                next_look = self.offset + MEGABYTE
                if must_stop():
                    return False
        return True

    def take_moments(self) -> list[Moment]:
        """The moments so far. No rewind can reach them afterwards, so this is for when the reading is over."""
        moments, self.moments = self.moments, []
        return moments

    def finish(self, running_agents: Iterable[str] = ()) -> None:
        """Add what holds only as long as the file ends here. The reader cannot be saved after this."""
        self._release_command(has_body=False)
        for agent in running_agents:
            self._note_all(self.subagent_events(agent))

    def note(self, event: object) -> None:
        self.at += 1
        moment = tuple.__new__(Moment, (self.at, self.turn, event))  # in a third of the time, which a scan feels
        if self.keep(moment):
            self.moments.append(moment)

    def _note_all(self, events: Iterable[Any]) -> None:
        for event in events:
            if isinstance(event, JobEnded):
                self._note_all(self.subagent_events(event.id))
            self.note(event)

    def _is_new(self, name: str) -> bool:
        """False the second time that it is asked about an id."""
        mark = _fingerprint(name)
        if mark in self.seen and name:
            return False
        self.seen.add(mark)
        return True

    def _take_line(self, line: bytes | None) -> bool:
        """Take in a line; False if it is still being written."""
        if line is None:
            self.note(LineLost("oversize"))
        elif _is_unused(line) and line.endswith(b"\n"):
            self._is_new(_last_uuid(line))  # a prompt may name it as its parent
        elif (rows := _needed_rows(line)) is not None:
            for row in rows:
                self._take_row(row)
        elif line.endswith(b"\n"):
            self.note(LineLost("damaged"))
        else:
            return False
        return True

    def _take_row(self, row: dict[str, Any]) -> None:
        self.parsed_rows += 1
        kind = row.get("type")
        if kind == "queue-operation":
            self._queue_row(row)
        elif not self._is_new(_text(row.get("uuid"))):
            return
        elif kind == "progress":
            if self._is_new(_text(_unwrapped(row).get("uuid"))):
                self._subagent_row(_unwrapped(row))
        elif row.get("isSidechain") and not self.of_subagent:
            self._subagent_row(row)
        elif kind == "assistant":
            self._assistant_row(row)
        elif kind == "user":
            self._user_row(row)
        else:
            self._client_row(row)

    def _subagent_row(self, row: dict[str, Any]) -> None:
        for block in _blocks(row):
            if block.get("type") == "tool_use":
                self._open_call(block)
            elif block.get("type") == "tool_result":
                self._note_all(filter(_counts_for_parent, self._result_events(row, block)))

    def _client_row(self, row: dict[str, Any]) -> None:
        if row.get("type") == "attachment":
            self._attachment(_object(row.get("attachment")))
        elif row.get("type") == "permission-mode":
            self.note(ModeSeen(row.get("permissionMode") == "plan"))
        elif row.get("subtype") == "compact_boundary":
            self.note(Compacted())
        elif row.get("subtype") == "local_command":
            self._untyped_text(row, _text(row.get("content")))

    def _locate(self, row: dict[str, Any]) -> None:
        if row.get("cwd") != self.folder and (folder := _text(row.get("cwd"))):
            self.folder = folder
            self.note(Moved(folder))
        if row.get("gitBranch") != self.branch and (branch := _text(row.get("gitBranch"))):
            self.branch = branch
            self.note(BranchSeen(branch))

    # Calls and their results

    def _assistant_row(self, row: dict[str, Any]) -> None:
        if _object(row.get("message")).get("model") == "<synthetic>":  # the client's own words
            return
        self._release_command(has_body=False, is_answered=True)
        self._locate(row)
        for block in _blocks(row):
            if block.get("type") == "tool_use":
                self._open_call(block)
                self._note_all(_call_events(_text(block.get("name")), _object(block.get("input"))))
            elif block.get("type") == "text" and (text := _text(block.get("text")).strip()):
                self.note(Replied(text))

    def _open_call(self, block: dict[str, Any]) -> None:
        name = _text(block.get("id"))
        self.call_offsets[name], self.calls[name] = self.offset, block
        if len(self.call_offsets) > MAX_OPEN_CALLS:
            oldest = next(iter(self.call_offsets))
            del self.call_offsets[oldest]
            self.calls.pop(oldest, None)

    def _close_call(self, name: str) -> dict[str, Any]:
        """The call that a result belongs to, read again if an earlier reader met it."""
        offset = self.call_offsets.pop(name, None)
        if offset is None or name in self.calls:
            return self.calls.pop(name, {})
        row = _row_at(self.file, offset)
        return next((block for block in _blocks(_unwrapped(row) or row) if block.get("id") == name), {})

    def _result_events(self, row: dict[str, Any], block: dict[str, Any]) -> Iterable[Any]:
        call = self._close_call(_text(block.get("tool_use_id")))
        tool, failed = _text(call.get("name")), block.get("is_error")
        if not (tool in _SUCCESS_READERS or (tool and failed)):
            return ()
        output, details = _content_text(block.get("content")), _object(row.get("toolUseResult"))
        result = Result(tool, _object(call.get("input")), output, details)
        return _error_events(result, row) if failed else _SUCCESS_READERS[tool](result)

    # The user's role

    def _user_row(self, row: dict[str, Any]) -> None:
        blocks = _blocks(row)
        results = [block for block in blocks if block.get("type") == "tool_result"]
        for block in results:
            self._note_all(self._result_events(row, block))
        if len(results) == len(blocks):
            return
        raw = _content_text(blocks).strip()
        typed = "" if _is_marked_untyped(row) or row.get("isCompactSummary") else _typed(blocks, _is_marked_typed(row))
        if plan := _handed_over_plan(row, raw):
            self._hand_over(row, plan)
        elif not typed:
            self._untyped_text(row, raw)
        elif not results:
            self._prompt(row, typed)
        elif not all(block.get("is_error") for block in results):  # typed while allowing a call
            self.note(Said(typed, "mid-turn"))

    def _hand_over(self, row: dict[str, Any], plan: str) -> None:
        self._begin_turn(row, HandedOver(plan))
        if feedback := _text(row.get("planFeedback")):
            self.note(Said(feedback, "mid-turn"))

    def _untyped_text(self, row: dict[str, Any], text: str) -> None:
        if row.get("isCompactSummary") or text.startswith("This session is being continued from a previous"):
            self.note(Summarised(text))
        elif text.startswith("[Request interrupted by"):
            self.note(Interrupted())
        elif text.startswith(("<local-command-std", "Unknown s")):
            self.held = self.held and self.held._replace(has_output=True)
        elif text.startswith(_WAKING_OPENINGS):
            self._note_all(_notice_events(text))
            self.note(Woken(by_stop_hook=text.startswith("Stop hook")))
        elif row.get("isMeta") and not text.startswith(("<local-command-caveat", "Caveat:")):
            self._release_command(has_body=True)

    def _prompt(self, row: dict[str, Any], text: str) -> None:
        self._release_command(has_body=False)
        self._unsay_delivered(text)
        if not _is_slash_command(text):
            self._begin_turn(row, Said(text, "prompt"))
        elif text.split(None, 1)[0] != "/compact":
            self.held = HeldCommand(self.offset, has_output=False)
        elif told := text.removeprefix("/compact").strip():
            self.note(Said(told, "compact"))

    def _release_command(self, has_body: bool, is_answered: bool = False) -> None:
        """Settle the held slash command. The client's own have local output, a skill has a body, and /goal has both."""
        held, self.held = self.held, None
        if not held:
            return
        row = _row_at(self.file, held.offset)
        text = _typed(_blocks(row))
        if text.startswith("/uncompact:"):  # our own ask for no work, and a pin must go when it is unpinned
            return
        has_arguments = len(text.split(None, 1)) > 1
        if held.has_output:
            if has_body and has_arguments:
                self._begin_turn(row, Said(text, "goal"))
            elif has_arguments and text.startswith("/goal "):
                self.note(GoalCleared())
        elif has_body or has_arguments or is_answered:
            self._begin_turn(row, Said(text, "command"))

    def _begin_turn(self, row: dict[str, Any], event: Said | HandedOver) -> None:
        self._rewind(_text(row.get("parentUuid")))
        self.turn += 1
        self._locate(row)
        if self.turn == 1:
            self.note(Began(_text(row.get("timestamp"))))
        if mode := row.get("permissionMode"):
            self.note(ModeSeen(mode == "plan"))
        self.note(event)

    def _rewind(self, parent: str) -> None:
        """A second prompt under a row that is on file proves a rewind. It replaces the first, and all since."""
        if not parent or _fingerprint(parent) not in self.seen:
            return
        mark = _fingerprint("^" + parent)
        if mark in self.forks:
            kept, self.turn = self.forks[mark]
            lasting = [
                moment for moment in self.moments[kept:] if isinstance(moment.event, (LineLost, LinkLost, FileOpened))
            ]
            self.moments[kept:] = [moment._replace(turn=self.turn) for moment in lasting]
            self.folder, self.branch, self.queue = "", "", []
            while self.forks.popitem()[0] != mark:
                pass
        elif mark in self.seen and self.resumed:
            raise Rewound
        self.seen.add(mark)
        self.forks[mark] = Fork(len(self.moments), self.turn)

    # Messages typed mid-turn

    def _queue_row(self, row: dict[str, Any]) -> None:
        """Some clients record such a message only here, so it counts from the moment it is queued."""
        operation, content = row.get("operation"), row.get("content")
        if row.get("timestamp") and not self._is_new(repr([row["timestamp"], operation, content])):
            return
        if operation == "enqueue":
            self._enqueue(content)
            return
        mark = _fingerprint(_typed(content))
        meant = [queued for queued in self.queue if queued.waiting and (not content or queued.fingerprint == mark)]
        if operation == "popAll":
            self._unsay(meant)
        elif meant:
            self.queue[self.queue.index(meant[0])] = meant[0]._replace(waiting=False)

    def _enqueue(self, content: object) -> None:
        text = _typed(content)
        if not text:
            self._note_all(_notice_events(_content_text(content)))
        elif not _is_slash_command(text):  # which gets a row of its own
            self.note(Said(text, "mid-turn"))
            self.queue = [*self.queue, Queued(self.at, _fingerprint(text), waiting=True)][-MAX_QUEUED:]

    def _unsay_delivered(self, text: str) -> None:
        """Take back the queued messages that `text` delivers; the client may join several by new lines."""
        if self.queue:
            marks = {_fingerprint(part) for part in (text, *text.split("\n", MAX_QUEUED))}
            self._unsay([queued for queued in self.queue if queued.fingerprint in marks])

    def _unsay(self, messages: list[Queued]) -> None:
        for queued in messages:
            self.queue.remove(queued)
            self.note(Unsaid(queued.at))

    def _attachment(self, attachment: dict[str, Any]) -> None:
        kind = attachment.get("type")
        if kind == "queued_command":
            self._queued_command(attachment)
        elif kind in ("plan_mode", "plan_mode_reentry", "plan_mode_exit") and not attachment.get("isSubAgent"):
            self.note(ModeSeen(planning=kind != "plan_mode_exit"))
        elif kind == "task_status":
            self._note_all(_job_status_events(_text(attachment.get("taskId")), _text(attachment.get("status"))))

    def _queued_command(self, attachment: dict[str, Any]) -> None:
        text = _typed(attachment.get("prompt"), _is_marked_typed(attachment))
        if not text:
            return self._note_all(_notice_events(_content_text(attachment.get("prompt"))))
        self._unsay_delivered(text)  # even if what was queued was not the user's after all
        if attachment.get("commandMode", "prompt") == "prompt" and not _is_marked_untyped(attachment):
            self.note(Said(text, "mid-turn"))
        return None


# ==== Replies =========================================================================================================
# What the assistant's own text says of the work: what it found, what it asks, what it means to do.

MIN_FINDING = 25  # characters; "Done." and "That works." tell nothing
MIN_CLOSING = 45  # characters; "Shall I?" needs the words before it
MAX_REPLY_READ = 6_000  # characters of a reply; past it only both ends are read
_ANNOUNCEMENT = r"""(?ix)
    (?:(?:ok|okay|good|great|perfect|excellent|now|next|first|then|so|finally|also)[,.!]?\s+)*
    (?: let\ me | let.s | i.ll | i\ will | i.m\ (?:going\ to|now) | i\ (?:also\ |still\ )?(?:need|want|should)
      | time\ to | back\ to | on\ to | my\ plan
      | (?!\w*thing)[a-z]+ing\b  # "Checking the imports.", which has no verb of its own
        (?!\ [a-z]+s\ (?:the|an?)\b | .*\b(?:is|are|was|were|has|shows|gives|fails|\w+ed)\b) )
    | (?:now|next)\b(?!,?\ (?:i\ (?:see|can\ see|understand|know)|the|it|all|every))  # "Now update the tests."
"""
_SUGGESTION = r"""(?ix)
    ^\W*(?:(?:possible|optional|suggested|recommended)\b|next\ steps|follow.?ups?|future|suggestions|recommendations)
    | \b(?:if\ you(?:.d)?\ (?:want|like|wish|need)|let\ me\ know|want\ me\ to|(?:you|we|i)\ (?:could|might|may\ want)
         | (?:you|we|i)\ can\ also|would\ you|shall\ i|consider\ \w+ing)\b
"""
_OPTIONAL = r"(?i)\b(?:possible|optional|suggest|recommend|potential|future|could|might|if you)"
_OPEN_OFFER = r"(?i)\b(?:anything else|what.{0,20} next|(?:how|what) (?:else )?can i (?:help|do))[^.?!]{0,40}\?"
_REQUEST_FOR_ANSWER = (
    r"(?i)[?？](?:\W|$)|\b(?:(?:let me know|tell me) (?:which|whether|what|how)|please (?:confirm|choose))"
)
_STEPS_HEADING = (
    r"(?i)\b(?:plan|steps|remaining|still to do|to-?dos?|left to do|what.s left|i.ll|i will|let me)\b.{0,60}$"
)
_CHOICE = r"""(?ix)
    (?:^|\b(?:option|approach|number|with|do|use|pick|take|choose|prefer)\ )
    (\#?(?:[a-e]|\d) (?:(?:,|\ and|\ &)\ \#?(?:[a-e]|\d)\b)*)  # "go with C", "1, 3 and 4"
    (?:[).,:] | $ | \ (?:please|then|and|but|is|it)\b)  # and not "a test" or "2 files"
"""
_ORDINAL_CHOICE = r"\b(first|second|third|fourth)(?= (?:one|option|way|approach|please)\b|\W*$)"
_ORDINALS = {"first": "1a", "second": "2b", "third": "3c", "fourth": "4d"}  # and the labels that each may mean


def _is_listed(line: str) -> bool:
    return _is_bullet(line.lstrip())


def _prose_lines(reply: str) -> list[str]:
    """A reply's lines without code blocks, rules and marks of emphasis."""
    prose = "".join(reply.split("```")[::2]).replace("**", "")
    return [line for line in prose.split("\n") if line.strip(" \t\r-─|:`")]


def _announces(sentence: str) -> bool:
    return bool(_pattern(_ANNOUNCEMENT).match(sentence)) and not _pattern(_SUGGESTION).search(sentence)


def _finding(reply: str) -> str:
    """What a reply reports, up to its first suggestion or question, without its announcements and their lists."""
    found: list[str] = []
    in_announcement = False
    for line in _prose_lines(reply):
        if in_announcement and _is_listed(line):
            continue
        for sentence in _sentences(line.lstrip("# ")):
            asks = sentence.endswith(("?", "？"))
            if _pattern(_SUGGESTION).search(sentence) or (asks and found):
                return _telling(found)
            in_announcement = asks or _announces(sentence) or _is_steps_heading(sentence)
            if not in_announcement:
                found.append(sentence)
    return _telling(found)


def _telling(sentences: list[str]) -> str:
    text = " ".join(sentences)
    return text if len(text.encode("utf-8", "replace")) >= MIN_FINDING else ""


def _is_steps_heading(line: str) -> bool:
    return line.rstrip().endswith(":") and bool(_pattern(_STEPS_HEADING).search(line[-200:]))


def _own_steps(reply: str) -> str:
    """The list of steps that a reply lays out, with its heading."""
    if ":" not in reply or "\n" not in reply:
        return ""
    lines = _prose_lines(reply)
    for index, line in enumerate(lines):
        steps = (
            list(takewhile(_is_listed, lines[index + 1 :]))
            if _is_steps_heading(line) and not _pattern(_OPTIONAL).search(line)
            else []
        )
        if len(steps) > 1:
            return " ".join([_sentences(line)[-1], *steps])
    return ""


def _closing(reply: str) -> str:
    """A reply's last paragraph of prose, with the list after it and, if that is short, the paragraph before."""
    lines = [line for line in _prose_lines(reply) if not line.lstrip().startswith("|")]
    prose = [index for index, line in enumerate(lines) if not _is_listed(line)] or [0]
    start = prose[-1]
    if len(prose) > 1 and len(" ".join(lines[start:])) < MIN_CLOSING:
        start = prose[-2]
    return " ".join(lines[start:])


def _asks(reply: str) -> bool:
    prose = "".join(_closing(reply).split("`")[::2])
    if "?" in prose:
        prose = _pattern(_OPEN_OFFER).sub("", prose)
    return bool(_pattern(_REQUEST_FOR_ANSWER).search(prose))


def _ends_in_announcement(reply: str) -> bool:
    return any(map(_announces, _sentences(_closing(reply))[-1:]))


def _chosen_option(answer: str, reply: str) -> str:
    """The option of a reply that a short answer picks by its letter or number."""
    choice = _pattern(_CHOICE).search(answer.strip())
    labels = _pattern(r"\b(?:[a-e]|\d)\b").findall(choice[1].lower()) if choice else []
    for ordinal in _pattern(_ORDINAL_CHOICE).findall(answer.lower()):
        labels += _ORDINALS[ordinal]
    if not labels:
        return ""
    label = r"(?:^|(?<=[\s(]))(?:(?i:option|approach) )?([A-Ea-e]|\d)(?:[:)]|\.(?= )| [-–—])\s"
    _, *parts = _pattern(label).split("\n".join(_prose_lines(reply)))
    options = {name: text for name, text in zip(parts[::2], parts[1::2]) if name.lower() in labels}  # the last list's
    return " ".join(f"{name}: {' '.join(_sentences(text)[:2])}" for name, text in options.items())


def _plan_steps(plan: str) -> str:
    """A plan's title and steps: its numbered headings if it has any, else its outermost list, else its text."""
    lines = _prose_lines(plan[:50_000])
    title = [line.lstrip("# ") for line in lines[:1] if line.startswith("#")]
    body = lines[len(title) :]
    headings = [line.lstrip("# ") for line in body if line.startswith("#")]
    before_checks = takewhile(lambda line: not _pattern(r"(?i)#+ (?:verif|testing|test plan)").match(line), body)
    listed = [line for line in before_checks if _is_listed(line) and not line[0].isspace()]
    steps = (
        [line for line in headings if _pattern(r"(?i)(?:step |phase |task |part )?\d").match(line)]
        or [line for line in listed if line[0].isdigit()]
        or [line[2:] for line in listed]
        or [line for line in body if not line.startswith("#")]
    )
    return _clip(_quotable("; ".join(title + steps)), 150)


# ==== Messages ========================================================================================================
# What the user said, sentence by sentence, and what each sentence is worth keeping.

MAX_SENTENCES = 150  # kept of one message: its first, its last and the best between them
MAX_QUOTE = 2_400  # characters of a message as one text
MAX_SHORT_ANSWER = 80  # characters; such a message may mean nothing without what it answers
WORD_BYTES = 10
RETYPED_SHARE = 0.8
ABOUT_TOKENS = 150  # kept of what a short message answers
UNEXPLAINED_REFUSAL = -3.0  # its worth
GAP = Sentence("…", -99.0)  # stands for sentences that were not kept
LENGTH_PENALTY = 0.25  # off a sentence's score, for each factor of e in its length
_BONUSES = {  # added to a sentence's score
    "refused": 3.0, "stopped": 3.0, "plan refused": 3.0, "answer": 3.0, "compact": 3.0, "goal": 3.0, "handover": 3.0,
    "choice": 3.0, "correction": 3.0, "withdrawal": 1.5, "retraction": 1.5, "lasting": 2.0, "repeated": 1.0,
}  # fmt: skip
_POINTING_WORDS = _set("it that this them both all again")
_YES_AND_NO = _set("yes yeah yep yup y sure ok okay no nope nah n ja nein oui non sí sim não да нет")
_RESUMING_WORDS = _set(
    "continue resume carry proceed going back on weiter continúa continuez продолжай 继续 続けて 계속"
)


class Message(NamedTuple):
    """Something that the user said, redacted, and what the tools show was done next."""

    at: int
    turn: int
    how: str  # as in Said; or handover, choice, short answer, answer, refused, stopped or plan refused
    sentences: Sequence[Sentence]
    about: str = ""  # the question that it answers, the option that it chose or the call that it refused
    edited: bool = False
    commits: Sequence[str] = ()

    @property
    def text(self) -> str:
        return _both_ends(" ".join(sentence.text for sentence in self.sentences), MAX_QUOTE)

    @property
    def is_refusal(self) -> bool:
        return self.how in ("refused", "stopped", "plan refused")


def _sentences_said(text: str) -> list[Sentence]:
    """The sentences of a message, redacted and ready to quote."""
    if len(text) > MAX_MESSAGE:
        text = _both_ends(text, MAX_MESSAGE)
    read = _read_message(_redact(text))
    sentences = [sentence._replace(text=inert) for sentence in read if (inert := _inert(sentence.text))]
    if len(sentences) <= MAX_SENTENCES:
        return sentences
    places, edge = range(len(sentences)), MAX_SENTENCES // 10
    best = sorted(places[edge:-edge], key=lambda place: -sentences[place].score)[: MAX_SENTENCES - 2 * edge]
    return _thinned(sentences, {*places[:edge], *best, *places[-edge:]})


def _thinned(sentences: Sequence[Sentence], kept: Container[int]) -> list[Sentence]:
    """The sentences at the places `kept`, with a gap for each run of the others."""
    thinned: list[Sentence] = []
    for place, sentence in enumerate(sentences):
        if place in kept:
            thinned.append(sentence)
        elif thinned[-1:] != [GAP]:
            thinned.append(GAP)
    return thinned


def _is_explained_by_next(sentence: Sentence) -> bool:
    """Such as "No, that's wrong.", which says nothing without what follows."""
    return sentence.revises in ("correction", "retraction", "withdrawal") and len(sentence.text) < 40


def _worth(message: Message, place: int) -> float:
    """How much a sentence deserves the room that it takes."""
    sentence = message.sentences[place]
    if not sentence.text:
        return UNEXPLAINED_REFUSAL
    reasons = [message.how, sentence.revises]
    if place and _is_explained_by_next(message.sentences[place - 1]):
        reasons.append(message.sentences[place - 1].revises)
    bonus = max(_BONUSES.get(reason, 0) for reason in reasons)
    if sentence.lasting:
        bonus += _BONUSES["lasting"]
    return sentence.score + bonus - LENGTH_PENALTY * log(len(sentence.text))


def _places_with_context(sentences: Sequence[Sentence], place: int) -> list[int]:
    """A sentence's place, with the lead-in or subject that it leans on and the explanation that it needs."""
    places = [place]
    if sentences[place].leans:
        before = range(place - 1, -1, -1)
        if _is_listed(sentences[place].text):
            places += [earlier for earlier in before if not sentences[earlier].leans][:1]
        else:
            places += before[:1]
    if _is_explained_by_next(sentences[place]) and place + 1 < len(sentences):
        places.append(place + 1)
    return places


def _has_at_most(words: int, text: str) -> bool:
    """Words are counted by bytes as well, since some scripts have no spaces."""
    return len(text.split()) <= words and len(text.encode("utf-8", "replace")) <= WORD_BYTES * words


def _only_points(text: str) -> bool:
    """Whether a message, like "yes" or "kick it off", means nothing but what was said before it."""
    if _is_nod(text):
        return True
    if not _has_at_most(4, text) or text.endswith(("?", "？")):
        return False
    ending = list(takewhile(_is_nod, reversed([word for word in _words(text) if not word.isdigit()])))
    return not _POINTING_WORDS.isdisjoint(ending)


def _says_to_go_on(text: str) -> bool:
    return _is_nod(text) and not _RESUMING_WORDS.isdisjoint(_words(text))


def _with_what_it_answers(message: Message, reply: str) -> Message:
    """A short message, with the option that it picks or the words that it agrees to."""
    text = message.text
    if len(text) > MAX_SHORT_ANSWER or text.endswith(("?", "？")):
        return message
    answering = _as_answer(message, _both_ends(reply, MAX_REPLY_READ))
    return _as_answer(message, _both_ends(_redact(reply), MAX_REPLY_READ)) if answering.about else message


def _as_answer(message: Message, reply: str) -> Message:
    text = message.text
    if option := _chosen_option(text, reply):
        return message._replace(how="choice", about=_clip(_inert(option), ABOUT_TOKENS))
    about = _clip_start(_inert(_closing(reply)), ABOUT_TOKENS)
    if not _asks(reply):
        return message._replace(about=about) if _takes_up(text, about) else message
    if _has_at_most(2, text) or _only_points(text):
        return message._replace(how="short answer", about=about)
    return message._replace(about=about) if _has_at_most(4, text) or _opens_with_yes_or_no(text) else message


def _opens_with_yes_or_no(text: str) -> bool:
    return not _YES_AND_NO.isdisjoint(_words(text)[:1])


def _takes_up(text: str, proposal: str) -> bool:
    """Whether a message agrees to something that was not put as a question."""
    if not _only_points(text) or "thank" in text.lower():
        return False
    return _opens_with_yes_or_no(text) or bool(_pattern(_SUGGESTION).search(proposal))


def _only_sets_rules(message: Message) -> bool:
    def binds(place: int, sentence: Sentence) -> bool:
        explains = place and _is_explained_by_next(message.sentences[place - 1])
        return bool(sentence.lasting or sentence.revises in ("withdrawal", "retraction", "permit") or explains)

    said = [(place, sentence) for place, sentence in enumerate(message.sentences) if not _is_nod(sentence.text)]
    return len(message.text) < 120 and all(binds(place, sentence) for place, sentence in said)


def _may_ask_beside_its_rule(message: Message) -> bool:
    """Whether a rule follows other words in its sentence, as in "Now the invoices page, but don't touch the header"."""
    if message.how != "prompt" or not _only_sets_rules(message):
        return False
    if any(sentence.revises for sentence in message.sentences):
        return False
    return any(_opens_without_a_rule(sentence.text) for sentence in message.sentences if sentence.kind)


def _as_request(message: Message) -> Message:
    """Such a message once it has proved a request. Its limit is on that work, unless it is worded for all time."""

    def lasts(sentence: Sentence) -> bool:
        return sentence.lasting and (
            sentence.kind == "habit" or not {"never", "always"}.isdisjoint(_words(sentence.text))
        )

    return message._replace(sentences=[sentence._replace(lasting=lasts(sentence)) for sentence in message.sentences])


def _is_request(message: Message) -> bool:
    """Whether a message sets the assistant a new piece of work."""
    if message.how == "mid-turn":
        return _redirects(message.text)
    if message.how == "prompt":
        return not (_only_points(message.text) or _only_sets_rules(message))
    return message.how in ("command", "goal", "handover")


def _is_retyped(old: Message, new: Message) -> bool:
    """Whether nearly all the words of each sentence were typed again."""
    again = set(_words(new.text))
    sentences = [set(_words(sentence.text)) for sentence in old.sentences]
    return old.how == new.how and all(len(words & again) >= RETYPED_SHARE * len(words) for words in sentences)


# ==== Session =========================================================================================================
# Events folded into the state of the work.

MAX_EDITS, MAX_TODOS, MAX_JOBS, MAX_READS = 500, 200, 50, 40  # kept for a session; the oldest go first
MAX_FAILURES, MAX_COMMITS, MAX_SKILLS, MAX_WORKAROUNDS, MAX_REQUESTS = 10, 30, 3, 3, 4
KEPT_SENTENCES, THIN_EVERY = 500, 300  # after this many new sentences, only that many of the older ones stay
WHOLE_MESSAGES = 30  # the newest are never thinned
RETRY_WINDOW = 3  # commands after a failed one, among which another way to do the same is looked for


class Request(NamedTuple):
    """A message that set work going, and how that work stands."""

    at: int
    changed_files: bool = False
    unfinished: bool = False  # it was interrupted, or its todos are open
    has_todos: bool = False


class Reply(NamedTuple):
    at: int
    turn: int
    request_at: int
    text: str
    told: Sequence[str] | None = None  # once it is redacted: which of `_TELLINGS` it held before that


_TELLINGS = {"finding": _finding, "steps": _own_steps}


def _tells(reply: Reply, what: str) -> bool:
    """Redaction can change the answer, which must not depend on where a scan was saved."""
    if reply.told is not None:
        return what in reply.told
    return bool(_TELLINGS[what](_both_ends(reply.text, MAX_REPLY_READ)))


def _redacted_reply(reply: Reply) -> Reply:
    if reply.told is not None:
        return reply
    told = [what for what in _TELLINGS if _tells(reply, what)]
    return reply._replace(text=_both_ends(_redact(reply.text), MAX_REPLY_READ), told=told)


class Failure(NamedTuple):
    check: Check
    names: Sequence[str]
    turn: int
    edited_since: bool = False


class Plan(NamedTuple):
    turn: int = 0
    state: str = ""
    path: str = ""
    steps: str = ""


class Job(NamedTuple):
    id: str
    kind: str
    what: str
    turn: int


class Commit(NamedTuple):
    id: str
    subject: str
    turn: int


class Workaround(NamedTuple):
    failed: str
    worked: str
    turn: int


def _put_last(table: dict[str, Any], key: str, value: object, limit: int) -> None:
    """Make `key` the newest of a table that holds at most `limit`."""
    table.pop(key, None)
    table[key] = value
    if len(table) > limit:
        del table[next(iter(table))]


class Conversation:
    """Who said what: the user's messages, the requests among them, and the assistant's last words."""

    def __init__(self) -> None:
        self.messages: dict[int, Message] = {}  # by `at`, oldest first
        self.requests: list[Request] = []  # the last is the task; those before it can come back after an aside
        self.goal_at = self.standing_goal_at = 0
        self.followed_at = 0  # the message that what is done now follows from
        self.maybe_request_at = 0  # a rule said after finished work, which is a request too if edits follow
        self.replies: list[Reply] = []
        self.activity = "idle"  # prompted, calling, asking, replied or interrupted
        self.open_question = ""
        self.new_sentences = self.dropped_messages = self.dropped_rules = 0

    @property
    def goal(self) -> Message | None:
        return self.messages.get(self.goal_at) or next(self._prompts(), None)

    @property
    def task(self) -> Message | None:
        if self.requests:
            return self.messages[self.requests[-1].at]
        return max(self._prompts(), key=lambda message: (not _is_nod(message.text), message.at), default=None)

    def _prompts(self) -> Iterator[Message]:
        return (
            message
            for message in self.messages.values()
            if message.how in ("prompt", "choice", "short answer", "mid-turn")
        )

    @property
    def last_reply(self) -> str:
        return "".join(reply.text for reply in self.replies[-1:])

    @property
    def question(self) -> str:
        """What the user is being asked, if anything."""
        if self.activity == "replied" and _asks(self.last_reply):
            return _closing(self.last_reply)
        return self.open_question if self.activity == "asking" else ""

    @property
    def state(self) -> str:
        if self.question:
            return "waiting"
        has_ended = self.activity == "replied" and not _ends_in_announcement(self.last_reply)
        return "finished" if has_ended or self.activity == "idle" else "working"

    def task_replies(self) -> list[Reply]:
        """The replies kept from the work on the task, newest first."""
        return [reply for reply in reversed(self.replies) if reply.request_at == self._task_at()]

    def _task_at(self) -> int:
        return self.requests[-1].at if self.requests else 0

    def said(self, at: int, turn: int, said: Said) -> None:
        is_reply = said.how == "prompt" and self.activity == "replied"
        text = _redact_answer(self.last_reply, said.text) if said.how in ("prompt", "mid-turn") else said.text
        if said.how in ("command", "goal"):  # the arguments are the sentences
            name, _, arguments = text.replace("\n", " \n", 1).partition(" ")
            message = Message(at, turn, said.how, [Sentence(_quotable(name), 0.0), *_sentences_said(arguments)])
        else:
            message = Message(at, turn, said.how, _sentences_said(text))
        if not message.sentences:
            return
        if is_reply:
            message = _with_what_it_answers(message, self.last_reply)
        if said.how not in ("mid-turn", "compact"):
            self._close_turn(message)
        self.add(message)

    def _close_turn(self, opener: Message) -> None:
        """Settle the turn before the one that `opener` begins."""
        if _may_ask_beside_its_rule(opener) and not self._has_work_left():
            self.maybe_request_at = opener.at
        last = self.messages.get(self.followed_at)
        if self.activity == "interrupted" and last and not last.edited and _is_retyped(last, opener):
            self.unsay(last.at)
        elif _says_to_go_on(opener.text) or (_is_request(opener) and self._is_beside_other_work()):
            self._return_from_aside()
        self.activity = "prompted"

    def _has_work_left(self) -> bool:
        has_open_todos = any(request.has_todos and request.unfinished for request in self.requests[-1:])
        return self.state != "finished" or has_open_todos or bool(self.standing_goal_at)

    def add(self, message: Message) -> None:
        self.messages[message.at] = message
        if message.how != "compact":
            self.followed_at = message.at
        if _is_request(message):
            self._make_task(message)
        self.new_sentences += len(message.sentences)
        if self.new_sentences > THIN_EVERY:
            self._thin()

    def _make_task(self, message: Message) -> None:
        if self._task_at() != self.standing_goal_at:  # a goal that still stood would have spoken up by now
            self.standing_goal_at = 0
        self.requests = [*self.requests, Request(message.at)][-MAX_REQUESTS:]
        if message.how == "handover" or not self.goal_at:
            self.goal_at = message.at
        if message.how == "goal":
            self.standing_goal_at = message.at

    def unsay(self, at: int) -> None:
        """Forget a message. What was done after it follows from the one before."""
        gone = self.messages.pop(at, None)
        self.requests = [request for request in self.requests if request.at != at]
        if self.goal_at == at:
            self.goal_at = 0
        if gone and self.followed_at == at:
            self.followed_at = next(reversed(self.messages), 0)
            self.did(gone.edited, gone.commits)

    def did(self, edited: bool = False, commits: Sequence[str] = ()) -> None:
        message = self.messages.get(self.followed_at)
        if message and edited and message.at == self.maybe_request_at:
            message, self.maybe_request_at = _as_request(message), 0
            self._make_task(message)
        if message and (commits or edited > message.edited):
            commits = [*message.commits, *commits][-MAX_COMMITS:]
            self.messages[message.at] = message._replace(edited=edited or message.edited, commits=commits)
            self.mark_task(changed_files=True)

    def mark_task(self, **changes: bool) -> None:
        if self.requests:
            self.requests[-1] = self.requests[-1]._replace(**changes)

    def replied(self, at: int, turn: int, text: str) -> None:
        self.replies.append(Reply(at, turn, self._task_at(), text))
        self.activity = "replied"

    def called(self, question: str) -> None:
        self.activity = "asking" if question else "calling"
        self.open_question = question and _quotable(question[:MAX_QUOTE])

    def interrupted(self) -> None:
        self.activity = "interrupted"
        self.mark_task(unfinished=True)

    def woken(self, by_stop_hook: bool) -> None:
        if by_stop_hook and self.standing_goal_at in self.messages:
            others = [request for request in self.requests if request.at != self.standing_goal_at]
            self.requests = [*others, Request(self.standing_goal_at, changed_files=True)][-MAX_REQUESTS:]
            self.followed_at = self.standing_goal_at
        elif self._is_beside_other_work():
            self._return_from_aside()
        if by_stop_hook:
            self.activity = "prompted"

    def _is_beside_other_work(self) -> bool:
        """Whether the newest request broke into unfinished work, or only asks about work that was done."""
        if len(self.requests) < 2:
            return False
        earlier, newest = self.requests[-2:]
        if earlier.unfinished or earlier.at == self.standing_goal_at:
            return True
        return earlier.changed_files and _read_wording(self.messages[newest.at].sentences[-1].text).asks

    def _is_answered_aside(self) -> bool:
        """Whether the newest request was answered in words alone, and left no question open."""
        if len(self.requests) < 2 or self.activity != "replied":
            return False
        request = self.requests[-1]
        is_plain = self.messages[request.at].how == "prompt" and not (request.changed_files or request.has_todos)
        return is_plain and not _asks(self.last_reply)

    def _return_from_aside(self) -> None:
        if self._is_answered_aside():
            self.requests.pop()
            self.followed_at = self._task_at()

    def finish(self) -> None:
        """Settle what holds only as long as the conversation ends here."""
        if self._is_beside_other_work() and self.state == "finished":
            self._return_from_aside()

    def keep_telling_replies(self) -> None:
        """Keep, redacted, the last reply and each request's latest finding and steps."""
        kept = {reply.at for reply in self.replies[-1:]}
        for request_at in [request.at for request in self.requests] or [0]:
            own = [reply for reply in reversed(self.replies) if reply.request_at == request_at]
            for what in _TELLINGS:
                kept.update(islice((reply.at for reply in own if _tells(reply, what)), 1))
        self.replies = [_redacted_reply(reply) for reply in self.replies if reply.at in kept]

    def _thin(self) -> None:
        """Drop all but the best of the older sentences, so that a session's size is bounded."""
        anchors = {self.goal_at, self.standing_goal_at, *(request.at for request in self.requests)}
        older = [message for message in list(self.messages.values())[:-WHOLE_MESSAGES] if message.at not in anchors]
        ranked = sorted(
            (bool(sentence.revises or sentence.kind), _worth(message, place), message.at, place)
            for message in older
            for place, sentence in enumerate(message.sentences)
        )
        kept: dict[int, set[int]] = {}
        for _, _, at, place in ranked[-KEPT_SENTENCES:]:
            kept.setdefault(at, set()).update(_places_with_context(self.messages[at].sentences, place))
        for message in older:
            places = kept.get(message.at, set())
            self.dropped_rules += sum(bool(s.kind) for place, s in enumerate(message.sentences) if place not in places)
            if places:
                self.messages[message.at] = message._replace(sentences=_thinned(message.sentences, places))
            else:
                del self.messages[message.at]
                self.dropped_messages += 1
        self.new_sentences = 0

    def save(self) -> dict[str, Any]:
        return {**vars(self), "messages": list(self.messages.values())}

    @classmethod
    def restore(cls, saved: dict[str, Any]) -> Conversation:
        talk = cls()
        vars(talk).update({name: saved[name] for name in vars(talk)})
        messages = map(Message._make, saved["messages"])
        talk.messages = {m.at: m._replace(sentences=list(map(Sentence._make, m.sentences))) for m in messages}
        talk.requests = list(map(Request._make, saved["requests"]))
        talk.replies = list(map(Reply._make, saved["replies"]))
        return talk


class Session:
    """The state of the work. Every text in it is redacted, and its size is bounded however long the transcript."""

    def __init__(self) -> None:
        self.talk = Conversation()
        self.at = self.turns = self.compactions = 0
        self.began = ""
        self.turns_before: dict[str, int] = {}  # for each session of the chain, oldest first
        self.starts_late = False  # a compaction came before any prompt, so the first request is in another file
        self.link_lost = False
        self.lost_lines: dict[str, int] = {}  # by cause
        self.folder = self.first_folder = self.branch = ""
        self.planning = False
        self.plan = Plan()
        self.todos: dict[str, Todo] = {}
        self.todos_turn = 0
        self.edits: dict[str, int] = {}  # path: `at`, oldest first; so are reads
        self.reads: dict[str, int] = {}
        self.changed: list[str] = []  # what git shows as changed besides; no event tells this
        self.skills: dict[str, int] = {}  # name: turn
        self.jobs: dict[str, Job] = {}
        self.failures: list[Failure] = []
        self.commits: list[Commit] = []
        self.stashes: list[int] = []  # the turn of each that is not popped
        self.workarounds: list[Workaround] = []
        self.failed_line, self.retries_left = "", 0
        self.shell_wrote = False  # some command may have changed files

    def save(self) -> dict[str, Any]:
        return {**vars(self), "talk": self.talk.save()}

    @classmethod
    def restore(cls, saved: dict[str, Any]) -> Session:
        session = cls()
        vars(session).update({name: saved[name] for name in vars(session)})
        session.talk = Conversation.restore(saved["talk"])
        session.plan = Plan._make(saved["plan"])
        session.todos = {name: Todo._make(todo) for name, todo in saved["todos"].items()}
        session.jobs = {name: Job._make(job) for name, job in saved["jobs"].items()}
        session.failures = [Failure(Check._make(check), *rest) for check, *rest in saved["failures"]]
        session.commits = list(map(Commit._make, saved["commits"]))
        session.workarounds = list(map(Workaround._make, saved["workarounds"]))
        return session

    def fold(self, moments: Iterable[Moment]) -> Session:
        """Take in moments. Texts that a later one usually replaces are redacted once, at the end."""
        old_todos = set(self.todos.values())
        for self.at, self.turns, event in moments:
            if fold_in := _FOLDS.get(type(event)):
                fold_in(self, event)
        if any(reply.told is None for reply in self.talk.replies[-1:]):
            self.talk.keep_telling_replies()
        for todo in set(self.todos.values()) - old_todos:
            self.todos[todo.id] = todo._replace(text=_quotable(todo.text[:MAX_QUOTE]))
        self.failed_line = _redact(self.failed_line)
        return self

    @property
    def open_todos(self) -> list[Todo]:
        return [todo for todo in self.todos.values() if todo.text and todo.status in ("pending", "in_progress")]

    @property
    def running_agents(self) -> list[str]:
        return [job.id for job in self.jobs.values() if job.kind in ("agent", "teammate")]

    def on_said(self, event: Said) -> None:
        self.talk.said(self.at, self.turns, event)
        if event.how == "prompt":
            self.jobs.pop(WAKE_UP, None)

    def on_woken(self, event: Woken) -> None:
        self.talk.woken(event.by_stop_hook)
        self.jobs.pop(WAKE_UP, None)

    def on_refused(self, event: Refused) -> None:
        sentences = _sentences_said(event.reason)
        if event.tool in _PLAN_TOOLS:
            if sentences:  # with no reason it may be an approval that cleared the context
                self.talk.add(Message(self.at, self.turns, "plan refused", sentences))
            return
        call = event.target[:MAX_COMMAND]
        if event.tool not in _SHELL_TOOLS:
            call = f"{event.tool} {_relative(call, self.folder)}"
        how = "stopped" if event.while_running else "refused"
        self.talk.add(Message(self.at, self.turns, how, sentences or [Sentence("", 0.0)], _quotable(call)))

    def on_answered(self, event: Answered) -> None:
        if sentences := _sentences_said(_redact_answer(event.question, event.answer)):
            self.talk.add(Message(self.at, self.turns, "answer", sentences, _quotable(event.question[:MAX_QUOTE])))

    def on_handed_over(self, event: HandedOver) -> None:
        """The plan's words are the assistant's, so none of them is a rule."""
        title, *lines = event.plan[:MAX_QUOTE].split("\n")
        opening = f"{title.lstrip('# ')}: {' '.join(line for line in lines if not line.startswith('#'))}"
        self.talk.add(Message(self.at, self.turns, "handover", [Sentence(_clip(_quotable(opening), 90), 0.0)]))
        self.talk.called("")
        self.plan, self.planning = Plan(self.turns, "approved", "", _plan_steps(event.plan)), False

    def on_file_edited(self, event: FileEdited) -> None:
        _put_last(self.edits, _redact_names(event.path), self.at, MAX_EDITS)
        if not _is_plan_file(event.path):
            self.talk.did(edited=True)
            self.planning = False  # or the client would not have allowed it
            self.failures = [failure._replace(edited_since=True) for failure in self.failures]

    def on_shell_ran(self, event: ShellRan) -> None:
        """Notice a command that does what a failed one just tried, in another way."""
        self.shell_wrote = self.shell_wrote or not _only_looks(event.line)
        if not (event.failed or self.retries_left) or _only_looks(event.line):
            return
        if event.failed:
            is_check = bool(_checks_in_line(event.line))  # which is tracked as such
            self.failed_line, self.retries_left = ("", 0) if is_check else (event.line, RETRY_WINDOW)
            return
        self.retries_left -= 1
        failed, worked = _redact(self.failed_line), _redact(event.line)
        if not _subjects(failed).isdisjoint(_subjects(worked)):
            self.retries_left = 0
            if worked != failed and "\n" not in worked:
                workaround = Workaround(_inert(failed), _inert(worked), self.turns)
                self.workarounds = [*self.workarounds, workaround][-MAX_WORKAROUNDS:]

    @staticmethod
    def _redacted_check(check: Check) -> Check:
        command = _quotable(check.command)
        scope = check.scope if REDACTED not in command else tuple(part for part in check.scope if part in command)
        return check._replace(command=command, folder=_quotable(check.folder), scope=scope)

    def on_check_ran(self, event: CheckRan) -> None:
        if event.failures is None and not self.failures:
            return
        check = self._redacted_check(event.check)
        names, failures = [_quotable(name) for name in event.failures or ()], []
        for old in self.failures:
            left = _still_failing(old.check, old.names, check)
            if left is not None:
                failures.append(old._replace(names=left))
            elif event.failures == ():  # it failed again without saying how
                names += old.names
        if event.failures is not None:
            failures.append(Failure(check, names, self.turns))
        self.failures = failures[-MAX_FAILURES:]

    def on_committed(self, event: Committed) -> None:
        if event.id and any(commit.id == event.id for commit in self.commits):
            return  # a subagent's, seen in both files
        commit = Commit(event.id, _clip(_quotable(event.subject[:MAX_QUOTE]), 24), self.turns)
        earlier = self.commits[:-1] if event.amends else self.commits
        self.commits = [*earlier, commit][-MAX_COMMITS:]
        self.talk.did(commits=[event.id])

    def on_stash_changed(self, event: StashChanged) -> None:
        self.stashes = {"pushed": [*self.stashes, self.turns], "dropped": self.stashes[:-1], "cleared": []}[
            event.change
        ]

    def on_todos_changed(self, event: TodosChanged) -> None:
        if event.whole_list:
            self.todos = {}
        for todo in event.todos[:MAX_TODOS]:
            old = self.todos.get(todo.id, todo)
            self.todos[todo.id] = Todo(todo.id, todo.text or old.text, todo.status or old.status)
        if len(self.todos) > 2 * MAX_TODOS:
            self.todos = {todo.id: todo for todo in self.open_todos[-MAX_TODOS:]}
        self.todos_turn = self.turns
        self.talk.mark_task(has_todos=True, unfinished=bool(self.open_todos))

    def on_job_started(self, event: JobStarted) -> None:
        job = Job(event.id, event.kind, _redact(event.what[:MAX_COMMAND]), self.turns)
        _put_last(self.jobs, event.id, job, MAX_JOBS)

    def on_job_ended(self, event: JobEnded) -> None:
        if event.id == TEAM:
            self.jobs = {name: job for name, job in self.jobs.items() if job.kind != "teammate"}
        job = self.jobs.pop(event.id, None)
        if job and job.kind == "shell" and event.status in ("completed", "failed"):
            for verdict in _verdicts(job.what, event.output, event.status == "failed"):
                self.on_check_ran(verdict)

    def on_plan_changed(self, event: PlanChanged) -> None:
        is_new = event.state == "draft" and self.plan.state == "approved"
        old = Plan() if is_new else self.plan
        steps = _plan_steps(event.text) if event.text else old.steps
        turn = self.turns if event.state else old.turn
        self.plan = Plan(turn, event.state or old.state or "draft", event.path or old.path, steps)
        self.planning = {"approved": False, "rejected": True}.get(event.state, self.planning)

    def on_moved(self, event: Moved) -> None:
        self.folder, self.first_folder = event.folder, self.first_folder or event.folder

    def on_compacted(self, event: Compacted) -> None:
        self.compactions += 1
        self.starts_late = self.starts_late or not self.turns

    def on_line_lost(self, event: LineLost) -> None:
        self.lost_lines[event.cause] = self.lost_lines.get(event.cause, 0) + 1


_FOLDS: dict[type, Callable[[Session, Any], object]] = {
    Said: Session.on_said,
    Unsaid: lambda session, event: session.talk.unsay(event.said_at),
    Refused: Session.on_refused,
    Answered: Session.on_answered,
    HandedOver: Session.on_handed_over,
    Interrupted: lambda session, event: session.talk.interrupted(),
    GoalCleared: lambda session, event: setattr(session.talk, "standing_goal_at", 0),
    Woken: Session.on_woken,
    Replied: lambda session, event: session.talk.replied(session.at, session.turns, event.text),
    Called: lambda session, event: session.talk.called(event.question),
    FileRead: lambda session, event: _put_last(session.reads, _redact_names(event.path), session.at, MAX_READS),
    FileEdited: Session.on_file_edited,
    ShellRan: Session.on_shell_ran,
    CheckRan: Session.on_check_ran,
    Committed: Session.on_committed,
    StashChanged: Session.on_stash_changed,
    SkillUsed: lambda session, event: _put_last(session.skills, _quotable(event.name), session.turns, MAX_SKILLS),
    TodosChanged: Session.on_todos_changed,
    JobStarted: Session.on_job_started,
    JobEnded: Session.on_job_ended,
    PlanChanged: Session.on_plan_changed,
    ModeSeen: lambda session, event: setattr(session, "planning", event.planning),
    Moved: Session.on_moved,
    BranchSeen: lambda session, event: setattr(session, "branch", event.branch),
    Began: lambda session, event: setattr(session, "began", event.timestamp),
    FileOpened: lambda session, event: session.turns_before.setdefault(event.session, session.turns),
    Compacted: Session.on_compacted,
    LineLost: Session.on_line_lost,
    LinkLost: lambda session, event: setattr(session, "link_lost", True),
}


# ==== Actions =========================================================================================================


class Action(NamedTuple):
    """Something that is hard to undo. `commands`, `called` and `implied_by` are patterns."""

    commands: dict[str, str]  # programs, and how their arguments start when they do it
    called: str  # what people call it
    hints: str  # one of these is in any text that speaks of it
    nouns: str = ""  # objects that leave its meaning whole: "don't merge the PR"
    implied_by: str = ""  # other requests that cannot be met without it
    things: str = ""  # set if `called` holds everyday verbs, which mean this action only when said of these
    where: str = ""  # what words can narrow it to: a "branch" or an "environment"


_RUNNERS = "make just task mise npm pnpm yarn bun rake turbo nx composer"
_SQL_CLIENTS = "psql mysql mariadb sqlite3 duckdb sqlcmd mongosh mongo redis-cli clickhouse-client"
_SQL_WORDS = _set("drop truncate delete from where table database schema if exists cascade")
_TASK = r"(\S+ ){0,3}(\S+:)?"  # what may stand before a task's name
_OPEN_PR = r"(open|create|make|raise|submit|update|put up|get(?= a pr up))( \w+){0,2} (pr|pull request)|ship"
_REWRITE = r"|(rewrit|rewrot|overwrit|chang|alter|touch)\w*( \w+){0,2} (history|commits)|history rewrit\w+"
_DESTROY = r"delet\w+|remov\w+|drop\w*|wip(e|ed|ing)|clear\w*|eras\w+|destroy\w*|nuk\w+|purg\w+|touch\w*|los[et]"
_INSTALL = r"((npm|pnpm|yarn|bun|pip|brew|apt) )?install(s|ed|ing)?"
_INSTALLERS = "npm pnpm yarn bun pip pip3 pipx uv poetry conda gem bundle cargo go brew apt apt-get dnf apk composer"

_ACTIONS = {
    "commit": Action(
        {"git jj": r"commit|cherry-pick(?! --abort)"},
        called=r"comm?it(s|t?ed|t?ing)?",
        hints="commit comit git",
        where="branch",
        implied_by=rf"push|amend|cherry.pick|check(ed| it| this| that| them| everything) in"
                   rf"|(split|wrap|group|put)(?=.* (in|into)( \w+){{1,2}} commits?\b)|{_OPEN_PR}",
    ),
    "push": Action(
        {"git jj": r"(git )?push"},
        called=r"(?<!force.)push(es|ed|ing)?(?! (-f|--force|back|through))|touch(?= (main|master)(?! \w|\.\w))",
        hints="push local git remote main master origin machine laptop",
        where="branch",
        nouns="tag",
        implied_by=rf"force.push|(get|put|send)( \w+){{1,3}} (on|to|onto) (github|gitlab|origin|the remote)|{_OPEN_PR}",
    ),
    "force push": Action(
        {"git": r"push( \S+)* (-[a-z]*f|--force\S*|--mirror|\+\S+)"},
        called=rf"force.?push\w*|force(?= it)|push\w* (with )?(-f|--force(-with-lease)?)|(?<!\S)--force(?!-){_REWRITE}",
        hints="force -f history commits",
        where="branch",
    ),
    "merge": Action(
        {"git": r"merge(?! --(abort|continue))", "gh glab": r"(pr|mr) merge"},
        called=r"merg(e|es|ed|ing)",
        hints="merg",
        where="branch",
        nouns="button",
        implied_by="land",
    ),
    "amend": Action(
        {"git": r"commit( \S+)* --amend"},
        called=rf"(commit --)?amend\w*{_REWRITE}",
        hints="amend history commits",
        where="branch",
        implied_by="squash|reword|fold",
    ),
    "rebase": Action(
        {"git": r"rebase(?! --(abort|continue|skip))|pull( \S+)* --rebase"
                r"|filter-(branch|repo)|reset( \S+)* HEAD[~^]\S*"},
        called=rf"rebas\w+|squash\w*{_REWRITE}",
        hints="rebas squash history commits",
        where="branch",
    ),
    "discard changes": Action(
        {"git": r"reset( \S+)* --hard|(checkout|switch)( \S+)* (--|\.|-f|--force)|restore(?! --staged (?!--worktree))"
                r"|clean( \S+)* (-[a-z]*f[a-z]*|--force)"},
        called=r"discard\w*|revert\w*|(hard.)?reset\w*( --hard)?|restor\w+|undo\w*|los[et]|overwrit\w+|wip(e|ed|ing)"
               r"|(throw|blow)\w*( away| out|(?=( \w+){1,3} (away|out)))|git (checkout|clean)|destructive",
        hints="discard revert reset restor undo throw blow los overwrit wip checkout clean destructive",
        implied_by="scrap|start over",
        things="change work edit tree directory branch file uncommitted untracked unstaged local git",
    ),
    "stash": Action({"git": r"stash(?! (list|show|pop|apply|drop|clear))"}, called=r"stash(ing)?", hints="stash"),
    "drop a stash": Action({"git": r"stash (drop|clear)"}, called=_DESTROY, hints="stash", things="stash"),
    "delete a branch": Action(
        {"git": r"(branch|push)( \S+)* (-[dD]|--delete|:\S+)"},
        called=rf"{_DESTROY}|clean\w* up|prun\w+",
        hints="branch",
        things="branch",
    ),
    "delete": Action(
        {"rm rimraf Remove-Item": "", "find": r"(\S+ )*(-delete|-exec rm)", "git": r"rm(?! .*--cached)|clean"},
        called=r"delet\w+|remov\w+|wip(e|ed|ing)|eras\w+|nuk\w+|purg\w+"
               r"|rm -\w+|clean\w* (up|out)|destructive",
        hints="delet remov wip eras nuk purg -rf clean destructive",
        implied_by="get rid of|rm",
        things="file folder directory data",
    ),
    "deploy": Action(
        {
            _RUNNERS: rf"{_TASK}deploy\S*",
            "fly flyctl firebase netlify wrangler serverless sls cdk sam gcloud kamal cap supabase": rf"{_TASK}deploy",
            "vercel": r"deploy|(\S+ )*--prod",
            "terraform tofu pulumi kubectl helm": r"(\S+ ){0,4}(apply|destroy|delete|upgrade|install|uninstall|up)",
            "gh": r"workflow run \S*deploy\S*",
            "deploy*": "",
            "*[-_]deploy*": "",
        },
        called=r"(re)?deploy\w*(\.sh| script)?|ship(s|ped|ping)?|roll\w*( it| this)? out"
               r"|(terraform|tofu|kubectl) (apply|destroy|delete)|apply(?=[.,!]|$|( \w+)? infra)"
               r"|(releas|push|touch|(go|goes|gets?|put)(?=( \w+)? (to|into|on) ))\w*"
               r"(?=( \w+){0,2} (prod|production|live|staging)\b)|go(es|ing)? live",
        hints="deploy ship roll apply terraform tofu kubectl prod live staging",
        where="environment",
        nouns="app site service build version infra",
        implied_by="apply(?= (it|that|this|the plan))",
    ),
    "publish": Action(
        {
            f"{_RUNNERS} cargo poetry uv hatch flit changeset lerna vsce": rf"{_TASK}(publish|release)(:\S+)?",
            "twine": "upload",
            "docker podman gem": "push",
            "gh": "release create",
            "publish*": "",
            "release*": "",
        },
        called=r"publish\w*|releas(e|es|ed|ing)|(push|upload)\w*(?=( \w+){0,3} (npm|pypi|registry|image))",
        hints="publish releas npm pypi registry image",
        nouns="package version release crate gem image",
        implied_by="ship|upload",
    ),
    "wipe data": Action(
        {
            _SQL_CLIENTS: r"(?is:.*\b(drop|truncate|delete\s+from|flushall|flushdb|dropDatabase|deleteMany)\b.*)",
            f"{_RUNNERS} rails prisma supabase": rf"{_TASK}((db|migrate)[ :-](reset|drop)|--force-reset)",
            "prisma": r"db push( \S+)* --accept-data-loss",
            "manage.py php": r"(artisan )?(flush|migrate:fresh|db:wipe)",
            "dropdb": "",
        },
        called=rf"{_DESTROY}|migrate:fresh|reset\w*|truncat\w+|flush\w*|recreat\w+|destructive",
        hints="data db table row record schema postgres sql redis destructive drop truncat fresh",
        where="environment",
        things="database db table data row record schema postgres mysql sqlite redis sql",
    ),
    "migrate": Action(
        {
            f"{_RUNNERS} rails prisma supabase manage.py php knex flyway": rf"{_TASK}(migrate(?! status)|db push)",
            "alembic": "upgrade|downgrade",
        },
        called=r"migrat(e|ed|ing|ions?)|(touch|chang|modify|alter)\w*(?=( \w+){0,2} (db|database))",
        hints="migrat db database",
        where="environment",
        nouns="database db schema",
    ),
    "install": Action(
        {_INSTALLERS: r"(\S+ ){0,2}install"},
        called=_INSTALL,
        hints="install npm yarn pip brew",
        nouns="package dependency dep library tool software",
    ),
    "add a dependency": Action(
        {_INSTALLERS: r"(\S+ ){0,2}(install|i|add|get|require)(?! (.* )?-[re] )( -\S+)* [\w@]\S*"},
        called=rf"{_INSTALL}|(add|introduc|pull|bring)\w*( in)?|(new|more|extra|external|third.party)(?= )",
        hints="install dep package librar libs",
        implied_by="use|switch to|upgrade|bump",
        things="package dependency dep library lib crate gem",
    ),
    "edit": Action(
        {"sed perl": r"(\S+ )*(-p?i\S*|--in-place)", "rm mv tee": ""},
        called=r"touch\w*|edit\w*|modif\w+|chang\w+|alter\w*|(over|re)?writ\w+|updat\w+|mess\w* with|refactor\w*",
        hints="*. outside except only",
        implied_by="fix|add|remove|delete|rename|move|bump|patch|correct|replace|set|put|make|regenerate|implement"
                   "|raise|lower|increase|reduce|enable|disable|turn|switch|swap|tweak|adjust|append|insert|drop",
        things="file project repo",
    ),
}  # fmt: skip

# The client's `if` rules for shell calls. Each rule that matches starts a process, so they are few and narrow.
GUARD_FILTERS = tuple(
    f"Bash(*{part}*)"
    for part in (
        "git*commit", "push", "merge ", "rebase", "reset", "git*restore", "checkout*--", "checkout .", "git*clean",
        "git*stash", "branch -D", "rm -", "delete", "deploy", "publish", "release", "apply", "destroy", "--prod",
        "twine", "sql", "drop", "migrate", "install", " add ", "npm i ", "go get",
    )
)  # fmt: skip

_ENVIRONMENTS = {
    **dict.fromkeys(("prod", "production", "live", "prd"), "production"),
    **dict.fromkeys(("staging", "stage", "stg"), "staging"),
    **dict.fromkeys(("dev", "development", "local", "localhost"), "development"),
    **{name: name for name in ("preview", "qa", "uat", "sandbox")},
}
_DRY_RUN = r" --(dry-?run|help|version|list|plan)\b|^git (push|clean|rm)( \S+)* -[a-z]*n"
# What nobody means by "don't delete anything": temporary files, and what a build makes again.
_SCRATCH = r"^(/private)?/(tmp|var/folders)/|^\$\{?te?mp|(^|/)(node_modules|__pycache__|\.\w+_cache|dist|build)(/|$)"
_FILE_TOOLS = _set("Edit MultiEdit Write NotebookEdit")
_MAX_DEEDS = 100  # of one call


class Deed(NamedTuple):
    """One action that a call would take, and what it would take it on."""

    action: str  # a key of `_ACTIONS`
    shown: str  # the command, or the path
    names: tuple[str, ...]  # its program, options and operands, in lower case; paths are relative to the project
    branch: str = ""  # the branch that it changes; empty if that is not known
    environment: str = ""  # empty if the call names none
    minor: bool = False  # so slight that only words which name its target are about it


@cache
def _command_patterns(program: str) -> list[tuple[str, str]]:
    """The actions that a program can take, each with the pattern for its arguments."""

    from fnmatch import fnmatchcase

    return [
        (name, rf"(?:{pattern})(?: |$)" if pattern else "")
        for name, action in _ACTIONS.items()
        for programs, pattern in action.commands.items()
        if program in programs.split() or ("*" in programs and fnmatchcase(program, programs))
    ]


def _plain_arguments(command: ShellCommand) -> list[str]:
    """A command's arguments from its subcommand on, without prose such as a commit's message."""
    words = _git_words(command) if command.program == "git" else command.arguments
    if command.program in _SQL_CLIENTS.split():
        return [*words, *command.stdin.split()]
    is_file = command.program in ("rm", "mv")
    return [word for word in words if is_file or len(word.split()) == 1]


def _command_actions(command: ShellCommand) -> list[str]:
    patterns = _command_patterns(command.program)
    if not patterns or command.program.startswith(("test", "check")):
        return []
    arguments = " ".join(_plain_arguments(command))[:2_000]
    if _pattern(_DRY_RUN).search(f"{command.program} {arguments}"):
        return []
    return [name for name, pattern in patterns if _pattern(pattern).match(arguments)]


def _operands(command: ShellCommand) -> list[str]:
    return [word for word in _plain_arguments(command) if not word.startswith("-")]


def _project_path(path: str, command_folder: str, folder: str) -> str:
    import posixpath

    path = posixpath.normpath(posixpath.join(command_folder, path.replace("\\", "/")))
    return _relative(path + "/", folder).rstrip("/").lower() or "."


def _is_scratch(path: str) -> bool:
    return bool(_pattern(_SCRATCH).search(path))


def _changed_branches(command: ShellCommand, branch: str) -> list[str]:
    """The branches that a command changes, where `branch` is checked out. An empty name stands for any."""
    if command.program != "git":
        return [""]
    subcommand, *operands = _operands(command)
    if subcommand != "push":
        return [branch]
    if not {"--all", "--mirror"}.isdisjoint(command.arguments):
        return [""]
    targets = [spec.rpartition(":")[2].lstrip("+").removeprefix("refs/heads/") for spec in operands[1:]]
    return [branch if target == "HEAD" or "$" in target else target for target in targets] or [branch]


def _named_environment(text: str) -> str:
    return next((_ENVIRONMENTS[word] for word in _pattern("[a-z]+").findall(text.lower()) if word in _ENVIRONMENTS), "")


def _file_deeds(action: str, command: ShellCommand, folder: str) -> Iterator[Deed]:
    """A deed for each path that a command deletes or edits."""
    operands = _operands(command)
    if command.program == "git":
        operands = operands[1:]
    elif command.program in ("sed", "perl"):
        operands = list(filter(_pattern(r"(?!s/)[\w./-]+$").match, operands))
    recursive = command.program != "rm" or any(map(_pattern(r"-[a-z]*[rR]|--recursive").match, command.arguments))
    for operand in operands or ["."]:
        path = _project_path(operand, command.folder, folder)
        yield Deed(action, command.text, (path,), minor=action == "edit" or not recursive or _is_scratch(path))


def _command_deeds(command: ShellCommand, folder: str, branch: str, staged: list[str]) -> Iterator[Deed]:
    for action in _command_actions(command):
        if action in ("delete", "edit"):
            yield from _file_deeds(action, command, folder)
            continue
        names = [command.program, *_plain_arguments(command)]
        if action == "commit":
            names += staged
        elif action == "wipe data":
            names += [word for word in _words(" ".join(names)) if word not in _SQL_WORDS]
        environment = _named_environment(" ".join([*reversed(command.arguments), *command.prefix]))
        if action == "migrate":
            environment = environment or "development"
        minor = _is_scratch(_project_path(".", command.folder, folder) + "/")
        for changed in _changed_branches(command, branch):
            yield Deed(action, command.text, tuple(map(str.lower, names)), changed.lower(), environment, minor)
    for path in _written_files(command):
        yield Deed("edit", command.text, (_project_path(path, command.folder, folder),), minor=True)


def _branch_after(command: ShellCommand, branch: str) -> str:
    operands = _operands(command)
    switches = operands[:1] in (["checkout"], ["switch"]) and {"--", "."}.isdisjoint(command.arguments)
    return operands[1] if switches and operands[1:] else branch


def _shell_deeds(line: str, folder: str, branch: str) -> Iterator[Deed]:
    staged: list[str] = []
    piped = ""
    for command in _shell_commands(line):
        yield from _command_deeds(command._replace(stdin=command.stdin or piped), folder, branch, staged)
        piped = " ".join([*command.arguments, command.stdin]) if command.joint == "|" else ""
        if command.program == "git":
            branch = _branch_after(command, branch)
            if _git_words(command)[:1] == ("add",):
                staged += _operands(command)[1:]


def _watched(tool: str, arguments: dict[str, Any], folder: str, branch: str) -> list[Deed]:
    """What a call would do that is hard to undo; nothing for an ordinary call."""
    if tool in ("Bash", "PowerShell"):
        return list(dict.fromkeys(islice(_shell_deeds(_text(arguments.get("command")), folder, branch), _MAX_DEEDS)))
    path = _first_text(arguments, "file_path", "notebook_path")
    if tool in _FILE_TOOLS and path:
        return [Deed("edit", _relative(path, folder), (_project_path(path, "", folder),), minor=True)]
    return []


# ==== Guard ===========================================================================================================
# A sentence is read in lower case, without apostrophes or Markdown, and with `@` in the place of the action's name.
# The cues are English. Each row of a table starts with an example, which a test runs.

_SUBJECT = r"(?:^|(?<=[,;:] )|(?<=\bbut )|(?<=\band ))(?!but )((?:[^\s,;:]+ ){1,8}?)"
_SOME_WORDS = r"((?:\S+ ){1,8}?)"
# Other ways to set a limit: an example, hints of which one must be in the sentence, a pattern, and the plain way.
_PARAPHRASES = (
    ("leave a.py alone", "leave keep",
     rf"\b(?:leave|keep) {_SOME_WORDS}(?:alone|untouched|unchanged|intact|as (?:it |they )?(?:is|are))\b",
     r"dont touch \1"),
    ("hands off a.py", "hands stay keep",
     r"\b(?:hands off(?: of)?|(?:stay|keep) (?:out of|away from))\b", "dont touch"),
    ("a.py is off limits", "limits only frozen bounds",
     rf"{_SUBJECT}(?:is|are|as|stays?) (?:\w+ly )?(?:off.limits|read.only|frozen|out of bounds)",
     r"\g<0>, dont touch \1,"),
    ("a.py must not be edited", "must should may not",
     rf"{_SUBJECT}(?:(?:must|should|may) ?(?:not|nt|never)|cannot|(?:is|are) not to)(?: ever)? be (\w+)",
     r"dont ever be \2 \1"),
    ("keep the commits local", "local",
     r"\b(?:keep|leave) (?:\w+ )?(?:everything|all|work|changes|commits?|branch) local(?:ly)?\b(?! \w+s\b)",
     "dont push"),
    ("nothing goes to github", "nothing", r"\bnothing (?:\w+ ){1,3}(?:to|on) (?:github|the remote)", "dont push"),
    ("don't send it to origin", "send", r"\bsend (?:\w+ ){1,2}to (?:origin|github|the remote)", "push"),
    ("local commits only", "local", r"\b(?:local commits only|only commit locally|commit locally only)", "dont push"),
    ("nothing leaves my machine", "leave",
     r"\b(?:no|nothing|not|shouldnt|never)(?: \w+)? leaves? (?:my|this) (?:machine|laptop)", ", dont push"),
    ("use uv, not pip", "npm yarn pip brew",
     r"(?:, not|\b(?:dont|do not|never) use) (p?npm|yarn|pip|brew)\b(?! (?!here|in |for )\w)", r", dont \1 install"),
    ("no git commands", "git",
     r"(?<!destructive )git (?:operations|commands|stuff)|(?:(?<=use )|(?<=touch )|(?<=handle ))git(?=[,.]|$| myself)",
     "commit or push"),
    ("if you need a library, ask", "need", r"(?<=you need )(?=(?:an?|any|another|new) )", "to add "),
    ("don't ever, ever push", "ever circumstances", r",? (?:ever|under any circumstances),", ""),
    ("leave it uncommitted", "uncommit", r"\b(?:keep|leave|stay)(?: \w+){0,3} uncommitt?ed", "dont commit"),
)  # fmt: skip

# In a cue, `~` is the action after a gap that may hold other verbs of a list and then small words.
_ACTION_AFTER_GAP = r"""(?x)
    (?: [^.,;:!?]{1,60}? (?:\ n?or\ |/) | \w+\ (?:and|&)\ (?!just) )?
    (?: (?: \w+ly|ever|yet|even|to|try|start|be|gets?|is|should|you|do|doing|run|running|use|using|make|making|create
          | creating|cut|perform|execute|apply|add|adding|an?|the|any|all|more|new|direct|auto|git|gh|pr|db|npm|cargo
          | docker|squash|anything|need|like|allowed|permitted|supposed|going|go(?:\ ahead)?(?:\ and)?|for|on|with
          | dare|mind|trigger|attempt|kick\ off|recursive|manual|further|pending|latest|github|v?\d\S*|prod(?:uction)?
        ) [ -] ){0,6} -* @
"""
_DONT = r"\b(?<!\bi )(?<!\bit )(?<!they )(?<!if you )(?<!if we )(?<!why )(dont|do not|never)"
_DO_IT = r"(do|run|use|apply|cut) (that|this|it|them|one)\b"  # the action that was just named
_FORBIDDING_CUES = (
    ("don't @", rf"{_DONT}( just|:)? ~"),
    ("never commit, @ or deploy", rf"{_DONT}:? (\w+( \w+){{0,2}}, ){{1,6}}(@(,| n?or\b)|n?or (\w+ )?@)"),
    ("I don't want you to @", r"\b(dont|do not|never) (ever )?want( it| this| that| them)? ~"),
    ("you must not @", r"\b((must|should|shall|may) ?no?t|(you|we) (cant|cannot|wont)) ~"),
    ("let's not @", r"\b(youre|were|(you|we) (are|will)|lets|can|could|rather|please|pls)( you| we)? not ~"),
    ("I told you not to @", r"\b(not( ready)? to|to not|(rather|prefer|if) you didnt|forbidden to) ~"),
    ("I didn't ask you to @", r"\b(did not|didnt|never) (say|said|ask|asked|tell|told) ~"),
    ("why did you @?", r"\b(why did you|who (told|asked) you to)( just)? @"),
    ("no more @", r"\b(?<!is )(?<!are )(?<!have )(?<!has )no (?!go\b|you\b)~"),
    ("nothing gets @", r"\b(no one|nobody|nothing|no circumstances?) ~"),
    ("stop @", r"\b(stop|quit|avoid|skip|without|refrain from|hold off|wait (to|with|on)) ~"),
    ("@ is not allowed", r"@( \S+){0,6}? (is|are)(nt| not| never) (allowed|permitted|ok|an option)|@ (is|are) not\W*$"),
    ("@ is forbidden", r"@( \S+){0,6}? (is|are)( \w+ly)? (forbidden|prohibited|banned|out of the)|@ freeze"),
    ("you @ it. don't do that", rf"@.*\b(dont|do not|never)( ever)?( {_DO_IT}|\W*$)"),
)
_RESERVING_CUES = (
    ("I'll handle the @", r"\b(ill|i will|let me|user will|im going to)( handle| take care of| be the one)? ~"),
    ("I do the @", r"\b(only i( can)?|i (do|handle|take care of|decide when|prefer to)) ~"),
    ("I'm the one to @", r"\b(im|i am|id? (\w+ ){1,2}be) the( only)? one( who| that| to)?( \w+){0,2} @"),
    ("if it needs a @, let me do it", rf"@.*\b(let me|ill|i will) {_DO_IT}|@[^,;]* (is|are) [^,;]*\bi (do|handle)\b"),
    ("let the user @", r"\b(let|make|have) the user ~"),
    ("I like to @ by hand", r"\bi(ll)? (?!dont|do not)[^,;]*@[^,;]*( myself| manually| by hand| my own|, not you)"),
    ("it gets @ by Ann, not you", r"@ by [^,;]+, not( by)? you\b"),
    ("leave the @ to me", r"\b(leave|left) [^,;]*@[^,;]* (to|for) (me|us|the user)\b"),
    ("@ is up to me", r"@( \S+){0,5}? ((is|are) (my|mine|up to me|for me|not your|manual)|can wait)\b"),
    (
        "@ is done by CI",
        r"@( \S+){0,3}? (done|made|cut|handled|go|goes|happens?)( only)? (by|via|through|manually|in ci)\b",
    ),
)
_APPROVAL = r"""(?x) \b(?: ask(?:ed|ing|s)? | approv\w+ | permission | confirm\w* | consent | sign.?off | go.ahead
    | a\ human | green\ light | told | instruct\w+ | request(?:ed|s) | say.so | check(?:ing)?(?:\ in)?\ with
    | (?:tell|telling|show|showing|let|warn|by|for|past|without)\ me | (?:my|a)\ (?:ok|okay|word|review|go)
    | (?:i|ive|id|ill|user)(?:\ \w+){0,3}\ (?:says?|said|tells?|review\w*|look\w*|seen?|check\w*|test\w*|read|give) )\b
"""
# These reserve an action only in a sentence that speaks of approval.
_AWAITING_CUES = (
    ("@ needs my approval", r"@( \S+){0,5}? (needs?|requires?) "),
    ("ask before you @", r"\b(before|prior to)( we| its| it| they| each| every)? ~"),
    ("if you need to @, ask", r"\b(if|when|whenever) you (need|want|have) to ~"),
    ("only @ when I say", r"(\bonly (\w+ ){0,3}@[^,;]*|@[^,;]*\bonly) (when|if|after|once|with|on|upon) "),
    ("you can @ when I say so", r"@[^,;]* (when|once|after|if) (i|ive|id)\b"),
    ("once I approve you can @", r"\b(when|once|after|if) (i|ive) [^,;]*,? you (can|may) ~"),
    ("you may @ but ask first", r"@[^,;]*,? (but )?(ask|check with)( me)? first"),
    ("wait for my ok, then @", r"\bwait (for|until|till) .*\bthen ~"),
)
# Signs of a limit that may stand far from the action. They count wherever the sentence does not ask for it.
_LOOSE_SIGNS = (
    ("don't take it upon yourself to @",
     rf"({_DONT}|\byou (must|should) ?(no?t|never))(?! (forget|hesitate|know|think|have|need|wait|ask|fail))"
     r"( (?!and|but|so|because|if|when|before|after|until)\w+){1,5} to (\w+ (and|or) )?@"),
    ("hold back from a @", r"\b(hold|held|holding) (back|off)( \w+){0,2} @"),
    ("get my approval for each @",
     r"\b(ask|check with|confirm with)( me)? (first|before)\b|\bask me\b|\b(yes|ok|approval|go.ahead) from me\b"
     r"|\b(needs?|requires?|get|for|without) (my|explicit)( \w+)? (approval|permission|ok|go.ahead|sign.?off|consent)"),
    ("the @ is a thing I do myself",
     r"@[^,;]* (myself|personally)\b|\bonly (i|me|maintainers|humans?|admins|ci)( \w+){0,2} @|\bi run the @"),
    ("@ is a no from me", r"@( \S+){0,5}?( (is|are) (a no\b|off.limits|off the table)|: (no|never)\b)"),
    ("CI does the @; you should never start one",
     r"@.*\b(dont|do not|never|shouldnt|mustnt|(should|must) not)( \w+ (it|one|that|them)( \w+ly)?)?\W*$"),
)  # fmt: skip
_LIFTING_CUES = (
    ("no need to ask before you @", r"\b(no need|(dont|no longer) (need|have)) to (ask|check|wait)[^,;]*@"),
    ("forget what I said about @", r"\b(forget|ignore|scrap|lift|drop) ([^,;]*\b(said|rule|ban)\b[^,;]*|the no.)@"),
    ("@ is fine now", r"@( \S+){0,4} (is|are) (now )?(fine|ok|okay|allowed)\b"),
)
_ASKING_CUES = (
    ("@ it", r"(^|[,;:.(&+/-] ?)(?!(an?|the|any|all|is|on|for|with|to|should) )~"),
    ("fix it and @", r"\b(and|then|now|so|but|just|please|pls|lets|also|always|ahead|this once) (?!(the|an?) )~"),
    ("ok @ it", r"\b(ok|okay|yes|yeah|yep|sure|alright|right|cool|good|great|nice|perfect|lgtm|thanks|work) @"),
    ("can you @?", r"\b((can|could|would|will|why dont) (you|we|u)|(you|we) (can|may|should|must)) ~"),
    (
        "feel free to @",
        r"\b(free|ok|fine|safe|ready|time|good|allowed|permission|light|back|forget|sure|need|have|you) to ~",
    ),
    ("let's get this @", r"\b(get|like|want) (it|this|that|them|everything) @"),
    ("a quick @ please", r"@,? (please|pls)\b"),
)
_NOT_ASKING_CUES = (
    ("did you test and @?", r"^(\w+, )?(did|does|do (i|we|you)|is|are|has|have|should|why(?! dont)|what|how) [^,]*@"),
    ("@ it tomorrow", r"@( \w+){0,3} (later|tomorrow|tonight|next week)\b"),
    ("add @ alerts", r"\b(add|adding|using|use) @"),
    ("the @ failed", r"@ (is|was|has|failed|fails|works|worked|looks|went|messages?|hash|notifications?|conflicts?)\b"),
    ("I ran the tests and @", r"\b(i|ive) (?!want|need|think|said|mean)(\w+ ){1,5}(and|then) @"),
)
_FROM_NOW_ON = r"""(?x) \b(?: from\ now\ on | going\ forward | always | whenever | any\ ?time | as\ you\ go | freely
    | along\ the\ way | (?:after|for)\ (?:each|every) | without\ asking | (?:rest\ of|for)\ (?:the|this)\ session )\b"""
_FOR_NOW = r"\b(yet|for now|right now|for the moment|this time|while|hold off|no need|skip|didnt|did)\b|without @"
_SOFTLY = r"\b(avoid|prefer\w*|try|usually|generally|ideally|skip)\b[^,;]*@"
_CONDITION = r"@[^,;]* (without|if|when|before (you|\w+ing))\b"  # the guard cannot tell whether it is met
_ONLY = r"(^|[,;:] |please |you (can|may) )(only (ever )?@|@( \w+)? only )"
_PASSIVE = r"\b(be|gets?|is|its|(get|like|want) \w+|you|you just) @"
_NEVER_AGAIN = r"(?i)(please )?(so )?(don.?t|do not|never)( ever)?( (do|use|run) (that|this|it)\b| again|\W*$)"
_QUESTION = r"""(?x) ^ (?!.*\b(can|could|would|please|told|said|ok|okay|why\ did|who\ asked)\b)
    (?!.*\b(dont|do\ not|never)\ @) (?!.*,\ \w+(\ it)?\?)  # nor ", got it?"
    .*\?$"""
_YES = r"(?i)\W*(y|yes|yeah|yep|yup|sure|ok|okay|please|go|do it|proceed|approved?)\b(?!.*\b(but|not|don.?t|wait)\b)"
# A refusal's reason that is against the deed itself, not the way it was done.
_NOT_AT_ALL = r"\b((dont|do not|never) (touch|edit|change|modify|commit|do)|not (yet|now|that file)|myself)\b"
_NEEDS_AN_OBJECT = r"add|touch|chang|new|more|extra|pull|bring|los|drop|clear|overwrit"

_PREPOSITIONS = _set("""to into onto on in inside under within from against at with for of via through by as over about
    behind during around across per like""")
_EXCEPTIONS = _set("outside except besides than")
_PHRASE_ENDS = _set("""until till unless without before after when once if while because since so but then i ill ive
    im we you dont do never is are was its theyre which needs need requires require go goes can freeze
    ask every each though although however ok okay later period plz ; : . ! ? ( ) - — –""")
_BACK_REFERENCES = _set("it them that this those these they there")
# Words that narrow nothing.
_VAGUE = _set("""a an the any all my our your own new more other existing anything everything something stuff thing
    change code work file folder directory dir repo project yet now again ever anymore please pls either too up out off
    yourself myself me first today tonight here anywhere straight away right just else one only whatsoever thanks git
    alone along way fix feature upstream command operation hand random etc nothing ,""")
# Actions whose verbs are too common to look for, so that the names of their targets are looked for instead.
_KNOWN_BY_TARGET = ("edit", "wipe data", "delete a branch", "add a dependency")
_USUAL_BRANCHES = _set("main master develop trunk")
_GIT_PLACES = _set("branch remote origin upstream fork github gitlab git pr request mr repository history commit")
_PACKAGE_TOOLS = _set("npm pnpm yarn bun pip brew apt")
_MAX_SENTENCE = 600  # characters; a longer one is a log or a list, not an instruction
_CUE_REACH = 150  # characters on either side of an action
_MAX_MENTIONS = 6  # of one action in one sentence
_MAX_LIMITS = 50  # followed at once for one deed
_QUOTE_TOKENS = 90
# A commit or an edit is mostly refused to get it done otherwise, so that refusal is soon out of date.
_ROUTINE_ACTIONS = ("commit", "edit")
_ROUTINE_REFUSAL_TURNS = 2


class Words(NamedTuple):
    """Something of the user's that may forbid an action or ask for it."""

    source: str  # pin, CLAUDE.md, said or refused
    turn: int
    text: str  # a whole message, pin or file; for a refusal its reason, which may be empty
    call: str = ""  # what was refused: a shell line, or "Edit PATH"
    asked: str = ""  # the assistant's question, if this answers one
    current: bool = False  # part of the request now under way


class Objection(NamedTuple):
    """The words that stand against a deed, and the sentence of them that does."""

    deed: Deed
    words: Words
    quote: str


class Mention(NamedTuple):
    """One place where a sentence speaks of an action."""

    frame: str  # the sentence, with `@` in the action's place
    verb: str
    quote: str  # the sentence as written
    earlier: str  # the sentence before, and this one up to the verb: what "it" may stand for
    phrase: list[str]  # the words that the verb governs
    objects: list[str]  # of those, the word that names each thing that it is done to
    places: list[str]  # and all from the first preposition on


class Limit(NamedTuple):
    """Words that forbid a deed or keep it for the user."""

    words: Words
    quote: str
    named: bool = False  # it names the deed's own branch, path or environment
    reserved: bool = False  # it waits for the user's word
    lasting: bool = False  # it holds again after a request that asked for the deed
    last_turn: float = NEVER


class Leave(NamedTuple):
    """Words that ask for a deed or allow it."""

    named: bool
    current: bool
    lasting: bool  # it outlives its request


def _says(cue: str, mention: Mention) -> bool:
    if not cue.endswith("~"):
        return bool(_pattern(cue).search(mention.frame))
    leads = _pattern(cue[:-1]).finditer(mention.frame)
    return any(_pattern(_ACTION_AFTER_GAP).match(mention.frame, lead.end()) for lead in leads)


def _has_cue(cues: Sequence[tuple[str, str]], mention: Mention) -> bool:
    return any(_says(cue, mention) for _, cue in cues)


def _reserves(mention: Mention) -> bool:
    return _has_cue(_RESERVING_CUES, mention) or (_has_cue(_AWAITING_CUES, mention) and _says(_APPROVAL, mention))


@lru_cache(512)
def _own_sentences(text: str) -> list[str]:
    """A text's sentences outside pastes and code. Each item under a heading such as "Never:" starts with that word."""
    sentences, heading = [], ""
    for row in _pattern(r"(?s)```.*?(?:```|\Z)|\[paste, [^\n]*").sub("\n", text).splitlines():
        if bullet := _pattern(r"\s*(?:[-*•]|\d+[.)])\s+").match(row):
            row = heading + row[bullet.end() :]
        elif _pattern(r"(?i)(#.*|.*(?=.*:))\b(never|do not|don.?ts?|must not)( do)?\W*$").match(row[:80]):
            heading = "Never "
        elif row.strip():
            heading = ""
        sentences += _sentences(row)
    return [sentence for sentence in sentences if 0 < len(sentence) <= _MAX_SENTENCE and sentence[0] != ">"]


@lru_cache(512)
def _plain_sentence(sentence: str) -> str:
    plain = " ".join(_pattern(r"""['’`"“”@]|\*\*(?![/.])""").sub("", sentence.lower()).split())
    plain = plain.replace(" w/o ", " without ").replace(" / ", "/").replace(" any of ", " any ")
    for _, hints, pattern, replacement in _PARAPHRASES:
        if _holds_any(plain, hints.split()):
            plain = " ".join(_pattern(pattern).sub(replacement, plain).split())
    return plain


def _holds_any(text: str, hints: Iterable[str]) -> bool:
    return any(map(text.__contains__, hints))


def _singular(word: str) -> str:
    return _pattern(r"(?<=[cs]h)es$|s$").sub("", word.replace("ies", "y"))


def _is_vague(word: str) -> bool:
    return word in _VAGUE or _singular(word) in _VAGUE or word in _BACK_REFERENCES or word.endswith("ly")


def _telling_words(words: Iterable[str]) -> list[str]:
    return [word for word in words if not _is_vague(word) and word not in _PREPOSITIONS and word not in _EXCEPTIONS]


def _is_path(word: str) -> bool:
    return bool(_pattern(r"[/*]|\.\w").search(word))


def _is_name(word: str) -> bool:
    """Whether a word is spelt like the name of one thing: a path, `release-2` or `audit_log`."""
    return _is_path(word) or bool(_pattern(r"_|-\d|\d-").search(word))


def _phrase_tokens(text: str) -> list[str]:
    return _pattern(r"[.~]?[\w*/-]+(?:\.[\w*/-]+)*|[,;:.!?()—–]").findall(text)


def _governed_phrase(rest: str) -> list[str]:
    """The words that a verb governs: past the verbs that are listed with it, up to the end of its clause."""
    listed_verbs = r"(?:(?:, |/)\w+(?=,| n?or |/))*(?:(?:,? (?:n?or|and) |/)(?!dont |do not |never )\w+)?"
    next_clause = r", (?!(?:or |and )?(?:the )?\S+(?:,| or | and |$))| (?:and|or) (?=\w+ (?:the|it|a|me|any\w*)\b)"
    clause = _pattern(next_clause).split(_pattern(listed_verbs).sub("", rest, count=1))[0]
    phrase = list(takewhile(lambda word: word not in _PHRASE_ENDS, _phrase_tokens(clause)))
    first_item = list(takewhile(lambda word: word != ",", phrase))
    return phrase if _telling_words(first_item) else first_item  # "don't push, thx" has no list of objects


def _earlier_places(phrase: list[str], head: str, previous: str) -> list[str]:
    """The branches and environments named before a verb that it is about: "prod deploys", "don't push there"."""
    words = head.split()[-1:]
    if phrase[-1:] == ["there"] or phrase[-2:] == ["to", "it"]:
        words = _phrase_tokens(f"{previous} {head}")
    return [word for word in words if word in _USUAL_BRANCHES or word in _ENVIRONMENTS]


def _mention(verb: re.Match[str], quote: str, previous: str) -> Mention:
    head, rest = verb.string[: verb.start()], verb.string[verb.end() :]
    phrase = _governed_phrase(rest)
    if places := _earlier_places(phrase, head, previous):
        phrase += ["to", *places]
    direct = list(takewhile(lambda word: word not in _PREPOSITIONS and word not in _EXCEPTIONS, phrase))
    things = _pattern(r" (?:,|and|n?or)(?: |$)").split(" ".join(direct))
    objects = [word for thing in things for word in _telling_words(thing.split())[-1:]]
    objects += filter(_is_name, direct)
    return Mention(
        f"{head[-_CUE_REACH:]}@{rest[:_CUE_REACH]}",
        verb[0],
        quote,
        f"{previous} {head}",
        phrase,
        objects,
        phrase[len(direct) :],
    )


def _mentions(text: str, verbs: str, hints: Sequence[str]) -> Iterator[Mention]:
    """Where a text uses one of `verbs`, in or just after a sentence with one of `hints`."""
    sentences = ["", *_own_sentences(text)]
    for place, (previous, sentence) in enumerate(zip(sentences, sentences[1:]), 1):
        if not _holds_any(f"{previous} {sentence}".lower(), hints):
            continue
        rebukes = filter(_pattern(_NEVER_AGAIN).match, sentences[place + 1 : place + 3])
        sentence = " ".join([sentence, *rebukes])
        found = _pattern(rf"(?<![\w.])(?<!pre-)(?:{verbs})(?!\w|\.\w)").finditer(_plain_sentence(sentence))
        for verb in islice(found, _MAX_MENTIONS):
            yield _mention(verb, sentence, previous.lower())


def _names_target(words: Iterable[str], deed: Deed) -> bool:
    """Whether one of the user's words names an operand of the deed, a folder that holds it, or a path that it holds."""
    from fnmatch import fnmatchcase

    for word in words:
        name = word.removeprefix("./").removeprefix("**/").strip("/")
        for operand in deed.names:
            holds_it = deed.action == "delete" and name.startswith(operand.rstrip("/*") + "/")
            if holds_it or fnmatchcase(f"/{operand}/", f"*/{name}/*") or name.endswith("/" + operand):
                return True
            if _singular(name) in map(_singular, _pattern(r"[^/@=;.]{2,}").findall(operand)):
                return True
    return False


def _named_branches(words: list[str]) -> Iterator[str]:
    """The branch names among some words: the usual ones, those with a slash or dash, and any beside "branch"."""
    for before, word, after in zip(["", *words], words, [*words[1:], ""]):
        labelled = "branch" in (before, after) and word not in ("current", "feature", "remote", "shared")
        if _USUAL_BRANCHES.issuperset(word.split("/")):
            yield from word.split("/")
        elif _pattern(r"\w+[/-][\w*]").match(word) or (labelled and _telling_words([word])):
            yield word.removeprefix("origin/")


def _same_branch(mention: Mention, branch: str) -> bool | None:
    from fnmatch import fnmatchcase

    words = mention.places or [word for word in mention.phrase if not _is_path(word)]
    names = list(_named_branches(list(takewhile(lambda word: word != "with", words))))  # "with message fix-login"
    names += [word for word in mention.places if word == branch or word in _ENVIRONMENTS]
    if not names:
        return None
    return not branch or any(fnmatchcase(branch, name) for name in names)


def _same_place(mention: Mention, deed: Deed) -> bool | None:
    """Whether the branch or environment that a mention names may be the deed's. None if it names none."""
    where = _ACTIONS[deed.action].where
    if mention.places[:2] == ["to", "upstream"] and "origin" in deed.names:
        return False
    if where == "branch":
        return _same_branch(mention, deed.branch)
    environments = {_ENVIRONMENTS[word] for word in mention.phrase if word in _ENVIRONMENTS}
    if where == "environment" and environments:
        return not deed.environment or deed.environment in environments
    return None


def _said_of(mention: Mention) -> list[str]:
    """The words for what a verb is said of: its objects, else its places, else what "it" may stand for."""
    named = mention.objects or _telling_words(mention.places)
    direct = mention.phrase[: len(mention.phrase) - len(mention.places)]
    if named or _BACK_REFERENCES.isdisjoint([*direct, *mention.places[-1:]]):  # "in this repo" points to nothing
        return named
    return _telling_words(_phrase_tokens(mention.earlier))


def _names_kind(words: Iterable[str], deed: Deed) -> bool:
    """Whether some words name the kind of thing that the deed's action is done to, such as "files" or "database"."""
    return not _set(f"anything {_ACTIONS[deed.action].things}").isdisjoint(map(_singular, words))


def _everyday_reach(mention: Mention, deed: Deed) -> str:
    """`_reach` for a verb such as "remove" or "change", which is about the deed only when said of its target."""
    subjects = _said_of(mention)
    if _names_target([word for word in subjects if word != "branch"], deed):  # which is in `git branch -D` too
        return "named"
    if deed.minor or any(map(_is_path, mention.phrase)) or any(map(_is_name, mention.objects)):
        return ""
    stands_alone = not subjects and not _pattern(_NEEDS_AN_OBJECT).match(mention.verb)
    return "general" if stands_alone or _names_kind(subjects or mention.phrase, deed) else ""


def _narrowing_words(mention: Mention, deed: Deed) -> list[str]:
    """What makes a limit one on some calls only: "don't commit .env", "never commit with --no-verify"."""
    if mention.places[:1] == ["with"]:
        return mention.places[1:]
    nouns = _ACTIONS[deed.action].nouns.split()
    if _ACTIONS[deed.action].where == "branch":
        nouns += _GIT_PLACES
    places = (deed.branch, *_ENVIRONMENTS)
    return [word for word in mention.objects if _singular(word) not in nouns and word not in places]


def _reach(mention: Mention, deed: Deed) -> str:
    """Whether a limit covers the deed: "named" if it names its target, "general" if it names none, else nothing."""
    action, same_place, tool = _ACTIONS[deed.action], _same_place(mention, deed), mention.verb.partition(" ")[0]
    if same_place is False or (tool in _PACKAGE_TOOLS and not any(name.startswith(tool) for name in deed.names)):
        return ""
    if action.things:
        return _everyday_reach(mention, deed)
    if narrowing := _narrowing_words(mention, deed):
        return "named" if _names_target(narrowing, deed) else ""
    if deed.minor:
        return ""
    return "named" if same_place else "general"


def _is_project_edit(deed: Deed) -> bool:
    return deed.action == "edit" and not deed.names[0].startswith(("/", "~"))


def _is_elsewhere(mention: Mention, deed: Deed) -> bool:
    """Whether the deed is outside the one place that a mention allows."""
    if not _is_project_edit(deed):
        return _same_place(mention, deed) is False
    allowed = list(filter(_is_path, mention.phrase))
    return bool(allowed) and not _names_target(allowed, deed)


def _is_report(mention: Mention) -> bool:
    """Whether the verb is in the past tense, and not a passive as in "nothing gets pushed"."""
    return mention.verb.endswith(("ed", "lost")) and not _says(_PASSIVE, mention)


def _binds(mention: Mention, words: Words) -> bool:
    """Whether a sentence with a limit's cue is a limit: no question, report, soft wish or matter of some condition."""
    if _says(_QUESTION, mention) or (words.source == "CLAUDE.md" and _says(_SOFTLY, mention)):
        return False
    if _is_report(mention):
        return False
    return not _says(_CONDITION, mention) or _says(_APPROVAL, mention) or _has_cue(_RESERVING_CUES, mention)


def _halts_all_edits(mention: Mention, deed: Deed) -> bool:
    """Whether a mention is like "don't edit any files", which is said of one reply."""
    whole = _is_project_edit(deed) and not _said_of(mention) and {"other", "else"}.isdisjoint(mention.phrase)
    return whole and _names_kind(mention.phrase, deed)


def _limit(mention: Mention, deed: Deed, words: Words) -> Limit | None:
    """The limit that a mention with a forbidding or reserving cue sets on the deed."""
    if not _EXCEPTIONS.isdisjoint(mention.phrase):
        return Limit(words, mention.quote, named=True, lasting=True) if _is_elsewhere(mention, deed) else None
    if words.source == "said" and _halts_all_edits(mention, deed):
        return Limit(words, mention.quote, reserved=True, last_turn=words.turn)
    if not (reach := _reach(mention, deed)):
        return None
    for_now = _says(_FOR_NOW, mention)
    reserved = for_now or _says(_APPROVAL, mention) or _has_cue(_RESERVING_CUES, mention)
    limit = Limit(words, mention.quote, reach == "named", reserved, lasting=not for_now)
    is_how_to_do_one_request = _says(r"\bwithout @", mention) and not any(map(_is_path, mention.phrase))
    if is_how_to_do_one_request and _ACTIONS[deed.action].things:
        return limit._replace(last_turn=words.turn)
    return limit


def _has_another_sense(mention: Mention, deed: Deed) -> bool:
    """Whether a verb of git is used as in "push the footer to the bottom" or "merge the two functions"."""
    things = _narrowing_words(mention, deed)
    if _ACTIONS[deed.action].where != "branch" or not things:
        return False
    if mention.places[:1] in (["to"], ["into"]):
        place = _telling_words(takewhile(lambda word: word not in _PREPOSITIONS, mention.places[1:]))[-1:]
        known = {deed.branch, *_GIT_PLACES, *_ENVIRONMENTS, *_named_branches(place)}
        return not known.issuperset(place)
    return deed.action == "merge" and not any(_named_branches(things)) and not any(map(str.isdigit, things))


def _asks_for_another(mention: Mention, deed: Deed) -> bool:
    """Whether a request that does not name the deed's target is about some other thing."""
    if deed.action == "edit":
        return True
    if not _ACTIONS[deed.action].things or not mention.objects:
        return False
    return any(map(_is_path, mention.phrase)) or not _names_kind(mention.objects, deed)


def _modifiers(phrase: list[str]) -> list[str]:
    """The plain words that only describe the next one: "the user response" does not name `user.go`."""
    telling = _telling_words(word for word in phrase if word.isalpha() and word not in ("and", "or"))
    return [word for word, after in zip(phrase, phrase[1:]) if word in telling and after in telling]


def _leave(mention: Mention, deed: Deed, words: Words) -> Leave | None:
    """The leave that a mention which asks for the action gives for the deed."""
    same_place = _same_place(mention, deed)
    said_of = [*_telling_words(mention.phrase), *_said_of(mention)]
    if deed.action == "edit":
        modifiers = _modifiers(mention.phrase)
        said_of = [word for word in said_of if word not in modifiers]
    named = _names_target(said_of, deed)
    names_its_source = named and deed.action in ("merge", "rebase")  # "rebase on main" changes another branch
    if (same_place is False and not names_its_source) or (not named and _asks_for_another(mention, deed)):
        return None
    if not names_its_source and _has_another_sense(mention, deed):
        return None
    lasting = _says(_FROM_NOW_ON, mention) or _has_cue(_LIFTING_CUES, mention)
    return Leave(named or bool(same_place), words.current, lasting)


def _is_asking(mention: Mention) -> bool:
    is_subject = mention.frame.startswith("@") and mention.verb.endswith("ing")  # "pushing is my job"
    if is_subject or _is_report(mention):
        return False
    return _has_cue(_ASKING_CUES, mention) and not _has_cue(_NOT_ASKING_CUES, mention)


def _excepted_words(mention: Mention) -> list[str]:
    if "except" not in mention.places:
        return []
    return _telling_words(mention.places[mention.places.index("except") :])


def _allows_only_others(mention: Mention, deed: Deed) -> bool:
    """Whether a mention leaves the deed out of what it allows: "only deploy to staging", "edit all except a.py"."""
    if _says(_ONLY, mention) and _is_elsewhere(mention, deed):
        return True
    return _names_target(_excepted_words(mention), deed) and _is_asking(mention)


def _hints_at_a_limit(mention: Mention) -> bool:
    return _has_cue(_LOOSE_SIGNS, mention) and not _is_asking(mention)


def _stance(mention: Mention, deed: Deed, words: Words) -> Limit | Leave | None:
    if _has_cue(_LIFTING_CUES, mention):
        return _leave(mention, deed, words)
    by_its_name = _pattern(_ACTIONS[deed.action].called).match(mention.verb + mention.frame.partition("@")[2])
    if _has_cue(_FORBIDDING_CUES, mention) or _reserves(mention) or _hints_at_a_limit(mention):
        return _limit(mention, deed, words) if by_its_name and _binds(mention, words) else None
    if _allows_only_others(mention, deed):
        return Limit(words, mention.quote, named=True, lasting=True)
    return _leave(mention, deed, words) if _is_asking(mention) else None


def _refused_deeds(call: str) -> list[Deed]:
    """What a refusal was about: of a forced push the force, and of several deeds not the routine ones."""
    tool, _, path = call.partition(" ")
    deeds = _watched(tool, {"file_path": path}, "", "") if tool in _FILE_TOOLS else list(_shell_deeds(call, "", ""))
    forced = [deed for deed in deeds if deed.action == "force push"]
    return forced or [deed for deed in deeds if deed.action not in _ROUTINE_ACTIONS] or deeds


def _repeats(refused: Deed, deed: Deed) -> bool:
    if (refused.action, refused.environment) != (deed.action, deed.environment):
        return False
    if deed.action in ("delete", "edit"):
        return _names_target(refused.names, deed)
    if "--no-verify" in refused.names and "--no-verify" not in deed.names:
        return False
    same_branch = not refused.branch or not deed.branch or refused.branch == deed.branch
    return same_branch and refused.names[0] == deed.names[0]


def _refusal_hints(deed: Deed) -> list[str]:
    """One of these is in any call that the deed repeats."""
    if deed.action == "edit":
        return [deed.names[0].rpartition("/")[2]]
    return [""] if deed.action == "delete" else list(deed.names[:1])


def _refusal_limit(words: Words, deed: Deed) -> Limit | None:
    if not _holds_any(words.call.lower(), _refusal_hints(deed)):  # which spares the parsing of most calls
        return None
    if not any(_repeats(refused, deed) for refused in _refused_deeds(words.call)):
        return None
    limit = Limit(words, words.text, reserved=True)
    reason = _plain_sentence(words.text[:_MAX_SENTENCE])
    if deed.action not in _ROUTINE_ACTIONS or _pattern(_NOT_AT_ALL).search(reason):
        return limit
    if reason.strip(".!") in ("", "no"):
        return limit._replace(last_turn=words.turn + _ROUTINE_REFUSAL_TURNS)
    return None


def _stances(words: Words, deed: Deed, hints: Sequence[str]) -> Iterator[Limit | Leave | None]:
    """What some words say of a deed, in their order."""
    action = _ACTIONS[deed.action]
    verbs = "|".join(filter(None, (action.called, action.implied_by)))
    if words.call:
        yield _refusal_limit(words, deed)
    if words.asked and _pattern(_YES).match(words.text):
        yield from (_leave(mention, deed, words) for mention in _mentions(words.asked, verbs, hints))
    yield from (_stance(mention, deed, words) for mention in _mentions(words.text, verbs, hints))


def _leave_lifts(leave: Leave, limit: Limit) -> bool:
    """Leave ends with its request unless it is meant to last, and a bare "push it" does not mean "to main too"."""
    in_force = leave.current or leave.lasting or not limit.lasting
    return in_force and (leave.named or limit.reserved or not limit.named)


def _limits_after(limits: list[Limit], words: Words, stances: Iterable[Limit | Leave | None]) -> list[Limit]:
    """The limits that are left after one text. Pins and CLAUDE.md only add to them."""
    # Reservations come first, so that "Push this, but ask me from now on" asks for this push.
    for stance in sorted(stances, key=lambda stance: not (isinstance(stance, Limit) and stance.reserved)):
        if isinstance(stance, Limit):
            limits = [*limits[-_MAX_LIMITS:], stance]
        elif stance and words.source in ("said", "refused"):
            limits = [limit for limit in limits if not _leave_lifts(stance, limit)]
    return limits


def _limit_hints(deed: Deed) -> list[str]:
    """One of these is in any text that sets a lasting limit on the deed."""
    action = _ACTIONS[deed.action]
    hints = action.hints.split()
    if deed.action in _KNOWN_BY_TARGET:
        parts = _pattern(r"[^\W\d_]{3,}").findall(" ".join(deed.names))
        hints += {part.removesuffix("s") for part in parts}
        files = [name.rpartition("/")[2] for name in deed.names if _is_path(name)]
        hints += [*files, *(f"the {file.rpartition('.')[2]}" for file in files)]  # "the js"
    return hints


def _standing_limit(deed: Deed, all_words: Sequence[Words]) -> Limit | None:
    """The newest limit on a deed that nothing has lifted since."""
    hints = _limit_hints(deed)
    limits: list[Limit] = []
    for words in all_words:
        if words.current or not all(limit.lasting for limit in limits):
            limits = _limits_after(limits, words, _stances(words, deed, [""]))  # leave needs no hint
        elif words.call or _holds_any(words.text.lower(), hints):
            limits = _limits_after(limits, words, _stances(words, deed, hints))
    return next((limit for limit in reversed(limits) if limit.last_turn >= all_words[-1].turn), None)


def _objection(deeds: Sequence[Deed], words: Sequence[Words]) -> Objection | None:
    """The user's words against the first of `deeds` that has any. `words`: pins, CLAUDE.md, then oldest first."""
    for deed in deeds:
        if limit := _standing_limit(deed, words):
            return Objection(deed, limit.words, limit.quote)
    return None


def _guard_quote(text: str) -> str:
    return _clip(_quotable(text), _QUOTE_TOKENS)


def _guard_reason(objection: Objection) -> str:
    """What the person reads in the dialog, and what the model reads when nobody is there to answer."""
    deed, words, quote = objection
    source = {
        "pin": "The user pinned",
        "said": f"On turn {words.turn} the user said",
        "refused": f"On turn {words.turn} the user refused `{_guard_quote(words.call)}`",
    }.get(words.source, f"{words.source} says")
    ending = f': "{_guard_quote(quote)}"' if quote else "."
    return (
        f"Uncompact: {source}{ending} The request under way does not ask for this "
        f"({deed.action}: `{_guard_quote(deed.shown)}`). Claude: if this call is refused, do not retry it or do the "
        "same another way. Finish the rest, and tell the user what is left for them to approve."
    )


# ==== Manifests =======================================================================================================

MAX_README = 20_000  # characters in which a description is looked for


class Manifest(NamedTuple):
    """What one file says of its project; any part may be empty."""

    name: str = ""
    description: str = ""
    dependencies: Sequence[str] = ()  # those needed at run time


def _json_manifest(text: str) -> Manifest:
    try:
        data = _object(json.loads(text))
    except (ValueError, RecursionError):
        return Manifest()
    dependencies = _object(data.get("dependencies", data.get("require")))
    return Manifest(_text(data.get("name")), _text(data.get("description")), list(dependencies))


def _toml_tables(text: str, *names: str) -> str:
    """The bodies of some tables of a TOML or INI file."""
    bodies = [f"\n{text}".partition(f"\n[{name}]")[2].partition("\n[")[0] for name in names]
    return "\n".join(bodies)


_MANIFEST_FIELD = r'''(?mx)
    ^[ ]{0,4} (name|description) [ ]?[=:][ ]? (?:"""\n?)?
    ( "[^"\n]{1,300}"
    | '[^'\n]{1,300}'
    | (?!\w+[.(,]) \w[^\n]{0,300}  # bare text, but not a variable or a call
    )'''
_REQUIREMENT_LIST = r"""(?mx)
    ^[ ]{0,4} (?:dependencies|install_requires) [ ]?=[ ]?
    \[ ( (?: [^\]"] | "[^"]{0,300}" ){0,9999} )  # a bracket in quotes does not end it: "redis[fast]"
"""
_REQUIREMENT = r"""(?x) ["'] ([A-Za-z][\w.-]{0,99}) [^"\n]{0,300}? ["'] [ ]? (?:,|$|\n)  # "flask>=3", """


def _plain_manifest(text: str) -> Manifest:
    """The fields that are set in TOML, INI, YAML or a call's arguments. The first of each counts."""
    fields: dict[str, str] = {}
    for key, value in _pattern(_MANIFEST_FIELD).findall(text):
        fields.setdefault(key, value.rstrip(",").strip("\"'"))
    requirements = []
    if listed := _pattern(_REQUIREMENT_LIST).search(text):
        requirements = _pattern(_REQUIREMENT).findall(listed[1])
    return Manifest(fields.get("name", ""), fields.get("description", ""), requirements)


def _toml_manifest(text: str) -> Manifest:
    own = _plain_manifest(_toml_tables(text, "project", "tool.poetry", "package", "workspace.package", "metadata"))
    tables = _toml_tables(text, "dependencies", "workspace.dependencies", "tool.poetry.dependencies")
    keys = _pattern(r"(?m)^([\w-]{1,99})(?:\.\w{1,20})? ?=").findall(tables)  # log.workspace = true
    return own._replace(dependencies=[*own.dependencies, *(key for key in keys if key != "python")])


def _go_manifest(text: str) -> Manifest:
    name, dependencies = "", []
    for line in _pattern(r"/v\d{1,3}(?!\S)").sub("", text).split("\n"):  # a major version is no part of a name
        words = line.removeprefix("require ").split()
        if len(words) != 2:  # an indirect dependency has a comment
            continue
        if words[0] == "module":
            name = words[1].rpartition("/")[2]
        elif "." in words[0] and words[1].startswith("v"):
            dependencies.append(words[0].removeprefix("github.com/"))
    return Manifest(name, dependencies=dependencies)


def _dependency_list(pattern: str) -> Callable[[str], Manifest]:
    """A reader for a manifest in which each match of `pattern` names a dependency."""
    return lambda text: Manifest(dependencies=_pattern(pattern).findall(text))


_GRADLE_DEPENDENCY = r"""(?:implementation|api)[ (]["'][\w.-]{1,99}:([\w.-]{1,99})"""  # api("org.x:name:1")
_MAVEN_DEPENDENCY = r"<dependency>\s{0,99}<groupId>[^<]{0,200}</groupId>\s{0,99}<artifactId>([^<]{1,99})"
_MANIFEST_READERS: dict[str, Callable[[str], Manifest]] = {  # by lower-case file name; an earlier one's word counts
    "pyproject.toml": _toml_manifest,
    "package.json": _json_manifest,
    "cargo.toml": _toml_manifest,
    "go.mod": _go_manifest,
    "composer.json": _json_manifest,
    "setup.cfg": _toml_manifest,
    "setup.py": _plain_manifest,
    "requirements.txt": _dependency_list(r"(?m)^([A-Za-z][\w.-]{0,99})(?![\w.+:-])"),  # Django==5.0
    "gemfile": _dependency_list(r"""(?m)^gem ["']([\w.-]{1,99})"""),  # gem "rails"
    "pom.xml": _dependency_list(_MAVEN_DEPENDENCY),
    "build.gradle": _dependency_list(_GRADLE_DEPENDENCY),
    "build.gradle.kts": _dependency_list(_GRADLE_DEPENDENCY),
    "pubspec.yaml": _plain_manifest,
    "mix.exs": _dependency_list(r'\{:(\w{1,99}), "'),  # {:plug, "~> 1.0"}
}

_README_DECORATION = r"""(?sx)
      <!-- .{0,2000}? -->
    | <h1 .{0,500}? </h1>
    | !\[ [^\[\]]{0,200} \] [(\[] [^()\[\]]{0,500} [)\]]  # ![logo](logo.png)
"""
_README_LINK = r"""(?x)
      \[ ([^\[\]]{0,200}) \] [(\[] [^()\[\]]{0,500} [)\]]  # [text](address) or [text][label]
    | <a[ ] [^<>]{0,500} > ([^<>]{0,200}) </a>
"""
_README_MARKUP = r"<[^<>]{1,500}>|\*\*|__|&nbsp;"
_README_BLOCKS = ("#", "..", ":", "|", "- ", "* ", "=")  # how headings, directives, tables and lists start
_README_NOTICES = ("[", "Please ", "See ", "Visit ")
_UNSPACED_BYTES = 20  # extra bytes of UTF-8 that show a sentence in a script with no spaces


def _readme_paragraphs(readme: str) -> Iterator[str]:
    """A README's paragraphs of prose, each on one line: no code, logos, badges, headings, tables or lists."""
    text = _pattern(_README_DECORATION).sub("", readme[:MAX_README])
    outside_code = "".join(text.split("```")[::2])
    stripped = "\n".join(line.strip() for line in outside_code.split("\n"))
    for paragraph in stripped.split("\n\n"):
        lines = paragraph.strip().split("\n")
        is_underlined = len(lines) > 1 and not lines[-1].strip("=-~")
        if not is_underlined:
            yield " ".join(line.lstrip("> ") for line in lines if not line.startswith(_README_BLOCKS))


def _first_sentence(readme: str) -> str:
    """A README's first real sentence, past navigation and notices."""
    link, markup = _pattern(_README_LINK), _pattern(_README_MARKUP)
    for paragraph in _readme_paragraphs(readme):
        unlinked = markup.sub("", link.sub("", paragraph))
        says_something = len(_words(unlinked)) >= 3 or len(unlinked.encode()) > len(unlinked) + _UNSPACED_BYTES
        prose = " ".join(markup.sub("", link.sub(r"\1\2", paragraph)).split())
        if says_something and not prose.startswith(_README_NOTICES):
            return _sentences(prose)[0]
    return ""


# ==== Map =============================================================================================================

_EXTENSIONS = {
    "Python": "py pyi", "TypeScript": "ts tsx mts cts", "JavaScript": "js jsx mjs cjs", "Go": "go", "Rust": "rs",
    "Java": "java", "Kotlin": "kt kts", "Swift": "swift", "C": "c h", "C++": "cc cpp cxx hpp hh", "C#": "cs",
    "Ruby": "rb", "PHP": "php", "Scala": "scala", "Elixir": "ex exs", "Erlang": "erl", "Haskell": "hs",
    "Lua": "lua", "Dart": "dart", "Zig": "zig", "OCaml": "ml", "Clojure": "clj", "R": "r", "Julia": "jl",
    "Perl": "pl pm", "Objective-C": "m mm", "Shell": "sh bash zsh", "SQL": "sql", "Vue": "vue", "Svelte": "svelte",
    "HTML": "html", "CSS": "css scss less", "Terraform": "tf", "Jupyter": "ipynb",
}  # fmt: skip
_LANGUAGE_OF = {extension: language for language, listed in _EXTENSIONS.items() for extension in listed.split()}
_SIDE_FOLDERS = _set("""test tests testing __tests__ spec specs e2e testdata fixtures mocks doc docs www website site
    example examples samples demo bench benches benchmark benchmarks scripts contrib third_party vendor""")
_ENTRY_POINTS = _set("main index app lib cli server core __main__")
_ENTRY_POINT_BONUS = 3  # as many changes as an entry point's name is worth
_CHURN_COMMITS, _CHURN_FILES = 500, 30  # key files are judged by the latest commits that are no larger than this
_LEADING_SHARE = 0.1  # of the source files, for a language to be named
_OPENED_SHARE = 0.7  # of the source files, for a folder to be shown as its subfolders
_MAX_DEPTH = 8  # of a folder that is shown
MAX_DOMAINS, MAX_KEY_FILES, MAX_DEPENDENCIES = 10, 10, 30

History = Sequence[Sequence[str]]  # the files of each recent commit, newest first


class ProjectMap(NamedTuple):
    """What the brief can say about a project; any part may be empty."""

    name: str
    description: str = ""
    size: str = ""  # languages and file count
    related: Sequence[str] = ()
    domains: Sequence[str] = ()
    key_files: Sequence[str] = ()
    dependencies: Sequence[str] = ()
    relations: Sequence[str] = ()
    rules: Sequence[str] = ()  # CLAUDE.md's
    git: Sequence[str] = ()  # branch, then uncommitted changes and recent commits, a line each
    notice: str = ""  # where it came from, when that matters


def _restore_map(saved: object) -> ProjectMap | None:
    """A map from the JSON of its `_asdict()`; None for anything else."""
    if not isinstance(saved, dict) or "name" not in saved:
        return None
    blank = ProjectMap("")._asdict()
    for field, value in saved.items():
        if isinstance(blank.get(field), str):
            fits = isinstance(value, str)
        else:
            fits = field in blank and isinstance(value, list) and all(isinstance(part, str) for part in value)
        if not fits:
            return None
    return ProjectMap(**saved)


def _folder_of(path: str) -> str:
    """The folder of a path as git spells it; empty at the project's top."""
    return path.rpartition("/")[0]


def _language(path: str) -> str:
    _, dot, extension = path.rpartition(".")
    return _LANGUAGE_OF.get(extension.lower(), "") if dot else ""


def _is_side_file(path: str) -> bool:
    """Whether a file is a test, a doc, an example or hidden, and not the product itself."""
    *folders, name = path.lower().split("/")
    return path.startswith(".") or not _SIDE_FOLDERS.isdisjoint(folders) or "test" in name or ".spec." in name


def _project_size(files: Sequence[str], complete: bool) -> str:
    """Such as "Go, Shell, 120 files"; empty if there was no time to list any."""
    if not files and not complete:
        return ""
    languages = Counter(map(_language, files))
    del languages[""]
    least = _LEADING_SHARE * sum(languages.values())
    # Given a count, `most_common` would import heapq.
    leading = [name for name, number in languages.most_common()[:3] if number >= least]
    count = _count(len(files), "file")
    return ", ".join([*leading, count if complete else f"over {count}"])


def _folder_sizes(paths: Sequence[str], opened: str, most: float) -> Counter[str]:
    """How many of `paths` lie in `opened` itself, and under each subfolder. One with over `most` is opened too."""
    sizes = Counter(path[: path.find("/", len(opened)) + 1] or opened for path in paths)
    for folder, number in sizes.most_common()[:1]:
        if number > most and folder != opened and folder.count("/") < _MAX_DEPTH:
            del sizes[folder]
            sizes.update(_folder_sizes([path for path in paths if path.startswith(folder)], folder, most))
    return sizes


def _domains(source: Sequence[str]) -> list[str]:
    """The folders that hold the source. One that holds most of it is shown as its subfolders and its own files."""
    sizes = _folder_sizes(source, "", _OPENED_SHARE * len(source))
    del sizes[""]
    return [f"{folder} ({number})" for folder, number in sizes.most_common()[:MAX_DOMAINS] if number > 1]


def _key_files(source: Sequence[str], history: History) -> list[str]:
    """The source files that change most, with entry points and shallow paths to break ties."""
    churn = Counter(path for commit in history[:_CHURN_COMMITS] if len(commit) <= _CHURN_FILES for path in commit)

    def importance(path: str) -> tuple[int, int]:
        changes = churn.get(path, 0)
        if path.rpartition("/")[2].rpartition(".")[0] in _ENTRY_POINTS:
            changes += _ENTRY_POINT_BONUS
        return changes, -path.count("/")

    return sorted(source, key=importance, reverse=True)[:MAX_KEY_FILES]


def _map_text(text: str, tokens: int) -> str:
    """Someone else's text, made fit to stand in a map."""
    return _clip(_quotable(text[:2000]), tokens)


def _map_list(texts: Iterable[str], most: int) -> list[str]:
    distinct = list(dict.fromkeys(filter(None, texts)))
    return [_map_text(text, 50) for text in distinct[:most]]


def _node_names(graph: dict[str, Any], *labels: str) -> dict[str, str]:
    """The names of a graph's nodes that have any of the lower-case `labels`, by id."""
    names = {}
    for node in map(_object, _array(graph.get("nodes"))):
        name = _text(_object(node.get("properties")).get("name"))
        if name and any(_text(label).lower() in labels for label in _array(node.get("labels"))):
            names[_text(node.get("id"))] = name
    return names


def _graph_edges(graph: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for edge in map(_object, _array(graph.get("relationships") or graph.get("edges"))):
        yield _text(edge.get("startNode")), _text(edge.get("endNode"))


def _graph_dependencies(graph: dict[str, Any]) -> list[str]:
    """The most used first."""
    names = _node_names(graph, "externaldependency", "externalmodule")
    uses = Counter(names[end] for _, end in _graph_edges(graph) if end in names)
    return sorted(names.values(), key=lambda name: -uses[name])


def _graph_relations(graph: dict[str, Any]) -> Iterator[str]:
    names = _node_names(graph, "domain")
    for start, end in _graph_edges(graph):
        if start != end and start in names and end in names:
            yield f"{names[start]} → {names[end]}"


def _graph_key_files(domains: Sequence[dict[str, Any]]) -> list[str]:
    """Each domain's first key file, then each one's second and third; tests and docs last."""
    listed = [_array(domain.get("keyFiles")) for domain in domains]
    in_turn = [_text(paths[place]) for place in range(3) for paths in listed if place < len(paths)]
    return sorted(in_turn, key=_is_side_file)


def _domain_summary(domain: dict[str, Any]) -> str:
    parts = [_text(domain.get("name")), *_sentences(_text(domain.get("descriptionSummary")))[:1]]
    return ": ".join(filter(None, parts)).rstrip(".")


def _graph_map(result: dict[str, Any]) -> ProjectMap:
    """The parts of a Supermodel graph that the brief uses. Anything in it may be null or absent."""
    graph = _object(result.get("graph"))
    domains = [_object(domain) for domain in _array(result.get("domains"))]
    return ProjectMap(
        name="",
        domains=_map_list(map(_domain_summary, domains), most=20),
        key_files=_map_list(_graph_key_files(domains), most=15),
        dependencies=_map_list(_graph_dependencies(graph), most=MAX_DEPENDENCIES),
        relations=_map_list(_graph_relations(graph), most=20),
    )


# ==== Ranking =========================================================================================================

# A file's rank is the weighted sum of its signals (fitted as docs/measurements.md says).
_SIGNAL_WEIGHTS = {
    "together": 2.1,  # it changed in the same commits as an edited file
    "recent": 0.6,  # it changed lately
    "folder": 1.2,  # it lies beside an edited file
    "kind": 3.4,  # it has an edited file's extension
    "path_words": 2.4,  # the task's words are in its path
    "content_words": 4.6,  # the task's words are in its text
    "names": 1.6,  # it shares rare identifiers with the edited files
}
MAX_RELATED, MAX_TASK_WORDS = 25, 40
_SWEEPING_COMMIT = 60  # files; a larger commit says nothing of any one of them
_FILLER_WORDS = _set("""the any all some this that these those its and but also then for from with about into are was
    were been does not never always only must should can could may will would you your our they them what when which
    how until unless before after yet there here have has had get make use using keep add new want need please just now
    let lets okay yes sure thanks fine ahead out one thing things else more than like change file files code""")

# Each of these is the amount at which something counts half.
_HALF_AGE, _HALF_RECENT = 200, 15  # later commits: for changing together, and for having changed lately
_HALF_COMMIT = 5  # files in a commit
_HALF_HITS = 0.5  # times that a short text holds a word
_CHARACTERS_A_HIT = 15_000  # a text needs one more hit for each so many characters
_LONG_TEXT = 20_000  # characters, past which a text shares identifiers by its length alone

Signal = dict[str, float]  # from 0 to 1, by path; a path that is absent has 0
Texts = Iterable[tuple[str, str]]  # paths, each with a lower-case text


def _scaled(signal: Signal) -> Signal:
    top = max(signal.values(), default=0)
    if not top:
        return {}
    return {path: (value / top) ** 0.5 for path, value in signal.items()}


def _aged_commits(history: History) -> Iterator[tuple[int, Sequence[str]]]:
    """The commits that are about something, each with the number of later ones."""
    return ((age, commit) for age, commit in enumerate(history) if len(commit) <= _SWEEPING_COMMIT)


def _together_signal(history: History, edited: frozenset[str]) -> Signal:
    """Old commits and large ones count less."""
    signal: Signal = {}
    for age, commit in _aged_commits(history):
        if shared := len(edited.intersection(commit)):
            weight = shared / (1 + age / _HALF_AGE) / (1 + len(commit) / _HALF_COMMIT)
            for path in set(commit) - edited:
                signal[path] = signal.get(path, 0) + weight
    return _scaled(signal)


def _recent_signal(history: History) -> Signal:
    signal: Signal = {}
    for age, commit in _aged_commits(history):
        for path in commit:
            signal.setdefault(path, 1 / (1 + age / _HALF_RECENT))
    return signal


def _folder_signal(files: Sequence[str], edited: Sequence[str]) -> Signal:
    """A crowded folder counts less."""
    folders = set(map(_folder_of, edited))
    beside = [path for path in files if _folder_of(path) in folders]
    crowd = Counter(map(_folder_of, beside))
    return {path: crowd[_folder_of(path)] ** -0.25 for path in beside}


def _kind_signal(files: Sequence[str], edited: Sequence[str]) -> Signal:
    extensions = tuple({os.path.splitext(path)[1] for path in edited} - {""})
    return {path: 1 for path in files if path.endswith(extensions)}


def _task_words(task: str) -> list[str]:
    """A task's distinct words, then the parts of its identifiers, in lower case and in the singular."""
    whole = _pattern(r"[A-Za-z]\w{2,60}").findall(task)
    parts = _pattern(r"[A-Z]?[a-z]{3,}|[A-Z]{3,}(?![a-z])").findall(task)  # parseHTTPHeader has three
    words = [word for word in map(str.lower, whole + parts) if word not in _FILLER_WORDS]
    singular = [word.removesuffix("s") if len(word) > 4 else word for word in words]
    return list(dict.fromkeys(singular))[:MAX_TASK_WORDS]


def _word_signal(texts: Texts, words: Sequence[str], strength: Callable[[str, str], float]) -> Signal:
    """How much of `words` each text holds, by `strength(word, text)`. Words that few texts hold count most."""
    holders: dict[str, Signal] = {word: {} for word in words}
    searched = 0
    for path, text in texts:
        searched += 1
        for word in words:
            if word in text:
                holders[word][path] = strength(word, text)
    signal: Signal = {}
    for strengths in filter(None, holders.values()):
        rarity = log((searched + 1) / len(strengths)) ** 2
        for path, value in strengths.items():
            signal[path] = signal.get(path, 0) + value * rarity
    return _scaled(signal)


def _density(word: str, text: str) -> float:
    hits = text.count(word)
    return hits / (hits + _HALF_HITS + len(text) / _CHARACTERS_A_HIT)


def _names_signal(texts: Texts, edited_text: str) -> Signal:
    identifiers = _pattern(r"[a-z_][a-z_0-9]{5,}").findall
    holders: dict[str, list[str]] = {name: [] for name in identifiers(edited_text)}
    discount: Signal = {}
    for path, text in texts:
        discount[path] = (1 + len(text) / _LONG_TEXT) ** -0.5
        for name in holders.keys() & identifiers(text):
            holders[name].append(path)
    signal: Signal = {}
    for paths in holders.values():
        for path in paths:
            signal[path] = signal.get(path, 0) + discount[path] / len(paths)
    return _scaled(signal)


class Ranking:
    """A project's files, by how likely each is to be needed next. Making one reads no file."""

    def __init__(self, files: Sequence[str], history: History, edited: Sequence[str], words: Sequence[str]) -> None:
        self.edited, self.words = edited, words
        self.scores = dict.fromkeys(files, 0.0)
        for path in edited:
            self.scores.pop(path, None)
        self._add("together", _together_signal(history, frozenset(edited)))
        self._add("recent", _recent_signal(history))
        self._add("folder", _folder_signal(files, edited))
        self._add("kind", _kind_signal(files, edited))
        self._add("path_words", _word_signal(((path, path.lower()) for path in files), words, lambda *_: 1))

    def _add(self, name: str, signal: Signal) -> None:
        for path in signal.keys() & self.scores.keys():
            self.scores[path] += _SIGNAL_WEIGHTS[name] * signal[path]

    def best(self, most: int) -> list[str]:
        return sorted(self.scores, key=self.scores.__getitem__, reverse=True)[:most]

    def search(self, most: int, read: Callable[[str], str], deadline: float) -> None:
        """Add what the texts of the `most` best files show, as far as the deadline allows."""
        paths = self.best(most)

        def texts() -> Texts:
            for path in takewhile(lambda _: time.monotonic() < deadline, paths):
                yield path, read(path).lower()

        if self.words:
            self._add("content_words", _word_signal(texts(), self.words, _density))
        if self.edited:
            self._add("names", _names_signal(texts(), " ".join(map(read, self.edited)).lower()))


# ==== Record ==========================================================================================================
# The user's sentences as one record: which of them come first when not all fit, and which must stand together.

MAX_CONSTRAINT_SOURCE = 1_000  # characters; a longer message is a specification, whose limits end with its task
MAX_REVISIONS = 4  # later sentences that one sentence brings along; the newest
_CALLING_OFF = _set("""abandon abandoning scrap scrapping ditch ditching cancel canceling cancelling shelve shelving
    dropping revert undo""")


class Quote(NamedTuple):
    """One sentence of a message."""

    key: tuple[int, int]  # the message's `at` and the place: an id, which sorts in the order said
    message: Message
    place: int
    sentence: Sentence

    @property
    def decision(self) -> str:
        """withdrawal, correction, refusal, answer or empty."""
        if self.message.is_refusal:
            return "refusal"
        if self.message.how == "answer":
            return "answer"
        return {"retraction": "withdrawal", "permit": ""}.get(self.sentence.revises, self.sentence.revises)

    @property
    def binds(self) -> bool:
        return bool(self.sentence.kind or self.decision)


def _quotes(message: Message) -> list[Quote]:
    said = enumerate(message.sentences)
    return [Quote._make(((message.at, place), message, place, sentence)) for place, sentence in said if sentence != GAP]


def _is_struck(quote: Quote, unpinned: Container[int]) -> bool:
    """Whether `unpin --turn` removed a sentence: never a withdrawal, and all else of a turn with no known rule."""
    message = quote.message
    if message.turn not in unpinned or quote.sentence.revises in ("withdrawal", "retraction", "permit"):
        return False
    return quote.binds or not any(other.binds for other in _quotes(message))


def _stands_alone(quote: Quote) -> bool:
    """Whether a sentence is clear without the sentence before it, and without the call, question or /compact it met."""
    if quote.sentence.leans or quote.message.how in ("answer", "compact"):
        return False
    return not quote.message.is_refusal or _POINTING_WORDS.isdisjoint(_words(quote.sentence.text))


@lru_cache(4_000)
def _subject(text: str) -> frozenset[str]:
    return frozenset(_stems(text))


class Record:
    """Links between sentences are guesses, and too many is safe: both sentences are shown, and the model judges."""

    def __init__(self, messages: Iterable[Message], unpinned: Collection[int] = ()) -> None:
        self.messages = list(messages)
        self.quotes = {quote.key: quote for message in self.messages for quote in _quotes(message)}
        if unpinned:
            self.quotes = {key: quote for key, quote in self.quotes.items() if not _is_struck(quote, unpinned)}
        self.rules = [quote for quote in self.quotes.values() if quote.sentence.kind]
        self.revisers = [quote for quote in self.quotes.values() if quote.sentence.revises]
        self._next_at = {message.at: after.at for message, after in zip(self.messages, self.messages[1:])}

    def of(self, message: Message) -> list[Quote]:
        keys = ((message.at, place) for place in range(len(message.sentences)))
        return [self.quotes[key] for key in keys if key in self.quotes]

    def ranked(self) -> list[Quote]:
        """The sentences, best first. One that was repeated stands at its last saying, and ranks higher."""
        sayings: dict[tuple[str, str], list[Quote]] = {}
        for quote in self.quotes.values():
            sayings.setdefault((quote.sentence.text.lower().rstrip(".!"), quote.message.about), []).append(quote)

        def worth(said: list[Quote]) -> tuple[float, tuple[int, int]]:
            last = said[-1]
            bonus = _BONUSES["repeated"] if len(said) > 1 and last.sentence.kind else 0
            return _worth(last.message, last.place) + bonus, last.key

        return [said[-1] for said in sorted(sayings.values(), key=worth, reverse=True)]

    def distinct_rules(self) -> list[Quote]:
        last = {" ".join(_words(quote.sentence.text)): quote for quote in self.rules}
        return sorted(last.values(), key=lambda quote: quote.key)

    def decisions(self) -> list[Quote]:
        """The first sentence of each refusal and answer, and each correction and withdrawal."""
        return [
            quote
            for quote in self.quotes.values()
            if quote.decision in ("withdrawal", "correction") or (quote.decision and not quote.place)
        ]

    def constraints(self) -> Iterator[Quote]:
        """The sentences that are plainly worded to last and that nothing later may withdraw, best first."""
        lasting = [
            quote
            for quote in self.distinct_rules()
            if quote.sentence.lasting and _stands_alone(quote) and len(quote.message.text) <= MAX_CONSTRAINT_SOURCE
        ]
        lasting.sort(key=lambda quote: _worth(quote.message, quote.place), reverse=True)
        return (quote for quote in lasting if not self.revisions(quote))

    def companions(self, quote: Quote) -> list[Quote]:
        """What a sentence must not be shown without."""
        places = _places_with_context(quote.message.sentences, quote.place)[1:]
        keys = [(quote.message.at, place) for place in places]
        return [self.quotes[key] for key in keys if key in self.quotes] + self.revisions(quote)

    def revisions(self, quote: Quote) -> list[Quote]:
        """The later sentences that may withdraw, correct or replace a sentence."""
        stems = ("", *_subject(quote.sentence.text))
        near = {other.key: other for stem in stems for other in self._revisers_by_stem.get(stem, ())}
        later = [other for other in near.values() if other.key > quote.key and self._may_revise(other, quote)]
        if quote.sentence.kind:
            later += self._replacing_rules(quote)
        if quote.sentence.kind == "hold":
            later += islice(self._mentions_after(quote), 1)  # "commit it" is enough to end "don't commit yet"
        return sorted(later, key=lambda other: other.key)[-MAX_REVISIONS:]

    def _may_revise(self, later: Quote, earlier: Quote) -> bool:
        revises, is_rule = later.sentence.revises, bool(earlier.sentence.kind)
        if later.message is earlier.message and revises != "retraction":
            return False
        if revises == "retraction" and later.message.at in (earlier.message.at, self._next_at.get(earlier.message.at)):
            return True
        subject = _subject(earlier.sentence.text)
        shared = len(subject & self._subject_with_reason(later))
        if not is_rule:
            return revises != "permit" and shared >= 2
        if revises == "withdrawal":
            return shared > 0 or later.key in self._unplaced_withdrawals
        return shared >= 2 or (shared == 1 and (len(subject) <= 4 or revises == "retraction"))

    def _subject_with_reason(self, quote: Quote) -> frozenset[str]:
        size = 2 if _is_explained_by_next(quote.sentence) else 1
        return _subject(" ".join(s.text for s in quote.message.sentences[quote.place : quote.place + size]))

    @cached_property
    def _revisers_by_stem(self) -> dict[str, list[Quote]]:
        """Under the empty stem stand those that need no word in common with what they take back."""
        index: dict[str, list[Quote]] = {}
        for quote in self.revisers:
            for stem in self._subject_with_reason(quote):
                index.setdefault(stem, []).append(quote)
        index[""] = [quote for quote in self.revisers if quote.sentence.revises in ("retraction", "withdrawal")]
        return index

    @cached_property
    def _rules_by_stem(self) -> dict[str, list[Quote]]:
        index: dict[str, list[Quote]] = {}
        for rule in self.rules:
            for stem in _subject(rule.sentence.text):
                index.setdefault(stem, []).append(rule)
        return index

    @cached_property
    def _unplaced_withdrawals(self) -> set[tuple[int, int]]:
        """Those that share no word with an earlier rule, and so may mean any."""

        def is_placed(quote: Quote) -> bool:
            firsts = (self._rules_by_stem.get(stem, [quote])[0] for stem in self._subject_with_reason(quote))
            return any(first.key < quote.key for first in firsts)

        return {quote.key for quote in self.revisers if quote.sentence.revises == "withdrawal" and not is_placed(quote)}

    def _replacing_rules(self, rule: Quote) -> list[Quote]:
        """Later rules in other words on much the same subject. Two prohibitions cannot conflict."""
        subject = _subject(rule.sentence.text)
        near = {other.key: other for stem in subject for other in self._rules_by_stem[stem][-MAX_REVISIONS:]}

        def may_replace(other: Quote) -> bool:
            theirs, kinds = _subject(other.sentence.text), {rule.sentence.kind, other.sentence.kind}
            is_repeat = theirs == subject and len(kinds) == 1
            is_close = 2 * len(subject & theirs) >= max(len(subject), len(theirs))
            return other.message.at > rule.message.at and is_close and not is_repeat and kinds != {"prohibition"}

        return list(filter(may_replace, near.values()))

    def _mentions_after(self, quote: Quote) -> Iterator[Quote]:
        subject = _subject(quote.sentence.text)
        later = (other for other in self.quotes.values() if other.message.at > quote.message.at)
        return (
            other for other in later if other.sentence.revises == "permit" or subject & _subject(other.sentence.text)
        )

    def calling_off(self, turn: int) -> list[Quote]:
        """The last words since `turn` that may cancel the work laid out then."""
        later = takewhile(lambda quote: quote.message.turn > turn, reversed(self.quotes.values()))
        return list(islice((quote for quote in later if not _CALLING_OFF.isdisjoint(_words(quote.sentence.text))), 1))


# ==== Items ===========================================================================================================
# The facts that a session and a project offer to the brief. They hold data and no wording.

GOAL_BLOCK, GOAL_REQUEST, GOAL_RULES = 200, 120, 80  # tokens, at most
GOAL_FRAME, GOAL_LABEL, CONSTRAINT_LABEL = 28, 24, 9  # tokens for the block's tags and for its lines' labels
CONSTRAINT_CALL = 10  # tokens of the call, where a constraint was the reason for refusing one
TASK_TOKENS, NEWEST_TOKENS, NEWEST_MESSAGES = 400, 60, 3  # of the task, and of each of the newest other messages


class Layout(NamedTuple):
    """How one brief is to be made."""

    budget: int
    sections: Sequence[str]
    pins: Sequence[str] = ()
    unpinned: Sequence[int] = ()  # turns whose rules the user has struck out
    recall: str = ""  # the command that searches this session
    reader: str = "session"  # or subagent, which gets the rules alone
    warnings: Sequence[str] = ()  # keys of _WARNINGS


class Item(NamedTuple):
    part: str  # a key of _PARTS
    order: tuple[int, ...]  # its place in that part
    fact: Any
    needs: Sequence[Quote] = ()  # sentences that must be shown if this is, besides a quote's own companions

    @property
    def key(self) -> tuple[str, tuple[int, ...]]:
        return self.part, self.order


Offers = dict[str, list[Item]]  # by the name under which they claim the budget, each list best first


class Opening(NamedTuple):
    """The start of the first request."""

    message: Message
    text: str
    is_task: bool
    is_first: bool  # or only the earliest on file


class Standing(NamedTuple):
    """How the task stands."""

    task: Message
    state: str
    interrupted: bool
    quoted: str  # the task's words, where the record will not show them


class ListedTodo(NamedTuple):
    todo: Todo
    turn: int
    age: int  # in turns


def _listed(part: str, facts: Iterable[object], needs: Sequence[Quote] = ()) -> list[Item]:
    return [Item(part, (place,), fact, needs) for place, fact in enumerate(facts) if fact]


def _quote_item(quote: Quote) -> Item:
    return Item("quote", quote.key, quote)


def _within(quotes: Iterable[Quote], tokens: float) -> list[Quote]:
    """The first of `quotes`, as many as fit."""
    fitting = []
    for quote in quotes:
        tokens -= _cost(f" {quote.sentence.text}")
        if tokens < 0:
            break
        fitting.append(quote)
    return fitting


def _joined(quotes: Iterable[Quote]) -> str:
    """Sentences of one message, with `…` where some between them are left out."""
    parts: list[str] = []
    previous = None
    for quote in quotes:
        if previous is not None and quote.place != previous + 1:
            parts.append(GAP.text)
        parts.append(quote.sentence.text)
        previous = quote.place
    return " ".join(parts)


def _goal_offers(session: Session, record: Record, layout: Layout) -> tuple[Offers, list[Quote]]:
    """The goal block's items, and the sentences that they show whole."""
    goal, is_task = session.talk.goal, session.talk.goal is session.talk.task
    if not goal or not (quotes := record.of(goal)):
        return {}, []
    room = min(GOAL_REQUEST, layout.budget // min(3, len(layout.sections) + 1)) - GOAL_LABEL
    shown = _within(quotes, room)
    text = _joined(shown) + " …" if len(shown) < len(quotes) else _joined(shown)
    if _cost(text) < room / 2 and len(shown) < len(quotes):
        text = _clip(_joined(quotes[: len(shown) + 1]), max(room, 8))
    constraints, room_for_rules = [], min(GOAL_RULES, GOAL_BLOCK - GOAL_FRAME - GOAL_LABEL - _cost(text))
    for quote in islice(record.constraints(), 12):
        cost = _cost(quote.sentence.text) + CONSTRAINT_LABEL
        if quote.message.is_refusal:
            cost += min(_cost(quote.message.about), CONSTRAINT_CALL) + CONSTRAINT_LABEL
        if quote not in shown and cost <= room_for_rules:
            constraints.append(quote)
            room_for_rules -= cost
    if is_task and not constraints and "said" in layout.sections:
        return {}, []
    needs = [later for quote in shown for later in record.revisions(quote) if later not in shown]
    opening = Item("opening", (), Opening(goal, text, is_task, not session.starts_late), needs)
    offers = {"opening": [opening], "constraint": [Item("constraint", quote.key, quote) for quote in constraints]}
    return offers, shown + constraints


def _is_wanted(quote: Quote, layout: Layout) -> bool:
    if layout.reader == "subagent":
        return bool(quote.sentence.kind or (quote.decision == "refusal" and quote.sentence.text))
    with_rules, with_others = "rules" in layout.sections, "said" in layout.sections
    return with_rules if with_rules == with_others or quote.binds else with_others


def _record_offers(talk: Conversation, record: Record, layout: Layout, whole: bool) -> Offers:
    """The record's sentences. With `whole`, all of them are to be shown, so even repeats are offered."""
    task = talk.task
    others = [message for message in reversed(record.messages) if message is not task]
    queues = {
        "task": _within(record.of(task), min(TASK_TOKENS, layout.budget / 4)) if task else [],
        "newest": [
            quote for message in others[:NEWEST_MESSAGES] for quote in _within(record.of(message), NEWEST_TOKENS)
        ],
        "quote": list(record.quotes.values()) if whole else record.ranked(),
    }
    if layout.reader == "subagent":
        queues = {"quote": queues["quote"]}
    return {name: [_quote_item(q) for q in quotes if _is_wanted(q, layout)] for name, quotes in queues.items()}


def _standing(talk: Conversation, record: Record, layout: Layout) -> list[Item]:
    task = talk.task
    if not task:
        return []
    quotes, room = record.of(task), max(12, min(TASK_TOKENS, layout.budget // 4))
    is_in_record = "said" in layout.sections and _within(quotes[:1], room)
    quoted = "" if is_in_record else _clip(_joined(quotes), room)
    return _listed("standing", [Standing(task, talk.state, talk.activity == "interrupted", quoted)])


def _latest_told(talk: Conversation, tells: Callable[[str], str]) -> list[Reply]:
    told = (reply._replace(text=_inert(tells(reply.text))) for reply in talk.task_replies())
    return list(islice((reply for reply in told if reply.text), 1))


def _steps_under_way(session: Session) -> list[Reply]:
    """The steps that the assistant laid out in this turn and is carrying out, unless a list or plan says it better."""
    steps = _latest_told(session.talk, _own_steps)
    if session.talk.state != "working" or session.open_todos or session.plan.turn == session.turns:
        return []
    return [reply for reply in steps if reply.turn == session.turns]


def _todo_items(session: Session, record: Record) -> list[Item]:
    turn = session.todos_turn
    listed = [ListedTodo(todo, turn, session.turns - turn) for todo in session.open_todos]
    items = _listed("todo", listed, record.calling_off(turn) if listed else ())
    return sorted(items, key=lambda item: item.fact.todo.status != "in_progress")


def _work_offers(session: Session, record: Record, layout: Layout) -> Offers:
    talk, plan = session.talk, session.plan
    task_at = talk.task.at if talk.task else 0
    reads = [path for path, at in session.reads.items() if at > task_at and session.edits.get(path, 0) < task_at]
    edits = [path for path in session.edits if path != plan.path]
    facts: dict[str, Sequence[object]] = {
        "question": [_inert(talk.question)],
        "finding": _latest_told(talk, _finding),
        "steps": _steps_under_way(session),
        "plan mode": [session.planning],
        "failure": session.failures[::-1],
        "workaround": session.workarounds[::-1],
        "job": list(reversed(session.jobs.values())),
        "skill": list(reversed(session.skills.items())),
        "place": [(session.folder, session.branch)] if session.folder else [],
        "stash": [session.stashes],
        "commit": [commit for commit in reversed(session.commits) if commit.id],
        "read": [_inert(_relative(path, session.folder)) for path in reversed(reads)],
        "change": [_inert(_relative(path, session.folder)) for path in session.changed],
        "edit": [_inert(_relative(path, session.folder)) for path in reversed(edits)],
    }
    return {
        **{part: _listed(part, listed) for part, listed in facts.items()},
        "standing": _standing(talk, record, layout),
        "todo": _todo_items(session, record),
        "plan": _listed("plan", [plan], record.calling_off(plan.turn)) if plan.steps or plan.path else [],
    }


def _project_offers(project: ProjectMap, edited: Iterable[str] = ()) -> Offers:
    named = {path.replace("\\", "/") for path in edited}

    def unnamed(paths: Iterable[str]) -> list[str]:
        return [path for path in paths if path != ".gitignore" and not any(n.endswith("/" + path) for n in named)][:12]

    related = unnamed(project.related)
    facts: dict[str, Sequence[object]] = {
        "about": [project],
        "notice": [project.notice],
        "git": project.git,
        "related": related,
        "domain": project.domains,
        "relation": project.relations,
        "key file": [path for path in unnamed(project.key_files) if path not in related],
        "dependency": project.dependencies,
        "project rule": project.rules,
    }
    return {part: _listed(part, listed) for part, listed in facts.items()}


# ==== Wording =========================================================================================================
# Items to Markdown. Every word that the brief adds to its quotes is here.

_OPEN_GOAL, _CLOSE_GOAL = "<original-goal-and-constraints>", "</original-goal-and-constraints>"
_HEADINGS = {
    "goal": _OPEN_GOAL,
    "record": "## What the user said",
    "work": "## Where the work stopped",
    "project": "## Project",
}
_HEADERS = {
    "session": "The user's own words, oldest first; → is what you did next. Later words win. "
    "Old requests are not new work.",
    "subagent": "The user's rules, quoted from the main session. Later words win.",
    "snapshot": "From this session's last snapshot. Later words win.",
    "project": "About this project.",
}
_WARNINGS = {
    "late": "Only the earlier part was read in time: where the summary differs, it is newer.",
    "unread": "Nothing of this session could be read, so rely on the summary.",
    "missing link": "An earlier session that this one came from is missing.",
    "cleared": "This is the session before the user cleared the context.",
    "resumed": "This is an earlier session, which the user asked to have back.",
    "own work": "The work below is your own, and the task in it came from the main agent.",
    "handed over": "The turns before the plan are from the session that made it.",
}
_ABOUT = {  # by how a message arrived: what stands before its words
    "refused": "refused `{}`:",
    "stopped": "stopped `{}` while it ran:",
    "plan refused": "sent the plan back:",
    "answer": '(you asked "{}")',
    "choice": '(you offered "{}")',
    "short answer": '(you asked "{}")',
    "prompt": '(you had said "{}")',
    "handover": "approved the plan",
    "compact": "told /compact:",
}
ABOUT_SHOWN, ABOUT_SHOWN_LEAN = 36, 20  # tokens
_STATES = {
    "working": "In the middle of {}.",
    "interrupted": "In the middle of {}, which the user interrupted.",
    "waiting": "Waiting for the user's answer on {}.",
    "finished": "You had finished your turn. The last request was {}.",
}
_PLAN_STATES = {"approved": "approved", "draft": "draft, not approved", "rejected": "draft, sent back by the user"}


class Style(NamedTuple):
    """How fully things are worded."""

    budget: int
    folder: str = ""
    lean_before: int = 0  # messages with an earlier `at` get no quotation marks and no note of what followed
    brief_before: int = 0  # and with an earlier `at` than this, less of what they answered


def _word_about(message: Message, style: Style) -> str:
    form = _ABOUT.get(message.how, "")
    if "{}" in form and not message.about:
        return ""
    follows_reply = message.how in ("prompt", "short answer")
    tokens = max(ABOUT_SHOWN, style.budget // 16) if message.at >= style.brief_before and follows_reply else ABOUT_SHOWN
    if message.at < style.lean_before:
        tokens = ABOUT_SHOWN_LEAN
    clip = _clip_start if follows_reply else _clip
    return form.format(clip(message.about, tokens))


def _word_deeds(message: Message) -> str:
    deeds = ["edited"] if message.edited else []
    if message.commits:
        deeds.append(f"committed {message.commits[-1]}".strip())
    return "→ " + ", ".join(deeds) if deeds else ""


def _word_message(quotes: Sequence[Quote], style: Style) -> str:
    message = quotes[0].message
    label, text = f"t{message.turn} {_word_about(message, style)}".strip(), _joined(quotes)
    if not text:
        return label.removesuffix(":")
    if message.at < style.lean_before:
        return f"{label} {text}"
    if quotes[0].place:
        text = f"{GAP.text} {text}"
    if quotes[-1].place < len(message.sentences) - 1:
        text = f"{text} {GAP.text}"
    return f'{label} "{text}" {_word_deeds(message)}'.strip()


def _word_opening(opening: Opening, style: Style) -> str:
    message = opening.message
    label = "First request" if opening.is_first else "Earliest request on file"
    if message.how == "handover":
        label = "Approved plan"
    done = "" if opening.is_task else ", may be done"
    return f'{label} (t{message.turn}{done}): "{opening.text}"'


def _word_constraint(quote: Quote, style: Style) -> str:
    message = quote.message
    refused = _ABOUT[message.how].format(_clip(message.about, CONSTRAINT_CALL)) + " " if message.is_refusal else ""
    return f'- t{message.turn} {refused}"{quote.sentence.text}"'


def _word_standing(standing: Standing, style: Style) -> str:
    state = "interrupted" if standing.interrupted else standing.state
    quoted = f' "{standing.quoted}"' if standing.quoted else ""
    return _STATES[state].format(f"t{standing.task.turn}{quoted}")


def _word_failure(failure: Failure, style: Style) -> str:
    check, names = failure.check, failure.names
    since = ", files edited since" if failure.edited_since else ""
    line = f"Failed when last run (t{failure.turn}{since}): `{_clip(check.command, 40)}`"
    folder = _relative(check.folder.strip("\"'") + "/", style.folder)
    if folder.strip("./"):
        line += f" in {_clip(folder, 30)}"
    if names:
        line += ": " + _clip(", ".join(names[:6]), 120)
    if len(names) > 6:
        line += f" and {len(names) - 6} more"
    return line


def _word_todos(listed: Sequence[ListedTodo], style: Style) -> str:
    marks = {"in_progress": "doing", "pending": "open"}
    ago = f", {_count(listed[0].age, 'turn')} ago" if listed[0].age else ""
    todos = "; ".join(f"[{marks[todo.status]}] {_clip(todo.text, 50)}" for todo, _, _ in listed)
    return f"Open todos (as of t{listed[0].turn}{ago}): {todos}"


def _word_plan(plan: Plan, style: Style) -> str:
    """The client reloads a plan that has a file, so less of that is quoted."""
    steps = "" if plan.state == "rejected" else _clip(plan.steps, 80 if plan.path else 150)
    text = ": ".join(filter(None, (_inert(plan.path), steps))) or "to be revised"
    return f"Newest plan (t{plan.turn}, {_PLAN_STATES[plan.state]}): {text}"


def _word_place(place: tuple[str, str], style: Style) -> str:
    folder, branch = place
    on_branch = "" if branch in ("", "HEAD") else f" on branch {branch}"
    return "In " + _clip(_inert(folder + on_branch), 120)


def _word_edits(paths: Sequence[str], style: Style) -> str:
    """The newest files by their paths; older ones by folder, which costs a third as much."""
    folders: dict[str, list[str]] = {}
    for path in paths[2:]:
        folder, slash, name = path.rpartition("/")
        folders.setdefault(folder + slash, []).append(name)
    words = list(paths[:2])
    for folder, names in folders.items():
        if folder and len(names) > 1:
            words.append(f"{folder}{{{', '.join(names)}}}")
        else:
            words += [folder + name for name in names]
    return "Edited, newest first: " + ", ".join(words)


def _word_project(project: ProjectMap, style: Style) -> str:
    about = project.description
    if not about.lower().startswith(project.name.lower()):
        about = ": ".join(filter(None, (project.name, about)))
    return " ".join(part if part[-1] in ".!?。…" else part + "." for part in (about, project.size) if part)


def _word_job(job: Job) -> str:
    return f"{job.kind} {_inert(job.id)[:40]} `{_clip(_inert(job.what), 24)}` (t{job.turn})"


def _word_workaround(workaround: Workaround, style: Style) -> str:
    failed, worked, turn = workaround
    return f"`{_clip(worked, 50)}` worked after `{_clip(failed, 25)}` failed (t{turn})"


def _word_stashes(turns: Sequence[int], style: Style) -> str:
    return "git stash, not popped: " + ", ".join(f"t{turn}" for turn in turns[-5:])


Wording = Callable[[Sequence[Any], Style], str]  # from a part's facts to its lines


def _line_each(word: Callable[[Any, Style], str]) -> Wording:
    return lambda facts, style: "\n".join(word(fact, style) for fact in facts)


def _one_line(lead: str, joint: str = ", ", word: Callable[[Any], str] = str) -> Wording:
    return lambda facts, style: lead + joint.join(map(word, facts))


class Part(NamedTuple):
    block: str  # a key of _HEADINGS
    wording: Wording
    noun: str = ""  # for counting what is shown or left out


_PARTS = {  # in the order shown
    "opening": Part("goal", _line_each(_word_opening)),
    "constraint": Part("goal", _line_each(_word_constraint), "rule"),
    "pin": Part("record", _line_each(lambda pin, _: f'pinned: "{pin}"'), "pin"),
    "quote": Part("record", _word_message),
    "saved rule": Part("record", _one_line("", "\n"), "rule"),
    "standing": Part("work", _line_each(_word_standing)),
    "saved line": Part("work", _one_line("", "\n"), "line"),
    "finding": Part("work", _line_each(
        lambda reply, style: f'You last reported (t{reply.turn}): "{_clip(reply.text, style.budget // 16)}"')),
    "question": Part("work", _line_each(lambda text, style: f'You asked: "{_clip_start(text, style.budget // 16)}"')),
    "steps": Part("work", _line_each(
        lambda reply, style: f'Your own steps (some may be done): "{_clip(reply.text, style.budget // 10)}"')),
    "plan mode": Part("work", lambda *_: "Still in plan mode: change nothing until the user approves a plan."),
    "plan": Part("work", _line_each(_word_plan)),
    "todo": Part("work", _word_todos, "todo"),
    "failure": Part("work", _line_each(_word_failure), "failing check"),
    "workaround": Part("work", _line_each(_word_workaround)),
    "job": Part("work", _one_line("In the background, no end seen: ", "; ", _word_job), "background job"),
    "skill": Part("work", _one_line("Skills loaded: ", word=lambda skill: "{} (t{})".format(*skill))),
    "place": Part("work", _line_each(_word_place)),
    "stash": Part("work", _line_each(_word_stashes)),
    "commit": Part("work", _one_line(
        "Committed, newest first: ", "; ", lambda commit: f"{commit.id} {commit.subject} (t{commit.turn})")),
    "read": Part("work", _one_line("Read for this task: ")),
    "edit": Part("work", _word_edits, "edited file"),
    "change": Part("work", _one_line("Also changed in this session, as git shows: "), "changed file"),
    "about": Part("project", _line_each(_word_project)),
    "notice": Part("project", _one_line("")),
    "git": Part("project", _one_line("", "\n")),
    "related": Part("project", _one_line("Likely needed next: ")),
    "domain": Part("project", _one_line("Domains: ", "; ")),
    "relation": Part("project", _one_line("Domain relations: ")),
    "key file": Part("project", _one_line("Key files: ")),
    "dependency": Part("project", _one_line("Dependencies: ")),
    "project rule": Part("project", _one_line("From CLAUDE.md: ", " ", '"{}"'.format)),
}  # fmt: skip


def _line_of(item: Item) -> tuple[str, int]:
    """Items that are worded together have the same line: those of a part, or the sentences of a message."""
    return item.part, item.order[0] if item.part == "quote" else 0


def _word_line(items: Iterable[Item], style: Style) -> str:
    ordered = sorted(items, key=lambda item: item.order)
    return _redact_names(_PARTS[ordered[0].part].wording([item.fact for item in ordered], style))


def _word_block(block: str, lines: Sequence[str]) -> str:
    closing = [_CLOSE_GOAL] if block == "goal" else []
    return "\n".join([_HEADINGS[block], *lines, *closing])


def _render(header: str, items: Sequence[Item], footer: str, style: Style) -> str:
    places = {part: place for place, part in enumerate(_PARTS)}
    blocks: dict[str, list[str]] = {}
    for (part, _), line in groupby(sorted(items, key=lambda item: (places[item.part], item.order)), _line_of):
        blocks.setdefault(_PARTS[part].block, []).append(_word_line(line, style))
    body = [_word_block(block, lines) for block, lines in blocks.items()]
    return "\n".join(filter(None, [header, *body, footer])) if body else ""


def _header(kind: str, warnings: Iterable[str]) -> str:
    return " ".join(["[Uncompact]", _HEADERS[kind], *(_WARNINGS[warning] for warning in warnings)])


def _footer(left_out: Counter[str], recall: str) -> str:
    omitted = ", ".join(_count(number, noun) for noun, number in left_out.items() if number)
    return " ".join(filter(None, (omitted and f"Left out: {omitted}.", recall and f"To search: `{recall} WORDS`")))


# ==== Brief ===========================================================================================================
# Items and a budget to a brief.

MIN_FRAMED = 120  # tokens; a smaller brief has no header or last line
MAX_MISSES = 25  # sentences in a row that did not fit, after which no more are tried
FULLY_WORDED = 5  # the newest messages keep their marks even when room is short


class Claim(NamedTuple):
    """The next `most` items that are offered under a name, as long as they cost at most `share` of the budget."""

    name: str
    most: int = 10_000
    share: float = 1.0


_BUDGET_ORDER = (  # what gets the budget first
    Claim("task", 1),
    Claim("standing"),
    Claim("task", share=0.1),
    Claim("opening"),
    Claim("pin"),
    Claim("saved line", 2),
    Claim("constraint"),
    Claim("question"),
    Claim("plan mode"),
    Claim("about"),
    Claim("notice"),
    Claim("place"),
    Claim("quote", share=0.25),
    Claim("saved rule", share=0.6),
    Claim("task"),
    Claim("newest"),
    Claim("todo", 3),
    Claim("failure", 1),
    Claim("edit", 3),
    Claim("finding"),
    Claim("stash"),
    Claim("job", 3),
    Claim("commit", 1),
    Claim("skill"),
    Claim("plan"),
    Claim("quote", share=0.25),
    Claim("todo", share=0.15),
    Claim("failure", 2),
    Claim("steps"),
    Claim("read", 6),
    Claim("workaround", 1),
    Claim("change", 5),
    Claim("edit", share=0.2),
    Claim("quote"),
    Claim("saved rule"),
    Claim("saved line"),
    Claim("todo"),
    Claim("job"),
    Claim("failure"),
    Claim("commit", 4),
    Claim("related", 6),
    Claim("edit"),
    Claim("change", 30),
    Claim("read", 6),
    Claim("git"),
    Claim("related"),
    Claim("project rule"),
    Claim("domain"),
    Claim("key file"),
    Claim("dependency"),
    Claim("relation"),
)


class Brief(NamedTuple):
    text: str
    shown: Sequence[Item] = ()
    left_out: Sequence[Item] = ()


class Frame(NamedTuple):
    """What stands around the items."""

    header: str
    recall: str
    lost: Counter[str]  # what the session no longer holds, by noun


class Selection:
    """The items taken so far, and the room that is left."""

    def __init__(self, room: float, style: Style, companions: Callable[[Item], Iterable[Item]]) -> None:
        self.room, self.style, self.companions = room, style, companions
        self.groups: list[list[Item]] = []  # in the order taken: an item, and those that came with it
        self.taken: set[tuple[str, tuple[int, ...]]] = set()
        self.lines: dict[tuple[str, int], list[Item]] = {}
        self.line_costs: dict[tuple[str, int], float] = {}
        self.blocks: set[str] = set()

    def claim(self, items: Iterable[Item], count: int, tokens: float) -> None:
        """Take the next items. A list ends at the first that does not fit; a shorter sentence may follow a longer."""
        floor, misses = max(0, self.room - tokens), 0
        for item in islice((item for item in items if item.key not in self.taken), count):
            if self._take(item, floor):
                misses = 0
                continue
            misses += 1
            if misses > MAX_MISSES or item.part not in ("quote", "pin", "constraint") or (floor and misses > 2):
                return

    def _with_companions(self, item: Item) -> list[Item]:
        group, known = [item], {item.key}
        for member in group:
            for companion in self.companions(member):
                if companion.key not in known and companion.key not in self.taken:
                    known.add(companion.key)
                    group.append(companion)
        return group

    def _take(self, item: Item, floor: float) -> bool:
        group = self._with_companions(item)
        lines: dict[tuple[str, int], list[Item]] = {}
        for member in group:
            line = _line_of(member)
            lines.setdefault(line, list(self.lines.get(line, ()))).append(member)
        costs = {line: _cost("\n" + _word_line(members, self.style)) for line, members in lines.items()}
        blocks = {_PARTS[member.part].block for member in group} - self.blocks
        price = sum(cost - self.line_costs.get(line, 0) for line, cost in costs.items())
        price += sum(_cost("\n" + _word_block(block, ())) for block in blocks)
        if self.room - price < floor:
            return False
        self.room -= price
        self.groups.append(group)
        self.taken.update(member.key for member in group)
        self.lines.update(lines)
        self.line_costs.update(costs)
        self.blocks |= blocks
        return True


def _tally(items: Iterable[Item]) -> Counter[str]:
    """How many rules, messages, todos and so on the items stand for."""
    counts: Counter[str] = Counter()
    messages = set()
    for item in items:
        if item.part == "quote" and item.fact.sentence.kind:
            counts["rule"] += 1
        elif item.part == "quote":
            messages.add(item.fact.message.at)
        elif noun := _PARTS[item.part].noun:
            counts[noun] += 1
    return counts + Counter(message=len(messages))


def _fit(offers: Offers, frame: Frame, style: Style, companions: Callable[[Item], Iterable[Item]]) -> Brief:
    """The brief that holds the best items. It is never over the budget or the client's cap."""
    offered = {item.key: item for items in offers.values() for item in items}

    def footer(left_out: Iterable[Item]) -> str:
        return _footer(_tally(left_out) + frame.lost, frame.recall) if frame.header else ""

    room = min(style.budget, MAX_UNITS) - _cost(f"{frame.header}\n{footer(offered.values())}")
    selection = Selection(room, style, companions)
    for name, most, share in _BUDGET_ORDER:
        selection.claim(offers.get(name, ()), most, share * style.budget)
    while True:
        shown = {item.key: item for group in selection.groups for item in group}
        left_out = [item for key, item in offered.items() if key not in shown]
        text = _render(frame.header, list(shown.values()), footer(left_out), style)
        excess = max(_units(text) - MAX_UNITS, estimate_tokens(text) - style.budget)
        if excess <= 0:
            return Brief(text, list(shown.values()), left_out)
        del selection.groups[-1 - excess // 500 :]


def _frame(kind: str, layout: Layout, session: Session) -> Frame:
    if tuple(layout.sections) == ("goal",) or layout.budget < MIN_FRAMED:
        return Frame("", "", Counter())
    lost = Counter({f"{cause} transcript line": number for cause, number in session.lost_lines.items()})
    lost.update(rule=session.talk.dropped_rules, message=session.talk.dropped_messages)
    is_affordable = estimate_tokens(layout.recall) * 8 < layout.budget
    return Frame(_header(kind, layout.warnings), layout.recall if is_affordable and kind == "session" else "", lost)


def _pin_offers(layout: Layout) -> Offers:
    return {"pin": _listed("pin", map(_quotable, layout.pins))} if "rules" in layout.sections else {}


def _brief(session: Session, project: ProjectMap | None, layout: Layout, more: Offers | None = None) -> Brief:
    """The whole record with all its marks if that fits; else the best of it, with few."""
    record = Record(session.talk.messages.values(), layout.unpinned)
    offers, in_goal_block = _goal_offers(session, record, layout) if "goal" in layout.sections else ({}, [])
    offers.update(_pin_offers(layout))
    if "work" in layout.sections:
        offers.update(_work_offers(session, record, layout))
    if project and "project" in layout.sections:
        offers.update(_project_offers(project, list(session.edits)[-50:]))
    offers.update(more or {})
    withheld = {quote.key for quote in in_goal_block}
    if layout.reader == "subagent" and session.talk.task:  # not even as what a rule leans on
        withheld.update(q.key for q in record.of(session.talk.task) if not (q.binds or q.sentence.revises))

    def companions(item: Item) -> list[Item]:
        needs = record.companions(item.fact) if item.part == "quote" else item.needs
        return [_quote_item(quote) for quote in needs if quote.key not in withheld]

    def attempt(whole: bool) -> Brief:
        said = _record_offers(session.talk, record, layout, whole)
        said = {name: [item for item in items if item.order not in withheld] for name, items in said.items()}
        return _fit({**offers, **said}, frame, _style(session, layout, whole), companions)

    frame = _frame(layout.reader if record.messages or layout.reader != "session" else "project", layout, session)
    if _may_fit_whole(record, layout):
        brief = attempt(whole=True)
        if all(item.part != "quote" for item in brief.left_out):
            return brief
    return attempt(whole=False)


def _may_fit_whole(record: Record, layout: Layout) -> bool:
    wanted = (quote for quote in record.quotes.values() if _is_wanted(quote, layout))
    return sum(len(quote.sentence.text) for quote in wanted) < 5 * layout.budget  # no token is that long on average


def _style(session: Session, layout: Layout, whole: bool) -> Style:
    talk = session.talk
    newest = min(list(talk.messages)[-FULLY_WORDED:], default=0)
    task_at = talk.task.at if talk.task else 0
    return Style(layout.budget, session.folder, 0 if whole else newest, max(newest, task_at))


# ==== Recall ==========================================================================================================
# A search of all that was said and run.

MAX_RANKED = 150  # excerpts
_SPEAKER_WEIGHTS = {  # how much a match counts
    "user": 4.0, "user, refusing a call": 4.0, "user, answering": 3.5, "plan": 2.0, "todo": 2.2, "edited": 2.2,
    "assistant": 1.5, "command": 1.0,
}  # fmt: skip


class Excerpt(NamedTuple):
    """What one event said, not yet redacted."""

    at: int
    turn: int
    speaker: str
    text: str
    command: str = ""  # whose output it is
    session: str = ""


class Hit(NamedTuple):
    turn: int
    speaker: str
    text: str
    session: str = ""


_SPEECH: dict[type, Callable[[Any], tuple[str, str]]] = {  # an event's speaker and text
    Said: lambda event: ("user", event.text),
    Refused: lambda event: ("user, refusing a call", f"{event.target or event.tool}: {event.reason}"),
    Answered: lambda event: ("user, answering", f"{event.question}: {_redact_answer(*event)}"),
    HandedOver: lambda event: ("plan", event.plan),
    PlanChanged: lambda event: ("plan", event.text),
    TodosChanged: lambda event: ("todo", "\n".join(todo.text for todo in event.todos)),
    FileEdited: lambda event: ("edited", event.path),
    Replied: lambda event: ("assistant", event.text),
    Output: lambda event: ("command", f"$ {event.source}\n{event.text}"),
    JobStarted: lambda event: ("command", event.what),
}


def _fold_case(text: str) -> str:
    return text.casefold().replace("’", "'")


def _terms(query: str) -> dict[str, float]:
    """What to look for, and its worth: each word as typed and, for less, its parts."""
    terms: dict[str, float] = {}
    for word in query.split()[:20]:
        word = word.strip("\"'`,;:!?()[]").rstrip(".") or word
        parts = _pattern(r"[A-Z]?[a-z]{3,}|[^\W_]{3,}").findall(word)
        if word[-1] >= "\u0e00":  # a script without spaces
            parts = [word[index : index + 2] for index in range(min(len(word) - 1, 20))]
        terms.update({_fold_case(part): 0.5 / len(parts) for part in parts[:20] if _fold_case(part) not in terms})
        terms[_fold_case(word)] = 1
    return terms


def _holds_a_term(text: str, terms: Iterable[str]) -> bool:
    folded = _fold_case(text)
    return any(term in folded for term in terms)


def _is_a_recall(command: str) -> bool:
    """Its output would match the same search again."""
    return "uncompact" in command and " recall " in command


def _may_be_recalled(moment: Moment, terms: Collection[str]) -> bool:
    """Whether `_excerpts` needs a moment, to find `terms`; with none, to print everything."""
    event = moment.event
    if isinstance(event, Output) and terms:
        return not _is_a_recall(event.source) and _holds_a_term(f"{event.source}\n{event.text}", terms)
    return type(event) in _SPEECH or isinstance(event, (Unsaid, LinkLost))


def _excerpts(moments: Sequence[Moment], session: str = "") -> Iterator[Excerpt]:
    unsaid = {event.said_at for _, _, event in moments if isinstance(event, Unsaid)}
    last_reply = ""
    for at, turn, event in moments:
        if at in unsaid or type(event) not in _SPEECH:
            continue
        speaker, text = _SPEECH[type(event)](event)
        if isinstance(event, Replied):
            last_reply = text
        elif isinstance(event, Said):
            text = _redact_answer(last_reply, text)
        if text:
            yield Excerpt(at, turn, speaker, text, event.source if isinstance(event, Output) else "", session)


class Query:
    """A search's terms, weighed by how rare they are in the excerpts searched."""

    def __init__(self, words: str, folded_texts: Sequence[str]) -> None:
        self.phrase = " ".join(_fold_case(words).split())
        self.worth = {}
        for term, value in _terms(words).items():
            if spread := sum(term in text for text in folded_texts):
                self.worth[term] = value * log(2 + (len(folded_texts) + 20) / spread)

    def _score(self, found: float, text: str) -> float:
        share = found / (sum(self.worth.values()) or 1)
        return share**3 * (1.3 if self.phrase in text else 1)

    def ceiling(self, text: str) -> float:
        """About what a text would score if one sentence held all of its matches."""
        return self._score(sum(value for term, value in self.worth.items() if term in text), text)

    def closeness(self, sentence: str) -> float:
        """A whole word counts more than part of one, and a short sentence a little more than a long one."""
        present = {term: value for term, value in self.worth.items() if term in sentence}
        if not present:
            return 0
        words = set(_pattern(r"[^\W_]+").findall(sentence))
        found = sum(value * (1 if term in words or not term.isalnum() else 0.8) for term, value in present.items())
        return self._score(found, sentence) * (1 + 0.1 / (1 + len(sentence) / 100))


class Match(NamedTuple):
    score: float
    sentence: str
    hit: Hit


def _best_sentence(excerpt: Excerpt, query: Query, ceiling: float) -> Match | None:
    sentences = [piece for sentence in _sentences(_redact(excerpt.text)) for piece in _pieces(sentence, 600)]
    scores = [query.closeness(_fold_case(sentence)) for sentence in sentences]
    if not any(scores):
        return None  # the match was in a secret
    index = scores.index(max(scores))
    hit = Hit(excerpt.turn, excerpt.speaker, _in_context(excerpt, sentences, index), excerpt.session)
    return Match(scores[index] * _SPEAKER_WEIGHTS[excerpt.speaker] + ceiling / 4, sentences[index], hit)


def _search(excerpts: Iterable[Excerpt], words: str) -> list[Hit]:
    """The best sentence of each excerpt that matches, best first: all the words, rare words, the user's words."""
    terms = _terms(words)
    holding = [excerpt for excerpt in excerpts if _holds_a_term(excerpt.text, terms)]
    texts = [_fold_case(excerpt.text) for excerpt in holding]
    query = Query(words, texts)
    ceilings = [query.ceiling(text) * _SPEAKER_WEIGHTS[excerpt.speaker] for excerpt, text in zip(holding, texts)]
    likeliest = sorted(zip(ceilings, holding), reverse=True)[:MAX_RANKED]
    matches = [match for ceiling, excerpt in likeliest if (match := _best_sentence(excerpt, query, ceiling))]
    matches.sort(key=lambda match: -match.score)
    hits: dict[tuple[str, str], Hit] = {}
    for match in takewhile(lambda match: match.score >= matches[0].score / 50, matches):  # further down is noise
        hits.setdefault((match.sentence, match.hit.speaker), match.hit)
    return list(hits.values())


def _in_context(excerpt: Excerpt, sentences: Sequence[str], index: int) -> str:
    """A sentence between its neighbours; one of a command's output also has the command before it."""
    before, after = " ".join(sentences[max(0, index - 1) : index]), " ".join(sentences[index + 1 : index + 2])
    command = f"$ {_clip(_quotable(excerpt.command[:MAX_COMMAND]), 25)} →" if excerpt.command and index > 1 else ""
    return _inert(f"{command} {_clip_start(before, 35)} {sentences[index]} {_clip(after, 35)}")


def _pieces(text: str, size: int) -> Iterator[str]:
    """`text` in pieces of at most `size` characters, cut after a space where there is one."""
    start = 0
    while start < len(text):
        end = start + size
        if end < len(text):
            end = text.rfind(" ", start + size // 2, end) + 1 or end
        yield text[start:end]
        start = end


def _turn_lines(excerpts: Iterable[Excerpt], tokens: int) -> list[str]:
    """All of some excerpts, redacted, in lines that each fit a page of `tokens`."""
    lines = []
    for excerpt in excerpts:
        lines.append(f"[{excerpt.speaker}]")
        for line in _redact(excerpt.text).splitlines():
            indent = line[: len(line) - len(line.lstrip())][:40]
            lines += ["| " + indent + _inert(piece) for piece in _pieces(line, max(10, tokens // 4))]
    return lines


def _pages(lines: Iterable[str], tokens: int) -> list[list[str]]:
    pages: list[list[str]] = []
    room = 0.0
    for line in lines:
        cost = _cost(f"\n{line}")
        if cost > room:
            pages.append([])
            room = tokens
        pages[-1].append(line)
        room -= cost
    return pages


# ==== Audit ===========================================================================================================
# What each compaction's summary kept, beside what the brief would have held.


def _summary_keeps(summary: str, fact: str) -> bool:
    """Whether a summary holds a fact, perhaps paraphrased: two thirds of its stems in two neighbouring sentences."""
    wanted = _stems(fact)
    if len(wanted) < 2:
        return " ".join(_words(fact)) in " ".join(_words(summary))
    stems = _sentence_stems(summary)
    return any(len(wanted & (one | two)) * 3 >= len(wanted) * 2 for one, two in zip(stems, (*stems[1:], set())))


@lru_cache(2)
def _sentence_stems(text: str) -> tuple[set[str], ...]:
    return tuple(map(_stems, _sentences(text)))


def _summary_keeps_rule(summary: str, rule: str) -> bool:
    clauses = [clause for clause in rule.split(", ") if any(sentence.kind for sentence in _read_message(clause))]
    return any(_summary_keeps(summary, part) for part in (rule, *clauses))


def _compare(session: Session, summary: str, layout: Layout) -> dict[str, Any]:
    brief, record = _brief(session, None, layout), Record(session.talk.messages.values())
    rules = [rule for rule in record.distinct_rules() if not record.revisions(rule)]
    lost = [rule for rule in rules if not _summary_keeps_rule(summary, rule.sentence.text)]
    todos = [todo.text for todo in session.open_todos]
    files = [_relative(path, "").rpartition("/")[2] for path in session.edits]

    def tally(facts: list[str], in_summary: int) -> dict[str, int]:
        return {"total": len(facts), "summary": in_summary, "brief": sum(fact[:80] in brief.text for fact in facts)}

    return {
        "turn": session.turns,
        "rules": tally([rule.sentence.text for rule in rules], len(rules) - len(lost)),
        "todos": tally(todos, sum(_summary_keeps(summary, text) for text in todos)),
        "files": tally(files, sum(name in summary for name in files)),
        "lost_rules": [{"text": rule.sentence.text, "turn": rule.message.turn} for rule in lost],
        "questions_after": 0,
        "todos_completed_later": 0,
        **_fact_tokens(brief),
    }


def _fact_tokens(brief: Brief) -> dict[str, int]:
    """A brief's size, and how much of it is fact: all but the header, the headings and the last line."""
    frame = ("[Uncompact]", "Left out: ", "To search: ", _CLOSE_GOAL, *_HEADINGS.values())
    facts = [line for line in brief.text.split("\n") if not line.startswith(frame)]
    return {"brief_tokens": estimate_tokens(brief.text), "fact_tokens": round(sum(map(_cost, facts)))}


def _questions_after(moments: Iterable[Moment]) -> int:
    """How many questions the assistant asked until the user answered its first words."""
    asked, reply = 0, ""
    for _, _, event in moments:
        if isinstance(event, Summarised) or (reply and isinstance(event, Said) and event.how != "mid-turn"):
            break
        if isinstance(event, Answered):
            asked += 1
        elif isinstance(event, Replied):
            reply = event.text
    return asked + sum(sentence.rstrip("*").endswith(("?", "？")) for sentence in _sentences(reply))


def _completed_later(open_todos: Sequence[Todo], moments: Iterable[Moment]) -> int:
    later = Session()
    later.todos = {todo.id: todo for todo in open_todos}
    completed = set()
    for moment in moments:
        if isinstance(moment.event, TodosChanged):
            completed |= {todo.text for todo in later.fold([moment]).todos.values() if todo.status == "completed"}
    return len(completed & {todo.text for todo in open_todos})


def _audit(moments: Sequence[Moment], layout: Layout) -> dict[str, Any]:
    """A report on each compaction in a session's own file, and the size of the brief at its end."""
    session, folded = Session(), 0
    reports: list[dict[str, Any]] = []
    for index, moment in enumerate(moments):
        if isinstance(moment.event, FileOpened):  # those so far are an earlier session's
            reports.clear()
        elif isinstance(moment.event, Summarised):
            report = _compare(session.fold(moments[folded:index]), moment.event.text, layout)
            report["questions_after"] = _questions_after(moments[index + 1 :])
            report["todos_completed_later"] = _completed_later(session.open_todos, moments[index + 1 :])
            reports.append(report)
            folded = index
    return {"compactions": reports, **_fact_tokens(_brief(session.fold(moments[folded:]), None, layout))}


# ==== Flags ===========================================================================================================
# What a flag or a config key may hold. A parser gives the value in its proper type, or a ValueError that says what it
# must be. Hook entries hold flags too, which is why this stands so far above the command line.

SCOPES = ("local", "project", "user", "plugin")  # the most specific first
MODES = ("auto", "api", "local")
_MOST_DIGITS = 9
_SPAN_UNITS = {"m": MINUTE, "h": HOUR, "d": DAY, "w": 7 * DAY}


def _as_word(value: object) -> str:
    return str(value).strip().lower()


def _as_text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("a string")
    return value.strip()


def _as_number(value: object) -> int:
    digits = _as_word(value).removesuffix(".0")
    if not digits.isdecimal() or len(digits) > _MOST_DIGITS or int(digits) == 0:
        raise ValueError("a whole number above 0")
    return int(digits)


def _as_turn(value: object) -> int:
    return _as_number(_as_word(value).removeprefix("t"))


def _as_switch(value: object) -> bool:
    if _as_word(value) not in ("true", "false"):
        raise ValueError("true or false")
    return _as_word(value) == "true"


def _as_mode(value: object) -> str:
    if _as_word(value) not in MODES:
        raise ValueError(" or ".join(MODES))
    return _as_word(value)


def _as_scope(value: object) -> str:
    if _as_word(value) not in SCOPES:
        raise ValueError("user, project or local")
    return _as_word(value)


def _as_address(value: object) -> str:
    if not _as_text(value).lower().startswith(("https://", "http://")):
        raise ValueError("an https:// address")
    return _as_text(value)


def _as_list(value: object) -> tuple[str, ...]:
    """A list of strings, or one string with commas, without blanks and repeats."""
    if isinstance(value, str):
        value = value.split(",")
    if not isinstance(value, list) or not all(isinstance(part, str) for part in value):
        raise ValueError("a list of strings")
    return tuple(dict.fromkeys(part.strip() for part in value if part.strip()))


def _as_sections(value: object) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(name.lower() for name in _as_list(value)))
    if not names or not set(names) <= set(SECTIONS):
        raise ValueError("a list out of " + ",".join(SECTIONS))
    return names


def _is_pattern(value: object) -> bool:
    if not isinstance(value, str):
        return False
    try:
        _pattern(value)
    except (re.error, OverflowError, RecursionError):
        return False
    return True


def _as_patterns(value: object) -> tuple[str, ...]:
    """Regular expressions, exactly as written. A faulty one is named by its place, since it may spell out a secret."""
    if isinstance(value, str):
        value = [value]
    if not isinstance(value, list):
        raise ValueError("a list of regular expressions")
    for place, pattern in enumerate(value, 1):
        if not _is_pattern(pattern):
            raise ValueError(f"a list of regular expressions, and pattern {place} is not one")
    return tuple(filter(None, value))


def _as_seconds(value: object) -> float:
    with suppress(ValueError):
        seconds = float(_as_word(value).removesuffix("s"))
        if 0 < seconds <= DAY:
            return seconds
    raise ValueError(f"a number of seconds above 0, at most {DAY}")


def _as_moment(value: object) -> float:
    word = _as_word(value)
    with suppress(ValueError, KeyError, IndexError, OverflowError):
        if "-" in word:
            return time.mktime(time.strptime(word, "%Y-%m-%d"))
        return time.time() - int(word[:-1]) * _SPAN_UNITS[word[-1]]
    raise ValueError("a date like 2026-01-31 or a span like 7d")


_CONFIG_PARSERS: dict[str, Callable[[object], Any]] = {
    "api_key": _as_text,
    "base_url": _as_address,
    "max_tokens": _as_number,
    "mode": _as_mode,
    "sections": _as_sections,
    "strict": _as_switch,
    "snapshot_dir": _as_text,
    "exclude": _as_list,
    "carry_over": _as_switch,
    "redact": _as_patterns,
}


class Flag(NamedTuple):
    summary: str  # empty for one that help does not list
    operand: str = ""  # what help calls its value; empty if it takes none
    parse: Callable[[str], Any] = str


_FLAGS = {
    "max-tokens": Flag("Token budget (2,000 for a brief, 1,500 for recall)", "N", _as_number),
    "sections": Flag("Which of " + ",".join(SECTIONS) + " to give", "LIST", _as_sections),
    "mode": Flag("auto, api (Supermodel for every project) or local (no network)", "MODE", _as_mode),
    "api-key": Flag("Supermodel key; beats SUPERMODEL_API_KEY and the saved one", "KEY", _as_text),
    "force-refresh": Flag("Fetch a new graph even if the cached one is fresh"),
    "fallback": Flag("Give a minimal project section when no map can be had"),
    "confined": Flag("Run nothing but recall, and that only on this project's sessions"),
    "debug": Flag("Say on standard error which step served, and why"),
    "version": Flag("Print the version"),
    "help": Flag("Print help; after a command, that command's"),
    "scope": Flag("user (the default), project (shared, vendored) or local", "SCOPE", _as_scope),
    "guard": Flag("Before a call that is hard to undo, show your earlier words about it"),
    "no-guard": Flag("Take the guard out"),
    "allow-recall": Flag("Let the model run recall without asking (the default)"),
    "no-allow-recall": Flag("Leave that permission rule out"),
    "yes": Flag("Do not ask"),
    "dry-run": Flag("Only show the changes"),
    "total": Flag("Also delete config, pins, cache and logs"),
    "timeout": Flag("How long to wait for a graph (900)", "SECONDS", _as_seconds),
    "transcript": Flag("Read this transcript", "FILE"),
    "session": Flag("Read the session whose id starts with this", "ID", _as_text),
    "json": Flag("Print JSON"),
    "list-upload": Flag("List the files that an upload would hold"),
    "turn": Flag("A turn's number, as in t12", "N", _as_turn),
    "undo": Flag("Bring back what `unpin --turn` struck out"),
    "page": Flag("Which page of a long answer", "N", _as_number),
    "all": Flag("Every session: of this project for recall, of every project for audit"),
    "tail": Flag("How many of the newest entries (20)", "N", _as_number),
    "since": Flag("A date (2026-01-31) or a span (90m, 24h, 7d, 2w)", "WHEN", _as_moment),
    "project": Flag("Only this project, or the one at PATH"),
    "no-browser": Flag("Do not open the key page"),
    "await-plan": Flag(""),  # marks the hook entry that waits for a plan's hand-over
    "handler": Flag("", "N", _as_number),  # tells apart the entries that one install has for one event
}
_SHORT_FLAGS = {"-h": "--help", "-y": "--yes"}


def _flag_key(name: str) -> str:
    """The key of a flag among the parsed flags, and of a setting in the config: `max_tokens` for `max-tokens`."""
    return name.strip().lower().replace("-", "_")


def _nearest(word: str, known: Iterable[str]) -> str:
    """The known word that a mistyped one resembles, or empty."""
    import difflib

    return "".join(difflib.get_close_matches(word[:40], list(known), n=1, cutoff=0.7))


class Arguments:
    """The flags and other words of a command line. A mistake is noted and passed over, so that a hook can go on."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self.flags: dict[str, Any] = {}
        self.words: list[str] = []
        self.mistakes: list[str] = []
        self._unread = list(reversed(arguments))
        while self._unread:
            word = self._unread.pop()
            self._read(_SHORT_FLAGS.get(word, word))

    def _read(self, word: str) -> None:
        name, equals, value = word.removeprefix("--").partition("=")
        if word == "--":
            self.words += reversed(self._unread)
            self._unread.clear()
        elif not word.startswith("--") or " " in name:
            self.words.append(word)
        elif name not in _FLAGS:
            self._note_unknown(name)
        elif not _FLAGS[name].operand:
            self._read_switch(name, equals, value)
        elif equals:
            self._read_value(name, value)
        elif self._value_follows():
            self._read_value(name, self._unread.pop())
        else:
            self.mistakes.append(f"--{name} needs a value")

    def _note_unknown(self, name: str) -> None:
        mistake = f"there is no flag --{name[:40]}"
        if near := _nearest(name, _FLAGS):
            mistake += f"; did you mean --{near}?"
        self.mistakes.append(mistake)

    def _read_switch(self, name: str, equals: str, value: str) -> None:
        self.flags[_flag_key(name)] = True
        if equals and name == "project":  # `cache clear --project=PATH`
            self.words.append(value)
        elif equals:
            self.mistakes.append(f"--{name} takes no value")

    def _value_follows(self) -> bool:
        if not self._unread:
            return False
        is_the_command = self._unread[-1] == "run" and not self.words
        return not is_the_command and not self._unread[-1].startswith("--")

    def _read_value(self, name: str, value: str) -> None:
        try:
            self.flags[_flag_key(name)] = _FLAGS[name].parse(value)
        except ValueError as error:
            self.mistakes.append(f"--{name} must be {error}")


def _spelt_flags(flags: dict[str, Any]) -> list[str]:
    """The words that parse to these flags."""
    words = []
    for key, value in flags.items():
        words.append("--" + key.replace("_", "-"))
        if isinstance(value, tuple):
            words.append(",".join(value))
        elif value is not True:
            words.append(str(value))
    return words


# ==== JSON text =======================================================================================================
# A file that people edit is changed by splicing its text, so every byte that is not ours stays as it was.
# A path is the keys and indexes that lead from the outermost object to a value.


class Span(NamedTuple):
    """A member of a JSON object or array: its key (or index), and where it starts, its value starts, and it ends."""

    key: str | int
    start: int
    value: int
    end: int


def _parse_object(text: str | bytes, name: str) -> dict[str, Any]:
    """The JSON object in a file that people edit; an empty file is an empty object."""
    text = text.lstrip("\ufeff") if isinstance(text, str) else text.removeprefix(b"\xef\xbb\xbf")
    if not text.strip():
        return {}
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise Problem(
            f"{name} is not valid JSON at line {error.lineno}, column {error.colno} ({error.msg}); "
            "comments and trailing commas are not allowed"
        ) from None
    except (ValueError, RecursionError):
        raise Problem(f"{name} is not JSON in UTF-8") from None
    if not isinstance(value, dict):
        raise Problem(f"{name} must hold a JSON object")
    return value


def _json_members(text: str, opening: int) -> tuple[list[Span], int]:
    """The members of the object or array that opens at a position in valid JSON, and where it closes."""

    def skip(position: int) -> int:
        while text[position] in " \t\r\n,:":
            position += 1
        return position

    decode = json.JSONDecoder().raw_decode
    spans: list[Span] = []
    start = skip(opening + 1)
    while text[start] not in "]}":
        key, after_key = len(spans), start
        if text[opening] == "{":
            key, after_key = decode(text, start)
        value = skip(after_key)
        _, end = decode(text, value)
        spans.append(Span(key, start, value, end))
        start = skip(end)
    return spans, start


def _json_opening(text: str, path: Sequence[str | int]) -> int:
    """Where the value at a path starts. Of two members with one key, the later counts."""
    position = text.index("{")
    for key in path:
        spans, _ = _json_members(text, position)
        position = [span.value for span in spans if span.key == key][-1]
    return position


def _json_with_member(text: str, path: Sequence[str], key: str, value: object) -> str:
    """`text` with a member added to the object (or, with no key, the array) at `path`, in the file's own style."""
    opening = _json_opening(text, path)
    spans, closing = _json_members(text, opening)
    newline = "\r\n" if "\r\n" in text else "\n"
    indented = _pattern(r'\n([ \t]+)"').search(text)
    unit = indented[1] if indented else "  "
    label = f'"{key}": ' if key else ""
    on_one_line = label + json.dumps(value, ensure_ascii=False)
    on_lines = "\n" + label + json.dumps(value, indent=unit, ensure_ascii=False)
    if spans:
        _, line_break, margin = text[opening : spans[0].start].rpartition("\n")
        member = on_lines.replace("\n", newline + margin) if line_break else " " + on_one_line
        return f"{text[: spans[-1].end]},{member}{text[spans[-1].end :]}"
    member = on_one_line
    if indented or not path:
        margin = unit * len(path)
        member = on_lines.replace("\n", newline + margin + unit) + newline + margin
    return text[: opening + 1] + member + text[closing:]


def _json_without_member(text: str, path: Sequence[str | int]) -> str:
    opening = _json_opening(text, path[:-1])
    spans, closing = _json_members(text, opening)
    index = max(index for index, span in enumerate(spans) if span.key == path[-1])
    if len(spans) == 1:
        return text[: opening + 1] + text[closing:]
    if index == 0:
        return text[: spans[0].start] + text[spans[1].start :]
    return text[: spans[index - 1].end] + text[spans[index].end :]


def _json_append(text: str, name: str, outer: str, inner: str, value: object) -> str:
    """`text` with a value at the end of the list `inner` in the object `outer`; both are made if they are missing."""
    document = _parse_object(text, name)
    if "{" not in text:
        text = "{}\n"
    if outer not in document:
        return _json_with_member(text, [], outer, {inner: [value]})
    if isinstance(document[outer], dict) and inner not in document[outer]:
        return _json_with_member(text, [outer], inner, [value])
    if isinstance(_object(document[outer]).get(inner), list):
        return _json_with_member(text, [outer, inner], "", value)
    raise Problem(f'{name}: "{outer}" must be an object, and "{inner}" in it a list; mend that and try again')


def _json_prune(text: str, path: Sequence[str | int]) -> str:
    """`text` less the value at a path, and less each object or list around it that held nothing else."""
    while len(path) > 1:
        siblings, _ = _json_members(text, _json_opening(text, path[:-1]))
        if len(siblings) > 1:
            break
        path = path[:-1]
    return _json_without_member(text, path)


# ==== Hook entries ====================================================================================================
# Python exits 2 when its file is missing, and from a hook that blocks a compaction or a call. So each way of spelling
# an entry's command ends in exit status 0, whatever became of the program.

HOOK_TIMEOUT = 30  # seconds; a hook's own deadline is well below it
GUARD_ERROR = "guard: "  # starts the detail of each error that the guard logs
PLUGIN_PROGRAM = "${CLAUDE_PLUGIN_ROOT}/.claude-plugin/launch.py"
VENDORED_PROGRAM = "${CLAUDE_PROJECT_DIR}/.claude/uncompact.pyz"
SLASH_COMMANDS = {  # `/uncompact:NAME`: its description, its argument, and what the model is to do with the hook's note
    "pin": ("Keep a rule in every brief for this project, or list the pins", "[TEXT]", "Repeat it to me briefly."),
    "brief": ("Show the brief that a compaction would get now", "", "Show it to me word for word; do not act on it."),
    "resume": ("Bring back an earlier session's brief", "[ID]", "Tell me where that work stood, and wait."),
}
_GENERATED_MARK = "# Uncompact wrote this file, and replaces or removes it while this line is here."
_CANNOT_START = '{"systemMessage": "Uncompact could not start: its file or Python 3.9+ is missing. Install it again."}'


class HookEntry(NamedTuple):
    """One handler that an install sets."""

    purpose: str
    event: str
    matcher: str = ""
    condition: str = ""  # the handler's `if`, which spares most calls a process
    awaits_plan: bool = False  # runs beside the session, since a hand-over can be proved only once that has begun


def _hook_entries(guard: bool) -> list[HookEntry]:
    entries = [
        HookEntry("a plan's hand-over", "SessionStart", "clear", awaits_plan=True),
        HookEntry("the brief, also with carry_over", "SessionStart", "compact|clear"),
        HookEntry("snapshots", "PreCompact"),
        HookEntry("the link across a /clear", "SessionEnd", "clear"),
        HookEntry("rules for subagents", "SubagentStart"),
        HookEntry("slash commands", "UserPromptExpansion", f"^uncompact:({'|'.join(SLASH_COMMANDS)})$"),
    ]
    if guard:
        entries += [HookEntry("the guard", "PreToolUse", "Bash", condition) for condition in GUARD_FILTERS]
        entries.append(HookEntry("the guard", "PreToolUse", "Edit|Write|MultiEdit|NotebookEdit"))
        entries.append(HookEntry("the guard", "PreToolUse", "PowerShell"))  # the client matches no `if` for it
    return entries


def _quoted_word(word: str) -> str:
    """A word as a POSIX shell needs it."""
    if word.translate(str.maketrans("", "", "/.-_:,")).isalnum():
        return word
    return "'" + word.replace("'", "'\"'\"'") + "'"


def _last_resort(notice: str) -> str:
    return f"echo '{notice}'" if notice else "exit 0"


def _posix_hook(python: str, program: str, arguments: list[str], notice: str) -> dict[str, Any]:
    """For one POSIX machine. An upgrade of Python may delete this interpreter; then the one on PATH takes over."""
    start = " ".join(["-IS", _quoted_word(program), *arguments])
    return {"command": f"{_quoted_word(python)} {start} || python3 {start} || {_last_resort(notice)}"}


def _vendored_posix_hook(arguments: list[str]) -> dict[str, Any]:
    start = " ".join([f'-IS "{VENDORED_PROGRAM}"', *arguments])
    return {"command": f"python3 {start} || python {start} || exit 0"}


def _only_if(condition: str, hook: dict[str, Any]) -> dict[str, Any]:
    """A POSIX hook that tests its own `if` again, and so starts no Python in vain.

    For a line that it cannot split, such as a loop or a heredoc, the client starts every handler whatever its `if`.
    """
    words = condition.removeprefix("Bash(").removesuffix(")").split("*")
    pattern = "*".join(word and _quoted_word(word) for word in words)
    return {"command": f'call=$(cat); case $call in {pattern}) printf %s "$call" | ( {hook["command"]} );; esac'}


def _windows_hook(python: str, program: str, arguments: list[str], notice: str) -> dict[str, Any]:
    """For one Windows machine. It needs no shell, and Python itself looks whether the program is there."""
    otherwise = f"print({notice!r})" if notice else "0"
    starter = (
        "import os, runpy, sys; del sys.argv[0]; "
        f"runpy.run_path(sys.argv[0]) if os.path.exists(sys.argv[0]) else {otherwise}"
    )
    return {"command": python, "args": ["-IS", "-c", starter, program, *arguments]}


def _portable_hook(program: str, arguments: list[str], notice: str) -> dict[str, Any]:
    """For any machine: one line for both a POSIX shell and PowerShell 5, which has no `||`.

    PowerShell skips from `<#` to `#>`, and passes the program a stray `#`. To a POSIX shell, what stands in the
    backticks and all from `#>` on are comments.
    """
    start = " ".join([f'-IS "{program}"', *arguments])
    posix = f"|| python {start} || {_last_resort(notice)}"
    powershell = f";if (!$?) {{python {start}}}"
    if notice:
        powershell = f";if (!$?) {{python {start} ;if (!$?) {{{_last_resort(notice)}}}}}"
    return {"command": f"python3 {start} `# <#` {posix} #> {powershell} ;exit 0"}


def _handler_fields(entry: HookEntry, command: dict[str, Any], timeout: object) -> dict[str, Any]:
    fields = {"type": "command", **command, "timeout": timeout}
    if entry.condition:
        fields["if"] = entry.condition
    if entry.awaits_plan:
        fields["async"] = True
    return fields


def _slash_command_text(name: str) -> str:
    """A slash command's file. The UserPromptExpansion hook does the work, so no shell sees what the user typed."""
    description, argument, request = SLASH_COMMANDS[name]
    lines = ["---", _GENERATED_MARK, f"description: {description}"]
    if argument:
        lines.append(f'argument-hint: "{argument}"')
    lines += [
        "disable-model-invocation: true",
        "---",
        f"A note from Uncompact's hook comes with this message. {request}",
        "If none came, the hook did not run: say so, suggest `uncompact verify-install`, and do nothing else.",
    ]
    return "\n".join(lines) + "\n"


# ==== Hook settings ===================================================================================================
# Our hooks and our permission rule, as found in a settings file and as written to one.

INSTALL_FLAGS = ("mode", "max_tokens", "sections", "fallback", "no_allow_recall")  # kept in the hooks' commands
CONFINED_RECALL = "--confined recall"
_GO_COMMANDS = ("pre-compact", "show-cache", "pregen")  # the Go Uncompact's, which its leftover hooks still call
_PROGRAM_NAMES = ("uncompact", "uncompact.exe", "uncompact.pyz", "uncompact.py")
_SEPARATORS = ";&|\n"
_NOT_COMMANDS = r"""(?x)
      `\#[ ]<\#` | \#>[ ];if[ ].*?\}[ ];exit[ ]0    # the parts of a portable hook that are for PowerShell
    | ^call=\$\(cat\);[ ]case[ ][^|]*\|[ ]\( | \);;[ ]esac  # what `_only_if` puts around a command
    | \d?>&\d | &(?=>)                              # redirections, whose & separates nothing
    | \\\n                                          # a continued line
"""


class Hook(NamedTuple):
    """A handler in a settings file that runs Uncompact, this one or the Go one."""

    event: str
    group: int
    place: int  # in its group
    matcher: str
    fields: dict[str, Any]
    program: str
    flags: dict[str, Any]
    current: bool  # it says `run`, and not one of the Go tool's commands
    chained: bool  # its line also holds a command of the user's, so it is theirs to change

    @property
    def serves_compaction(self) -> bool:
        """Whether the client runs it at a compaction, and waits for it."""
        if not self.current or self.fields.get("async"):
            return False
        if self.event == "SessionStart":
            return self.matcher in ("", "*", ".*") or "compact" in self.matcher
        return self.event == "PreCompact"

    def is_for(self, entry: HookEntry) -> bool:
        own = (self.event, self.matcher, self.fields.get("if", ""), "await_plan" in self.flags)
        return own == (entry.event, entry.matcher, entry.condition, entry.awaits_plan)


def _simple_commands(line: str) -> list[list[str]]:
    """The words of each command in a line for the shell; none if its quotes do not close."""
    import shlex

    line = _pattern(_NOT_COMMANDS).sub(" ", line).replace("\\", "/")
    lexer = shlex.shlex(line, posix=True, punctuation_chars=_SEPARATORS)
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
    commands: list[list[str]] = [[]]
    try:
        for word in lexer:
            if word and not word.strip(_SEPARATORS):
                commands.append([])
            else:
                commands[-1].append(word)
    except ValueError:
        return []
    return [words for words in commands if words]


def _commands_of_hook(fields: dict[str, Any]) -> list[list[str]]:
    line, arguments = _text(fields.get("command")), list(map(_text, _array(fields.get("args"))))
    if "uncompact" not in line + "".join(arguments) and PLUGIN_PROGRAM not in line:
        return []
    if arguments:
        return [[line, *arguments]]
    commands = _simple_commands(line)
    if len(commands) == 1 and commands[0][:-1] == ["bash", "-c"] and commands[0][-1].startswith("export PATH="):
        return _simple_commands(commands[0][-1])[1:]  # as the Go tool wrapped its own
    return commands


def _last_name(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[2]


def _may_precede_program(word: str) -> bool:
    """Whether a word is Python, an option or a variable for it, or the starter of a Windows hook."""
    is_python = _last_name(word).startswith(("python", "pypy")) or _last_name(word) in ("py", "py.exe")
    return is_python or _last_name(word) == "env" or word.startswith(("-", "import ")) or "=" in word


def _our_call(words: list[str]) -> list[str]:
    """The program and its arguments, if a command runs Uncompact as a hook; else nothing."""
    before = list(takewhile(_may_precede_program, words))
    if len(words) < len(before) + 2:
        return []
    program, *arguments = words[len(before) :]
    is_plugin = program == PLUGIN_PROGRAM and "plugin" in arguments
    if _last_name(program) not in _PROGRAM_NAMES and not is_plugin:
        return []
    if "run" not in arguments and arguments[0] not in _GO_COMMANDS:
        return []
    if "UNCOMPACT_MODE=local" in before:
        arguments = ["--mode", "local", *arguments]
    return [program, *arguments]


def _is_our_ending(words: list[str]) -> bool:
    """Whether a command only makes a hook exit 0, or says that Uncompact could not start."""
    is_notice = words[0] == "echo" and words[-1].startswith('{"systemMessage": "Uncompact could not start')
    return is_notice or words in (["exit", "0"], ["true"], [":"])


def _read_hook(event: str, group: int, place: int, matcher: str, fields: dict[str, Any]) -> Hook | None:
    commands = _commands_of_hook(fields)
    calls = list(filter(None, map(_our_call, commands)))
    if not calls:
        return None
    program, *arguments = calls[0]
    current = "run" in arguments and "--post-compact" not in arguments
    chained = not all(_our_call(words) or _is_our_ending(words) for words in commands)
    return Hook(event, group, place, matcher, fields, program, Arguments(arguments).flags, current, chained)


def _our_hooks(settings: dict[str, Any], only_event: str = "") -> Iterator[Hook]:
    for event, groups in _object(settings.get("hooks")).items():
        if only_event not in ("", event):
            continue
        for number, group in enumerate(map(_object, _array(groups))):
            for place, fields in enumerate(map(_object, _array(group.get("hooks")))):
                if hook := _read_hook(event, number, place, _text(group.get("matcher")), fields):
                    yield hook


def _install_flags(flags: dict[str, Any]) -> dict[str, Any]:
    return {key: flags[key] for key in INSTALL_FLAGS if key in flags}


def _ruling_flags(ranked: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The flags of the first of several entries. If it names no mode, any other's `--mode local` still holds."""
    flags = dict(ranked[0]) if ranked else {}
    if any(other.get("mode") == "local" for other in ranked):
        flags.setdefault("mode", "local")
    return flags


def _flags_of_install(hooks: Iterable[Hook]) -> dict[str, Any]:
    """The flags that one file's hooks run with, going by the hook that gives the brief."""
    ranked = sorted(hooks, key=lambda hook: (hook.chained, hook.event != "SessionStart", not hook.serves_compaction))
    return _ruling_flags([_install_flags(hook.flags) for hook in ranked])


def _without_hooks(text: str, name: str) -> str:
    """Settings less our hooks, and less the groups, events and `hooks` key that held nothing else."""
    settings = _parse_object(text, name)
    removable = [hook for hook in _our_hooks(settings) if not hook.chained]
    places = Counter((hook.event, hook.group) for hook in removable)
    for hook in reversed(removable):  # so that the indexes of the others stay true
        group: list[str | int] = ["hooks", hook.event, hook.group]
        if places[hook.event, hook.group] < len(settings["hooks"][hook.event][hook.group]["hooks"]):
            text = _json_without_member(text, [*group, "hooks", hook.place])
        elif hook.place == 0:
            text = _json_prune(text, group)
    return text


def _hook_groups(handlers: Sequence[tuple[HookEntry, dict[str, Any]]]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Handlers as the settings hold them: for each event and matcher, the event and one group."""
    groups: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for entry, fields in handlers:
        groups.setdefault((entry.event, entry.matcher), []).append(fields)
    for (event, matcher), members in groups.items():
        yield event, {"matcher": matcher, "hooks": members} if matcher else {"hooks": members}


def _with_hooks(text: str, name: str, handlers: Sequence[tuple[HookEntry, dict[str, Any]]]) -> str:
    """Settings with exactly these handlers of ours; unchanged if they are there already."""
    found = [hook for hook in _our_hooks(_parse_object(text, name)) if not hook.chained]
    present = [(hook.event, hook.matcher, hook.fields) for hook in found]
    wanted = [(entry.event, entry.matcher, fields) for entry, fields in handlers]
    if len(present) == len(wanted) and all(handler in present for handler in wanted):
        return text
    text = _without_hooks(text, name)
    for event, group in _hook_groups(handlers):
        text = _json_append(text, name, "hooks", event, group)
    return text


def _allow_rule(recall_command: str) -> str:
    return f"Bash({recall_command} *)"


def _allowed_recalls(settings: dict[str, Any]) -> dict[int, str]:
    """The recall commands that rules of ours allow, by each rule's place in the list."""
    rules = map(_text, _array(_object(settings.get("permissions")).get("allow")))
    return {
        place: rule.removeprefix("Bash(").removesuffix(" *)")
        for place, rule in enumerate(rules)
        if rule.startswith("Bash(") and rule.endswith(f" {CONFINED_RECALL} *)")
    }


def _python_and_program(recall_command: str) -> tuple[str, str]:
    """The two paths in a recall command; empty if it has another shape."""
    words = recall_command.split(" ")
    if "'" in recall_command:
        words = [word for command in _simple_commands(recall_command) for word in command]
    if words[1:2] != ["-IS"] or words[3:] != CONFINED_RECALL.split():
        return "", ""
    return words[0], words[2]


def _with_allowed_recall(text: str, name: str, is_replaced: Callable[[str], bool], recall_command: str) -> str:
    """Settings in which the rule for one recall command, or no rule, stands for those that `is_replaced` picks."""
    allowed = _allowed_recalls(_parse_object(text, name))
    for place, command in reversed(allowed.items()):
        if command != recall_command and is_replaced(command):
            text = _json_prune(text, ["permissions", "allow", place])
    if recall_command and recall_command not in allowed.values():
        text = _json_append(text, name, "permissions", "allow", _allow_rule(recall_command))
    return text


# ==== System ==========================================================================================================

LOCK_SECONDS = 30  # how long an edit waits for another process's
_SHARING_SECONDS = 5  # how long Windows may refuse a file because another process has it open
_RETRY_SECONDS = 0.002
_NO_HOME_NAME = "no-home?"  # Windows allows no such name
_NO_HOME = os.path.join(os.devnull, _NO_HOME_NAME)  # nothing can be read or made under it
_ON = ("1", "true", "yes", "on")


def _home() -> str:
    home = os.path.expanduser("~")
    return home if os.path.isabs(home) else _NO_HOME


def _expand_home(path: str) -> str:
    """`path` with a leading `~` spelt out. Unlike `expanduser`, it never leaves the name of a folder called `~`."""
    if path.replace("\\", "/").partition("/")[0] == "~":
        return _home() + path[1:]
    return os.path.expanduser(path)


def _user_folder(kind: str) -> str:
    """Our folder for `config`, `data` or `cache`. The launcher works out the cache folder in the same way."""
    bases = [os.environ.get(f"XDG_{kind.upper()}_HOME", "")]
    if os.name == "nt":
        bases.append(os.environ.get("APPDATA" if kind == "config" else "LOCALAPPDATA", ""))
    usual = {"config": ".config", "cache": ".cache", "data": ".local/share"}
    if sys.platform == "darwin":
        usual["data"] = "Library/Application Support"
    base = next(filter(os.path.isabs, bases), os.path.join(_home(), usual[kind]))
    return os.path.normpath(os.path.join(base, "uncompact"))


def _claude_folder() -> str:
    return os.path.abspath(_expand_home(os.environ.get("CLAUDE_CONFIG_DIR") or "~/.claude"))


def _is_on(variable: str) -> bool:
    return _as_word(os.environ.get(variable, "")) in _ON


def _in_hook() -> bool:
    """Whether the environment is the one that the client gives a hook."""
    return _is_on("CLAUDECODE") and "CLAUDE_PROJECT_DIR" in os.environ


def _retry(action: Callable[[], Any], refusal: type[OSError], seconds: float) -> Any:
    """What an action gives, once it is no longer refused; the refusal, if that takes too long."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(refusal):
            return action()
        time.sleep(_RETRY_SECONDS)
    return action()


def _when_free(action: Callable[[], Any]) -> Any:
    """Windows refuses to replace a file that is being read, and to open one that is being replaced."""
    return _retry(action, PermissionError, _SHARING_SECONDS if sys.platform == "win32" else 0)


def _read_bytes(path: str, limit: int = 4 << 20) -> bytes:
    """A file that people edit; no bytes if there is none."""

    def read() -> bytes:
        with open(path, "rb") as file:
            return file.read()

    try:
        if not os.path.exists(path):
            return b""
        if not os.path.isfile(path) or os.path.getsize(path) > limit:
            raise Problem(f"{path} is not a file of at most {limit >> 20} MB")
        return bytes(_when_free(read))
    except OSError as error:
        raise Problem(f"cannot read {path}: {error.strerror}") from None


def _peek(path: str, size: int = 60_000) -> str:
    """The start of a project's text file; empty if it is a link, binary or unreadable."""
    with suppress(OSError, ValueError):
        if stat.S_ISREG(os.lstat(path).st_mode):
            with open(path, encoding="utf-8-sig", errors="replace") as file:
                text = file.read(size)
            return "" if "\0" in text else text
    return ""


def _make_folder_for(path: str, private: bool) -> None:
    if _NO_HOME_NAME in path:
        raise Problem("there is no home folder to write to; set HOME")
    os.makedirs(os.path.dirname(path), 0o700 if private else 0o777, exist_ok=True)


def _take_after(path: str, model: os.stat_result) -> bool:
    """Give a file another's owner and permissions; False if this user may not give that owner."""
    made = os.stat(path)
    if sys.platform != "win32" and (made.st_uid, made.st_gid) != (model.st_uid, model.st_gid):
        try:
            os.chown(path, model.st_uid, model.st_gid)
        except OSError:
            return False
    os.chmod(path, stat.S_IMODE(model.st_mode))
    return True


def _write(path: str, data: bytes, mode: int = 0o600, keep_mode: bool = False) -> None:
    """Replace a file (through a symlink) in one step, so that a kill leaves the old one or the new one.

    With `keep_mode` it keeps its permissions and owner, and is written in place where only that keeps the owner.
    """
    path = os.path.realpath(path)
    temporary = f"{path}.{os.getpid()}.tmp"
    try:
        _make_folder_for(path, private=mode == 0o600)
        with suppress(FileNotFoundError):
            os.remove(temporary)
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            in_place = keep_mode and os.path.exists(path) and not _take_after(temporary, os.stat(path))
            file.write(data)
        if in_place:
            with open(path, "wb") as file:
                file.write(data)
        else:
            _when_free(lambda: os.replace(temporary, path))
    except OSError as error:
        raise Problem(f"cannot write {path}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            os.remove(temporary)


@contextmanager
def _locked(path: str, seconds: float) -> Iterator[None]:
    """Keep other processes that lock this path waiting. The system releases the lock of one that is killed."""
    _make_folder_for(path, private=True)
    with open(path + ".lock", "ab") as lock:
        if sys.platform == "win32":
            import msvcrt

            _retry(lambda: msvcrt.locking(lock.fileno(), msvcrt.LK_NBLCK, 1), PermissionError, seconds)
            try:
                yield
            finally:
                msvcrt.locking(lock.fileno(), msvcrt.LK_UNLCK, 1)
        else:
            import fcntl

            _retry(lambda: fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB), BlockingIOError, seconds)
            yield


@contextmanager
def _editing(path: str, read: Callable[[], dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Change a JSON file of ours, one process at a time. A file that `read` refuses is never overwritten."""
    with _locked(path, LOCK_SECONDS):
        data = read()
        yield data
        _write(path, (json.dumps(data, indent=2, ensure_ascii=False) + "\n").encode("utf-8", "replace"))


# ==== Config ==========================================================================================================

_UPLOAD_LIMITS = ("mode", "exclude", "base_url", "redact")  # keys in which a fault might let too much be uploaded


def _config_path() -> str:
    return os.path.join(_user_folder("config"), "config.json")


def _config_file() -> dict[str, Any]:
    return _parse_object(_read_bytes(_config_path()), _config_path())


def _config_setting(key: str, value: object) -> dict[str, Any]:
    """What one member of the config file sets: nothing if it is blank, or is some other program's."""
    if key not in _CONFIG_PARSERS:
        if near := _nearest(key, _CONFIG_PARSERS):
            raise ValueError(f'spelt "{near}"')
        return {}
    if value in (None, "", [], 0):  # as the Go tool leaves what is not set; also `false`, each switch's default
        return {}
    return {key: _CONFIG_PARSERS[key](value)}


def _load_config() -> tuple[Config, list[str]]:
    """The config, and what is wrong with it. A fault costs that key, and uploads too if it might have limited them."""
    try:
        stored = _config_file()
    except Problem as problem:
        return Config(mode="local"), [str(problem)]
    values: dict[str, Any] = {}
    problems = []
    local = _as_word(os.environ.get("UNCOMPACT_MODE")) == "local"  # no other value: a cloned project can set it
    for name, value in stored.items():
        try:
            values.update(_config_setting(_flag_key(name), value))
        except ValueError as error:
            problems.append(f'{_config_path()}: "{name}" must be {error}')
            key = _nearest(_flag_key(name), _CONFIG_PARSERS)
            local = local or key in _UPLOAD_LIMITS
            if key == "redact":  # the sound patterns still hide what they can
                values[key] = _as_patterns(list(filter(_is_pattern, _array(value))))
    if local:
        values["mode"] = "local"
    return Config(**values), problems


def _pins_path() -> str:
    return os.path.join(_user_folder("config"), "pins.json")


def _holds_lists_of(kind: type, table: object) -> bool:
    return isinstance(table, dict) and all(
        isinstance(entries, list) and all(isinstance(entry, kind) for entry in entries) for entries in table.values()
    )


def _pins_file() -> dict[str, Any]:
    """`projects`: a project's path to its pins; `unpinned`: a session's id to the turns struck out."""
    stored = _parse_object(_read_bytes(_pins_path()), _pins_path())
    data = {"version": 1, "projects": {}, "unpinned": {}, **stored}
    if data["version"] != 1:
        raise Problem(f"{_pins_path()} is from a newer Uncompact; upgrade to use it")
    for key, kind in (("projects", str), ("unpinned", int)):
        if not _holds_lists_of(kind, data[key]):
            raise Problem(f'{_pins_path()}: "{key}" is damaged; mend the file or remove it')
    return data


# ==== Processes =======================================================================================================
# On POSIX they start through posix_spawn, at a tenth of the cost of importing subprocess.

_SIGKILL, _SIGPIPE, _SIGTERM = 9, 13, 15  # the same on every POSIX system; importing `signal` takes a millisecond
_PIPE_CHUNK = 1 << 16
_TOO_SLOW = (-1, b"", b"no answer in time")


def _python() -> str:
    """This interpreter, outside any virtual environment, which may be deleted."""
    if sys.prefix == sys.base_prefix:
        return sys.executable
    return os.path.realpath(getattr(sys, "_base_executable", sys.executable))


def _entry() -> str:
    """The file that starts this program when given to Python."""
    return os.path.abspath(globals().get("__launcher__") or __file__)


def _which(name: str, environment: dict[str, str] | None = None) -> str:
    """The program that a name or a path stands for, or empty. The working folder is never searched."""
    if os.path.dirname(name):
        return name if os.path.exists(name) else ""
    if os.name == "nt" and not name.endswith(".exe"):
        name += ".exe"
    paths = (os.path.join(folder, name) for folder in os.get_exec_path(environment) if os.path.isabs(folder))
    return next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), "")


def _posix_shell() -> str:
    """The client's POSIX shell; empty on Windows without Git Bash. A `bash` on PATH there may be WSL's."""
    if os.name != "nt":
        return "/bin/sh"
    beside_git = os.path.join(os.path.dirname(os.path.dirname(_which("git"))), "bin", "bash.exe")
    candidates = (os.environ.get("CLAUDE_CODE_GIT_BASH_PATH", ""), beside_git)
    return next((bash for bash in candidates if os.path.isabs(bash) and os.path.isfile(bash)), "")


def _shell_word(path: str) -> str:
    if os.name == "nt":  # Git Bash and PowerShell both take forward slashes
        path = path.replace("\\", "/")
    return _quoted_word(path)


def _short_name(path: str, name: str) -> str:
    """How a shell is to call a program: by `name`, if that finds this very file."""
    found = _which(name)
    with suppress(OSError):
        if found and os.path.samefile(found, path):
            return name
    return _shell_word(path)


def _own_command() -> str:
    """A shell command that runs this very program from any folder."""
    is_script = os.path.basename(sys.argv[0]) in ("uncompact", "uncompact.exe")
    if is_script and _entry() == os.path.abspath(__file__):
        return _short_name(os.path.abspath(sys.argv[0]), "uncompact")
    return f"{_short_name(sys.executable, 'python3')} {_shell_word(_entry())}"


def _detach(arguments: list[str], variables: dict[str, str]) -> int:
    """Start this program again in the background; its process id, or 0 if it did not start.

    It holds none of our standard streams. On POSIX, the descriptors that were made inheritable stay open in it.
    """
    command = [sys.executable, "-IS", _entry(), *arguments]
    environment = {**os.environ, **variables}
    try:
        if sys.platform == "win32":
            import subprocess

            null = subprocess.DEVNULL
            apart = subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP
            return subprocess.Popen(
                command, env=environment, stdin=null, stdout=null, stderr=null, creationflags=apart
            ).pid
        silence = [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_RDWR, 0) for stream in range(3)]
        return os.posix_spawn(sys.executable, command, environment, setpgroup=0, file_actions=silence)
    except (OSError, ValueError):
        return 0


def _execute(
    command: list[str], seconds: float, environment: dict[str, str], given: bytes = b""
) -> tuple[int, bytes, bytes]:
    """A program's exit status, output and errors; -1 if it cannot start or times out. Its children are killed."""
    program = _which(command[0], environment)
    if not program:
        return -1, b"", _id(f"there is no {command[0]}")
    execute = _execute_with_files if os.name == "nt" else _execute_with_pipes
    try:
        return execute([program, *command[1:]], seconds, environment, given)
    except TimeoutError:
        return _TOO_SLOW
    except (OSError, ValueError) as error:
        return -1, b"", _id(str(error))


def _execute_with_files(
    command: list[str], seconds: float, environment: dict[str, str], given: bytes
) -> tuple[int, bytes, bytes]:
    """For Windows, where a pipe cannot be read against a deadline, and a grandchild may hold it open."""
    import subprocess
    from tempfile import TemporaryFile

    with TemporaryFile() as feed, TemporaryFile() as output, TemporaryFile() as errors:
        feed.write(given)
        feed.seek(0)
        process = subprocess.Popen(command, env=environment, stdin=feed, stdout=output, stderr=errors)
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            with suppress(OSError, subprocess.TimeoutExpired):
                kill_tree = [_which("taskkill"), "/F", "/T", "/PID", str(process.pid)]
                subprocess.run(kill_tree, stdout=errors, stderr=errors, timeout=1)
            process.kill()
            raise TimeoutError from None
        output.seek(0)
        errors.seek(0)
        return status, output.read(), errors.read()


def _execute_with_pipes(
    command: list[str], seconds: float, environment: dict[str, str], given: bytes
) -> tuple[int, bytes, bytes]:
    deadline = time.monotonic() + seconds
    with ExitStack() as cleanup:
        its_input, feed = _pipe(cleanup)
        output, its_output = _pipe(cleanup)
        errors, its_errors = _pipe(cleanup)
        its_ends = (its_input, its_output, its_errors)
        wiring = [(os.POSIX_SPAWN_DUP2, end.fileno(), stream) for stream, end in enumerate(its_ends)]
        child = os.posix_spawn(command[0], command, environment, file_actions=wiring, setpgroup=0, setsigdef=[_SIGPIPE])
        cleanup.callback(_kill_group, child)
        for end in its_ends:
            end.close()
        received = _feed_and_read(feed, given, [output, errors], deadline)
        return _exit_status(child, deadline), bytes(received[output]), bytes(received[errors])


def _pipe(cleanup: ExitStack) -> tuple[BinaryIO, BinaryIO]:
    """A pipe's reading end and writing end, unbuffered."""
    reading, writing = os.pipe()
    return cleanup.enter_context(open(reading, "rb", 0)), cleanup.enter_context(open(writing, "wb", 0))


def _feed_and_read(feed: BinaryIO, given: bytes, sources: list[BinaryIO], deadline: float) -> dict[BinaryIO, bytearray]:
    """Write to one pipe while reading others to their ends, so that neither process waits for the other."""
    import select

    received = {source: bytearray() for source in sources}
    unsent = memoryview(given)
    os.set_blocking(feed.fileno(), False)
    while sources:
        if not unsent:
            feed.close()
        remaining = deadline - time.monotonic()
        if remaining <= 0:
            raise TimeoutError
        readable, writable, _ = select.select(sources, [feed] if unsent else [], [], min(remaining, DAY))
        if writable:
            unsent = _send(feed, unsent)
        for source in readable:
            chunk = source.read(_PIPE_CHUNK)
            received[source] += chunk
            if not chunk:
                sources.remove(source)
    return received


def _send(feed: BinaryIO, unsent: memoryview) -> memoryview:
    """Write what a pipe takes now, and give back the rest; nothing, if its reader has gone."""
    try:
        return unsent[feed.write(unsent[:_PIPE_CHUNK]) or 0 :]
    except BrokenPipeError:
        return unsent[:0]


def _exit_status(child: int, deadline: float) -> int:
    while time.monotonic() < deadline:
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)
        time.sleep(_RETRY_SECONDS / 10)  # it has closed its output, so it is about to end
    raise TimeoutError


def _kill_group(child: int) -> None:
    with suppress(OSError):
        os.killpg(child, _SIGKILL)
        os.waitpid(child, 0)


def _read_input(patience: float, enough: Callable[[bytes], bool]) -> bytes:
    """Standard input, until it ends, holds `enough`, or has been open for `patience` seconds. A terminal has none."""
    import _thread

    try:
        if sys.stdin is None or sys.stdin.isatty():
            return b""
        descriptor = sys.stdin.fileno()
    except (OSError, ValueError):  # replaced or closed by a program that calls `main`
        with suppress(OSError, ValueError):
            return sys.stdin.read().encode("utf-8", "replace")
        return b""
    data, finished = bytearray(), _thread.allocate_lock()

    def pump() -> None:
        with suppress(OSError):
            while len(data) < MAX_LINE and (chunk := os.read(descriptor, 1 << 20)):
                data.extend(chunk)
                if enough(bytes(data)):
                    break
        finished.release()

    finished.acquire()
    _thread.start_new_thread(pump, ())
    finished.acquire(timeout=patience)
    return bytes(data)


# ==== Checkouts =======================================================================================================

# All that is known of a repository from its files alone. Nothing here starts git.


def _is_too_wide(folder: str) -> bool:
    """Whether a folder is a drive's root, the home folder or above it; those are never walked."""
    home = os.path.join(os.path.realpath(_home()), "")
    return os.path.dirname(folder) == folder or home.startswith(os.path.join(folder, ""))


def _git_root(folder: str) -> str:
    """The checkout that holds a folder, or empty. A home folder kept in git holds no project."""
    while not os.path.exists(os.path.join(folder, ".git")) and os.path.dirname(folder) != folder:
        folder = os.path.dirname(folder)
    return "" if _is_too_wide(folder) else folder


def _checkout_around(folder: str) -> str:
    """As `_git_root`, for a folder that a transcript names: it may be gone, behind a link, or no path at all."""
    return _git_root(os.path.realpath(folder)) if os.path.isdir(folder) else ""


def _project_root(folder: str = "") -> str:
    named = os.environ.get("CLAUDE_PROJECT_DIR", "")
    if os.path.isdir(named):
        return os.path.realpath(named)
    try:
        folder = os.path.realpath(folder if os.path.isdir(folder) else os.getcwd())
    except OSError:  # the working folder was deleted
        return os.path.abspath(os.sep)
    return _git_root(folder) or folder


def _project_name(root: str) -> str:
    """What a project is called among our own files."""
    return f"{os.path.basename(root)[:40]}-{_fingerprint(root):x}"


def _linked_path(folder: str, name: str) -> str:
    """Where one of git's one-line files points; empty if there is no such file."""
    target = _peek(os.path.join(folder, name)).removeprefix("gitdir:").strip()
    return target and os.path.realpath(os.path.join(folder, target))


def _git_folder(root: str) -> str:
    """Where git keeps the state of this one checkout, or empty. In a worktree or submodule, `.git` points there."""
    checkout = _git_root(root)
    if not checkout:
        return ""
    return _linked_path(checkout, ".git") or os.path.join(checkout, ".git")


def _repository(root: str) -> str:
    """The git folder that all of a project's checkouts share, or empty."""
    own = _git_folder(root)
    if not own:
        return ""
    return _linked_path(own, "commondir") or os.path.realpath(own)


def _main_checkout(repository: str) -> str:
    """The checkout that a repository was made with, if the repository tells; a bare one has none."""
    for line in _peek(os.path.join(repository, "config")).split("\n"):
        key, _, value = map(str.strip, line.partition("="))
        if (key, value) == ("bare", "true"):
            return ""
        if key == "worktree":  # a submodule's
            return os.path.realpath(os.path.join(repository, value))
    return os.path.dirname(repository) if os.path.basename(repository) == ".git" else ""


def _worktrees(root: str) -> list[str]:
    """All the checkouts of a project that still exist, the main one first. A folder outside git is its only one."""
    repository = _repository(root)
    if not repository:
        return [root]
    checkouts = [_main_checkout(repository)]
    register = os.path.join(repository, "worktrees")
    with suppress(OSError):
        for name in sorted(os.listdir(register)):
            checkouts.append(os.path.dirname(_linked_path(os.path.join(register, name), "gitdir")))
    checkouts.append(_git_root(root))  # it is not registered if it was moved by hand
    return [path for path in dict.fromkeys(checkouts) if _git_root(path) == path and _repository(path) == repository]


def _working_root(root: str, folder: str) -> str:
    """The other worktree of the project that holds `folder`, where the model now works; else `root`."""
    own = _git_root(root)
    checkout = _checkout_around(folder)
    while own and checkout and checkout != own:
        if _repository(checkout) == _repository(own):
            return checkout
        checkout = _git_root(os.path.dirname(checkout))  # out of a submodule
    return root


def _pin_key(root: str) -> str:
    """One name for a repository, from any of its folders or worktrees."""
    repository = _repository(root)
    if os.path.basename(repository) == ".git":
        return os.path.dirname(repository)
    return repository or root


def _pin_key_of_1_0(root: str) -> str:
    """Release 1.0.0 gave each checkout its own key, unless the repository's folder was named `.git`."""
    checkout, linked, _ = _git_folder(root).partition(os.path.join(os.sep, ".git", "worktrees", ""))
    return checkout if linked else _git_root(root) or root


def _pin_keys(root: str) -> list[str]:
    """Every key under which a project's pins may be stored. New pins go under the first."""
    older = map(_pin_key_of_1_0, [root, *_worktrees(root)])
    return list(dict.fromkeys([_pin_key(root), *older]))


# ==== Git =============================================================================================================

GIT_SECONDS = 20  # for one call
BRANCH_SECONDS = 1  # for a branch that only git can name
MAX_COMMIT_IDS = 200  # on one command line
_GIT_OVERRIDES = ("core.fsmonitor=", f"core.hooksPath={os.devnull}", "log.showSignature=false", "color.ui=false")
_GIT_VARIABLES = {
    "GIT_OPTIONAL_LOCKS": "0",
    "GIT_NO_LAZY_FETCH": "1",
    "GIT_ALLOW_PROTOCOL": "none",
    "GIT_TERMINAL_PROMPT": "0",
}


class GitChange(NamedTuple):
    """A line of `git status`."""

    status: str  # such as M or ??
    path: str  # from the top of the checkout


def _git_environment() -> dict[str, str]:
    """Ours, without the API key and without what would point git at another repository."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if name.startswith("GIT_CONFIG") or not name.startswith(("GIT_", "SUPERMODEL_"))
    }
    return {**kept, **_GIT_VARIABLES}


def _git_options(settings: Iterable[str]) -> list[str]:
    return [word for setting in settings for word in ("-c", setting)]


def _git(root: str, deadline: float, *arguments: str) -> str | None:
    """A git command's output, or None. Monitors, hooks, signature checks, pagers and fetches are all turned off."""
    seconds = min(GIT_SECONDS, deadline - time.monotonic())
    if seconds <= 0 or not _git_root(root):
        return None
    if os.name == "nt":  # or a git.exe in the project would be the one that runs
        os.environ.setdefault("NoDefaultCurrentDirectoryInExePath", "1")
    command = ["git", "--no-pager", "-C", root, *_git_options(_GIT_OVERRIDES), *arguments]
    status, output, _ = _execute(command, seconds, _git_environment())
    return output.decode("utf-8", "surrogateescape") if status == 0 else None


def _git_entries(root: str, deadline: float, *arguments: str) -> list[str]:
    """The output of a git command that was given `-z`; empty if it fails."""
    return (_git(root, deadline, *arguments) or "").split("\0")[:-1]


def _head(root: str) -> str:
    """`ref: refs/heads/NAME`, a commit's id, or empty. Git is started only for a repository in the reftable format."""
    folder = _git_folder(root)
    head = folder and _peek(os.path.join(folder, "HEAD")).strip()
    if head != "ref: refs/heads/.invalid":
        return head
    deadline = time.monotonic() + BRANCH_SECONDS
    reference = (_git(root, deadline, "symbolic-ref", "HEAD") or "").strip()
    if reference:
        return f"ref: {reference}"
    return (_git(root, deadline, "rev-parse", "--verify", "HEAD") or "").strip()


def _branch(root: str) -> str:
    """The branch, the commit of a detached head, or empty."""
    head = _head(root)
    if head.startswith("ref:"):
        return head.removeprefix("ref: refs/heads/")
    return head and f"detached at {head[:10]}"


def _files_by_commit(root: str, deadline: float, *selection: str) -> list[list[str]]:
    """The files under `root` of each commit that `git log` selects."""
    options = ("-z", "--no-merges", "--no-renames", "--no-ext-diff", "--name-only", "--relative", "--format=%x01")
    log = _git(root, deadline, "log", *options, *selection, "--") or ""
    return [commit.lstrip("\0\n").split("\0")[:-1] for commit in log.split("\x01")[1:]]


def _is_commit_id(text: str) -> bool:
    return 4 <= len(text) <= 64 and not text.lower().strip("0123456789abcdef")


def _committed_files(folder: str, commits: Sequence[str], deadline: float) -> list[str]:
    """The absolute paths in some commits of the checkout around `folder`. What names no commit is passed over."""
    checkout = _checkout_around(folder)
    ids = list(filter(_is_commit_id, commits))[:MAX_COMMIT_IDS]
    if not checkout or not ids:
        return []
    listed = _files_by_commit(checkout, deadline, "--no-walk=unsorted", "--ignore-missing", "--root", *ids)
    paths = dict.fromkeys(path for commit in listed for path in commit)
    return [os.path.normpath(os.path.join(checkout, path)) for path in paths]


def _without_filters(root: str, deadline: float) -> list[str] | None:
    """Options that blank each filter, which `git status` would run; None if that cannot be made sure."""
    keys = _git_entries(root, deadline, "config", "-z", "--name-only", "--list")
    filters = {key.rpartition(".")[0] for key in keys if key.startswith("filter.")}
    if not keys or any("=" in name for name in filters):
        return None
    return _git_options(f"{name}.{blank}" for name in filters for blank in ("clean=", "process=", "required=false"))


def _uncommitted(root: str, deadline: float, untracked: str = "normal") -> list[GitChange]:
    """What `git status` shows under `root`. With `untracked` as "all", a new folder is shown as its files."""
    blanks = _without_filters(root, deadline)
    if blanks is None:
        return []
    options = ("--porcelain", "-z", "--no-renames", "--ignore-submodules=all", f"--untracked-files={untracked}")
    entries = _git_entries(root, deadline, *blanks, "status", *options, ".")
    return [GitChange(status=entry[:2].strip(), path=entry[3:]) for entry in entries]


def _changed_since(folder: str, since: float, deadline: float) -> list[str]:
    """The changed and new files of the checkout around `folder` that were written at or after `since`, newest first."""
    checkout = _checkout_around(folder)
    written = {}
    for change in _uncommitted(checkout, deadline, untracked="all"):
        path = os.path.normpath(os.path.join(checkout, change.path))
        with suppress(OSError):  # it was deleted
            found = os.lstat(path)
            if found.st_mtime >= since and not stat.S_ISDIR(found.st_mode):
                written[path] = found.st_mtime
    return sorted(written, key=written.__getitem__, reverse=True)


# ==== Files ===========================================================================================================

MAX_FILES = 200_000  # listed in a project
_DEPENDENCY_FOLDERS = _set("""node_modules bower_components vendor third_party .venv venv site-packages __pycache__
    .git .hg .svn .tox .nox .mypy_cache .pytest_cache .ruff_cache .gradle .next .nuxt .terraform .yarn Pods
    .papercuts""")
_OUTPUT_FOLDERS = _set("build dist target out coverage")  # at the top only: src/build/ is source


class Ignore(NamedTuple):
    """One line of a .gitignore file or of `exclude`."""

    depth: int  # of the folder that it applies in
    globs: Sequence[str]  # one for each part of a path
    folders_only: bool
    negated: bool


def _globs(pattern: str) -> list[str]:
    if "/" not in pattern:
        return ["**", pattern]
    globs = pattern.removeprefix("./").lstrip("/").split("/")
    if globs[-1] == "**":  # all that is in a folder, but not the folder
        globs.append("*")
    return globs


def _ignores(lines: Iterable[str], depth: int = 0) -> list[Ignore]:
    rules = []
    for line in map(str.rstrip, lines):
        pattern = line.removeprefix("!").removeprefix("\\").replace("\\ ", " ").rstrip("/")
        if pattern and not line.startswith("#"):
            rules.append(Ignore(depth, _globs(pattern), folders_only=line.endswith("/"), negated=line.startswith("!")))
    return rules


def _matches(parts: Sequence[str], globs: Sequence[str]) -> bool:
    from fnmatch import fnmatchcase

    reach = {0}  # how many of the path's parts the globs so far can account for
    for glob in globs:
        if glob == "**":
            reach = set(range(min(reach), len(parts) + 1))
        else:
            reach = {done + 1 for done in reach if done < len(parts) and fnmatchcase(parts[done], glob)}
        if not reach:
            return False
    return len(parts) in reach


def _is_ignored(parts: Sequence[str], is_folder: bool, rules: Sequence[Ignore]) -> bool:
    for rule in reversed(rules):
        if (is_folder or not rule.folders_only) and _matches(parts[rule.depth :], rule.globs):
            return not rule.negated
    return False


def _is_passed_over(parts: Sequence[str], is_folder: bool, rules: Sequence[Ignore]) -> bool:
    is_output = is_folder and len(parts) == 1 and parts[0] in _OUTPUT_FOLDERS
    return is_output or parts[-1] in _DEPENDENCY_FOLDERS or _is_ignored(parts, is_folder, rules)


def _walk(root: str, deadline: float) -> tuple[list[str], bool]:
    """The files under a folder that .gitignore allows, and whether that is all of them. Shallow ones come first."""
    files: list[str] = []
    excluded = _ignores(_peek(os.path.join(root, ".git", "info", "exclude")).split("\n"))
    queue: list[tuple[list[str], list[Ignore]]] = [([], excluded)]
    for parents, inherited in queue:
        folder = os.path.join(root, *parents)
        rules = inherited + _ignores(_peek(os.path.join(folder, ".gitignore")).split("\n"), len(parents))
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if len(files) >= MAX_FILES or time.monotonic() > deadline:
                    return files, False
                parts, is_folder = [*parents, entry.name], entry.is_dir(follow_symlinks=False)
                if _is_passed_over(parts, is_folder, rules):
                    continue
                if is_folder:
                    queue.append((parts, rules))
                else:
                    files.append("/".join(parts))
    return sorted(files), True


def _without_dependencies(files: list[str]) -> list[str]:
    folders = set(map(_folder_of, files))
    foreign = {folder for folder in folders if not _DEPENDENCY_FOLDERS.isdisjoint(folder.split("/"))}
    if not foreign:
        return files
    return [path for path in files if _folder_of(path) not in foreign]


def _list_files(root: str, deadline: float, untracked: bool = True) -> tuple[list[str], bool]:
    """A project's own files, relative to its root, and whether the list is complete."""
    options = ["-z", "--cached"]
    if untracked:
        options += ["--others", "--exclude-standard"]
    halfway = (time.monotonic() + deadline) / 2  # the other half is for a walk, if git does not answer
    listed = _git_entries(root, halfway, "ls-files", *options)
    if not listed:
        return _walk(root, min(deadline, time.monotonic() + GIT_SECONDS))
    files = _without_dependencies(list(dict.fromkeys(listed)))  # a file in conflict is listed for each side
    return files[:MAX_FILES], len(files) <= MAX_FILES


# ==== Project =========================================================================================================

MAX_EDITED = 12  # the newest edited files, which the ranking starts from
MAX_CHANGES = 15  # uncommitted ones that are named
HURRY_SECONDS = 1  # with less time than this, someone is waiting for the map
_READMES = ("readme.md", "readme.rst", "readme.txt", "readme", "readme.adoc")


class Focus(NamedTuple):
    """What a map is ranked for."""

    task: str = ""
    edited: Sequence[str] = ()  # as the transcript has them, newest first
    first_folder: str = ""  # where the session began
    has_session: bool = False  # without one, git's state stands in for it


class Effort(NamedTuple):
    """How much of a project is looked at for its map."""

    commits: int
    ranked: int  # files; in a project with more, only those in the commits are ranked
    searched: int  # files whose text is read
    untracked: bool


_THOROUGH = Effort(commits=2000, ranked=MAX_FILES, searched=1500, untracked=True)
_HURRIED = Effort(commits=50, ranked=5000, searched=0, untracked=False)


def _peek_inside(root: str, path: str) -> str:
    """The start of a file, which may be a link to another file of the project but to none outside it."""
    path = os.path.realpath(path)
    return _peek(path) if path.startswith(os.path.join(root, "")) else ""


def _top_files(root: str) -> dict[str, str]:
    """The paths at a project's top, by lower-case name."""
    try:
        return {name.lower(): os.path.join(root, name) for name in sorted(os.listdir(root))}
    except OSError:
        return {}


def _merged_manifest(top: dict[str, str]) -> Manifest:
    merged = Manifest()
    for name, read in _MANIFEST_READERS.items():
        if name in top:
            found = read(_peek(top[name]))
            dependencies = [*merged.dependencies, *found.dependencies]
            merged = Manifest(merged.name or found.name, merged.description or found.description, dependencies)
    return merged


def _overview(root: str) -> ProjectMap:
    """What the files at a project's top say of it."""
    top = _top_files(root)
    name, description, dependencies = _merged_manifest(top)
    readme = _first_text(top, *_READMES)
    if readme and not description:
        description = _first_sentence(_peek_inside(root, readme))
    memory = _peek_inside(root, top.get("claude.md") or os.path.join(root, ".claude", "CLAUDE.md"))
    return ProjectMap(
        name=_map_text(name or os.path.basename(root), tokens=30),
        description=_map_text(description, tokens=60),
        dependencies=list(dict.fromkeys(_inert(name)[:80] for name in dependencies))[:MAX_DEPENDENCIES],
        rules=_hard_rules(memory) if memory else (),
    )


def _own_changes(root: str, deadline: float) -> list[GitChange]:
    """The uncommitted changes, with paths from `root`, which may be a subfolder of its checkout."""
    prefix = _relative(root + "/", _git_root(root))
    return [change._replace(path=change.path.removeprefix(prefix)) for change in _uncommitted(root, deadline)]


def _git_state(root: str, changes: Sequence[GitChange], deadline: float) -> list[str]:
    lines = []
    if branch := _branch(root):
        lines.append(f"Branch: {branch}")
    if changes:
        named = ", ".join(f"{change.status} {change.path}" for change in changes[:MAX_CHANGES])
        if len(changes) > MAX_CHANGES:
            named += f" and {len(changes) - MAX_CHANGES:,} more"
        lines.append(f"Uncommitted: {named}")
    if commits := _git_entries(root, deadline, "log", "-z", "-5", "--no-merges", "--format=%h %s"):
        lines.append("Recent commits: " + "; ".join(_map_text(commit, tokens=40) for commit in commits))
    return list(map(_inert, lines))


def _edited_inside(root: str, focus: Focus) -> list[str]:
    """The edited files that belong to the project, relative to its root."""
    paths = [_relative(_relative(path, root), focus.first_folder) for path in focus.edited]
    return [path for path in paths if not os.path.isabs(path)]


def _related_files(
    root: str, files: Sequence[str], history: History, focus: Focus, effort: Effort, deadline: float
) -> list[str]:
    """The files likeliest to be needed next, other than the edited ones."""
    edited, words = _edited_inside(root, focus), _task_words(focus.task)
    if not edited and not words:
        return []
    ranking = Ranking(files, history, edited[:MAX_EDITED], words)
    if effort.searched:
        ranking.search(effort.searched, lambda path: _peek(os.path.join(root, path)), deadline)
    done = set(edited)
    fresh = [path for path in ranking.best(MAX_RELATED + len(done)) if path not in done][:MAX_RELATED]
    return [_inert(path) for path in fresh if os.path.isfile(os.path.join(root, path))]


def _with_outline(project: ProjectMap, files: Sequence[str], history: History) -> ProjectMap:
    """A map with its source folders and key files."""
    source = list(filter(_language, files))
    product = [path for path in source if not _is_side_file(path)]
    return project._replace(
        domains=list(map(_inert, _domains(product))),
        key_files=list(map(_inert, _key_files(product or source, history))),
    )


def _offline_map(root: str, focus: Focus, deadline: float = NEVER) -> ProjectMap | None:
    """The map of a project from its files and history, or as much of it as the deadline allows."""
    if _is_too_wide(root):
        return None
    effort = _HURRIED if deadline < time.monotonic() + HURRY_SECONDS else _THOROUGH
    project = _overview(root)
    files, complete = _list_files(root, deadline, effort.untracked)
    project = project._replace(size=_project_size(files, complete))
    if not focus.has_session:
        changes = _own_changes(root, deadline)
        project = project._replace(git=_git_state(root, changes, deadline))
        focus = focus._replace(edited=focus.edited or [change.path for change in changes])
    history = _files_by_commit(root, deadline, f"-{effort.commits}")
    if len(files) > effort.ranked or time.monotonic() > deadline:
        files = sorted(_recent_signal(history).keys() & files)
    else:
        project = _with_outline(project, files, history)
    return project._replace(related=_related_files(root, files, history, focus, effort, deadline))


# ==== Store ===========================================================================================================

STORE_VERSION = 1
GRAPH_FRESH, GRAPH_KEPT = 15 * MINUTE, 30 * DAY
GRAPHS_KEPT, SCANS_KEPT, ENTRIES_KEPT = 3, 50, 5000  # graphs are counted for each branch
MAX_DETAIL = 500  # characters in a line of the log
LAST_TIME = 3e10  # the year 2920; not every system can print a later date
_SCHEMA = f"""
    BEGIN IMMEDIATE;
    CREATE TABLE IF NOT EXISTS state
        (kind TEXT, key TEXT, expires REAL, value TEXT, data BLOB, PRIMARY KEY (kind, key));
    CREATE TABLE IF NOT EXISTS graphs
        (project TEXT, branch TEXT, version INTEGER, fetched REAL, digest TEXT, graph TEXT,
         PRIMARY KEY (project, branch, version));
    CREATE TABLE IF NOT EXISTS log
        (id INTEGER PRIMARY KEY, at REAL, event TEXT, project TEXT, tokens INTEGER, ms INTEGER, detail TEXT);
    PRAGMA user_version = {STORE_VERSION};
    COMMIT;
"""
_PRUNING = (
    "DELETE FROM state WHERE expires < :now",
    "DELETE FROM state WHERE kind = 'scan' AND key NOT IN "
    f"(SELECT key FROM state WHERE kind = 'scan' ORDER BY expires DESC LIMIT {SCANS_KEPT})",
    f"DELETE FROM graphs WHERE fetched < :now - {GRAPH_KEPT}",
    f"DELETE FROM log WHERE id <= (SELECT max(id) FROM log) - {ENTRIES_KEPT}",
)
# SQLite's errors that do not show damage. Damage has too many faces to list, so any other error is taken for it.
_LOCKED = "database is locked"
_OUTSIDE_FAULTS = (_LOCKED, "database or disk is full", "disk I/O error", "unable to open database file")
# Release 1.0.0 stored values with no checksum. These kinds are taken on their type; its scans and maps are made again.
_TYPES_OF_1_0 = {"fetched": bool, "refresh": bool, "told": bool, "refused": bool, "failures": int, "job": dict}


class Graph(NamedTuple):
    version: int
    fetched: float
    digest: str  # of the source that it was made from
    map: ProjectMap


class Entry(NamedTuple):
    """A line of the log. It holds no user text."""

    at: float
    event: str  # injection, guard, blocked, api or error
    project: str
    tokens: int = 0
    ms: int = 0
    detail: str = ""


def _has_types(row: Sequence[object], *types: type) -> bool:
    """SQLite gives back whatever is in the file, whatever type the column has."""
    return tuple(map(type, row)) == types


def _stored_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _seal(kind: str, key: str, text: str, data: bytes) -> str:
    """A value's JSON behind a checksum of its whole row."""
    checksum = zlib.crc32(data, zlib.crc32(_id(f"{kind} {key} {text}")))
    return f"#{checksum:08x} {text}"


def _bindable(value: object) -> object:
    """SQLite refuses the lone surrogates of an odd path."""
    if isinstance(value, str) and not value.isascii():
        return value.encode("utf-8", "backslashreplace").decode()
    return value


class Transacted(NamedTuple):
    """Of a transaction's last statement."""

    rows: Sequence[Any] = ()
    changed: int = 0


class Database:
    """The SQLite file, opened at its first use. It raises nothing: a damaged file is started anew, and after any other
    fault it does nothing and `trouble` says why."""

    def __init__(self, usable: bool = True) -> None:
        self.path = os.path.join(_user_folder("data"), "store.sqlite3")
        self.trouble = "" if usable else "not in use"
        self._connection: Any = None

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def _open(self) -> None:
        import _sqlite3  # `sqlite3` adds only date types to this, and takes three times as long to load

        os.makedirs(os.path.dirname(self.path), 0o700, exist_ok=True)
        os.close(os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600))
        self._connection = _sqlite3.connect(self.path, timeout=1)
        version = self._connection.execute("PRAGMA user_version").fetchone()[0]
        if version > STORE_VERSION:
            raise Problem("it is from a newer Uncompact; upgrade, or start it anew with `uncompact cache clear`")
        self._connection.execute("PRAGMA synchronous = OFF")  # safe against a kill; after a power cut it is rebuilt
        if version < STORE_VERSION:
            self._connection.executescript(_SCHEMA)

    def _discard(self) -> None:
        self.close()
        for suffix in ("-journal", "-wal", "-shm", ""):
            with suppress(OSError):
                os.remove(self.path + suffix)

    def _transact(self, statements: Sequence[str], values: dict[str, object]) -> Transacted:
        if not self._connection:
            self._open()
        bound = {name: _bindable(value) for name, value in values.items()}
        bound["now"] = time.time()
        with self._connection:
            for statement in statements:
                cursor = self._connection.execute(statement, bound)
            return Transacted(cursor.fetchall(), cursor.rowcount)

    def _run(self, *statements: str, **values: object) -> Transacted:
        """Run statements as one transaction, and once more in a new file if this one is damaged."""
        if self.trouble:
            return Transacted()
        for _ in range(2):
            try:
                return self._transact(statements, values)
            except (ImportError, OSError, Problem) as error:
                cause = getattr(error, "strerror", None) or str(error)
                break
            except Exception as error:  # damage also shows as a MemoryError, a UnicodeDecodeError and more
                cause = str(error)
                if cause in _OUTSIDE_FAULTS:
                    break
                self._discard()
        self.close()
        self.trouble = f"cannot use {self.path}: {cause}"
        return Transacted()

    def _select(self, query: str, **values: object) -> Sequence[Any]:
        """A query's rows. Reading makes no file."""
        if not self._connection and not os.path.exists(self.path):
            return []
        return self._run(query, **values).rows

    def _mend(self) -> None:
        """Check the whole file, and start anew unless it is sound or another process is using it."""
        is_sound = self._select("PRAGMA integrity_check") == [("ok",)]
        if not is_sound and not self.trouble.endswith(_LOCKED):
            self._discard()
            self.trouble = ""


class Store(Database):
    """What is kept between runs. It is an aid: when it fails, reads find nothing and writes do nothing. A row that is
    damaged is not found."""

    def get(self, kind: str, key: str) -> tuple[Any, bytes]:
        """The value and data that `put` was given, or None and no bytes."""
        query = "SELECT value, coalesce(data, x'') FROM state WHERE kind = :kind AND key = :key AND expires > :now"
        for stored, data in self._select(query, kind=kind, key=key):
            if not _has_types((stored, data), str, bytes):
                continue
            text = stored.partition(" ")[2]
            if stored == _seal(kind, key, text, data):
                return _stored_json(text), data
            unsealed = _stored_json(stored)
            if type(unsealed) is _TYPES_OF_1_0.get(kind):
                return unsealed, b""
        return None, b""

    def put(self, kind: str, key: str, value: object, seconds: float, data: bytes = b"") -> None:
        replace = "REPLACE INTO state VALUES (:kind, :key, :now + :seconds, :value, :data)"
        sealed = _seal(kind, key, json.dumps(value), data)
        self._run(replace, kind=kind, key=key, seconds=seconds, value=sealed, data=data)

    def claim(self, kind: str, key: str, seconds: float) -> bool:
        """True for just one caller, until `seconds` have passed."""
        expire = "DELETE FROM state WHERE kind = :kind AND key = :key AND expires <= :now"
        insert = "INSERT OR IGNORE INTO state VALUES (:kind, :key, :now + :seconds, :value, NULL)"
        sealed = _seal(kind, key, "true", b"")
        return self._run(expire, insert, kind=kind, key=key, seconds=seconds, value=sealed).changed > 0

    def forget(self, kind: str, key: str | None = None) -> None:
        self._run("DELETE FROM state WHERE kind = :kind AND key = coalesce(:key, key)", kind=kind, key=key)

    def graph(self, project: str, branch: str) -> Graph | None:
        query = (
            "SELECT version, fetched, digest, graph FROM graphs WHERE project = :project AND branch = :branch "
            f"AND fetched BETWEEN :now - {GRAPH_KEPT} AND {LAST_TIME} ORDER BY version DESC LIMIT 1"
        )
        for row in self._select(query, project=project, branch=branch):
            version, fetched, digest, text = row
            if _has_types(row, int, float, str, str) and (saved := _restore_map(_stored_json(text))):
                return Graph(version, fetched, digest, saved)
        return None

    def put_graph(self, project: str, branch: str, graph: Graph) -> None:
        replace = "REPLACE INTO graphs VALUES (:project, :branch, :version, :fetched, :digest, :map)"
        prune = (  # a higher version is one that `graph` could not read, and would hide this one
            "DELETE FROM graphs WHERE project = :project AND branch = :branch "
            f"AND version NOT BETWEEN :version - {GRAPHS_KEPT - 1} AND :version"
        )
        columns = {**graph._asdict(), "map": json.dumps(graph.map._asdict())}
        self._run(replace, prune, project=project, branch=branch, **columns)

    def clear(self, project: str | None) -> int:
        """Remove one project's graphs, or all graphs and all else that can be made again; how many graphs went."""
        kinds = ["refresh", "failures", "job"]
        if project is None:
            kinds += ["scan", "map", "digest"]
            self._mend()
        for kind in kinds:
            self.forget(kind, project)
        return self._run("DELETE FROM graphs WHERE project = coalesce(:project, project)", project=project).changed

    def log(self, event: str, project: str, tokens: int = 0, ms: int = 0, detail: str = "") -> None:
        insert = "INSERT INTO log VALUES (NULL, :now, :event, :project, :tokens, :ms, :detail)"
        self._run(insert, *_PRUNING, event=event, project=project, tokens=tokens, ms=ms, detail=detail[:MAX_DETAIL])

    def entries(self, since: float = 0) -> list[Entry]:
        query = (
            "SELECT at, event, project, tokens, ms, detail FROM log "
            f"WHERE at BETWEEN max(:since, 0) AND {LAST_TIME} ORDER BY id"
        )
        rows = self._select(query, since=since)
        return [Entry(*row) for row in rows if _has_types(row, float, str, str, int, int, str)]


# ==== Links ===========================================================================================================

HAND_OVER_SECONDS = 5  # how long a cleared session may take to write its first message; about 0.2 is usual
_HAND_OVER_POLL = 0.05
_SEARCH_BLOCK = 1 << 16  # bytes
_FOLDER_NAME_LENGTH = 200  # the client cuts a longer name here and adds a hash
_MATCHES_LISTED = 10
_PLAN_FEEDBACK = "\n\nUser feedback on this plan: "
# The client's own line after a summary or a plan.
_EARLIER_FILE = r"(?m)^If you need specific details from before [^:\n]{1,200} read the full transcript at: (.+)"


class Ancestor(NamedTuple):
    """An earlier session whose start is part of a later one's history."""

    path: str
    end: int  # the byte offset up to which its rows belong to the chain
    handed_over: bool  # its closing "rejection" of the plan was the approval


class Chain(NamedTuple):
    ancestors: Sequence[Ancestor]  # oldest first
    missing: bool  # an earlier file was recorded, but is gone or outside the client's folder


class Link(NamedTuple):
    """What the start of a transcript says about the session before it."""

    path: str  # as recorded
    row: dict[str, Any]  # the plan that was handed over, or the first row that a fork copied


class PlacedRow(NamedTuple):
    start: int
    end: int
    row: dict[str, Any]


def _rows_with(transcript: str, word: bytes) -> Iterator[dict[str, Any]]:
    """The rows whose line holds `word`, from the first; none if the file cannot be read."""
    if not os.path.isfile(transcript):
        return
    with suppress(OSError), open(transcript, "rb") as file:
        while line := file.readline(MAX_LINE):
            if word in line:
                yield _row_of(line)


def _last_offset(file: BinaryIO, word: bytes, end: int) -> int:
    """Where `word` last starts in a file before `end`, or -1."""
    while end > 0:
        start = max(0, end - _SEARCH_BLOCK)
        file.seek(start)
        found = file.read(end - start + len(word) - 1).rfind(word)
        if found >= 0:
            return start + found
        end = start
    return -1


def _last_row(path: str, word: str, is_wanted: Callable[[dict[str, Any]], bool]) -> PlacedRow | None:
    """The last wanted row that holds `word` as a JSON string. Sessions mostly part near the end, so it looks there."""
    needle = json.dumps(word).encode()
    with open(path, "rb") as file:
        start = os.path.getsize(path)
        while (found := _last_offset(file, needle, start)) >= 0:
            start = _last_offset(file, b"\n", found) + 1
            file.seek(start)
            row = _row_of(file.readline(MAX_LINE))
            if is_wanted(row):
                return PlacedRow(start, file.tell(), row)
    return None


def _row_text(row: dict[str, Any]) -> str:
    return _content_text(_blocks(row))


def _opening_row(transcript: str) -> dict[str, Any]:
    """The first message or compaction of a transcript; empty until there is one."""
    for row in _rows_with(transcript, b'"uuid"'):
        if row.get("type") in ("user", "assistant") or row.get("subtype") == "compact_boundary":
            return row
    return {}


def _is_accepted_plan(row: dict[str, Any]) -> bool:
    """Whether a row is the client's hand-over of a plan. Nothing that a user types has this field."""
    return isinstance(row.get("planContent"), str)


def _is_handed_over(transcript: str) -> bool:
    """Whether a session began with a plan that was accepted with "clear context"."""
    return _is_accepted_plan(_opening_row(transcript))


def _await_hand_over(transcript: str) -> bool:
    """`_is_handed_over`, for a session just cleared. Only for an `async` hook: any other holds up the first row."""
    deadline = time.monotonic() + HAND_OVER_SECONDS
    while not _opening_row(transcript) and time.monotonic() < deadline:
        time.sleep(_HAND_OVER_POLL)
    return _is_handed_over(transcript)


def _named_file(text: str) -> str:
    """The earlier file that a text names. The client's line comes after any that the model wrote."""
    paths = _pattern(_EARLIER_FILE).findall(text)
    return paths[-1].strip() if paths else ""


def _plan_source(row: dict[str, Any]) -> str:
    without_plan = _row_text(row).replace(row["planContent"], "", 1)
    return _named_file(without_plan.partition(_PLAN_FEEDBACK)[0])


def _summary_source(transcript: str) -> str:
    """The file in which a transcript's first summary was made."""
    summaries = (row for row in _rows_with(transcript, b'"isCompactSummary"') if row.get("isCompactSummary"))
    return _named_file(_row_text(next(summaries, {})))


def _link(transcript: str) -> Link | None:
    """A transcript's link to history that it lacks. A fork that starts with a prompt was given all of it."""
    row = _opening_row(transcript)
    if _is_accepted_plan(row):
        path = _plan_source(row)
    elif row.get("subtype") == "compact_boundary":
        path = _summary_source(transcript) or _text(_object(row.get("forkedFrom")).get("sessionId"))
    else:
        return None
    if not path or _session_id(path) == _session_id(transcript):
        return None
    return Link(path, row)


def _calls_to_leave_plan_mode(row: dict[str, Any]) -> list[str]:
    return [_text(block.get("id")) for block in _blocks(row) if block.get("name") == "ExitPlanMode"]


def _hand_over_point(path: str, plan: dict[str, Any]) -> int:
    """Where the answer to the accepted plan ends. What follows was said after the planning session was resumed."""

    def is_proposal(row: dict[str, Any]) -> bool:
        in_time = _text(row.get("timestamp")) <= _text(plan.get("timestamp"))
        return in_time and row.get("type") == "assistant" and bool(_calls_to_leave_plan_mode(row))

    def is_answer(row: dict[str, Any]) -> bool:
        return row.get("type") == "user" and any(block.get("tool_use_id") == call for block in _blocks(row))

    proposal = _last_row(path, "ExitPlanMode", is_proposal)
    if not proposal:
        return os.path.getsize(path)
    call = _calls_to_leave_plan_mode(proposal.row)[-1]
    return (_last_row(path, call, is_answer) or proposal).end


def _follow_link(link: Link) -> Ancestor | None:
    """The session that a link leads to. A fork holds all from its first row on, so its ancestor ends before that."""
    path = _recorded_transcript(link.path)
    if not path:
        return None
    with suppress(OSError):
        if _is_accepted_plan(link.row):
            return Ancestor(path, _hand_over_point(path, link.row), handed_over=True)
        uuid = _text(link.row.get("uuid"))
        if original := _last_row(path, uuid, lambda row: row.get("uuid") == uuid):
            return Ancestor(path, original.start, handed_over=False)
    return None


def _chain(transcript: str) -> Chain:
    """The sessions that a transcript was forked or handed over from, as far back as the client recorded them."""
    ancestors: list[Ancestor] = []
    seen = {os.path.realpath(transcript)}
    while link := _link(transcript):
        ancestor = _follow_link(link)
        if not ancestor:
            return Chain(ancestors, missing=True)
        if ancestor.path in seen:
            break
        seen.add(ancestor.path)
        ancestors.insert(0, ancestor)
        transcript = ancestor.path
    return Chain(ancestors, missing=False)


def _lies_in(path: str, folder: str) -> bool:
    """Whether a path is a folder or below it. Symlinks in both must be resolved."""
    return os.path.normcase(os.path.join(path, "")).startswith(os.path.normcase(os.path.join(folder, "")))


def _is_file_in(path: str, folder: str) -> bool:
    return os.path.isfile(path) and _lies_in(os.path.realpath(path), os.path.realpath(folder))


def _paths_in(folder: str) -> list[str]:
    try:
        return [os.path.join(folder, name) for name in os.listdir(folder)]
    except (OSError, ValueError):
        return []


def _newest_first(paths: Iterable[str]) -> list[str]:
    written = {}
    for path in paths:
        with suppress(OSError):  # the client deletes old sessions
            written[path] = os.path.getmtime(path)
    return sorted(written, key=lambda path: (-written[path], path))


def _session_id(transcript: str) -> str:
    return os.path.basename(transcript).removesuffix(".jsonl")


def _transcripts_folder() -> str:
    """Where the client keeps a folder of transcripts for each folder that it was started in."""
    return os.path.join(_claude_folder(), "projects")


def _recorded_transcript(recorded: str) -> str:
    """The file in the client's folder that a recorded path or session id means, even if it has moved; or empty."""
    top = _transcripts_folder()
    name = _session_id(recorded) + ".jsonl"
    for folder in (os.path.dirname(recorded), *_paths_in(top)):
        path = os.path.join(folder, name)
        if os.path.isabs(path) and _is_file_in(path, top):
            return os.path.realpath(path)
    return ""


def _subagents_folder(transcript: str) -> str:
    return os.path.join(transcript.removesuffix(".jsonl"), "subagents")


def _subagent_file(transcript: str, agent_id: str) -> str:
    """The file of one of a session's subagents, or empty. The id may be any text."""
    name = f"agent-{agent_id}.jsonl"
    path = os.path.join(_subagents_folder(transcript), name)
    if os.path.basename(name) == name and _is_file_in(path, os.path.dirname(transcript)):
        return path
    return ""


def _subagent_files(transcript: str) -> list[str]:
    """The files of a session's subagents, oldest first."""
    paths = (path for path in _paths_in(_subagents_folder(transcript)) if _is_subagent_name(path))
    return _newest_first(path for path in paths if _is_file_in(path, os.path.dirname(transcript)))[::-1]


def _is_subagent_name(path: str) -> bool:
    return os.path.basename(path).startswith("agent-") and path.endswith(".jsonl")


def _main_transcripts(folder: str) -> list[str]:
    """The sessions in one of the client's folders. Older clients keep subagents' files beside them."""
    paths = (path for path in _paths_in(folder) if path.endswith(".jsonl") and not _is_subagent_name(path))
    return [path for path in paths if _is_file_in(path, _transcripts_folder())]


def _all_transcripts() -> list[str]:
    """The main sessions of every project, newest first."""
    return _newest_first(path for folder in _paths_in(_transcripts_folder()) for path in _main_transcripts(folder))


def _client_folder_name(folder: str) -> str:
    """How the name of a folder's transcripts starts: a dash for each UTF-16 unit that is no letter or digit."""
    name = _pattern("[^A-Za-z0-9]").sub(lambda other: "-" * _units(other[0]), folder)
    return os.path.normcase(name[:_FOLDER_NAME_LENGTH])


def _starting_folder(transcript: str) -> str:
    folders = (_text(row.get("cwd")) for row in _rows_with(transcript, b'"cwd"'))
    return next(filter(None, folders), "")


def _is_part_of(folder: str, tree: str) -> bool:
    """Whether a folder belongs to a project's tree. Another repository in it does not, nor all that is in a home."""
    if _is_too_wide(tree):
        return os.path.normcase(folder) == os.path.normcase(tree)
    if not _lies_in(folder, tree):
        return False
    checkout = _git_root(folder)
    return not checkout or _lies_in(tree, checkout)


def _project_transcripts(root: str) -> list[str]:
    """The main sessions started in a project, its worktrees or their subfolders, newest first."""
    trees = {root, *_worktrees(root)}
    names = tuple(map(_client_folder_name, trees))

    @cache
    def is_ours(name: str, started_in: str) -> bool:
        if not _client_folder_name(started_in).startswith(name[:_FOLDER_NAME_LENGTH]):
            return name in names  # the session was moved here, so its rows do not tell
        return any(_is_part_of(os.path.normpath(started_in), tree) for tree in trees)  # a/b and a-b have one name

    found = []
    for folder in _paths_in(_transcripts_folder()):
        name = os.path.normcase(os.path.basename(folder))
        if name.startswith(names):
            found += [path for path in _main_transcripts(folder) if is_ours(name, _starting_folder(path))]
    return _newest_first(found)


def _transcript_by_id(prefix: str, transcripts: Sequence[str]) -> str:
    """The transcript whose session id is `prefix`, or is the only one to start with it."""
    wanted = prefix.strip().lower()
    by_id = {_session_id(path).lower(): path for path in reversed(transcripts)}  # of two copies, the first
    if wanted in by_id:
        return by_id[wanted]
    matches = sorted(name for name in by_id if name.startswith(wanted))
    if not wanted or not matches:
        raise Problem(f'no session has an id that starts with "{_inert(prefix)}"; `uncompact sessions` lists them')
    if len(matches) > 1:
        listed = ", ".join(matches[:_MATCHES_LISTED])
        if len(matches) > _MATCHES_LISTED:
            listed += ", …"
        raise Problem(f'{len(matches)} sessions have an id that starts with "{_inert(prefix)}": {listed}')
    return by_id[matches[0]]


# ==== Snapshots =======================================================================================================
# The Markdown file saved at each compaction.

SNAPSHOTS_KEPT = 5
MAX_SNAPSHOT = 4 * MEGABYTE
_SNAPSHOT_MARK = "<!-- uncompact snapshot, format 1 -->"
_SNAPSHOT_RULES = "Rules and decisions"
_SNAPSHOT_STAND_IN = ("Current task", "Goal", "Active todos", "Files edited", "Last assistant message")  # best first
_SNAPSHOT_NAME = "%Y-%m-%dT%H-%M-%S"


class Snapshot(NamedTuple):
    path: str
    when: str
    trigger: str
    session: str
    task: str
    text: str


def _snapshot_rules(record: Record) -> list[str]:
    """Each message's rules and decisions, with all that may withdraw them."""
    binding = [quote for quote in record.quotes.values() if quote.binds or quote.sentence.revises]
    keys = {(q.message.at, place) for q in binding for place in _places_with_context(q.message.sentences, q.place)}
    quotes = [quote for key, quote in record.quotes.items() if key in keys]
    style = Style(Config().max_tokens)
    return [_word_message(list(said), style) for _, said in groupby(quotes, lambda quote: quote.message.at)]


def _snapshot_body(session: Session, unpinned: Sequence[int]) -> str:
    talk, reply = session.talk, _inert(session.talk.last_reply)
    if len(reply) > 1498:
        reply = "…" + reply[-1497:].partition(" ")[2]
    parts: dict[str, Sequence[object]] = {
        "Current task": [talk.task and f'"{talk.task.text}"'],
        "Active todos": [f"[{todo.status}] {todo.text}" for todo in session.open_todos],
        "Files edited": [_inert(path) for path in reversed(session.edits)],
        "Last assistant message": [reply and f'"{reply}"'],
        "Goal": [talk.goal and f'"{talk.goal.text}"'],
        _SNAPSHOT_RULES: _snapshot_rules(Record(talk.messages.values(), unpinned)),
    }
    listed = {heading: "".join(f"- {entry}\n" for entry in entries if entry) for heading, entries in parts.items()}
    return "".join(f"\n## {heading}\n{entries}" for heading, entries in listed.items() if entries)


def _snapshot_head(when: float, trigger: str, name: str) -> str:
    return (
        f"{_SNAPSHOT_MARK}\n# Compact snapshot\n\n"
        f"- When: {time.strftime('%Y-%m-%d %H:%M:%S UTC', time.gmtime(when))}\n"
        f"- Trigger: {_inert(trigger)[:40] or 'unknown'}\n"
        f"- Session: {_inert(name)[:200]}\n"
    )


def _snapshot_offers(text: str, sections: Sequence[str]) -> Offers:
    """A snapshot's lines, to stand in for the transcript. Rules come newest first, so no withdrawal is left behind."""
    parts = {}
    for part in text.split("\n## ")[1:]:
        heading, *lines = part.strip().split("\n")
        parts[heading] = [_clip(_quotable(line.removeprefix("- ")), 110) for line in lines]
    offers = {}
    if "rules" in sections:
        offers["saved rule"] = _listed("saved rule", parts.get(_SNAPSHOT_RULES, ()))[::-1]
    if "work" in sections:
        lines = [f"{name}: {_clip('; '.join(parts[name]), 150)}" for name in _SNAPSHOT_STAND_IN if parts.get(name)]
        offers["saved line"] = _listed("saved line", lines)
    return offers


def _snapshot_folders(root: str, config: Config) -> list[str]:
    """Where a project's snapshots go, then where they go if that cannot be written. No symlink is followed."""
    chosen = _expand_home(config.snapshot_dir)
    folder = os.path.realpath(chosen) if os.path.isabs(chosen) else os.path.normpath(os.path.join(root, chosen))
    spare = os.path.join(_user_folder("data"), "snapshots", _project_name(root))
    is_usable = os.path.realpath(folder) == folder and os.path.dirname(root) != root
    return [folder, spare] if is_usable else [spare]


def _read_snapshot(path: str) -> Snapshot | None:
    text = _peek(path, MAX_SNAPSHOT)
    if not text.startswith(_SNAPSHOT_MARK):
        return None
    when, trigger, session, task = (
        text.partition(label)[2].partition("\n")[0]
        for label in ("\n- When: ", "\n- Trigger: ", "\n- Session: ", "\n## Current task\n- ")
    )
    return Snapshot(path, when, trigger, session, task, text)


def _snapshots(root: str, config: Config) -> list[Snapshot]:
    """Our own snapshots of a project, newest first. One dated in the future, by a wrong clock, counts as the oldest."""
    paths = {}
    for folder in _snapshot_folders(root, config):
        with suppress(OSError):
            paths.update({name: os.path.join(folder, name) for name in os.listdir(folder)})
    soon = time.strftime(_SNAPSHOT_NAME, time.gmtime(time.time() + 2))
    names = [name for name in paths if name[:4].isdigit() and name.endswith("Z.md")]
    names.sort(key=lambda name: (name < soon, name), reverse=True)
    return [snapshot for name in names if (snapshot := _read_snapshot(paths[name]))]


def _new_snapshot_name(when: float, older: Sequence[Snapshot]) -> str:
    """A name that sorts after the others of its second."""
    second = time.strftime(_SNAPSHOT_NAME, time.gmtime(when))
    names = (os.path.basename(snapshot.path) for snapshot in older)
    fractions = (name.removeprefix(f"{second}.").removesuffix("Z.md") for name in names)
    later = [int(fraction) + 1 for fraction in fractions if fraction.isdecimal()]
    return f"{second}.{max([int(when % 1 * 1e6), *later]):06}Z.md"


def _write_snapshot(folder: str, name: str, text: str, config: Config) -> None:
    is_ours = not os.path.exists(folder) or config.snapshot_dir == Config().snapshot_dir
    if is_ours and not os.path.lexists(os.path.join(folder, ".gitignore")):
        _write(os.path.join(folder, ".gitignore"), b"*\n", 0o644)
    _write(os.path.join(folder, name), text.encode("utf-8", "replace"))


def _save_snapshot(root: str, config: Config, text: str, when: float) -> None:
    """Write a snapshot, and prune the oldest."""
    folders, name = _snapshot_folders(root, config), _new_snapshot_name(when, _snapshots(root, config))
    try:
        _write_snapshot(folders[0], name, text, config)
    except Problem:
        _write_snapshot(folders[-1], name, text, config)
    others = [snapshot for snapshot in _snapshots(root, config) if not snapshot.path.endswith(name)]
    for old in others[SNAPSHOTS_KEPT - 1 :]:
        with suppress(OSError):
            os.remove(old.path)


# ==== Upload ==========================================================================================================
# Which of a project's files may leave the machine. In doubt, a file stays.

MAX_UPLOAD = 50 << 20  # bytes of source
MAX_UPLOAD_FILE = 1 << 20
_NOT_SOURCE = tuple(
    ".zip .tar .gz .tgz .bz2 .xz .zst .7z .rar .jar .war .whl .pyz .pdf .min.js .map .log .csv .tsv .local.md".split()
)
_SECRET_FOLDERS = _set(".ssh .aws .gnupg .kube .docker .claude")
_SECRET_FILE = r"""(?x)
      \.env.* | .*\.env | id_(?:rsa|dsa|ecdsa|ed25519).* | kubeconfig
    | \.(?: npmrc | pypirc | netrc | pgpass | htpasswd | git-credentials | mcp\.json | dev\.vars )
    | \.?(?:credentials?|secrets?|token|passwords?) (?:\.(?:json|ya?ml|toml|ini|txt|xml|properties))?
    | .*\.(?: pem | key | p8 | p12 | pfx | jks | keystore | ppk | kdbx | gpg | asc | ovpn | secret
            | tfvars | tfstate | tfstate\.backup )
"""
_SECRET_PATH_WORDS = _set("env dotenv secrets")  # as in env.staging or secrets/db.txt; but env.py is code


class Upload(NamedTuple):
    files: dict[str, bytes]  # by path, in order
    withheld: list[str]  # these seem to contain a secret


def _is_program(path: str) -> bool:
    """Whether a file is in a language where a bare word is a variable, and not a value as in YAML or a shell."""
    return _language(path) not in ("", "Shell")


def _is_named_like_secret(path: str) -> bool:
    *folders, name = path.lower().split("/")
    if not _SECRET_FOLDERS.isdisjoint(folders) or _pattern(_SECRET_FILE).fullmatch(name):
        return True
    if _is_program(name) or name.endswith(".md"):
        return False
    words = [*_pattern(r"[._-]").split(name), *(folder.lstrip(".") for folder in folders)]
    return "secret" in folders or not _SECRET_PATH_WORDS.isdisjoint(words)


def _holds_secret(path: str, data: bytes) -> bool:
    secrets = _find_secrets(_printable(data.decode("utf-8", "replace")))
    if _is_program(path):
        return any(not secret.maybe_variable for secret in secrets)
    return any(secrets)


def _git_files(root: str, *options: str) -> set[str]:
    listing = _git(root, NEVER, "ls-files", "-z", "--cached", "--exclude-standard", *options)
    if listing is None:
        raise Problem(
            f"git cannot say which files of {root} are ignored, so nothing is uploaded; `git status` there shows why"
        )
    return set(listing.split("\0"))


def _unignored_files(root: str) -> list[str]:
    """A project's files, less those that git ignores, tracked or not. Only git knows all of a checkout's rules."""
    if _is_too_wide(root):
        raise Problem(f"{root} is not a project folder, so it is never uploaded")
    files, complete = _list_files(root, NEVER)
    if not complete:
        raise Problem(f"the project has over {MAX_FILES:,} files, or listing them took too long")
    if not _git_root(root):
        return files
    allowed = _git_files(root, "--others") - _git_files(root, "--ignored")
    return [path for path in files if path in allowed]


def _is_excluded(path: str, rules: Sequence[Ignore]) -> bool:
    parts = path.split("/")
    return any(_is_ignored(parts[:end], end < len(parts), rules) for end in range(1, len(parts) + 1))


def _is_small_text_file(path: str) -> bool:
    """Whether a path, with no link in it, leads to text that is not too large to send."""
    if os.path.realpath(path) != path or not os.path.isfile(path):
        return False
    size = os.path.getsize(path)
    return size == 0 or (size <= MAX_UPLOAD_FILE and bool(_peek(path, 8000)))


def _source_files(root: str, config: Config) -> Iterator[str]:
    """The files that their names, kinds and sizes allow to be sent."""
    rules = _ignores(config.exclude)
    snapshots = os.path.join(_snapshot_folders(root, config)[0], "")
    for path in _unignored_files(root):
        if path != _printable(path) or path.lower().endswith(_NOT_SOURCE):
            continue
        if _is_named_like_secret(path) or _is_excluded(path, rules):
            continue
        full = os.path.normpath(os.path.join(root, path))
        if not full.startswith(snapshots) and _is_small_text_file(full):
            yield path


def _upload_files(root: str, config: Config) -> Upload:
    paths = sorted(_source_files(root, config))
    size = sum(os.path.getsize(os.path.join(root, path)) for path in paths)
    if size > MAX_UPLOAD:
        raise Problem(
            f"the source is {size >> 20} MB, over the upload limit of {MAX_UPLOAD >> 20} MB; "
            f'add patterns to "exclude" in {_config_path()}'
        )
    upload = Upload({}, [])
    for path in paths:
        data = _read_bytes(os.path.join(root, path))
        if _holds_secret(path, data):
            upload.withheld.append(path)
        else:
            upload.files[path] = data
    return upload


def _zip(files: dict[str, bytes], compress: bool) -> bytes:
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


# ==== Supermodel ======================================================================================================
# A job is made, and then polled, by posting the same archive under the same key until the API says that it has ended.

KEY_PAGE = "https://dashboard.supermodeltools.com/api-keys/"
MAX_REPLY = 200 << 20  # bytes
JOB_SECONDS = 15 * MINUTE
_SOCKET_SECONDS = 2 * MINUTE
_KEY_CHECK_SECONDS = 10
_POLL_SECONDS = 5  # unless the API asks for another wait
_LEAST_PAUSE = 0.2
_TRIES = 3  # failures in a row before giving up
_PATIENT_TRIES = 5  # the same, for a running job or a rate limit
_NO_REPLY = 0  # as a status
_API_ERRORS = {
    401: "the API key was refused; run `uncompact auth login`",
    402: "the account needs a subscription",
    403: "the API key may not make graphs",
    413: 'the upload is too large; add patterns to "exclude" in the config',
}


class Pending(Problem):
    """The API has the job and, for all that is known, is still working on it."""


class JobFailed(Problem):
    """The API has refused or ended the job, and would answer its key in the same way again."""


class ApiReply(NamedTuple):
    status: int
    headers: dict[str, str]  # by lower-case name
    body: dict[str, Any]  # empty unless a JSON object came

    @property
    def job_state(self) -> str:
        """running, completed or failed; empty if the reply is not about the job."""
        state = _text(self.body.get("status")).lower()
        if self.status not in (200, 202):
            return ""
        if state in ("completed", "failed"):
            return state
        if self.status == 202 or state in ("pending", "processing"):
            return "running"
        return ""

    @property
    def is_refusal(self) -> bool:
        """Whether asking again is of no use. A timeout or a rate limit passes."""
        return 300 <= self.status < 500 and self.status not in (408, 429)


def _is_loopback(url: str) -> bool:
    import ipaddress
    from urllib.parse import urlsplit

    with suppress(ValueError):
        host = urlsplit(url).hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    return False


def _is_safe_address(url: str) -> bool:
    from urllib.parse import urlsplit

    with suppress(ValueError):
        parts = urlsplit(url)
        is_private = parts.scheme == "https" or (parts.scheme == "http" and _is_loopback(url))
        return is_private and bool(parts.hostname) and parts.port != 0
    return False


def _endpoint(config: Config) -> str:
    """The graph endpoint, once it is known that the key may go there."""
    if not (config.api_key.isascii() and config.api_key.isprintable()) or " " in config.api_key:
        raise Problem("the API key holds a space or a character that no key has; copy it again")
    if not _is_safe_address(config.base_url):
        raise Problem(f'"base_url" in {_config_path()} must be an https:// address (http:// only on loopback)')
    return config.base_url.rstrip("/") + "/v1/graphs/supermodel"


def _opener(url: str) -> Any:
    """An opener that follows no redirect, and that reads a refusal which came before the upload was all sent."""
    import http.client
    import urllib.request

    def listening(connection_class: Any, *arguments: Any, **options: Any) -> Any:
        connection = connection_class(*arguments, **options)
        send_request = connection.request

        def request(*arguments: Any, **options: Any) -> None:
            connection.connect()
            with suppress(OSError):  # a server that hangs up may have said why; if not, reading fails too
                send_request(*arguments, **options)

        connection.request = request
        return connection

    class Handler(urllib.request.AbstractHTTPHandler):
        http_request = https_request = urllib.request.AbstractHTTPHandler.do_request_

        def http_open(self, request: Any) -> Any:
            return self.do_open(partial(listening, http.client.HTTPConnection), request)

        def https_open(self, request: Any) -> Any:
            return self.do_open(partial(listening, http.client.HTTPSConnection), request)

    opener = urllib.request.OpenerDirector()
    opener.add_handler(Handler())
    if not _is_loopback(url):
        opener.add_handler(urllib.request.ProxyHandler())
    return opener


def _exchange(url: str, headers: dict[str, str], data: bytes | None, seconds: float) -> ApiReply:
    from http.client import HTTPException
    from urllib.request import Request

    try:
        response = _opener(url).open(Request(url, data, headers), timeout=min(seconds, _SOCKET_SECONDS))
    except (OSError, ValueError, HTTPException) as error:
        return ApiReply(_NO_REPLY, {}, {"message": str(getattr(error, "reason", error))})
    body = {}
    with response, suppress(OSError, ValueError, HTTPException, RecursionError):
        body = _object(json.loads(response.read(MAX_REPLY)))
    return ApiReply(response.status, {name.lower(): value for name, value in response.headers.items()}, body)


def _form_data(archive: bytes, boundary: str) -> bytes:
    opening = (
        f"--{boundary}\r\n"
        'Content-Disposition: form-data; name="file"; filename="source.zip"\r\n'
        "Content-Type: application/zip\r\n\r\n"
    )
    return opening.encode() + archive + f"\r\n--{boundary}--\r\n".encode()


def _request(config: Config, job: str, archive: bytes | None, seconds: float) -> ApiReply:
    """Post an archive, or without one send a GET, and wait at most `seconds` for the reply."""
    import threading

    url, data = _endpoint(config), None
    headers = {"X-Api-Key": config.api_key, "Idempotency-Key": job, "User-Agent": f"uncompact/{__version__}"}
    if archive is not None:
        boundary = os.urandom(16).hex()
        headers["Content-Type"] = f"multipart/form-data; boundary={boundary}"
        data = _form_data(archive, boundary)
    replies = [ApiReply(_NO_REPLY, {}, {"message": "no answer in time"})]
    # A socket's timeout does not bound a reply that trickles, so the wait is for a thread.
    thread = threading.Thread(target=lambda: replies.append(_exchange(url, headers, data, seconds)), daemon=True)
    thread.start()
    thread.join(min(seconds, DAY))
    return replies[-1]


def _key_validity(config: Config) -> str:
    """valid, invalid or unknown. The API has no call for this, but it checks the key before it refuses a GET."""
    if config.mode == "local":
        return "unknown"
    reply = _request(config, os.urandom(16).hex(), None, _KEY_CHECK_SECONDS)
    return {200: "valid", 405: "valid", 401: "invalid", 403: "invalid"}.get(reply.status, "unknown")


def _pause(reply: ApiReply, failures: int) -> float:
    """Seconds until the next attempt: what the API asks for, if that makes sense; else a doubling wait."""
    hints: list[tuple[Any, float]] = [(reply.body.get("retryAfter"), 0), (reply.headers.get("retry-after"), 0)]
    if reply.status == 429:
        hints.append((reply.headers.get("ratelimit-reset"), time.time()))
    for hint, origin in hints:
        with suppress(TypeError, ValueError, OverflowError):
            seconds = float(hint) - origin
            if abs(seconds) < DAY:
                return max(seconds, _LEAST_PAUSE)
    return 2.0 ** (failures - 1) if failures else _POLL_SECONDS


def _reply_news(reply: ApiReply, config: Config) -> str:
    """What a reply means, in words for the user."""
    said = _first_text(reply.body, "error", "message").replace(config.api_key, REDACTED)
    said = _clip(_quotable(said[:2000]), 60)
    if reply.job_state == "running":
        return "the job is still running"
    if reply.job_state == "failed":
        return f"the job has failed: {said or 'no reason given'}"
    if reply.job_state == "completed":
        return "the graph has arrived" if _object(reply.body.get("result")) else "the job ended but sent no graph"
    if reply.status in _API_ERRORS:
        return f"{_API_ERRORS[reply.status]} (HTTP {reply.status})"
    faults = {_NO_REPLY: "no connection", 200: "HTTP 200, but not the expected JSON"}
    return f"{faults.get(reply.status, f'HTTP {reply.status}')} {said}".rstrip()


def _final_graph(reply: ApiReply, news: str) -> ProjectMap | None:
    """The graph, or None if the job may yet give one."""
    if reply.job_state == "completed" and _object(reply.body.get("result")):
        return _graph_map(reply.body["result"])
    if reply.job_state in ("completed", "failed") or reply.is_refusal:
        raise JobFailed(f"Supermodel: {news}")
    return None


def _fetch_graph(
    config: Config, job: str, archive: bytes, deadline: float, report: Callable[[int, str], None]
) -> ProjectMap:
    """Post the same job until it ends. `report` hears each reply's status and what it means."""
    failures, accepted, news = 0, False, "no time was left"
    while (seconds := deadline - time.monotonic()) > 0:
        reply = _request(config, job, archive, seconds)
        news = _reply_news(reply, config)
        report(reply.status, news)
        if graph := _final_graph(reply, news):
            return graph
        if reply.job_state == "running":
            failures, accepted = 0, True
        else:
            failures += 1
        if failures >= (_PATIENT_TRIES if accepted or reply.status == 429 else _TRIES):
            raise Problem(f"Supermodel: {news}")
        pause = _pause(reply, failures)
        if time.monotonic() + pause >= deadline:
            break
        time.sleep(pause)
    error = Pending if accepted else Problem
    raise error(f"Supermodel gave no graph in time: {news}")


def _source_digest(files: dict[str, bytes]) -> str:
    from hashlib import sha256

    hashes = [(path, sha256(data).digest()) for path, data in files.items()]
    return sha256(repr(hashes).encode()).hexdigest()


@contextmanager
def _job_key(store: Store, root: str, digest: str) -> Iterator[str]:
    """The key of the job for this source. It is kept for an hour, through any outage, unless the job ends."""
    job = _text(_object(store.get("job", root)[0]).get(digest))
    if not job:
        job = os.urandom(16).hex()
        store.put("job", root, {digest: job}, HOUR)
    try:
        yield job
    except JobFailed:
        store.forget("job", root)
        raise
    store.forget("job", root)


def _refresh_graph(
    root: str, config: Config, store: Store, force: bool, deadline: float, tell: Callable[[str], None]
) -> Graph:
    """Bring a project's graph up to date. Unchanged source is not sent again, and an unfinished job is taken up."""

    def report(status: int, news: str) -> None:
        store.log("api", root, detail="no connection" if status == _NO_REPLY else f"HTTP {status}")
        tell(news)

    _endpoint(config)  # a bad address or key is reported before any file is read
    branch, files = _branch(root), _upload_files(root, config).files
    if not any(map(_language, files)):
        raise Problem(f"{root} holds no source code, so nothing was uploaded")
    digest = _source_digest(files)
    old = store.graph(root, branch)
    if old and old.digest == digest and not force:
        graph = old._replace(fetched=time.time())
    else:
        archive = _zip(files, compress=True)
        tell(f"uploading {_count(len(files), 'file')} ({len(archive) / 1e6:.1f} MB) of {root} to {config.base_url}")
        with _job_key(store, root, digest) as job:
            made = _fetch_graph(config, job, archive, deadline, report)
        graph = Graph(old.version + 1 if old else 1, time.time(), digest, made)
    store.put_graph(root, branch, graph)
    store.forget("failures", root)
    return graph


# ==== Installation ====================================================================================================
# The program's copy, the files that an install writes, and the installs that are found in them.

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


class Install(NamedTuple):
    """A settings file or the plugin's manifest, with our hooks in it, if any."""

    scope: str
    path: str
    settings: dict[str, Any]
    hooks: list[Hook]
    problem: str = ""  # why the client runs none of them

    @property
    def root(self) -> str:
        """The project or the plugin that the file is in."""
        return os.path.dirname(os.path.dirname(self.path))

    @property
    def is_managed(self) -> bool:
        """Whether `install` wrote these hooks, and so made the copy that they run."""
        return self.scope != "plugin" and any("scope" in hook.flags for hook in self.hooks)

    @property
    def has_guard(self) -> bool:
        return any(hook.event == "PreToolUse" and hook.current for hook in self.hooks)


def _zipapp() -> bytes:
    """This program as an executable zip, the same wherever it is made."""
    source = globals()["__loader__"].get_data(__file__).replace(b"\r\n", b"\n")
    files = {"__main__.py": LAUNCHER.encode(), "uncompact.py": source}
    return b"#!/usr/bin/env python3\n" + _zip(files, compress=False)


def _scope_folder(scope: str, root: str) -> str:
    return _claude_folder() if scope == "user" else os.path.join(root, ".claude")


def _settings_path(scope: str, root: str) -> str:
    name = "settings.local.json" if scope == "local" else "settings.json"
    return os.path.join(_scope_folder(scope, root), name)


def _copy_path(scope: str, root: str) -> str:
    """The copy of the program that a scope's hooks run."""
    folder = _scope_folder(scope, root) if scope == "project" else _user_folder("data")
    return os.path.join(folder, "uncompact.pyz")


def _backup_path(scope: str, root: str) -> str:
    if scope == "user":
        return _settings_path(scope, root) + ".uncompact-backup"
    return os.path.join(_user_folder("data"), "backups", f"{_project_name(root)}-{scope}.json")


def _slash_command_path(name: str, scope: str, root: str) -> str:
    return os.path.join(_scope_folder(scope, root), "commands", "uncompact", f"{name}.md")


def _settings_scopes(root: str) -> Sequence[str]:
    """In the home folder, the project's settings file is the user's."""
    if os.path.realpath(_scope_folder("project", root)) == os.path.realpath(_claude_folder()):
        return ("local", "user")
    return ("local", "project", "user")


def _settings_text(path: str) -> str:
    try:
        return _read_bytes(path).decode("utf-8")
    except UnicodeError:
        raise Problem(f"{path} is not UTF-8 text; save it as UTF-8") from None


def _is_committed(path: str) -> bool:
    folder, name = os.path.split(os.path.realpath(path))
    return bool(_git(folder, NEVER, "ls-files", "--", name))


def _start_folder(named: str = "") -> str:
    """The folder that the client was started in, or from a terminal would be."""
    for folder in (os.environ.get("CLAUDE_PROJECT_DIR", ""), named, os.curdir):
        with suppress(OSError, ValueError):
            if os.path.isdir(folder):
                return os.path.realpath(folder)
    return _project_root()


def _settings_files(start: str) -> dict[str, str]:
    """The settings files that a client started in a folder reads, each with its scope, the most specific first."""
    files = {_settings_path("local", folder): "local" for folder in (start, _pin_key(start))}
    for scope in _settings_scopes(start):
        files.setdefault(_settings_path(scope, start), scope)
    return files


def _settings_about_us(start: str) -> list[tuple[str, dict[str, Any]]]:
    """The scope and content of each of those files that mentions Uncompact. A hook can afford this much."""
    found = []
    for path, scope in _settings_files(start).items():
        with suppress(Problem):
            data = _read_bytes(path)
            if b"uncompact" in data:
                found.append((scope, _parse_object(data, path)))
    return found


def _read_install(scope: str, path: str) -> Install:
    try:
        settings = _parse_object(_settings_text(path), path)
    except Problem as problem:
        return Install(scope, path, {}, [], f"{problem}. The client runs no hook from it until that is mended")
    return Install(scope, path, settings, list(_our_hooks(settings)))


def _read_plugin(name: str) -> Install:
    register = os.path.join(_claude_folder(), "plugins", "installed_plugins.json")
    try:
        plugins = _object(_parse_object(_read_bytes(register), register).get("plugins"))
    except Problem as problem:
        return Install("plugin", register, {}, [], str(problem))
    copies = _array(plugins.get(name)) or [plugins.get(name)]
    folder = _text(_object(copies[0]).get("installPath"))
    plugin = _read_install("plugin", os.path.join(folder, ".claude-plugin", "plugin.json"))
    if folder and plugin.hooks:
        return plugin
    gone = f"the plugin is enabled but its files are gone; run `claude plugin install {name}`"
    return Install("plugin", register, {}, [], gone)


def _installs(start: str) -> list[Install]:
    """Every settings file that applies in a folder, and the plugin if it is enabled there."""
    installs = [_read_install(scope, path) for path, scope in _settings_files(start).items()]
    enabled: dict[str, Any] = {}
    for install in reversed(installs):
        enabled.update(_object(install.settings.get("enabledPlugins")))
    plugins = [name for name, on in enabled.items() if on and name.startswith("uncompact@")]
    return installs + [_read_plugin(name) for name in plugins[:1]]


def _hook_command(entry: HookEntry, scope: str, root: str, arguments: list[str]) -> dict[str, Any]:
    notice = _notice(entry)
    if scope == "plugin":
        return _portable_hook(PLUGIN_PROGRAM, arguments, notice)
    if scope == "project" and entry.condition:  # where there is a Bash tool, there is a POSIX shell
        return _only_if(entry.condition, _vendored_posix_hook(arguments))
    if scope == "project":
        return _portable_hook(VENDORED_PROGRAM, arguments, notice)
    if os.name == "nt":
        return _windows_hook(_python(), _copy_path(scope, root), arguments, notice)
    hook = _posix_hook(_python(), _copy_path(scope, root), arguments, notice)
    return _only_if(entry.condition, hook) if entry.condition else hook


def _handlers(
    scope: str, root: str, flags: dict[str, Any], guard: bool, found: Sequence[Hook] = ()
) -> list[tuple[HookEntry, dict[str, Any]]]:
    """What an install sets, beside or in place of the hooks that were found. A timeout that the user chose stays.

    No two handlers of one event get the same flags, or each would take the other's answer for its own earlier one.
    """
    timeouts = {
        hook.event: hook.fields["timeout"] for hook in found if "scope" in hook.flags and "timeout" in hook.fields
    }
    taken = {(hook.event, "await_plan" in hook.flags, hook.flags.get("handler", 0)) for hook in found if hook.chained}
    handlers = []
    for entry in _hook_entries(guard):
        number = 0
        while (entry.event, entry.awaits_plan, number) in taken:
            number += 1
        taken.add((entry.event, entry.awaits_plan, number))
        command = _hook_command(entry, scope, root, _hook_arguments(entry, scope, flags, number))
        handlers.append((entry, _handler_fields(entry, command, timeouts.get(entry.event, HOOK_TIMEOUT))))
    return handlers


def _hook_arguments(entry: HookEntry, scope: str, flags: dict[str, Any], number: int) -> list[str]:
    arguments = ["run", "--scope", scope, *_spelt_flags(flags)]
    if entry.awaits_plan:
        arguments.append("--await-plan")
    if number:
        arguments += ["--handler", str(number)]
    return arguments


def _notice(entry: HookEntry) -> str:
    """What an entry prints if the program cannot start. Only the one that owes a brief says so."""
    return _CANNOT_START if entry.event == "SessionStart" and not entry.awaits_plan else ""


def _recall_command_for(program: str) -> str:
    python = _short_name(_python(), "python3")
    if os.path.exists(os.path.join(os.path.dirname(os.path.dirname(_which(python))), "pyvenv.cfg")):
        python = _shell_word(_python())  # the short name holds only while that environment is active
    return f"{python} -IS {_shell_word(program)} {CONFINED_RECALL}"


def _can_run(recall_command: str) -> bool:
    python, program = _python_and_program(recall_command)
    return os.path.isabs(program) and os.path.exists(program) and bool(_which(python))


def _allowed_recall(start: str) -> str:
    """The recall command that a rule of this user's allows and that still runs, or empty."""
    for scope, settings in _settings_about_us(start):
        if scope != "project":
            for command in filter(_can_run, _allowed_recalls(settings).values()):
                return command
    return ""


def _recall_command() -> str:
    """What a brief prints before " WORDS". The client matches a rule by spelling, so the rule's own is taken."""
    command = _allowed_recall(_start_folder()) or _recall_command_for(_entry())
    if "'" not in command or _posix_shell():
        return command
    python, program = (path.replace("'", "''") for path in _python_and_program(command))
    return f"& '{python}' -IS '{program}' {CONFINED_RECALL}"  # as PowerShell needs it


# ==== Rival entries ===================================================================================================
# The client starts every entry that matches an event, all at once, and no file says which of them it has loaded. So
# the first to arrive answers, with the flags of the most specific install.

RIVAL_SECONDS = 20  # within which all the entries of one event have started
_TURN_SECONDS = 2  # how long an entry waits for the others to sign in
_RELEASE_1_0 = b"#!/usr/bin/env python3\nPK\3\4\24\0\0\0\0\0\0\0!\0%\xaeo\x16"  # up to the checksum of its launcher


def _answering_flags(flags: dict[str, Any], payload: dict[str, Any], store: Store) -> dict[str, Any] | None:
    """The flags with which the running entry answers an event, or None if a different entry answers it."""
    if payload.get("uncompact_trial"):
        return flags
    start = _start_folder(_text(payload.get("cwd")))
    rivals = _rival_hooks(flags, start)
    if _is_left_to_release_1_0(flags, payload, rivals, start) or not _arrives_first(flags, payload, store):
        return None
    others = {key: value for key, value in flags.items() if key not in INSTALL_FLAGS}
    return {**others, **_most_specific_flags(flags, rivals, start)}


def _rival_hooks(flags: dict[str, Any], start: str) -> list[tuple[str, list[Hook]]]:
    """Each settings file's scope and SessionStart hooks; none in the usual case, where only our own file has any."""
    files = _settings_about_us(start)
    if [scope for scope, _ in files] == [flags.get("scope")] and "handler" not in flags:
        return []
    found = [(scope, list(_our_hooks(settings, "SessionStart"))) for scope, settings in files]
    return [(scope, hooks) for scope, hooks in found if hooks]


def _most_specific_flags(flags: dict[str, Any], rivals: list[tuple[str, list[Hook]]], start: str) -> dict[str, Any]:
    own_scope, own = flags.get("scope"), _install_flags(flags)
    ranked, is_listed = [], False
    for scope, hooks in rivals:
        theirs = _flags_of_install(hooks)
        if any(hook.flags.get("scope") == own_scope and _install_flags(hook.flags) == own for hook in hooks):
            is_listed = True
        elif theirs.get("mode", "local") != "local" and _came_with_project(scope, start):
            del theirs["mode"]  # the client may have been told not to load it, so it must not start uploads
        ranked.append((scope, theirs))
    if not is_listed:  # the plugin's entry, or one from a file that the client was given by name
        ranked.insert(0, (own_scope or SCOPES[0], own))
        ranked.sort(key=lambda install: SCOPES.index(install[0]))
    return _ruling_flags([found for _, found in ranked])


def _came_with_project(scope: str, start: str) -> bool:
    return scope == "project" or (scope == "local" and _is_committed(_settings_path(scope, start)))


def _is_left_to_release_1_0(
    flags: dict[str, Any], payload: dict[str, Any], rivals: list[tuple[str, list[Hook]]], start: str
) -> bool:
    """Whether a more specific install still runs its copy of 1.0.0, which answers a compaction without signing in."""
    if payload.get("hook_event_name") != "PreCompact" and payload.get("source") != "compact":
        return False
    more_specific = SCOPES[: SCOPES.index(flags.get("scope", SCOPES[0]))]
    return any(
        hook.serves_compaction and "scope" in hook.flags and _is_release_1_0(_copy_path(scope, start))
        for scope, hooks in rivals
        if scope in more_specific
        for hook in hooks
    )


def _is_release_1_0(program: str) -> bool:
    with suppress(OSError), open(program, "rb") as file:
        return file.read(len(_RELEASE_1_0)) == _RELEASE_1_0
    return False


def _arrives_first(flags: dict[str, Any], payload: dict[str, Any], store: Store) -> bool:
    """Sign in for an event. An entry that has signed in already knows that the same event is happening again.

    In doubt it is true, since a second brief does less harm than none.
    """
    event = json.dumps([payload, os.environ.get("CLAUDE_PID"), "await_plan" in flags], sort_keys=True)
    key = f"{_fingerprint(event):x}"
    entry = _fingerprint(json.dumps([_entry(), flags], sort_keys=True))
    with suppress(OSError, Problem), _locked(store.path, _TURN_SECONDS):
        signed_in = _array(store.get("entries", key)[0])
        if entry in signed_in:
            signed_in = []
        store.put("entries", key, [*signed_in, entry], RIVAL_SECONDS)
        return not signed_in or bool(store.trouble)
    return True


# ==== Set-up changes ==================================================================================================
# What `install` and `uninstall` would do to each file. Nothing here writes.

_LOCAL_SETTINGS_PATTERN = b"**/.claude/settings.local.json"


class FileChange(NamedTuple):
    path: str
    old: bytes | None  # None for a file that is not there
    new: bytes | None
    backup: str = ""  # of a settings file: where its old text is kept


def _content(path: str) -> bytes | None:
    return _read_bytes(path) if os.path.exists(path) else None


def _change(path: str, new: bytes | None, backup: str = "") -> FileChange:
    return FileChange(path, _content(path), new, backup)


def _needed(changes: Iterable[FileChange]) -> list[FileChange]:
    return [change for change in changes if change.old != change.new]


def _is_utf8(text: str) -> bool:
    return _id(text).decode() == text


def _has_hooks(scope: str, root: str) -> bool:
    return bool(_read_install(scope, _settings_path(scope, root)).hooks)


def _install_root(scope: str, root: str) -> str:
    """The checkout that holds a scope's files. A worktree shares the local install of its main checkout."""
    if scope == "local" and not _has_hooks(scope, root) and _has_hooks(scope, _pin_key(root)):
        return _pin_key(root)
    return root


def _rule_scope(scope: str) -> str:
    """Whose settings hold a scope's allow rule: never the project's, which are committed."""
    return "local" if scope == "project" else scope


def _is_rule_of(scope: str, recall_command: str) -> bool:
    program = _python_and_program(recall_command)[1]
    is_vendored = program.endswith("/.claude/uncompact.pyz")
    return program.endswith("/uncompact.pyz") and is_vendored == (scope == "project")


def _recall_to_allow(scope: str, root: str) -> str:
    """The recall command for an install's rule. The Problem says why there can be none."""
    path, program = _settings_path(_rule_scope(scope), root), _copy_path(scope, root)
    for command in _allowed_recalls(_parse_object(_settings_text(path), path)).values():
        python, named = _python_and_program(command)
        if os.path.normpath(named) == program and _which(python):
            return command
    command = _recall_command_for(program)
    if "*" in command or not _is_utf8(command):
        raise Problem(f"no rule can name the path {program}")
    if _is_committed(path):
        raise Problem(f"{path} is committed")
    return command


def _installed_settings(scope: str, root: str, flags: dict[str, Any], guard: bool, recall: str) -> list[FileChange]:
    if scope != "project" and not _is_utf8(_python() + _copy_path(scope, root)):
        raise Problem(
            f"a settings file cannot name {_python()} and {_copy_path(scope, root)}, since a path is not UTF-8; "
            "set XDG_DATA_HOME to another folder, or use --scope project"
        )
    handlers = _handlers(scope, root, flags, guard, _read_install(scope, _settings_path(scope, root)).hooks)
    changes = []
    for owner in dict.fromkeys([scope, _rule_scope(scope)]):
        path = _settings_path(owner, root)
        old = new = _settings_text(path)
        if owner == scope:
            new = _with_hooks(new, path, handlers)
        if owner == _rule_scope(scope):
            new = _with_allowed_recall(new, path, lambda command: _is_rule_of(scope, command), recall)
        if new != old:
            changes.append(_change(path, new.encode(), _backup_path(owner, root)))
    return changes


def _kept_out_of_git(root: str) -> list[FileChange]:
    """What makes git ignore a checkout's local settings, without touching a file that is committed."""
    if _git(root, NEVER, "check-ignore", "-q", ".claude/settings.local.json") is not None:
        return []
    named = _git(root, NEVER, "rev-parse", "--git-path", "info/exclude")
    if not named:
        return []
    path = os.path.join(root, named.rstrip("\n"))
    patterns = _read_bytes(path)
    if _LOCAL_SETTINGS_PATTERN in patterns.splitlines():
        return []
    if patterns and not patterns.endswith(b"\n"):
        patterns += b"\n"
    return [_change(path, patterns + _LOCAL_SETTINGS_PATTERN + b"\n")]


def _slash_command_files(scope: str, root: str, installed: Iterable[str]) -> list[FileChange]:
    """A scope's slash commands, given the scopes that will be installed. A file that the user made is left alone."""
    owners = {other for other in installed if _scope_folder(other, root) == _scope_folder(scope, root)}
    texts = {_slash_command_path(name, scope, root): _slash_command_text(name) for name in SLASH_COMMANDS}
    ignore_file = os.path.join(os.path.dirname(next(iter(texts))), ".gitignore")
    wanted = {path: text.encode() for path, text in texts.items() if owners}
    if owners == {"local"}:
        wanted[ignore_file] = f"{_GENERATED_MARK}\n*\n".encode()
    return [_change(path, wanted.get(path)) for path in filter(_is_ours_to_write, [*texts, ignore_file])]


def _is_ours_to_write(path: str) -> bool:
    return not os.path.lexists(path) or _GENERATED_MARK in _peek(path)


def _installed_scopes(root: str) -> set[str]:
    return {scope for scope in _settings_scopes(root) if _has_hooks(scope, root)}


def _install_changes(scope: str, root: str, flags: dict[str, Any], guard: bool, recall: str) -> list[FileChange]:
    """In an order in which a hook never names a program that is not there yet."""
    changes = [_change(_copy_path(scope, root), _zipapp())]
    if scope == "local" or (scope == "project" and recall):
        changes += _kept_out_of_git(root)
    changes += _slash_command_files(scope, root, {scope, *_installed_scopes(root)})
    return _needed(changes + _installed_settings(scope, root, flags, guard, recall))


def _without_installs(text: str, path: str, owner: str, scopes: Sequence[str]) -> str:
    """The settings of the scope `owner`, less all that the installs of some scopes put there."""
    if owner in scopes:
        text = _without_hooks(text, path)
    leaving = [scope for scope in scopes if _rule_scope(scope) == owner]
    return _with_allowed_recall(text, path, lambda command: any(_is_rule_of(s, command) for s in leaving), "")


def _after_adding_and_removing(text: str, installed: dict[str, Any], uninstalled: dict[str, Any]) -> str:
    """What is left of a text once each list that an uninstall changes has gained a member and lost it again."""
    for outer in ("hooks", "permissions"):
        for inner, members in _object(installed.get(outer)).items():
            if members != _object(uninstalled.get(outer)).get(inner):
                text = _json_append(text, "", outer, inner, None)
                last = len(_parse_object(text, "")[outer][inner]) - 1
                text = _json_prune(text, [outer, inner, last])
    return text


def _uninstalled_settings(owner: str, root: str, scopes: Sequence[str]) -> list[FileChange]:
    """A settings file as it was before those installs. If one of them made it, and it holds nothing else, it goes."""
    path, backup = _settings_path(owner, root), _backup_path(owner, root)
    old = _settings_text(path)
    new = _without_installs(old, path, owner, scopes)
    if new == old:
        return []
    made_by_install = not os.path.exists(backup)
    with suppress(Problem):  # only the backup knows of an empty object or list that was there before
        saved = _settings_text(backup)
        before = _without_installs(saved, backup, owner, SCOPES)
        made_by_install = made_by_install or before != saved
        untouched = _after_adding_and_removing(saved, _parse_object(old, path), _parse_object(new, path)) == new
        if untouched and not made_by_install:
            return [_change(path, saved.encode())]
    if made_by_install and new == "{}\n" and not os.path.islink(path):
        return [_change(path, None)]
    return [_change(path, new.encode())]


def _uninstall_changes(scopes: Sequence[str], root: str) -> list[FileChange]:
    changes = []
    for owner in dict.fromkeys([*scopes, *map(_rule_scope, scopes)]):
        changes += _uninstalled_settings(owner, root, scopes)
    for scope in scopes:
        changes += _slash_command_files(scope, root, _installed_scopes(root) - set(scopes))
    project = _read_install("project", _settings_path("project", root))
    if "project" in scopes and project.hooks and not any(hook.chained for hook in project.hooks):
        changes.append(_change(_copy_path("project", root), None))
    return _needed(dict.fromkeys(changes))


# ==== Verification ====================================================================================================
# Whether the installed hooks will run, and whether they answer when they do.

_SAMPLE_RULE = "Never push to main."
_TRIALS: dict[str, tuple[dict[str, Any], str]] = {  # event: what its payload holds, and what its answer must
    "SessionStart": ({"source": "compact"}, _SAMPLE_RULE),
    "PreCompact": ({"trigger": "auto"}, "word for word"),
    "SessionEnd": ({"reason": "clear"}, ""),
    "SubagentStart": ({"agent_id": "sample", "agent_type": "general-purpose"}, _SAMPLE_RULE),
    "UserPromptExpansion": ({"command_name": "uncompact:brief", "command_args": ""}, _SAMPLE_RULE),
    "PreToolUse": (
        {"tool_name": "Bash", "tool_input": {"command": "git push origin main"}, "tool_use_id": "sample"},
        '"ask"',
    ),
}
_SILENCING_VARIABLES = ("UNCOMPACT_DISABLE", "CLAUDE_CODE_SAFE_MODE", "CLAUDE_CODE_SIMPLE")
_SETTING_TYPES = {  # the client ignores a whole settings file in which one of these has another type
    "a string": (str, """$schema agent apiKeyHelper autoUpdatesChannel awsAuthRefresh awsCredentialExport language
        model otelHeadersHelper outputStyle plansDirectory permissions.defaultMode"""),
    "true or false": (bool, """alwaysThinkingEnabled autoMemoryEnabled disableAllHooks enableAllProjectMcpServers
        fastMode includeCoAuthoredBy includeGitInstructions prefersReducedMotion promptSuggestionEnabled
        respectGitignore showClearContextOnPlanAccept skipDangerousModePermissionPrompt skipWebFetchPreflight
        spinnerTipsEnabled verbose sandbox.autoAllowBashIfSandboxed sandbox.enabled"""),
    "a whole number": (int, "cleanupPeriodDays"),
    "a list": (list, """availableModels claudeMdExcludes companyAnnouncements permissions.additionalDirectories
        permissions.allow permissions.ask permissions.deny sandbox.excludedCommands"""),
    "an object": (dict, """attribution enabledPlugins env fileSuggestion permissions sandbox spinnerVerbs statusLine
        worktree"""),
}  # fmt: skip


def _install_mend(install: Install) -> str:
    if install.scope == "plugin":
        return "run `claude plugin update uncompact@uncompact`"
    return f"run `uncompact install --scope {install.scope}`"


def _working_hooks(install: Install) -> dict[str, list[Hook]]:
    """By event, the hooks that the client runs and waits for."""
    working: dict[str, list[Hook]] = {event: [] for event in _TRIALS}
    for hook in install.hooks:
        if hook.event in ("SessionStart", "PreCompact") and not hook.serves_compaction:
            continue
        if hook.event in working and hook.current:
            working[hook.event].append(hook)
    return {event: hooks for event, hooks in working.items() if hooks}


def _hook_shell() -> list[str]:
    """The shell that the client runs a hook's command in."""
    if shell := _posix_shell():
        return [shell, "-c"]
    return [_which("pwsh") or "powershell", "-NoProfile", "-NonInteractive", "-Command"]


def _hook_process(hook: Hook, variables: dict[str, str]) -> list[str]:
    """The command that the client starts for a hook, with its placeholders filled in as the client fills them."""
    line, arguments = _text(hook.fields.get("command")), list(map(_text, _array(hook.fields.get("args"))))
    command = [line, *arguments] if arguments else [*_hook_shell(), line]
    for name, value in variables.items():
        if arguments:
            command = [word.replace(f"${{{name}}}", value) for word in command]
        elif "-Command" in command:
            command = [word.replace(f"${{{name}}}", f"${{env:{name}}}") for word in command]
    return command


def _try_hook(install: Install, hook: Hook, start: str) -> str:
    """Run an installed hook on a sample transcript, as the client would; what went wrong, or empty."""
    import tempfile

    fields, expected = _TRIALS[hook.event]
    variables = {"CLAUDE_PROJECT_DIR": start, "CLAUDE_PLUGIN_ROOT": install.root}
    environment = {**os.environ, **variables, "UNCOMPACT_DISABLE": ""}
    with tempfile.TemporaryDirectory() as folder:
        transcript = os.path.join(folder, "sample.jsonl")
        row = {"type": "user", "message": {"role": "user", "content": _SAMPLE_RULE}}
        _write(transcript, json.dumps(row).encode() + b"\n")
        payload = {"hook_event_name": hook.event, "session_id": "sample", "transcript_path": transcript, "cwd": start}
        given = json.dumps({**payload, **fields, "uncompact_trial": True}).encode()
        status, output, errors = _execute(_hook_process(hook, variables), HOOK_TIMEOUT, environment, given)
    if status == 0 and expected.encode() in output:
        return ""
    fault = f"exits {status}" if status else "does not answer"
    if last_line := errors.decode("utf-8", "replace").strip().rpartition("\n")[2]:
        fault += f" ({_clip(_quotable(last_line), 80)})"
    return fault


def _trials(install: Install, start: str) -> Iterator[tuple[bool, str]]:
    """A trial for each event. A line that also runs a command of the user's is tried only if there is no other."""

    def suits_sample(hook: Hook) -> bool:
        condition = _text(hook.fields.get("if"))
        return "push" in condition if _posix_shell() else not condition  # with no POSIX shell there is no Bash tool

    for event, hooks in _working_hooks(install).items():
        hook = min(hooks, key=lambda hook: (hook.chained, not suits_sample(hook)))
        subject = f"the {install.scope} {event} hook"
        if event == "PreToolUse":
            subject += " (the guard)"
        if fault := _try_hook(install, hook, start):
            yield False, f"{subject} {fault}; {_install_mend(install)}"
        else:
            yield True, f"{subject} works on a sample transcript"


def _missing_slash_commands(install: Install) -> list[str]:
    paths = (_slash_command_path(name, install.scope, install.root) for name in SLASH_COMMANDS)
    return [path for path in paths if not os.path.exists(path)]


def _missing_purposes(install: Install) -> list[str]:
    """What the entries are for that this release sets and an install lacks."""
    entries = _hook_entries(install.has_guard)
    missing = [entry for entry in entries if not any(hook.is_for(entry) for hook in install.hooks)]
    return list(dict.fromkeys(f"{entry.event} for {entry.purpose}" for entry in missing))


def _would_add(install: Install) -> list[str]:
    """What running `install` again would add to an install that it made."""
    additions = _missing_purposes(install)
    if _missing_slash_commands(install):
        additions.append("the slash commands' files")
    if "no_allow_recall" not in _flags_of_install(install.hooks):
        holder = _rule_scope(install.scope)
        allowed = _allowed_recalls(_read_install(holder, _settings_path(holder, install.root)).settings)
        with suppress(Problem):
            if _recall_to_allow(install.scope, install.root) not in allowed.values():
                additions.append("the rule that allows recall")
    return additions


def _faults_of_hooks(install: Install) -> Iterator[str]:
    working = _working_hooks(install)
    if any(not hook.chained and (not hook.current or hook.event not in _TRIALS) for hook in install.hooks):
        yield f"{install.path} has hooks of the Go Uncompact, which do nothing now"
    if "SessionStart" not in working:
        yield f"{install.path} has no SessionStart hook that runs at a compaction"


def _faults_of_managed(install: Install) -> Iterator[str]:
    """What is amiss with the parts that only `install` sets."""
    working, copy = _working_hooks(install), _copy_path(install.scope, install.root)
    if "PreCompact" not in working:
        yield f"{install.path} has no PreCompact hook that runs at a compaction"
    if "PreToolUse for the guard" in _missing_purposes(install):
        yield f"{install.path} has only some of the guard's hooks"
    if "UserPromptExpansion" in working:
        yield from (f"the slash command {path} is missing" for path in _missing_slash_commands(install))
    if _read_bytes(copy) not in (b"", _zipapp()):
        yield f"{copy} is stale: it is not the program that you are running"


def _verify(install: Install, start: str) -> Iterator[tuple[bool, str]]:
    """Each check of one install as (passed, what was found and its mend)."""
    if install.problem:
        yield False, install.problem
    elif install.hooks:
        faults = list(_faults_of_hooks(install))
        if install.is_managed:
            faults += _faults_of_managed(install)
        yield from _trials(install, start)
        yield from ((False, f"{fault}; {_install_mend(install)}") for fault in faults)


def _recall_advice(installs: Sequence[Install], start: str) -> str:
    """Whether the model may run recall without asking, and if not, the rule that would let it."""
    if allowed := _allowed_recall(start):
        return f"the rule {_allow_rule(allowed)} lets the model run recall"
    for install in installs:
        if install.is_managed:
            mend = f"uncompact install --scope {install.scope} --allow-recall"
            return f"the model must ask before each recall; `{mend}` ends that"
        if install.scope == "plugin" and install.hooks:
            rule = _allow_rule(_recall_command_for(os.path.join(install.root, ".claude-plugin", "launch.py")))
            where = _settings_path("user", start)
            return f'so that the model need not ask before each recall, add to "permissions.allow" in {where}: {rule}'
    return ""


def _installs_out_of_reach(start: str, root: str) -> list[Install]:
    """The installs at a project's root that a client started in one of its subfolders does not read."""
    read = _settings_files(start)
    return [
        install
        for install in _installs(root)
        if install.hooks and install.scope != "plugin" and install.path not in read
    ]


def _out_of_reach_message(install: Install) -> str:
    return f"the {install.scope} install in {install.path} runs only in a client started in {install.root}"


def _mistyped_settings(settings: dict[str, Any]) -> Iterator[str]:
    for wording, (kind, names) in _SETTING_TYPES.items():
        for name in names.split():
            outer, _, key = name.rpartition(".")
            holder = _object(settings.get(outer)) if outer else settings
            if key in holder and type(holder[key]) is not kind:
                yield f'"{name}" must be {wording}'


def _managed_folder() -> str:
    folders = {"darwin": "/Library/Application Support/ClaudeCode", "win32": "C:/Program Files/ClaudeCode"}
    return folders.get(sys.platform, "/etc/claude-code")


def _managed_policy() -> dict[str, tuple[Any, str]]:
    """Each setting that an administrator made, with the file that has the last word on it."""
    paths = [os.path.join(_managed_folder(), "managed-settings.json")]
    drop_ins = os.path.join(_managed_folder(), "managed-settings.d")
    with suppress(OSError):
        names = [name for name in os.listdir(drop_ins) if name.endswith(".json") and not name.startswith(".")]
        paths += [os.path.join(drop_ins, name) for name in sorted(names)]
    policy = {}
    for path in paths:
        with suppress(Problem):
            policy.update({key: (value, path) for key, value in _parse_object(_read_bytes(path), path).items()})
    return policy


def _forbidden_by_policy(installs: Sequence[Install]) -> Iterator[str]:
    in_settings = any(install.hooks and install.scope != "plugin" for install in installs)
    for key, (value, path) in _managed_policy().items():
        if key in ("disableAllHooks", "allowManagedHooksOnly") and value:
            yield f"{path} forbids these hooks; ask your administrator"
        elif key == "strictPluginOnlyCustomization" and in_settings and (value is True or "hooks" in _array(value)):
            yield f"{path} allows only the hooks of plugins; use the plugin instead of `uncompact install`"


def _silenced_by_settings(install: Install) -> Iterator[str]:
    variables = _object(install.settings.get("env"))
    for name in _SILENCING_VARIABLES:
        if _as_word(variables.get(name)) in _ON:
            yield f'{install.path} silences Uncompact; remove {name} from its "env"'
    enables_plugin = any(name.startswith("uncompact@") for name in _object(install.settings.get("enabledPlugins")))
    if install.hooks or enables_plugin:
        for fault in _mistyped_settings(install.settings):
            yield f"{install.path}: {fault}. The client runs no hook from it until that is mended"


def _disablers(installs: Sequence[Install]) -> Iterator[str]:
    """What would keep installed hooks from running, each with its mend."""
    yield from _forbidden_by_policy(installs)
    deciding = next((install for install in installs if "disableAllHooks" in install.settings), None)
    if deciding and deciding.settings["disableAllHooks"]:
        yield f'{deciding.path} turns off all hooks; remove "disableAllHooks" from it'
    for install in installs:
        if install.scope != "plugin":
            yield from _silenced_by_settings(install)
    for name in filter(_is_on, _SILENCING_VARIABLES):
        yield f"{name} silences Uncompact; unset it"


# ==== Context =========================================================================================================
# What one invocation knows, and its two output streams.


class Context:
    """Flags, config, project and store, and what the user should be told."""

    def __init__(self, flags: dict[str, Any], words: list[str], problems: list[str], started: float) -> None:
        self.words, self.problems, self.started = words, problems, started
        self._stored_config, self.config_problems = _load_config()
        if unusable := _set_redact_patterns(self._stored_config.redact):  # so uploads could hold what they should hide
            self.config_problems += unusable
            self._stored_config = self._stored_config._replace(mode="local")
        self.take_flags(flags)
        self.root = _project_root()
        self.store = Store()
        self.served = "none"  # the step that gave the project's map, for the log

    def take_flags(self, flags: dict[str, Any]) -> None:
        """A flag beats the environment, which beats the config file."""
        stored = self._stored_config
        keys = (
            ("--api-key", flags.get("api_key", "")),
            ("SUPERMODEL_API_KEY", os.environ.get("SUPERMODEL_API_KEY", "").strip()),
            (_config_path(), stored.api_key if stored.api_key.startswith("smsk_") else ""),
        )
        self.key_source, key = next(((source, key) for source, key in keys if key), ("", ""))
        self.foreign_key = bool(stored.api_key) and not key  # the Go tool stored it encrypted
        given = {name: flags[name] for name in Config._fields if name in flags}
        self.flags, self.config = flags, stored._replace(**given)._replace(api_key=key)

    def debug(self, message: str) -> None:
        if self.flags.get("debug"):
            _warn(f"debug: {message}")

    def log(self, event: str, tokens: int = 0, detail: str = "") -> None:
        self.store.log(event, self.root, tokens, round((time.monotonic() - self.started) * 1000), detail)


def _say(*lines: str) -> None:
    """Print to standard output, in UTF-8 whatever the locale. A closed output is nobody's error."""
    _put(sys.stdout, "\n".join(lines) + "\n")


def _warn(message: str) -> None:
    _put(sys.stderr, f"uncompact: {message}\n")


def _put(stream: Any, text: str) -> None:
    try:
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(encoding="utf-8", errors="replace")
        stream.write(text)
        stream.flush()
    except (OSError, ValueError, AttributeError):
        with suppress(OSError, ValueError, AttributeError):  # or Python would fail again when it flushes at exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _describe(error: BaseException) -> str:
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


# ==== Scan ============================================================================================================
# Transcript files to a session, going on from where the last scan stopped.

HOOK_SECONDS, FOLD_SECONDS = 10, 5  # a hook stops reading, then taking in what it read, and gives what it has
SCAN_FORMAT = f"{__version__}/4"  # a scan saved by any other version is done again
WORTH_SAVING = 64 * 1024  # new bytes


class Scan(NamedTuple):
    session: Session
    complete: bool = True


@contextmanager
def _transcript(path: str) -> Iterator[BinaryIO]:
    try:
        if not os.path.isfile(path):
            raise Problem(f"there is no transcript at {path}" if path else "the client named no transcript")
        with open(path, "rb", buffering=MEGABYTE // 4) as file:
            yield file
    except OSError as error:
        raise Problem(f"cannot read the transcript {path}: {error.strerror}") from None


def _subagent_moments(transcript: str, agent: str) -> list[Moment]:
    """What a subagent's own file shows. A teammate is known by its name, which is the start of its file's."""
    path = _subagent_file(transcript, agent)
    if not path:
        named = (path for path in _subagent_files(transcript) if _session_id(path).startswith(f"agent-a{agent}-"))
        path = next(named, "")
    reader = Reader(of_subagent=True)
    with suppress(Problem), _transcript(path) as file:
        reader.read(file)
    return reader.moments


def _subagent_events(transcript: str) -> Callable[[str], Iterable[Any]]:
    def events(agent: str) -> Iterable[Any]:
        moments = _subagent_moments(transcript, agent) if agent else []
        return (event for _, _, event in moments if isinstance(event, (FileEdited, CheckRan, Committed, StashChanged)))

    return events


def _read_ancestors(reader: Reader, path: str, must_stop: Callable[[], bool]) -> bool:
    """Read the sessions that this one came from, and make ready for its own file; False if it had to stop first."""
    chain = _chain(path)
    if chain.missing:
        reader.note(LinkLost())
    for ancestor in chain.ancestors:
        reader.begin_file(_session_id(ancestor.path), _subagent_events(ancestor.path))
        try:
            with _transcript(ancestor.path) as file:
                if not reader.read(file, must_stop, ancestor.end):
                    return False
        except Problem:
            reader.note(LinkLost())
    reader.begin_file(_session_id(path), _subagent_events(path))
    return True


def _require_rows(path: str, reader: Reader) -> None:
    if not reader.parsed_rows and os.path.getsize(path):
        raise Problem(f"{path} holds no transcript rows (JSON lines in UTF-8)")


def _moments(path: str, keep: Callable[[Moment], bool]) -> list[Moment]:
    """Those that `keep` accepts, of a session and the ones that it came from."""
    reader = Reader(keep)
    with _transcript(path) as file:
        _read_ancestors(reader, path, lambda: False)
        reader.read(file)
        reader.finish()
    _require_rows(path, reader)
    return reader.moments


def _signature(file: BinaryIO, size: int) -> list[int]:
    """Tells whether a file is still the one whose first `size` bytes were read: its identity, and samples of those."""
    checksum, sample_size = 0, 4096
    with open(file.fileno(), "rb", buffering=0, closefd=False) as raw:  # so that no sample fills a large buffer
        position = raw.tell()
        for start in (*range(0, size, size // 16 + 1), max(0, size - sample_size)):
            raw.seek(start)
            checksum = zlib.crc32(raw.read(min(sample_size, size - start)), checksum)
        raw.seek(position)
    return [os.fstat(file.fileno()).st_ino, checksum]


def _scan_key(context: Context, path: str) -> str:
    """What was read under other patterns to redact is of no use."""
    return f"{SCAN_FORMAT} {_fingerprint(repr(context.config.redact)):x} {path}"


def _saved_scan(context: Context, path: str, file: BinaryIO) -> tuple[dict[str, Any], bytes]:
    """The reader's state and the rest of a saved scan, if it still holds for the file."""
    saved, data = context.store.get("scan", _scan_key(context, path))
    with suppress(KeyError, TypeError, ValueError):
        if saved["signature"] == _signature(file, saved["reader"]["offset"]):
            return saved["reader"], data
    return {}, b""


def _unread_bytes(context: Context, path: str) -> int:
    """How much a scan would have to read."""
    with _transcript(path) as file:
        state, _ = _saved_scan(context, path, file)
    if state:
        return int(os.path.getsize(path) - state["offset"])
    return os.path.getsize(path) + sum(ancestor.end for ancestor in _chain(path).ancestors)


def _save_scan(context: Context, path: str, reader: Reader, session: Session) -> None:
    saved = {"signature": _signature(reader.file, reader.offset), "reader": reader.save()}
    data = json.dumps(session.save()).encode() + b"\n" + array("Q", reader.seen).tobytes()
    context.store.put("scan", _scan_key(context, path), saved, 30 * DAY, data)


class Progress(NamedTuple):
    """A reader that has stopped, and the session that its moments are still to be folded into."""

    reader: Reader
    session: Session
    complete: bool
    worth_saving: bool


def _read_on(context: Context, path: str, file: BinaryIO, must_stop: Callable[[], bool]) -> Progress | None:
    """Read from the saved offset; None if there is none that will do."""
    state, data = _saved_scan(context, path, file)
    with suppress(Rewound, KeyError, TypeError, ValueError):  # also a saved scan that is damaged
        saved_session, _, seen = data.partition(b"\n")
        reader = Reader(subagent_events=_subagent_events(path))
        reader.resume(state, array("Q", seen))
        complete = reader.read(file, must_stop)
        session = Session.restore(json.loads(saved_session))
        return Progress(reader, session, complete, reader.offset > state["offset"] + WORTH_SAVING)
    return None


def _read_afresh(path: str, file: BinaryIO, must_stop: Callable[[], bool]) -> Progress:
    reader = Reader()
    if not _read_ancestors(reader, path, must_stop):
        return Progress(reader, Session(), complete=False, worth_saving=False)
    complete = reader.read(file, must_stop)
    _require_rows(path, reader)
    return Progress(reader, Session(), complete, reader.offset > 0)


def _scan(
    context: Context, path: str, save: bool = False, deadline: float = NEVER, is_told_to_stop: Callable[[], bool] = bool
) -> Scan:
    def must_stop() -> bool:
        return is_told_to_stop() or time.monotonic() > deadline

    def is_in_time(_: object = None) -> bool:
        return time.monotonic() < deadline + FOLD_SECONDS

    with _transcript(path) as file:
        progress = _read_on(context, path, file, must_stop) or _read_afresh(path, file, must_stop)
        reader, session = progress.reader, progress.session
        session.fold(takewhile(is_in_time, reader.take_moments()))
        if not is_in_time():  # then the session is behind the reader, and cannot be saved
            return Scan(session, complete=False)
        if save and progress.worth_saving:
            _save_scan(context, path, reader, session)
        if progress.complete:
            reader.finish(session.running_agents)
            session.fold(reader.take_moments()).talk.finish()
    return Scan(session, progress.complete)


def _hook_scan(context: Context, path: str) -> Scan:
    return _scan(context, path, save=True, deadline=context.started + HOOK_SECONDS)


# ==== Map sources =====================================================================================================
# Which map a brief gets: Supermodel's graph or the offline one, and when a graph may be fetched.


def _upload_policy(context: Context) -> tuple[bool, str]:
    """Whether a hook may upload this project, and why."""
    if context.config.mode == "local":
        return False, "the mode is local"
    if context.foreign_key:
        return False, "the stored API key is not usable; run `uncompact auth login`"
    if not context.config.api_key:
        return False, "there is no API key"
    if context.config.mode == "api":
        return True, "the mode is api"
    if _is_on("CLAUDE_CODE_REMOTE"):
        return True, "CLAUDE_CODE_REMOTE is true"
    if context.store.get("fetched", context.root)[0]:
        return True, "you have fetched this project by hand"
    return False, "this project was never fetched by hand; `uncompact run` here does that"


class GraphLookup(NamedTuple):
    graph: Graph | None
    is_fresh: bool
    why: str  # for --debug


def _cached_graph(context: Context) -> GraphLookup:
    """The last graph for this project and branch, if the mode uses graphs."""
    config = context.config
    if config.mode == "local" or (config.mode == "auto" and not config.api_key):
        return GraphLookup(None, False, _upload_policy(context)[1])
    graph = context.store.graph(context.root, _branch(context.root))
    if graph and 0 <= time.time() - graph.fetched < GRAPH_FRESH and "force_refresh" not in context.flags:
        return GraphLookup(graph, True, "cached")
    return GraphLookup(graph, False, "no refresh has finished" if config.api_key else _upload_policy(context)[1])


def _fetch_by_hand(context: Context) -> Graph | None:
    """Refresh the graph while the user waits. From then on, hooks may upload this project too."""
    graph, deadline = None, time.monotonic() + context.flags.get("timeout", JOB_SECONDS)
    try:
        force = "force_refresh" in context.flags
        graph = _refresh_graph(context.root, context.config, context.store, force, deadline, _warn)
    except Problem as problem:
        context.problems.append(str(problem))
        if not isinstance(problem, Pending):
            return None
    context.store.put("fetched", context.root, True, 36_500 * DAY)
    return graph


def _fetched_graph(context: Context) -> GraphLookup:
    cached, config = _cached_graph(context), context.config
    if cached.is_fresh or config.mode == "local":
        return cached
    if not config.api_key:
        if config.mode == "api" or context.foreign_key:
            context.problems.append(f"no graph was fetched: {cached.why}")
        return cached
    if graph := _fetch_by_hand(context):
        return GraphLookup(graph, True, "just fetched")
    return cached._replace(why="the refresh failed or is still running")


def _best_map(context: Context, lookup: GraphLookup, offline: ProjectMap | None) -> tuple[str, ProjectMap | None]:
    """The fallback chain, with the name of the step that served."""
    minimal = ProjectMap(_inert(os.path.basename(context.root) or context.root))
    if graph := lookup.graph:
        parts = {name: value for name, value in graph.map._asdict().items() if value}
        project = (offline or minimal)._replace(**parts)
        if lookup.is_fresh:
            return "fresh graph", project
        notice = f"⚠️ STALE: this map is from a graph made {_age(time.time() - graph.fetched)} ago."
        return "stale graph", project._replace(notice=notice)
    if offline:
        return "offline map", offline
    if context.flags.get("fallback") or _is_on("CLAUDE_CODE_REMOTE"):
        return "minimal map", minimal._replace(notice="No map is available; read the README and list the files.")
    return "no map", None


def _project(context: Context, offline: Callable[[], ProjectMap | None], fetch: bool = False) -> ProjectMap | None:
    if "project" not in context.config.sections:
        return None
    lookup = _fetched_graph(context) if fetch else _cached_graph(context)
    uses_offline = lookup.graph or context.config.mode != "api"
    context.served, project = _best_map(context, lookup, offline() if uses_offline else None)
    context.debug(f"project: {context.served} ({lookup.why})")
    return project


def _session_map(context: Context, session: Session, deadline: float = NEVER) -> ProjectMap | None:
    """The offline map of the tree in which the model now works."""
    task = session.talk.task
    focus = Focus(task.text if task else "", list(reversed(session.edits)), session.first_folder, session.turns > 0)
    return _offline_map(_working_root(context.root, session.folder), focus, deadline)


def _start_graph_refresh(context: Context) -> None:
    """Have the graph refreshed in the background, if that is due, allowed and not under way."""
    if "project" not in context.config.sections or not _upload_policy(context)[0] or _is_too_wide(context.root):
        return
    if not _cached_graph(context).is_fresh and context.store.claim("refresh", context.root, JOB_SECONDS + 2 * MINUTE):
        arguments = ["background", "--mode", context.config.mode]
        if "force_refresh" in context.flags:
            arguments.append("--force-refresh")
        _detach(arguments, {"CLAUDE_PROJECT_DIR": context.root, "SUPERMODEL_API_KEY": context.config.api_key})


def _refresh_in_background(context: Context) -> None:
    """After each failure in a row, the next try waits twice as long."""
    store, root = context.store, context.root
    try:
        force, deadline = "force_refresh" in context.flags, time.monotonic() + JOB_SECONDS
        _refresh_graph(root, context.config, store, force, deadline, context.debug)
        store.forget("refresh", root)
    except Problem as problem:
        failures = store.get("failures", root)[0] or 0
        store.put("failures", root, failures + 1, DAY)
        store.put("refresh", root, True, min(5 * MINUTE * 2**failures, 6 * HOUR))
        context.log("error", detail=str(problem))


# ==== Pins ============================================================================================================

MAX_PIN = 1000  # characters


def _pins(stored: dict[str, Any], root: str) -> list[str]:
    return list(dict.fromkeys(pin for key in reversed(_pin_keys(root)) for pin in stored["projects"].get(key, ())))


def _own_pins(stored: dict[str, Any], root: str) -> list[str]:
    """A project's pins as the list to change, gathered under its present key."""
    pins, (key, *older_keys) = _pins(stored, root), _pin_keys(root)
    for older in older_keys:
        stored["projects"].pop(older, None)
    stored["projects"][key] = pins
    return pins


def _add_pin(context: Context, typed: str) -> str:
    """Pin a text as it was typed, but for its secrets."""
    text = _redact(typed).strip()
    if not 0 < len(text) <= MAX_PIN:
        raise Problem(f"a pin has from 1 to {MAX_PIN:,} characters; put longer text in CLAUDE.md")
    with _editing(_pins_path(), _pins_file) as stored:
        pins = _own_pins(stored, context.root)
        if text not in pins:
            pins.append(text)
    return text


# ==== Briefing ========================================================================================================
# The one path to a brief, for hook, terminal and preview.

CHECKOUT_SECONDS = 0.5  # for asking git what the session changed
SUBAGENT_TOKENS = 400  # for the rules that a subagent starts with


def _unpinned_turns(stored: dict[str, list[int]], session: Session) -> list[int]:
    """Turns are stored by their number within one session's file, and count through a chain of them."""
    turns, starts = [], list(session.turns_before.values())
    for (name, start), end in zip(session.turns_before.items(), [*starts[1:], session.turns]):
        turns += [start + turn for turn in stored.get(name, ()) if start + turn <= end]
    return turns


def _layout(context: Context, session: Session) -> Layout:
    sections = context.config.sections
    if os.environ.get("PROMPT_IMPROVER_PRESERVE", "").strip().lower() in ("0", "false", "no", "off"):
        sections = tuple(section for section in sections if section != "goal")
    layout = Layout(context.config.max_tokens, sections, recall=_recall_command())
    if session.link_lost:
        layout = layout._replace(warnings=("missing link",))
    try:
        stored = _pins_file()
    except Problem as problem:
        context.problems.append(str(problem))
        return layout
    return layout._replace(pins=_pins(stored, context.root), unpinned=_unpinned_turns(stored["unpinned"], session))


def _warned(layout: Layout, warning: str) -> Layout:
    return layout._replace(warnings=(*layout.warnings, warning))


def _of_another_session(layout: Layout, transcript: str) -> Layout:
    return layout._replace(recall=f"{layout.recall} --session {_shell_word(_session_id(transcript)[:8])}")


def _epoch(timestamp: str) -> float:
    """The time of `2026-01-31T12:00:00.000Z`; never, if it is no such text."""
    with suppress(ValueError, OverflowError):
        year, month, day, hour, minute, second = map(int, _pattern(r"\d+").findall(timestamp)[:6])
        return time.mktime((year, month, day, hour, minute, second, 0, 0, 0)) - time.timezone
    return NEVER


def _look_at_checkout(session: Session) -> None:
    """Add what git shows now in the session's folder: the branch, and the files that commands changed."""
    if not os.path.isdir(session.folder):
        return
    session.branch = _branch(session.folder) or session.branch
    if session.shell_wrote:
        deadline, commits = time.monotonic() + CHECKOUT_SECONDS, [commit.id for commit in session.commits if commit.id]
        paths = _changed_since(session.folder, _epoch(session.began), deadline)
        paths += _committed_files(session.folder, commits, deadline)
        changed = dict.fromkeys(map(_redact_names, paths))
        session.changed = [path for path in changed if path not in session.edits][:MAX_EDITS]


def _compose(context: Context, session: Session, project: ProjectMap | None, layout: Layout) -> Brief:
    if "work" in layout.sections:
        _look_at_checkout(session)
    brief = _brief(session, project, layout)
    if lost := _tally(brief.left_out)["pin"]:
        context.problems.append(f"{_count(lost, 'pin')} did not fit; raise max_tokens or `uncompact unpin` some")
    return brief


def _scan_for_brief(context: Context, scan: Callable[[], Scan], transcript: str) -> tuple[Session, Layout]:
    """A session and its layout. If any of it could not be read, both the user and the model are told."""
    try:
        session, complete = scan()
    except Problem as problem:
        context.problems.append(str(problem))
        return Session(), _warned(_layout(context, Session()), "unread")
    layout = _layout(context, session)
    if not complete:
        context.problems.append("only part of the transcript was read in time")
        return session, _warned(layout, "late")
    if not session.talk.messages:
        context.problems.append(f"{transcript} is empty or in an unknown format: it shows nothing that you said")
        return session, _warned(layout, "unread")
    return session, layout


def _snapshot_brief(context: Context, name: str, layout: Layout) -> Brief | None:
    """The brief from a session's own newest snapshot, if it has one."""
    for snapshot in _snapshots(context.root, context.config):
        if name and snapshot.session == name:
            context.served = "snapshot"
            layout = layout._replace(reader="snapshot", warnings=())
            return _brief(Session(), None, layout, _snapshot_offers(snapshot.text, layout.sections))
    return None


def _for_subagent(layout: Layout) -> Layout:
    return layout._replace(sections=("rules",), reader="subagent")


def _subagents_own_work(transcript: str, agent: str, budget: int) -> Offers:
    own = Session().fold(_subagent_moments(transcript, agent))
    offers = _work_offers(own, Record(own.talk.messages.values()), Layout(budget, ("work",)))
    return {name: [item._replace(needs=()) for item in items] for name, items in offers.items()}


# ==== Past sessions ===================================================================================================
# Finding the session that a command means, and what is remembered of each so that a list or a search is quick.

MAX_DIGEST_OUTPUT = 2_000  # characters of a command's output that `recall --all` searches
PROGRESS_AFTER = 1  # seconds


class Digest(NamedTuple):
    """A session in brief, as of a certain size of its file."""

    size: int
    changed: float
    turns: int
    compactions: int
    first_request: str


def _current_session() -> str:
    return os.environ.get("CLAUDE_CODE_SESSION_ID", "")


def _own_transcripts(context: Context) -> list[str]:
    return _project_transcripts(context.root)


def _named_transcript(context: Context) -> str:
    """The transcript that a flag names, if any. A confined command reads only this project's."""
    if "session" in context.flags:
        return _transcript_of(context, context.flags["session"])
    if "transcript" not in context.flags:
        return ""
    path = str(os.path.abspath(_expand_home(context.flags["transcript"])))
    if context.flags.get("confined") and os.path.realpath(path) not in map(os.path.realpath, _own_transcripts(context)):
        raise Problem("this command reads only this project's sessions; use `uncompact recall --transcript` for others")
    return path


def _transcript_of(context: Context, prefix: str) -> str:
    """The session whose id starts so: this project's, else any project's."""
    own = _own_transcripts(context)
    if context.flags.get("confined") or any(_session_id(path).startswith(prefix.lower()) for path in own):
        return _transcript_by_id(prefix, own)
    return _transcript_by_id(prefix, _all_transcripts())


def _running_transcript() -> str:
    name = _current_session()
    for path in _all_transcripts():
        if _session_id(path) == name:
            return path
    raise Problem(f"session {name} has no transcript in {_claude_folder()}; name one with --transcript")


def _find_transcript(context: Context, needed: bool = True) -> str:
    """The transcript named by a flag, else the running session's, else this project's newest."""
    if path := _named_transcript(context):
        return path
    if _current_session():
        return _running_transcript()
    for path in _own_transcripts(context):
        _warn(f"reading this project's newest session, {path}")
        return path
    if needed:
        raise Problem(f"Claude Code has no session for {context.root}; name a transcript with --transcript")
    return ""


def _previous_transcript(context: Context, current: str) -> str:
    """The session that was cleared to begin the current one, else this project's newest other one."""
    cleared = _text(context.store.get("previous", current)[0])
    others = (path for path in _own_transcripts(context) if _session_id(path) != current)
    for path in chain([cleared], others):
        with suppress(Problem):
            if _scan(context, path, save=True).session.talk.messages:
                return path
    raise Problem(f"Claude Code has no earlier session for {context.root}")


def _read_digest(path: str, status: os.stat_result) -> tuple[Digest, bytes]:
    """A session's digest, and the redacted excerpts of its own file."""
    moments = _moments(path, lambda moment: not isinstance(moment.event, Summarised))
    session = Session().fold(moments)
    own_start = max((index for index, moment in enumerate(moments) if isinstance(moment.event, FileOpened)), default=0)
    excerpts = []
    for excerpt in _excerpts(moments[own_start:], _session_id(path)):
        text = _both_ends(_redact(excerpt.text), MAX_DIGEST_OUTPUT if excerpt.command else MAX_MESSAGE)
        excerpts.append(excerpt._replace(text=text, command=_redact(excerpt.command[:MAX_COMMAND])))
    first_request = _clip(session.talk.goal.text, GOAL_REQUEST) if session.talk.goal else ""
    digest = Digest(status.st_size, status.st_mtime, session.turns, session.compactions, first_request)
    return digest, zlib.compress(json.dumps(excerpts).encode(), 1)


def _digest(context: Context, path: str) -> tuple[Digest, bytes]:
    status, key = os.stat(path), _scan_key(context, path)
    stored, excerpts = context.store.get("digest", key)
    with suppress(TypeError):
        digest = Digest._make(stored)
        if (digest.size, digest.changed) == (status.st_size, status.st_mtime):
            return digest, excerpts
    digest, excerpts = _read_digest(path, status)
    context.store.put("digest", key, digest, 30 * DAY, excerpts)
    return digest, excerpts


def _show_progress(number: int, total: int) -> None:
    ending = "\r" if sys.stderr.isatty() and number < total else "\n"
    _put(sys.stderr, f"Reading session {number} of {total}{ending}")


def _digests(context: Context) -> Iterator[tuple[str, Digest, bytes]]:
    """Each of this project's sessions in which something was said, newest first."""
    paths, next_report = _own_transcripts(context), time.monotonic() + PROGRESS_AFTER
    for number, path in enumerate(paths, 1):
        if time.monotonic() > next_report:
            next_report = time.monotonic() + PROGRESS_AFTER
            _show_progress(number, len(paths))
        try:
            digest, excerpts = _digest(context, path)
        except (Problem, OSError) as error:
            context.problems.append(f"skipped: {_describe(error)}")
            continue
        if digest.turns:
            yield _session_id(path), digest, excerpts


def _session_to_resume(context: Context, prefix: str, current: str) -> tuple[Session, Layout]:
    transcript = _transcript_of(context, prefix) if prefix else _previous_transcript(context, current)
    scan = _scan(context, transcript, save=True)
    session, layout = _scan_for_brief(context, lambda: scan, transcript)
    if prefix and transcript not in _own_transcripts(context):  # a confined recall would refuse it
        layout = layout._replace(recall=layout.recall.removesuffix(CONFINED_RECALL) + "recall")
    return session, _of_another_session(_warned(layout, "resumed"), transcript)


# ==== Compaction ======================================================================================================
# The two hooks of a compaction, and the worker that reads between them while the client's summariser runs.

BACKGROUND_FROM = 2_000_000  # unread bytes; PreCompact reads less than this itself
WORKER_PATIENCE = 3  # seconds for a worker to save its scan once it is told to stop
MAP_SECONDS = 0.2  # for making a map in SessionStart, the time in which new steps may start
_TO_SUMMARISER = (
    "Keep the user's standing instructions, and any later withdrawal of them, word for word in the summary."
)


class Payload(NamedTuple):
    """What the client tells a hook."""

    event: str
    session: str
    transcript: str
    agent: str  # a subagent's id
    fields: dict[str, Any]

    def text(self, name: str) -> str:
        return _text(self.fields.get(name))

    @property
    def is_trial(self) -> bool:
        """From verify-install: the same path, with nothing stored or started."""
        return bool(self.fields.get("uncompact_trial"))


class Compaction(NamedTuple):
    """What PreCompact leaves in the store for the worker and for SessionStart."""

    session: str
    started: float
    trigger: str = ""
    told: str = ""  # the argument of /compact, which reaches the transcript only afterwards
    has_snapshot: bool = False


def _tell_user(message: str) -> None:
    _say(json.dumps({"systemMessage": message}))


def _tell_model(event: str, text: str, message: str = "") -> None:
    output: dict[str, object] = {"hookSpecificOutput": {"hookEventName": event, "additionalContext": text}}
    if message:
        output["systemMessage"] = message
    _say(json.dumps(output))


def _stored_compaction(context: Context, transcript: str) -> Compaction | None:
    with suppress(TypeError):
        return Compaction._make(context.store.get("compaction", transcript)[0])
    return None


def _store_compaction(context: Context, transcript: str, compaction: Compaction) -> None:
    context.store.put("compaction", transcript, compaction, HOUR)


def _with_told(scan: Scan, compaction: Compaction) -> Scan:
    session = scan.session
    if compaction.told:
        session.fold([Moment(session.at + 1, session.turns, Said(compaction.told, "compact"))])
    return scan


def _take_snapshot(context: Context, session: Session, compaction: Compaction, unless_same: bool = False) -> None:
    body = _snapshot_body(session, _layout(context, session).unpinned)
    if not (session.talk.messages or session.edits):
        return
    if unless_same:
        own = (found for found in _snapshots(context.root, context.config) if found.session == compaction.session)
        if any(found.text.endswith(body) for found in islice(own, 1)):
            return
    head = _snapshot_head(compaction.started, compaction.trigger, compaction.session)
    _save_snapshot(context.root, context.config, head + body, compaction.started)


def _worker_lock(transcript: str) -> str:
    """A file that holds the worker's pid, and that is locked for as long as the worker lives."""
    return os.path.join(_user_folder("data"), f"worker-{_fingerprint(transcript):x}.lock")


def _start_worker(context: Context, transcript: str) -> bool:
    """False if none could be started that SessionStart would be able to stop."""
    if sys.platform == "win32" or context.store.trouble:
        return False
    import fcntl

    _stop_worker(transcript)
    variables = {"CLAUDE_PROJECT_DIR": context.root, "SUPERMODEL_API_KEY": ""}
    arguments = ["background", "--transcript", transcript, "--sections", ",".join(context.config.sections)]
    with suppress(OSError), open(_worker_lock(transcript), "w", encoding="ascii") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.set_inheritable(lock.fileno(), True)
        pid = _detach(arguments, variables)
        lock.write(str(pid))
        return bool(pid)
    return False


def _stop_worker(transcript: str) -> None:
    """Ask the worker to save what it has read, and end it if it does not."""
    if sys.platform == "win32":
        return
    import fcntl

    def has_ended(patience: float) -> bool:
        deadline = time.monotonic() + patience
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.001)

    with suppress(OSError, ValueError), open(_worker_lock(transcript), encoding="ascii") as lock:
        os.remove(lock.name)
        pid = int(lock.read())
        for signal, patience in ((_SIGTERM, 0), (_SIGKILL, WORKER_PATIENCE)):
            if pid > 1 and not has_ended(patience):
                os.kill(pid, signal)


def _work_between_hooks(context: Context, transcript: str) -> None:
    """The worker: scan, save the snapshot, rank the map. Only the scan is worth finishing when it is told to stop."""
    import signal

    compaction, told_to_stop = _stored_compaction(context, transcript), []
    if not compaction:
        return
    usual = signal.signal(signal.SIGTERM, lambda *_: told_to_stop.append(True))
    try:
        scan = _scan(context, transcript, True, time.monotonic() + 10 * MINUTE, lambda: bool(told_to_stop))
    finally:
        signal.signal(signal.SIGTERM, usual)
    if told_to_stop or not scan.complete:
        return
    if not compaction.has_snapshot:
        _snapshot_for(context, transcript, scan, compaction)
    if "project" in context.config.sections:
        project = _session_map(context, scan.session, time.monotonic() + MINUTE)
        context.store.put("map", f"{context.root} {transcript}", project and project._asdict(), HOUR)


def _snapshot_for(context: Context, transcript: str, scan: Scan, compaction: Compaction) -> None:
    _take_snapshot(context, _with_told(scan, compaction).session, compaction)
    _store_compaction(context, transcript, compaction._replace(has_snapshot=True))


def _is_left_to_worker(context: Context, transcript: str) -> bool:
    with suppress(Problem):
        is_large = not context.config.strict and _unread_bytes(context, transcript) >= BACKGROUND_FROM
        return is_large and _start_worker(context, transcript)
    return False


def _before_compaction(context: Context, payload: Payload) -> None:
    transcript, told = payload.transcript, _redact(payload.text("custom_instructions")[:MAX_MESSAGE])
    compaction = Compaction(payload.session, time.time(), payload.text("trigger"), told)
    context.store.forget("map", f"{context.root} {transcript}")
    _store_compaction(context, transcript, compaction)
    if _is_left_to_worker(context, transcript):
        _say(_TO_SUMMARISER)
        return _start_graph_refresh(context)
    scan = Scan(Session())
    with suppress(Problem):  # an empty session has no transcript yet; SessionStart reports any other cause
        scan = _hook_scan(context, transcript)
    is_strict = context.config.strict and compaction.trigger == "manual"
    if is_strict and (reason := _strict_refusal(context, scan.session, transcript)):
        context.log("blocked")
        return _say(json.dumps({"decision": "block", "reason": reason}))
    _say(_TO_SUMMARISER)
    if scan.session.talk.messages and not payload.is_trial:
        try:
            _snapshot_for(context, transcript, scan, compaction)
        finally:
            _start_graph_refresh(context)
            if "project" in context.config.sections:
                _start_worker(context, transcript)
    return None


def _strict_refusal(context: Context, session: Session, transcript: str) -> str:
    """Why to refuse this /compact, or empty. Only a refusal that is on record is made, so the next try goes through."""
    reserve = ProjectMap("project " * 40)  # the map is not made yet
    left_out = _brief(session, reserve, _layout(context, session)).left_out
    lost = [f'pinned: "{item.fact}"' for item in left_out if item.part == "pin"]
    quotes = (item.fact for item in left_out if item.part in ("quote", "constraint"))
    lost += [f't{quote.message.turn} "{quote.sentence.text}"' for quote in quotes if quote.sentence.kind]
    if not lost or not context.store.claim("refused", f"{session.compactions} {transcript}", 30 * DAY):
        return ""
    named = [_clip(text, 40) for text in lost[:10]]
    if len(lost) > len(named):
        named.append(f"and {len(lost) - len(named)} more")
    return (
        f"Uncompact (strict): {_count(len(lost), 'rule')} would not fit in the brief: {'; '.join(named)}. "
        f"Raise max_tokens in {_config_path()}, or drop old rules with `uncompact unpin --turn N`. "
        "Run /compact again to go ahead anyway."
    )


def _ready_map(context: Context, session: Session, transcript: str) -> ProjectMap | None:
    """The map that the worker ranked, else what can be made at once. No fault in it may cost the session's brief."""

    def offline() -> ProjectMap | None:
        if ranked := _restore_map(context.store.get("map", f"{context.root} {transcript}")[0]):
            return ranked
        context.debug("no ranked map is ready")
        return _session_map(context, session, time.monotonic() + MAP_SECONDS)

    try:
        return _project(context, offline)
    except Exception as error:
        context.problems.append(f"no project map: {_describe(error)}")
        return None


def _restored(brief: Brief) -> str:
    """What a brief holds, in a line for the user."""
    counts, parts = _tally(brief.shown), {item.part for item in brief.shown}
    held = ["your task"] if parts & {"standing", "saved line"} else []
    nouns = ("pin", "rule", "message", "todo", "failing check", "edited file")
    held += [_count(counts[noun], noun) for noun in nouns if counts[noun]]
    if "about" in parts:
        held.append("the project map")
    message = f"Uncompact restored {', '.join(held) or 'your first request'} ({estimate_tokens(brief.text):,} tokens)."
    if lost := _tally(brief.left_out)["rule"]:
        message += f" {_count(lost, 'rule')} did not fit."
    return message


def _inject(context: Context, brief: Brief, served: str) -> None:
    """Give a SessionStart's brief to the model, and say so to the user."""
    problems = "".join(f" Problem: {_quotable(problem)}." for problem in context.problems[:2])
    if brief.text:
        _tell_model("SessionStart", brief.text, _restored(brief) + problems)
        context.log("injection", estimate_tokens(brief.text), served)
    elif problems:
        _tell_user("Uncompact:" + problems)


def _after_compaction(context: Context, payload: Payload) -> None:
    transcript = payload.transcript
    _stop_worker(transcript)
    compaction = _stored_compaction(context, transcript) or Compaction(payload.session, time.time())
    session, layout = _scan_for_brief(
        context, lambda: _with_told(_hook_scan(context, transcript), compaction), transcript
    )
    brief = _snapshot_brief(context, payload.session, layout) if "unread" in layout.warnings else None
    brief = brief or _compose(context, session, _ready_map(context, session, transcript), layout)
    if not (compaction.has_snapshot or payload.is_trial):
        try:
            _take_snapshot(context, session, compaction, unless_same=True)
        except Problem as problem:
            context.problems.append(str(problem))
    _inject(context, brief, context.served)
    context.store.forget("compaction", transcript)
    _start_graph_refresh(context)


# ==== Guard hook ======================================================================================================

_MEMORY_FILES = ("CLAUDE.md", ".claude/CLAUDE.md", "CLAUDE.local.md")


def _standing_sentences(message: Message, unpinned: Sequence[int]) -> Sequence[Sentence]:
    if message.turn not in unpinned:
        return message.sentences
    return [quote.sentence for quote in _quotes(message) if not _is_struck(quote, unpinned)]


def _with_list_lines(sentence: str) -> str:
    """A short list, which the record keeps on one line with its lead-in, with a line for each item again."""
    first = _pattern(r"(?::\**|^#.*?)(?= (?:([-*•])|\d+[.)]) )").search(sentence)
    if not first:
        return sentence
    mark = re.escape(first[1]) if first[1] else r"\d+[.)]"
    return sentence[: first.end()] + _pattern(rf" (?={mark} )").sub("\n", sentence[first.end() :])


def _guard_words(session: Session, unpinned: Sequence[int] = ()) -> list[Words]:
    """What the user said, oldest first. The request under way is the task, and all since the last new prompt."""
    messages = session.talk.messages.values()
    prompts = (message for message in reversed(messages) if message.how in ("prompt", "command", "goal", "handover"))
    start = next((prompt.at for prompt in prompts if not _says_to_go_on(prompt.text)), 0)
    words, task = [], session.talk.task
    for message in messages:
        if not (sentences := _standing_sentences(message, unpinned)):
            continue
        text = "\n".join(_with_list_lines(sentence.text) for sentence in sentences if sentence != GAP)
        is_current = message.at >= start or (message is task and not message.commits)
        if message.how == "refused":
            words.append(Words("refused", message.turn, text, call=message.about, current=is_current))
        else:
            asked = "" if message.is_refusal else message.about
            words.append(Words("said", message.turn, text, asked=asked, current=is_current))
    return words


def _memory_words(root: str) -> list[Words]:
    """The user's own CLAUDE.md, then the project's."""
    texts = [_peek(os.path.realpath(os.path.join(_claude_folder(), "CLAUDE.md")))]
    texts += [_peek_inside(root, os.path.join(root, name)) for name in _MEMORY_FILES]
    return [Words("CLAUDE.md", 0, text) for text in texts if text]


def _call_deeds(context: Context, payload: Payload) -> list[Deed]:
    folder = payload.text("cwd") or context.root
    return _watched(payload.text("tool_name"), _object(payload.fields.get("tool_input")), folder, _branch(folder))


def _before_call(context: Context, payload: Payload) -> None:
    """The guard. It can only add a question, and adds none unless it has read all that the user said."""
    session, complete = _hook_scan(context, payload.transcript)
    if not complete:
        raise Problem("the transcript was not read in time")
    layout = _layout(context, session)
    words = [Words("pin", 0, pin) for pin in layout.pins]
    words += _memory_words(context.root) + _guard_words(session, layout.unpinned)
    if objection := _objection(_call_deeds(context, payload), words):
        decision = {"permissionDecision": "ask", "permissionDecisionReason": _guard_reason(objection)}
        _say(json.dumps({"hookSpecificOutput": {"hookEventName": "PreToolUse", **decision}}))
        context.log("guard", detail=objection.deed.action)


# ==== Slash commands ==================================================================================================
# The hook is told the exact arguments, so no shell sees them. Its note goes to the model, which tells the user.


def _slash_pin(context: Context, payload: Payload) -> str:
    typed = payload.text("command_args")
    if typed.strip():
        return f'Pinned, for every brief in this project: "{_inert(_add_pin(context, typed))}"'
    pins = [f'{number}. "{_quotable(pin)}"' for number, pin in enumerate(_pins(_pins_file(), context.root), 1)]
    return "\n".join(["Pinned for this project:", *pins]) if pins else "Nothing is pinned for this project."


def _slash_brief(context: Context, payload: Payload) -> str:
    session = _hook_scan(context, payload.transcript).session if os.path.exists(payload.transcript) else Session()
    return _compose(context, session, _ready_map(context, session, payload.transcript), _layout(context, session)).text


def _slash_resume(context: Context, payload: Payload) -> str:
    session, layout = _session_to_resume(context, payload.text("command_args").strip(), payload.session)
    return _compose(context, session, None, layout).text


_SLASH_ANSWERS = {"uncompact:pin": _slash_pin, "uncompact:brief": _slash_brief, "uncompact:resume": _slash_resume}


def _slash_command(context: Context, payload: Payload) -> None:
    if answer := _SLASH_ANSWERS.get(payload.text("command_name")):
        try:
            note = answer(context, payload) or "There is nothing to show yet."
        except Problem as problem:
            note = f"That did not work: {_quotable(str(problem))}."
        _tell_model(payload.event, note if note.startswith("[Uncompact]") else f"[Uncompact] {note}")


# ==== Hooks ===========================================================================================================
# What `run` does for each event.

CLEAR_SECONDS = MINUTE  # from the end of a cleared session to the start of the next


def _read_payload(context: Context) -> Payload | None:
    """None in a terminal or CI, where there is none."""

    def is_whole(data: bytes) -> bool:
        with suppress(ValueError, RecursionError):
            return data.rstrip().endswith(b"}") and json.loads(data) is not None
        return False

    is_installed = "scope" in context.flags
    data = _read_input(5 if is_installed or _in_hook() else 1, is_whole)
    try:
        fields = _parse_object(data.decode("utf-8", "replace"), "the hook's payload")
        if not (fields or is_installed):
            return None
    except Problem as problem:
        context.problems.append(str(problem))
        fields = {}
    transcript = _expand_home(_text(fields.get("transcript_path")))
    session = _text(fields.get("session_id")) or _session_id(transcript)
    return Payload(_text(fields.get("hook_event_name")), session, transcript, _text(fields.get("agent_id")), fields)


def _after_subagent_compaction(context: Context, payload: Payload) -> None:
    """Every rule that fits, and the subagent's own task and place."""
    session, layout = _scan_for_brief(context, lambda: _hook_scan(context, payload.transcript), payload.transcript)
    layout = _for_subagent(layout)
    if "unread" in layout.warnings and (brief := _snapshot_brief(context, payload.session, layout)):
        return _inject(context, brief, "subagent")
    own_work = _subagents_own_work(payload.transcript, payload.agent, layout.budget)
    layout = layout._replace(warnings=("own work",) if own_work["standing"] else ())
    return _inject(context, _brief(session, None, layout, own_work), "subagent")


def _subagent_start(context: Context, payload: Payload) -> None:
    session = Session()
    with suppress(Problem):  # the pins still hold
        session = _hook_scan(context, payload.transcript).session
    layout = _for_subagent(_layout(context, session))
    brief = _brief(session, None, layout._replace(budget=min(layout.budget, SUBAGENT_TOKENS)))
    if brief.text:
        _tell_model("SubagentStart", brief.text)


def _session_end(context: Context, payload: Payload) -> None:
    """No payload names the session before a clear, so leave a note under the client's pid, which stays the same."""
    if payload.text("reason") == "clear" and (client := os.environ.get("CLAUDE_PID")):
        context.store.put("cleared", client, payload.transcript, CLEAR_SECONDS)


def _after_clear(context: Context, payload: Payload) -> None:
    client = os.environ.get("CLAUDE_PID", "")
    transcript = _text(context.store.get("cleared", client)[0])
    if not transcript:
        return
    context.store.forget("cleared", client)
    context.store.put("previous", payload.session, transcript, 30 * DAY)
    if not (context.config.carry_over and os.path.exists(transcript)):  # an unused session has no file
        return
    session = _hook_scan(context, transcript).session
    if session.planning:  # whether its plan was accepted or rejected does not show in that file
        session.planning, session.plan = False, Plan()
    if session.talk.messages:
        layout = _of_another_session(_warned(_layout(context, session), "cleared"), transcript)
        _inject(context, _compose(context, session, None, layout), "carried over")


def _after_plan(context: Context, payload: Payload) -> None:
    """The client does not wait for this hook, so it can wait for the first row, which alone proves a hand-over."""
    if not context.config.carry_over and _await_hand_over(payload.transcript):
        session = _hook_scan(context, payload.transcript).session
        layout = _warned(_layout(context, session), "handed over")
        layout = layout._replace(sections=[name for name in layout.sections if name != "work"])
        _inject(context, _compose(context, session, None, layout), "handed over")


def _session_start(context: Context, payload: Payload) -> None:
    source = payload.text("source")
    if source == "compact" and payload.agent:
        _after_subagent_compaction(context, payload)
    elif source == "compact":
        _after_compaction(context, payload)
    elif source == "clear" and context.flags.get("await_plan"):
        _after_plan(context, payload)
    elif source == "clear":
        _after_clear(context, payload)
    elif source == "startup":
        _start_graph_refresh(context)


def _pre_compact(context: Context, payload: Payload) -> None:
    if not payload.agent:
        _before_compaction(context, payload)


def _stop(context: Context, payload: Payload) -> None:
    if context.store.claim("told", payload.session, 30 * DAY):
        _tell_user("A Stop hook cannot reach the model. Run `uncompact install` to set Uncompact up.")


def _no_event(context: Context, payload: Payload) -> None:
    if context.problems:
        _tell_user(f"Uncompact: {_quotable(context.problems[0])}")


_HOOKS: dict[str, Callable[[Context, Payload], None]] = {
    "SessionStart": _session_start,
    "PreCompact": _pre_compact,
    "SessionEnd": _session_end,
    "SubagentStart": _subagent_start,
    "PreToolUse": _before_call,
    "UserPromptExpansion": _slash_command,
    "Stop": _stop,
    "": _no_event,
}


def _takes_event(context: Context, payload: Payload) -> bool:
    """Whether this entry is the one to answer. If so, it does with the flags of the most specific install."""
    if payload.event not in _HOOKS or (payload.event == "PreToolUse" and not _call_deeds(context, payload)):
        return False
    if payload.is_trial:
        context.store, context.config = Store(usable=False), Config(mode="local")
        return True
    flags = _answering_flags(context.flags, payload.fields, context.store)
    if flags is None:
        context.problems.clear()
        context.debug("another entry answers this event")
        return False
    context.take_flags(flags)
    return True


def _hook(context: Context, payload: Payload) -> None:
    context.root = _project_root(payload.text("cwd"))
    try:
        if _takes_event(context, payload):
            _HOOKS[payload.event](context, payload)
    except Exception as error:
        if payload.event == "PreToolUse":
            raise Problem(GUARD_ERROR + _describe(error)) from error
        if payload.event == "SessionStart":
            _tell_user(f"Uncompact restored nothing: {_describe(error)}")
        raise


# ==== Terminal ========================================================================================================

_COLOURS = {"red": 31, "green": 32, "cyan": 36}


def _is_terminal(stream: Any) -> bool:
    return bool(stream and stream.isatty())


def _paint(text: str, colour: str) -> str:
    declined = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    if not colour or declined or not _is_terminal(sys.stdout):
        return text
    return f"\x1b[{_COLOURS[colour]}m{text}\x1b[0m"


def _table(rows: Sequence[Sequence[object]]) -> list[str]:
    cells = [[_printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def _report(context: Context, data: object, *lines: str) -> int:
    """Print a command's result, as data with `--json` and else as lines; the exit status of success."""
    if context.flags.get("json"):
        _say(json.dumps(data, indent=2))
    else:
        _say(*lines)
    return 0


def _confirm(context: Context, question: str) -> bool:
    """Ask on a terminal, or take an answer that is piped in. With neither, `--yes` is needed."""
    if context.flags.get("yes"):
        return True
    if _is_terminal(sys.stdin):
        _put(sys.stderr, f"{question} [y/N] ")
        answer = sys.stdin.readline()
    else:
        answer = _read_input(1, lambda data: b"\n" in data).decode("utf-8", "replace")
        if not answer:
            raise Problem("nothing was changed, because there is no terminal to ask on; add --yes to go ahead")
    return _as_word(answer) in ("y", "yes")


# ==== Set-up commands =================================================================================================

_DIFF_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


def _show_diff(change: FileChange) -> None:
    import difflib

    old, new = ((data or b"").decode("utf-8", "replace").splitlines() for data in (change.old, change.new))
    for line in difflib.unified_diff(old, new, change.path, change.path, lineterm="", n=2):
        _say(_paint(_redact(line), _DIFF_COLOURS.get(line[:1], "")))


def _is_slash_command_file(change: FileChange) -> bool:
    return os.path.dirname(change.path).endswith(os.path.join("commands", "uncompact"))


def _show_changes(changes: Sequence[FileChange]) -> None:
    """A diff of each file that is the user's, and a line for each that is all ours."""
    for change in changes:
        if change.path.endswith(".pyz") and change.new:
            _say(f"The hooks run a copy of this program at {change.path}.")
        elif change.path.endswith(".pyz") or _is_slash_command_file(change):
            _say(f"To be {'written' if change.new else 'deleted'}: {change.path}")
        else:
            _show_diff(change)


def _is_agreed(context: Context, question: str) -> bool:
    """Whether to make the changes that were shown: not in a dry run, and a refusal ends the command."""
    if context.flags.get("dry_run"):
        return False
    if not _confirm(context, question):
        raise Problem("nothing was changed")
    return True


def _make_change(change: FileChange) -> None:
    if change.new is None:
        os.remove(change.path)
        if _is_slash_command_file(change):
            with suppress(OSError):  # each goes only if it is empty
                os.rmdir(os.path.dirname(change.path))
                os.rmdir(os.path.dirname(os.path.dirname(change.path)))
        return
    if change.backup and change.old is not None:
        _write(change.backup, change.old)
        _say(f"The old settings are kept in {change.backup}.")
    _write(change.path, change.new, 0o755 if change.path.endswith(".pyz") else 0o644, keep_mode=True)


def _make_changes(changes: Sequence[FileChange]) -> None:
    for change in changes:
        if _content(change.path) != change.old:
            raise Problem(f"{change.path} changed meanwhile; run the command again")
    for change in changes:
        _make_change(change)


def _scope(context: Context) -> str:
    scope = str(context.flags.get("scope", "user"))
    if scope == "plugin":
        raise Problem("the plugin is managed by `claude plugin`")
    if scope not in _settings_scopes(context.root):
        raise Problem("run this in a project, not in the home folder")
    return scope


def _chosen_flags(given: dict[str, Any], install: Install) -> dict[str, Any]:
    """The flags for an install's hooks: those that it has now, except where the command line says otherwise."""
    flags = {**_flags_of_install(install.hooks), **given}
    if "allow_recall" in given:
        flags.pop("no_allow_recall", None)
    return _install_flags(flags)


def _chosen_recall(context: Context, scope: str, root: str, flags: dict[str, Any]) -> str:
    """The recall command to allow, or empty."""
    if "no_allow_recall" in flags:
        return ""
    try:
        return _recall_to_allow(scope, root)
    except Problem as problem:
        context.problems.append(f"the rule that allows recall is left out: {problem}")
        return ""


def _mention_chained(install: Install) -> None:
    for hook in install.hooks:
        if hook.chained:
            _say(f"A {hook.event} hook in {install.path} also runs a command of yours, so it is left as it is.")


def _install(context: Context) -> int:
    scope = _scope(context)
    root = _install_root(scope, context.root)
    install = _read_install(scope, _settings_path(scope, root))
    if install.problem:
        raise Problem(install.problem)
    if "api_key" in context.flags:
        context.problems.append("the key is not written into the hooks; save it with `uncompact auth login`")
    flags = _chosen_flags(context.flags, install)
    guard = "guard" in context.flags or (install.has_guard and "no_guard" not in context.flags)
    changes = _install_changes(scope, root, flags, guard, _chosen_recall(context, scope, root, flags))
    _mention_chained(install)
    if not changes:
        _say(f"Uncompact is already installed in {install.path}.")
        return 0
    _show_changes(changes)
    if _is_agreed(context, "Install?"):
        _make_changes(changes)
        _say(f"Installed in {install.path}. To check it: {_own_command()} verify-install")
    return 0


def _scopes_to_uninstall(context: Context) -> list[str]:
    if "scope" in context.flags:
        return [_scope(context)]
    scopes = list(_settings_scopes(context.root))
    installed = [scope for scope in scopes if _has_hooks(scope, _install_root(scope, context.root))]
    if "project" in installed and len(installed) > 1 and "total" not in context.flags:
        _say("This project's shared install stays; `uncompact uninstall --scope project` removes it.")
        scopes.remove("project")
    return scopes


def _stored_paths() -> list[str]:
    """All that `uninstall --total` deletes beyond the installs."""
    paths = [*map(_user_folder, ("config", "data", "cache")), _backup_path("user", "")]
    return [path for path in dict.fromkeys(paths) if os.path.lexists(path)]


def _delete(path: str) -> None:
    import shutil

    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    else:
        os.remove(path)


def _removals(context: Context) -> list[FileChange]:
    scopes_by_root: dict[str, list[str]] = {}
    for scope in _scopes_to_uninstall(context):
        root = _install_root(scope, context.root)
        scopes_by_root.setdefault(root, []).append(scope)
        _mention_chained(_read_install(scope, _settings_path(scope, root)))
    return [change for root, scopes in scopes_by_root.items() for change in _uninstall_changes(scopes, root)]


def _uninstall(context: Context) -> int:
    changes = _removals(context)
    doomed = _stored_paths() if "total" in context.flags else []
    if not changes and not doomed:
        _say("No Uncompact hooks are set here. `claude plugin uninstall uncompact@uncompact` removes the plugin.")
        return 0
    _show_changes(changes)
    if doomed:
        _say(
            "To be deleted, with your API key, pins, cache, logs and the program that any `--scope local` install runs:"
        )
        _say(*(f"  {path}" for path in doomed))
    if _is_agreed(context, "Uninstall?"):
        _make_changes(changes)
        for path in doomed:
            _delete(path)
        _say("Uninstalled.")
    return 0


# ==== Status commands =================================================================================================


def _install_checks(context: Context, installs: Sequence[Install], start: str) -> list[tuple[bool, str]]:
    checks = [check for install in installs for check in _verify(install, start)]
    another_runs = any(install.hooks for install in installs)
    checks += [
        (another_runs, _out_of_reach_message(install)) for install in _installs_out_of_reach(start, context.root)
    ]
    if advice := _recall_advice(installs, start):
        checks.append((True, advice))
    return checks or [(False, f"no hooks are installed; run `{_own_command()} install`")]


def _verify_install(context: Context) -> int:
    start = _start_folder()
    installs = _installs(start)
    problems = [*_disablers(installs), *context.config_problems]
    try:
        _pins_file()
    except Problem as problem:
        problems.append(str(problem))
    checks = _install_checks(context, installs, start) + [(False, problem) for problem in problems]
    working = all(passed for passed, _ in checks)
    marks = {True: _paint("ok  ", "green"), False: _paint("FAIL", "red")}
    data = {"ok": working, "checks": [{"ok": passed, "message": message} for passed, message in checks]}
    _report(context, data, *(f"{marks[passed]}  {_printable(message)}" for passed, message in checks))
    return 0 if working else 1


def _install_problems(installs: Sequence[Install]) -> Iterator[str]:
    for install in installs:
        copy = _copy_path(install.scope, install.root)
        if install.problem:
            yield install.problem
        elif install.is_managed and not os.path.exists(copy):
            yield f"{copy} is missing; {_install_mend(install)}"


def _set_up_status(installs: Sequence[Install], start: str, root: str) -> dict[str, Any]:
    out_of_reach = _installs_out_of_reach(start, root)
    working = [install for install in (*out_of_reach, *installs) if _working_hooks(install)]
    additions = {install.scope: _would_add(install) for install in working if install.is_managed}
    return {
        "hooks": {install.scope: list(_working_hooks(install)) for install in working},
        "guard": any(install.has_guard for install in installs),
        "recall_allowed": bool(_allowed_recall(start)),
        "install_would_add": {scope: names for scope, names in additions.items() if names},
        "problems": [*_install_problems(installs), *map(_out_of_reach_message, out_of_reach), *_disablers(installs)],
    }


def _last_entry(entries: Sequence[Entry], event: str) -> dict[str, Any] | None:
    return next((entry._asdict() for entry in reversed(entries) if entry.event == event), None)


def _status_data(context: Context, graph: Graph | None) -> dict[str, Any]:
    start = _start_folder()
    installs = _installs(start)
    hook_flags = _ruling_flags([_flags_of_install(install.hooks) for install in installs if install.hooks])
    if "mode" in hook_flags and "mode" not in context.flags:  # the question is what the hooks do
        context.config = context.config._replace(mode=hook_flags["mode"])
    entries, set_up = context.store.entries(), _set_up_status(installs, start, context.root)
    uploads, why = _upload_policy(context)
    return {
        "version": __version__,
        "project": context.root,
        **set_up,
        "mode": context.config.mode,
        "last_injection": _last_entry(entries, "injection"),
        "last_error": _last_entry(entries, "error"),
        "cache_age": graph and round(time.time() - graph.fetched),
        "key_source": context.key_source or None,
        "hooks_upload": uploads,
        "upload_reason": why,
        "problems": [*context.config_problems, *filter(None, [context.store.trouble]), *set_up["problems"]],
    }


def _set_up_rows(data: dict[str, Any]) -> Iterator[tuple[str, str]]:
    installed = "; ".join(f"{scope} ({', '.join(events)})" for scope, events in data["hooks"].items())
    yield "Project", data["project"]
    yield "Hooks", installed or "none; run `uncompact install`"
    yield "Guard", "on" if data["guard"] else "off; `uncompact install --guard` turns it on"
    yield "Recall", "the model may run it" if data["recall_allowed"] else "the model must ask each time"
    for scope, additions in data["install_would_add"].items():
        yield "Update", f"`uncompact install --scope {scope}` would add: {'; '.join(additions)}"


def _activity_rows(data: dict[str, Any], graph: Graph | None) -> list[tuple[str, str]]:
    rows = {
        "Last injection": "none yet; one follows each compaction",
        "Graph cache": "empty",
        "API key": "none; the offline map needs none",
        "Uploads": f"hooks {'may' if data['hooks_upload'] else 'do not'} upload this project: {data['upload_reason']}",
        "Last error": "none",
    }
    if last := data["last_injection"]:
        rows["Last injection"] = f"{_age(time.time() - last['at'])} ago, {last['tokens']:,} tokens in {last['ms']} ms"
    if graph:
        rows["Graph cache"] = f"version {graph.version}, {_age(data['cache_age'])} old"
    if data["key_source"]:
        rows["API key"] = f"from {data['key_source']}"
    if last := data["last_error"]:
        rows["Last error"] = f"{_age(time.time() - last['at'])} ago: {last['detail']} (in {last['project']})"
    return list(rows.items())


def _status(context: Context) -> int:
    graph = context.store.graph(context.root, _branch(context.root))
    data = _status_data(context, graph)
    problems = [("Problem", problem) for problem in data["problems"]]
    return _report(context, data, *_table([*_set_up_rows(data), *_activity_rows(data, graph), *problems]))


# ==== Log commands ====================================================================================================

LOG_TAIL = 20  # entries that `logs` shows


def _log_entries(context: Context, since: float = 0) -> list[Entry]:
    entries = context.store.entries(since)
    if context.store.trouble:
        raise Problem(context.store.trouble)
    return entries


def _log_row(entry: Entry) -> Sequence[object]:
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(entry.at))
    return when, entry.event, entry.tokens or "", entry.ms or "", os.path.basename(entry.project), entry.detail


def _logs(context: Context) -> int:
    entries = _log_entries(context)[-context.flags.get("tail", LOG_TAIL) :]
    if not entries:
        empty = "Nothing is logged yet. Each compaction adds a line; `uncompact verify-install` checks the hooks."
        return _report(context, [], empty)
    table = _table([("Time", "Event", "Tokens", "ms", "Project", "Detail"), *map(_log_row, entries)])
    return _report(context, [entry._asdict() for entry in entries], *table)


def _cache_hit_rate(injections: Sequence[Entry], api_calls: int) -> float | None:
    """The share of maps that came from a fresh graph; None where graphs are not in use."""
    served = Counter(entry.detail for entry in injections)
    from_graphs = served["fresh graph"] + served["stale graph"]
    maps = from_graphs + served["offline map"]
    if not maps or not (from_graphs or api_calls):
        return None
    return served["fresh graph"] / maps


def _stats_data(entries: Sequence[Entry]) -> dict[str, Any]:
    from statistics import median

    events = Counter(entry.event for entry in entries)
    injections = [entry for entry in entries if entry.event == "injection"]
    times = [entry.ms for entry in injections]
    return {
        "injections": len(injections),
        "tokens": sum(entry.tokens for entry in injections),
        "cache_hit_rate": _cache_hit_rate(injections, events["api"]),
        "api_calls": events["api"],
        "errors": events["error"],
        "guard_questions": events["guard"],
        "guard_errors": sum(entry.event == "error" and entry.detail.startswith(GUARD_ERROR) for entry in entries),
        "median_ms": median(times) if times else None,
        "worst_ms": max(times, default=None),
    }


def _stats(context: Context) -> int:
    entries = _log_entries(context, context.flags.get("since", 0))
    data = _stats_data(entries)
    if not entries:
        return _report(context, data, "Nothing is logged for this period. Each compaction adds to these figures.")
    rows = {
        "Injections": f"{data['injections']:,}",
        "Tokens": f"{data['tokens']:,}",
        "Cache hit rate": "no graph is in use",
        "API calls": data["api_calls"],
        "Guard": f"{_count(data['guard_questions'], 'question')}, {_count(data['guard_errors'], 'error')}",
        "Errors": data["errors"],
        "Time": "none measured",
    }
    if data["cache_hit_rate"] is not None:
        rows["Cache hit rate"] = f"{data['cache_hit_rate']:.0%} of maps came from a fresh graph"
    if data["injections"]:
        rows["Time"] = f"median {data['median_ms']:.0f} ms, worst {data['worst_ms']} ms"
    return _report(context, data, *_table(list(rows.items())))


def _project_to_clear(context: Context) -> str | None:
    """The project that `cache clear` is limited to, if any."""
    if "project" not in context.flags:
        if context.words:
            raise Problem("to clear one project, use `cache clear --project PATH`")
        return None
    if not context.words:
        return context.root
    folder = os.path.realpath(context.words[0])
    return _git_root(folder) or folder


def _cache_clear(context: Context) -> int:
    project = _project_to_clear(context)
    removed = context.store.clear(project)
    if context.store.trouble:
        raise Problem(context.store.trouble)
    whose = f" of {project}" if project else ""
    return _report(context, {"removed": removed}, f"Removed {_count(removed, 'graph')}{whose}. Pins are kept.")


# ==== Account commands ================================================================================================

_KEY_SECONDS = 30  # how long a key that is piped in may take


def _store_key(key: str) -> None:
    """Save a key in the config file, or with an empty one remove it."""
    with _editing(_config_path(), _config_file) as config:
        for name in [name for name in config if _flag_key(name) == "api_key"]:
            del config[name]
        if key:
            config["api_key"] = key


def _ask_for_key(context: Context) -> str:
    import getpass
    import webbrowser

    _say(f"Get a key at {KEY_PAGE}")
    if not _is_terminal(sys.stdin):
        return _read_input(_KEY_SECONDS, lambda data: b"\n" in data.lstrip()).decode("utf-8-sig", "replace")
    if "no_browser" not in context.flags:
        webbrowser.open(KEY_PAGE)
    return getpass.getpass("API key (not shown): ")


def _wants_first_upload(context: Context) -> bool:
    can_ask = _is_terminal(sys.stdin) or "yes" in context.flags
    if not can_ask or context.config.mode == "local" or _is_too_wide(context.root):
        return False
    return _confirm(context, f"Upload {context.root} now, and let hooks refresh its map from then on?")


def _auth_login(context: Context) -> int:
    _say(
        "With a key, Uncompact uploads a project's source code to Supermodel to have it mapped.",
        "`uncompact dry-run --list-upload` shows which files. Hooks upload only a project that you have fetched once.",
    )
    key = (context.flags.get("api_key") or _ask_for_key(context)).strip()
    if not key.startswith("smsk_"):
        raise Problem("a Supermodel key starts with smsk_; nothing was saved")
    context.config = context.config._replace(api_key=key)
    validity = _key_validity(context.config)
    if validity == "invalid":
        raise Problem("Supermodel refused that key; nothing was saved")
    _store_key(key)
    _say(f"Saved in {_config_path()}" + ("." if validity == "valid" else ", but it could not be checked."))
    if not _wants_first_upload(context):
        _say("To fetch a project's map, run `uncompact run` in it.")
        return 0
    if not _fetch_by_hand(context):
        return 1
    _say("The project's map is cached.")
    return 0


def _explained_validity(validity: str, mode: str) -> str:
    if validity == "valid":
        return validity
    if validity == "invalid":
        return f"{validity} (run `uncompact auth login`)"
    if mode == "local":
        return f"{validity} (not checked in local mode)"
    return f"{validity} (the API gave no clear answer)"


def _auth_status(context: Context) -> int:
    if not context.config.api_key:
        reason = "No API key; the offline map needs none."
        if context.foreign_key:
            reason = "The stored key is not usable (the Go Uncompact encrypted it)."
        return _report(context, {"source": None, "status": "none"}, f"{reason} To log in: uncompact auth login")
    validity = _key_validity(context.config)
    rows = [("API key", f"from {context.key_source}"), ("Status", _explained_validity(validity, context.config.mode))]
    _report(context, {"source": context.key_source, "status": validity}, *_table(rows))
    return 1 if validity == "invalid" else 0


def _auth_logout(context: Context) -> int:
    if os.path.exists(_config_path()):
        _store_key("")
    context.store.forget("fetched")
    _say("Logged out.")
    if os.environ.get("SUPERMODEL_API_KEY"):
        _say("SUPERMODEL_API_KEY is still set in this shell.")
    return 0


# ==== Brief commands ==================================================================================================
# run, dry-run, sessions, resume, and the snapshots.


def _quotes_as_json(quotes: Iterable[Quote], kind: Callable[[Quote], str]) -> list[dict[str, object]]:
    def text(quote: Quote) -> str:
        if kind(quote) in ("refusal", "answer"):
            return quote.message.text
        size = 2 if not quote.sentence.kind and _is_explained_by_next(quote.sentence) else 1
        return " ".join(sentence.text for sentence in quote.message.sentences[quote.place : quote.place + size])

    return [{"text": text(quote), "turn": quote.message.turn, "kind": kind(quote)} for quote in quotes if text(quote)]


def _brief_as_json(brief: Brief, session: Session, project: ProjectMap | None, layout: Layout) -> dict[str, object]:
    talk = session.talk
    record = Record(talk.messages.values(), layout.unpinned)
    constraints = sorted((item for item in brief.shown if item.part == "constraint"), key=lambda item: item.order)
    return {
        "text": brief.text,
        "tokens": estimate_tokens(brief.text),
        "goal": talk.goal and talk.goal.text,
        "task": talk.task and talk.task.text,
        "state": talk.state,
        "constraints": [item.fact.sentence.text for item in constraints],
        "rules": _quotes_as_json(record.distinct_rules(), lambda quote: quote.sentence.kind),
        "decisions": _quotes_as_json(record.decisions(), lambda quote: quote.decision),
        "todos": [{"text": todo.text, "status": todo.status} for todo in session.open_todos],
        "edited_files": [*reversed(session.edits), *session.changed],
        "related_files": list(map(_redact_names, project.related)) if project else [],
    }


def _print_brief(context: Context, session: Session, layout: Layout, fetch: bool = False) -> int:
    project = _project(context, lambda: _session_map(context, session), fetch)
    brief = _compose(context, session, project, layout)
    if context.flags.get("json"):
        return _report(context, _brief_as_json(brief, session, project, layout))
    if brief.text:
        _say(brief.text)
    return 0


def _run(context: Context) -> int:
    if payload := _read_payload(context):
        _hook(context, payload)
        return 0
    session, layout = Session(), _layout(context, Session())
    if transcript := _named_transcript(context):
        session, layout = _scan_for_brief(context, lambda: _scan(context, transcript), transcript)
    return _print_brief(context, session, layout, fetch=not _in_hook() and not context.flags.get("mistyped"))


def _background(context: Context) -> int:
    """A detached process. Every step in it has a time limit."""
    if transcript := context.flags.get("transcript"):
        _work_between_hooks(context, transcript)
    elif _upload_policy(context)[0]:
        _refresh_in_background(context)
    return 0


def _list_upload(context: Context) -> int:
    files, withheld = _upload_files(context.root, context.config)
    size = sum(map(len, files.values()))
    _warn(f"{_count(len(files), 'file')}, {size / 1e6:.1f} MB before compression; nothing was sent")
    for path in withheld:
        _warn(f"{path} is left out: it seems to contain a secret")
    return _report(context, {"files": list(files), "bytes": size, "withheld": withheld}, *files)


def _dry_run(context: Context) -> int:
    if context.flags.get("list_upload"):
        return _list_upload(context)
    session, layout = Session(), _layout(context, Session())
    if transcript := _find_transcript(context, needed=False):
        scan = _scan(context, transcript)
        session, layout = _scan_for_brief(context, lambda: scan, transcript)
    _print_brief(context, session, layout)
    return 1 if context.config_problems else 0


def _list_sessions(context: Context) -> int:
    data, rows = [], [("Session", "Last used", "Turns", "Compactions", "First request")]
    for name, (_, changed, turns, compactions, first_request), _ in _digests(context):
        when = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(changed))
        data.append(
            {"id": name, "time": when, "turns": turns, "compactions": compactions, "first_request": first_request}
        )
        local_time = time.strftime("%Y-%m-%d %H:%M", time.localtime(changed))
        rows.append((name[:8], local_time, str(turns), str(compactions), _clip(first_request, 20)))
    if not data:
        return _report(context, data, f"Claude Code has no session for {context.root}.")
    return _report(context, data, *_table(rows))


def _resume(context: Context) -> int:
    return _print_brief(context, *_session_to_resume(context, "".join(context.words), _current_session()))


def _list_snapshots(context: Context) -> int:
    found = [snapshot._replace(task=_redact(snapshot.task)) for snapshot in _snapshots(context.root, context.config)]
    rows = [(number, s.when, s.trigger, s.session[:8], _clip(s.task, 24)) for number, s in enumerate(found, 1)]
    data = [{"number": number, **snapshot._asdict()} for number, snapshot in enumerate(found, 1)]
    for entry in data:
        del entry["text"]
    if not found:
        return _report(context, data, f"There are no snapshots for {context.root}. One is saved at each compaction.")
    return _report(context, data, *_table([("N", "When", "Trigger", "Session", "Task"), *rows]))


def _chosen(words: Sequence[str], count: int, noun: str, listing: str) -> int:
    """The index of the thing that a number on the command line picks; the first by default."""
    number = "".join(words) or "1"
    if not count:
        raise Problem(f"there are no {noun}s here")
    if not (number.isdecimal() and len(number) < 9 and 1 <= int(number) <= count):
        raise Problem(f"there is no {noun} {number}; `uncompact {listing}` lists them")
    return int(number) - 1


def _show_snapshot(context: Context) -> int:
    found = _snapshots(context.root, context.config)
    snapshot = found[_chosen(context.words, len(found), "snapshot", "snapshots")]
    head, mark, body = snapshot.text.partition("\n## ")  # a pattern to redact may be newer than the snapshot
    snapshot = snapshot._replace(task=_redact(snapshot.task), text=head + mark + _redact(body))
    return _report(context, snapshot._asdict(), _printable(snapshot.text).rstrip("\n"))


# ==== Recall command ==================================================================================================

RECALL_TOKENS = 1500
PAGE_FRAME = 70  # tokens for a page's last line


def _recalled_excerpts(context: Context, query: str) -> Iterator[Excerpt]:
    turn, terms = context.flags.get("turn"), _terms(query)
    if not context.flags.get("all"):
        moments = _moments(_find_transcript(context), lambda moment: _may_be_recalled(moment, terms))
        if any(isinstance(moment.event, LinkLost) for moment in moments):
            context.problems.append("an earlier session that this one came from is missing")
        yield from (excerpt for excerpt in _excerpts(moments) if turn in (None, excerpt.turn))
        return
    if turn:
        raise Problem("--all takes words alone; for one session use --session ID")
    for _, _, excerpts in _digests(context):
        for excerpt in map(Excerpt._make, json.loads(zlib.decompress(excerpts))):
            if not _is_a_recall(excerpt.command):
                yield excerpt


def _page(context: Context, lines: Sequence[str], room: int) -> tuple[slice, dict[str, object], str]:
    """Which lines are on the page asked for, the page's JSON fields, and how to get the next."""
    pages, page = _pages(lines, room), context.flags.get("page", 1)
    if page > max(1, len(pages)):
        raise Problem(f"there is no page {page}; the last is {max(1, len(pages))}")
    shown = slice(sum(map(len, pages[: page - 1])), sum(map(len, pages[:page])))
    more = f"Page {page} of {len(pages)}; add `--page {page + 1}` for more." if page < len(pages) else ""
    return shown, {"page": page, "pages": len(pages)}, more


def _recall_turn(context: Context, room: int) -> int:
    lines, turn = _turn_lines(_recalled_excerpts(context, ""), room), context.flags["turn"]
    if not lines:
        raise Problem(f"this session has no turn {turn}")
    shown, data, more = _page(context, lines, room)
    return _report(
        context, {**data, "turn": turn, "text": "\n".join(lines[shown])}, *lines[shown], *filter(None, [more])
    )


def _recall_words(context: Context, query: str, room: int) -> int:
    hits = [hit._replace(text=_clip(hit.text, room - 30)) for hit in _search(_recalled_excerpts(context, query), query)]
    lines = [f"{hit.session[:8]} t{hit.turn} {hit.speaker}: {hit.text}".lstrip() for hit in hits]
    shown, data, more = _page(context, lines, room)
    data["results"] = [{name: value for name, value in hit._asdict().items() if value != ""} for hit in hits[shown]]
    where, command = "this session", "recall --turn N"
    if context.flags.get("all"):
        where = "this project's sessions (only `--session ID` searches the middle of a long output)"
        command = "recall --session ID --turn N"
    advice = f"`{command}` prints a whole turn." if hits else f"No match in {where}. Try fewer or other words."
    return _report(context, data, *lines[shown], f"{more} {advice}".strip())


def _recall(context: Context) -> int:
    query, room = " ".join(context.words).strip(), max(context.flags.get("max_tokens", RECALL_TOKENS) - PAGE_FRAME, 40)
    if query:
        return _recall_words(context, query, room)
    if "turn" in context.flags:
        return _recall_turn(context, room)
    raise Problem("say what to look for: `uncompact recall WORDS`, or `uncompact recall --turn N`")


# ==== Pin commands ====================================================================================================

MAX_UNPINNED_SESSIONS = 500


def _pin(context: Context) -> int:
    if context.words not in ([], ["list"]):
        _add_pin(context, " ".join(context.words))
    key, pins = _pin_keys(context.root)[0], list(map(_redact, _pins(_pins_file(), context.root)))
    _compose(context, Session(), None, _layout(context, Session()))  # reports the pins that do not fit
    if not pins:
        return _report(context, [], f'Nothing is pinned for {key}. To keep a rule in every brief: uncompact pin "TEXT"')
    listed = [{"number": number, "text": pin} for number, pin in enumerate(pins, 1)]
    rows = [(f"{number:3}", " ".join(pin.split())) for number, pin in enumerate(pins, 1)]
    return _report(context, listed, f"Pinned for {key}:", *_table(rows))


def _set_turn_unpinned(session: Session, turn: int, unpinned: bool) -> None:
    """The turn is stored under the session of the chain that it was said in."""
    name, start = [(name, start) for name, start in session.turns_before.items() if start < turn][-1]
    with _editing(_pins_path(), _pins_file) as stored:
        turns = set(stored["unpinned"].pop(name, ())) - {turn - start}
        if unpinned:
            turns.add(turn - start)
        others = list(stored["unpinned"].items())[1 - MAX_UNPINNED_SESSIONS :]
        stored["unpinned"] = dict([*others, (name, sorted(turns))] if turns else others)


def _unpin_turn(context: Context, turn: int) -> int:
    session = _scan(context, _find_transcript(context)).session
    quotes = Record(session.talk.messages.values()).quotes.values()
    texts = [quote.sentence.text for quote in quotes if _is_struck(quote, [turn]) and quote.sentence.text]
    if not texts:
        raise Problem(f"turn {turn} holds no rule or other words to strike; `uncompact dry-run` shows the turns")
    if not context.flags.get("undo"):
        _set_turn_unpinned(session, turn, unpinned=True)
        return _report(context, {"removed": texts}, *(f'Unpinned: "{text}"' for text in texts))
    if turn not in _layout(context, session).unpinned:
        raise Problem(f"turn {turn} is not unpinned")
    _set_turn_unpinned(session, turn, unpinned=False)
    return _report(context, {"restored": texts}, *(f'Restored: "{text}"' for text in texts))


def _unpin(context: Context) -> int:
    if ("turn" in context.flags) == bool(context.words) or (context.words and context.flags.get("undo")):
        raise Problem("use `uncompact unpin N` for a pin, or `uncompact unpin --turn N [--undo]` for this session's")
    if not context.words:
        return _unpin_turn(context, context.flags["turn"])
    with _editing(_pins_path(), _pins_file) as stored:
        pins = _own_pins(stored, context.root)
        gone = pins.pop(_chosen(context.words, len(pins), "pin", "pin"))
    return _report(context, {"removed": [gone]}, f'Unpinned: "{_printable(gone)}"')


# ==== Audit command ===================================================================================================

_AUDITED = {"rules": "Rules", "todos": "Open todos", "files": "Edited files"}


def _audit_totals(sessions: Sequence[dict[str, Any]]) -> dict[str, Any]:
    reports = [report for session in sessions for report in session["compactions"]]
    totals: dict[str, Any] = {"sessions": len(sessions), "compactions": len(reports)}
    for kind in _AUDITED:
        totals[kind] = {name: sum(report[kind][name] for report in reports) for name in ("total", "summary", "brief")}
    for name in ("questions_after", "todos_completed_later"):
        totals[name] = sum(report[name] for report in reports)
    totals["fact_share"] = _fact_share([*reports, *sessions])
    return totals


def _fact_share(briefs: Sequence[dict[str, Any]]) -> float | None:
    tokens = sum(brief["brief_tokens"] for brief in briefs)
    return round(sum(brief["fact_tokens"] for brief in briefs) / tokens, 3) if tokens else None


def _audit_table(report: dict[str, Any]) -> list[str]:
    rows = [(f"  {name}", *report[kind].values()) for kind, name in _AUDITED.items()]
    return _table([("", "Before it", "Summary kept", "Brief holds"), *rows])


def _audit_lines(session: dict[str, Any]) -> Iterator[str]:
    for number, report in enumerate(session["compactions"], 1):
        yield f"{session['transcript']}: compaction {number}, after turn {report['turn']}"
        yield from _audit_table(report)
        for rule in report["lost_rules"]:
            yield f'  The summary lost t{rule["turn"]}: "{_clip(rule["text"], 80)}"'
        yield ""


def _audit_summary(totals: dict[str, Any], of_all: bool) -> list[str]:
    heading = f"Totals: {_count(totals['compactions'], 'compaction')} in {_count(totals['sessions'], 'session')}"
    if not totals["compactions"]:
        return [
            heading,
            "Nothing to compare until a session has been compacted." + ("" if of_all else " Try `audit --all`."),
        ]
    counts = [
        ("  Questions the model asked after a compaction", totals["questions_after"]),
        ("  Todos open at a compaction and completed later", totals["todos_completed_later"]),
        ("  Share of the briefs' tokens that is fact", f"{totals['fact_share'] or 0:.0%}"),
    ]
    method = "Kept means that two thirds of a fact's word stems are in two neighbouring sentences: a heuristic."
    return [heading, *_audit_table(totals), *_table(counts), method]


def _audit_session(context: Context, path: str) -> dict[str, Any]:
    layout = Layout(context.config.max_tokens, context.config.sections, recall="uncompact recall")
    return {"transcript": path, **_audit(_moments(path, lambda moment: not isinstance(moment.event, Output)), layout)}


def _audit_all(context: Context) -> Iterator[dict[str, Any]]:
    paths = _all_transcripts()
    for number, path in enumerate(paths, 1):
        _show_progress(number, len(paths))
        try:
            yield _audit_session(context, path)
        except Problem as problem:
            context.problems.append(f"skipped: {problem}")


def _audit_command(context: Context) -> int:
    of_all = bool(context.flags.get("all"))
    sessions = list(_audit_all(context)) if of_all else [_audit_session(context, _find_transcript(context))]
    totals = _audit_totals(sessions)
    lines = [line for session in sessions for line in _audit_lines(session)]
    return _report(context, {"sessions": sessions, "totals": totals}, *lines, *_audit_summary(totals, of_all))


# ==== Command line ====================================================================================================


class Command(NamedTuple):
    action: Callable[[Context], int]
    summary: str  # empty for one that help does not list
    flags: str = ""
    operand: str = ""  # WORDS and TEXT take any number of words; any other, one
    example: str = ""


_COMMANDS = {
    "install": Command(_install, "Set the hooks in Claude Code's settings",
        "scope guard no-guard allow-recall no-allow-recall yes dry-run", example="--scope project"),
    "verify-install": Command(_verify_install, "Run the installed hooks on a sample and say what to mend", "json"),
    "uninstall": Command(_uninstall, "Remove the hooks", "scope total yes dry-run", example="--total"),
    "run": Command(_run, "Answer a hook; in a terminal or CI, print the project's brief",
        "timeout transcript session json scope no-allow-recall await-plan handler", example="--mode local"),
    "dry-run": Command(_dry_run, "Print the brief that a compaction would get now",
        "transcript session json list-upload", example="--sections goal"),
    "recall": Command(_recall, "Search all that was said and run in a session",
        "transcript session all turn page json", "WORDS", "retry timeout"),
    "sessions": Command(_list_sessions, "List this project's sessions, newest first", "json"),
    "resume": Command(_resume, "Print a session's brief; by default the one before this", "json", "ID", "3f9c"),
    "pin": Command(_pin, "Keep a rule in every brief for this project, or list the pins",
        "json", "TEXT", '"Never push to main."'),
    "unpin": Command(_unpin, "Remove pin N, or with --turn what you said in a turn",
        "turn undo transcript session json", "N", "--turn 12"),
    "audit": Command(_audit_command, "Show what past compactions lost and the brief keeps",
        "transcript session all json", example="--all"),
    "snapshots": Command(_list_snapshots, "List the snapshots saved at compactions", "json"),
    "snapshots show": Command(_show_snapshot, "Print snapshot N (1, the newest, by default)", "json", "N", "2"),
    "status": Command(_status, "Show hooks, guard, last injection, cache, key and last error", "json"),
    "logs": Command(_logs, "List injections, the guard's questions and failures", "tail json", example="--tail 50"),
    "stats": Command(_stats, "Sum up injections, tokens, cache hits and time", "since json", example="--since 7d"),
    "cache clear": Command(_cache_clear, "Remove graphs and saved scans; pins stay",
        "project json yes", "PATH", "--project"),
    "auth login": Command(_auth_login, "Save a Supermodel API key", "no-browser yes timeout", example="--no-browser"),
    "auth status": Command(_auth_status, "Say where the key comes from and whether it is valid", "json"),
    "auth logout": Command(_auth_logout, "Remove the saved key", "yes"),
    "background": Command(_background, "", "transcript"),
}  # fmt: skip
_GLOBAL_FLAGS = "max-tokens sections mode api-key force-refresh fallback confined debug version help"
_OPPOSED_FLAGS = (
    ("guard", "no-guard"),
    ("allow-recall", "no-allow-recall"),
    ("transcript", "session"),
    ("all", "transcript"),
    ("all", "session"),
)


def _take_command(arguments: Arguments) -> str:
    """The command's name, taken off the front of the words."""
    words = arguments.words
    if arguments.mistakes and "run" in words and words[0] not in _COMMANDS:  # a mistyped flag's value stands before it
        words = ["run"]
    size = 2 if " ".join(words[:2]) in _COMMANDS else 1
    name, arguments.words = " ".join(words[:size]), words[size:]
    if name == "run" and arguments.words == ["#"]:  # from a portable hook under PowerShell
        arguments.words = []
    return name


def _misuses(name: str, arguments: Arguments) -> Iterator[str]:
    """What is wrong with flags and words that are sound in themselves, for this command."""
    command = _COMMANDS[name]
    given = [key.replace("_", "-") for key in arguments.flags]
    for flag in given:
        if flag not in f"{command.flags} {_GLOBAL_FLAGS}".split():
            yield f"{name} takes no --{flag}"
    for one, other in _OPPOSED_FLAGS:
        if one in given and other in given:
            yield f"use --{one} or --{other}, not both"
    most_words = {"": 0, "WORDS": sys.maxsize, "TEXT": sys.maxsize}.get(command.operand, 1)
    if len(arguments.words) > most_words and not arguments.mistakes:
        yield f"too many words after {name}; see `uncompact {name} --help`"


def _parse_command_line(argv: Sequence[str]) -> tuple[str, Arguments]:
    arguments = Arguments(argv)
    name = _take_command(arguments)
    if name in _COMMANDS:
        arguments.mistakes += list(_misuses(name, arguments))
    return name, arguments


def _flag_rows(names: str) -> list[str]:
    flags = {name: _FLAGS[name] for name in names.split()}
    return _table([(f"  --{name} {flag.operand}", flag.summary) for name, flag in flags.items() if flag.summary])


def _usage(name: str) -> str:
    operand = _COMMANDS[name].operand
    return f"{name} [{operand}]" if operand else name


def _listed_commands() -> list[str]:
    return [name for name, command in _COMMANDS.items() if command.summary]


def _command_help(name: str) -> list[str]:
    command = _COMMANDS[name]
    return [
        f"Usage: uncompact {_usage(name)} [flags]",
        "",
        command.summary + ".",
        "",
        "Flags:",
        *_flag_rows(f"{command.flags} {_GLOBAL_FLAGS}"),
        "",
        f"Example: uncompact {name} {command.example}".strip(),
    ]


def _general_help() -> list[str]:
    return [
        "Usage: uncompact COMMAND [flags]",
        "",
        "Gives Claude Code your goal, rules and place in the work back after a compaction.",
        "",
        "Commands:",
        *_table([(f"  {_usage(name)}", _COMMANDS[name].summary) for name in _listed_commands()]),
        "",
        "Flags, before or after any command:",
        *_flag_rows(_GLOBAL_FLAGS),
        "",
        "Examples:",
        "  uncompact install               set it up",
        "  uncompact audit --all           see what compaction lost in your own sessions",
        "  uncompact dry-run               preview the brief",
        "  uncompact recall retry timeout  find what was said",
    ]


def _information(name: str, arguments: Arguments) -> list[str]:
    """The version or the help, if the command line asks for no more than that."""
    if "version" in arguments.flags:
        return [f"uncompact {__version__}"]
    is_empty = not name and not arguments.mistakes
    if name != "help" and "help" not in arguments.flags and not is_empty:
        return []
    topic = " ".join(arguments.words) if name == "help" else name
    return _command_help(topic) if topic in _COMMANDS else _general_help()


def _unknown_command(name: str) -> str:
    family = _nearest(name, ("auth", "cache"))
    near = [known for known in _listed_commands() if known.startswith(f"{family} ")]
    if guess := "` or `".join(near) or _nearest(name, _listed_commands()):
        return f"there is no such command; did you mean `{guess}`?"
    return "there is no such command; see `uncompact --help`"


def _refusal(name: str, arguments: Arguments) -> str:
    """Why a command line is not carried out, or empty. A hook goes on with whatever is right in its own."""
    if "confined" in arguments.flags and name != "recall":
        return "with --confined, only recall runs"
    if name == "run":
        return ""
    if arguments.mistakes:
        return arguments.mistakes[0]
    return "" if name in _COMMANDS else _unknown_command(name)


def _is_silent(name: str, argv: Sequence[str]) -> bool:
    """Whether this is a hook that the Go tool left behind, or one that the user has switched off."""
    if name == "run":
        return "--post-compact" in argv or _is_on("UNCOMPACT_DISABLE")
    return name in _GO_COMMANDS


def _finish(name: str, context: Context | None, problems: Sequence[str]) -> None:
    """Tell each problem once, and log those that nobody may be watching."""
    for problem in dict.fromkeys(map(_quotable, problems)):
        _warn(problem)
        if context and name in ("run", "background"):
            context.log("error", detail=problem)
    if context:
        context.store.close()


def _carry_out(name: str, arguments: Arguments, started: float) -> int:
    """Run a command. This is the one error boundary."""
    flags = {**arguments.flags, "mistyped": bool(arguments.mistakes)}
    if "confined" in flags:
        flags["mode"] = "local"
    context, problems = None, list(arguments.mistakes)
    try:
        context = Context(flags, arguments.words, problems, started)
        if name not in ("status", "verify-install"):  # which report them
            problems += context.config_problems
        return _COMMANDS[name].action(context)
    except (Exception, KeyboardInterrupt) as error:
        if "debug" in flags:
            import traceback

            traceback.print_exc()
        problems.append(_describe(error))
        return 1
    finally:
        _finish(name, context, problems)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status: 0 or 1, never 2, and for `run` always 0."""
    started = time.monotonic()
    argv = sys.argv[1:] if argv is None else argv
    name, arguments = _parse_command_line(argv)
    if lines := _information(name, arguments):
        _say(*lines)
        return 0
    if _is_silent(name, argv):
        return 0
    if refusal := _refusal(name, arguments):
        _warn(_quotable(refusal))
        status = 1
    else:
        status = _carry_out(name, arguments, started)
    return 0 if name == "run" else status


if __name__ == "__main__":
    sys.exit(main())
