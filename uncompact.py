"""Uncompact gives Claude Code the user's goal, rules and place in the work back after a compaction.

The main job: a transcript's rows become events, events fold into a session, the session offers items, and the
items that fit the budget are the brief. Each section below has one job and uses only the sections above it.

    pure     Records           constants, shared records, the one user-facing error
             Text              token estimate, clipping, quoting
             Secrets           redaction
             Pastes            which lines of a message the user wrote themselves
             Checks            which commands are tests, builds or linters, and how they ended
             Transcript        rows to events
             Instructions      which of the user's sentences bind, correct or withdraw
             Session           events folded into the state of the work
             Manifests         what a project's top files say of it
             Map               a project's size, domains and key files
             Ranking           the files likeliest to be needed next
             Brief             what gets the budget
             Recall            a search of all that was said and run
             Audit             what each compaction's summary kept
             Hook settings     the text of a settings file, with our entries added or removed
    I/O      System            paths, atomic writes, config, pins, processes
             Checkouts         repositories and worktrees, read without git
             Git               owns the git process
             Files             a project's own files
             Project           the offline map
             Store             owns sqlite3
             Snapshots         the Markdown file saved at each compaction
             Upload            which files may be sent
             Supermodel        owns the API and urllib
             Installation      the zipapp, and where our hooks are set
    wiring   Briefing          the one path to a brief, for hook, terminal and preview
             Hooks             what `run` does for each event
             Terminal          tables, colours and questions
             Set-up commands   install, uninstall, verify-install, status
             Log commands      logs, stats, cache clear
             Account commands  auth
             Session commands  run, dry-run, recall, pins, snapshots, audit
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
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, lru_cache, partial
from itertools import takewhile
from typing import Any, BinaryIO, NamedTuple

__all__ = ["__version__", "estimate_tokens", "main"]
__version__ = "1.0.0"


# ==== Records =========================================================================================================

SECTIONS = ("goal", "rules", "work", "said", "project")
MAX_UNITS = 9_900  # the client cuts a hook's output at 10,000 UTF-16 units
MAX_LINE = 8 << 20  # bytes in one transcript line; a longer line is skipped
MAX_MESSAGE = 200_000  # characters of one message, outside marked pastes; past it only both ends are read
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
    return int.from_bytes(_id(text), "big") % _PRIME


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


def _sentences(text: str) -> list[str]:
    if _is_plain(text.rstrip(".?")):
        return [text.strip()]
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
    path, folder = path.replace("\\", "/"), folder.replace("\\", "/").rstrip("/")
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
    *"пароль パスワード 密码 密碼 口令 비밀번호".split(),
    *("mot de passe", "mật khẩu", "seed phrase", "recovery phrase"),
)
_SHORT_PASSWORD_WORDS = ("pass", "pwd", "pw", "psk", "mdp")  # they have other meanings
_SECRET_WORDS = {
    **dict.fromkeys(_PASSWORD_WORDS, _PASSWORD_NEEDS),
    **dict.fromkeys(_SHORT_PASSWORD_WORDS, _PASSWORD_NEEDS._replace(stated=Look.NUMBERED)),
    **dict.fromkeys("secret token bearer jeton токен トークン 令牌 토큰 密钥 clave".split(), _TOKEN_NEEDS),
    **dict.fromkeys("key auth salt chave clé schlüssel ключ キー 키".split(), _KEY_NEEDS),
    **dict.fromkeys(("credential", "creds", "login", "log in", "sign in"), _LOGIN_NEEDS),
}
# Before "key" or "token", these say that it opens something.
_CREDENTIAL_KINDS = tuple("api access auth secret private signing encryption master license refresh bot admin".split())
_STAGES = _set("prod production staging stage dev test local live old new base value")  # as in DB_PASSWORD_PROD
# After one of these words, a random string is no secret.
_PUBLIC_LABELS = _set("""id ids uid sid uuid guid sha hash digest checksum integrity commit revision fingerprint etag nonce h
    base public pub publishable rsa ed address version file path name cursor idempotency cache branch
    toolu srvtoolu msg req call chatcmpl price prod cus sub pi ch cs evt acct pk dpl prj""")
_FUNCTION_WORDS = _set("""a an the this that it its my your our their i you we is are was be been not no and or but so
    if when to of in on at by for from with as into via must should can will may has have do does please then""")
# What is said of a password, or stands in its place, without being one.
_NOT_PASSWORDS = _FUNCTION_WORDS | _set("""true false none null nil undefined yes off string str text int bool boolean
    number any bytes varchar char optional required empty blank same wrong right correct incorrect invalid valid weak
    strong long short safe unsafe secure insecure fine ok okay good bad set unset hidden unknown known sent gone lost
    there here below above mandatory necessary plain plaintext public private new old different stale random unique
    input field value prompt stdin env vault ask reset shown forgotten broken too also now still what todo tbd n/a
    redacted placeholder bcrypt scrypt skip continue later cancel stop done sure thanks nope yeah yep proceed""")

_VENDOR_PREFIXES = tuple(
    """sk- smsk_ sk_live_ sk_test_ rk_live_ rk_test_ whsec_ sb_secret_ ghp_ gho_ ghu_ ghs_ ghr_ github_pat_ glpat-
    xoxb- xoxp- xoxa- xapp- pypi-AgE AIza ya29. SG. dop_v1_ shpat_""".split()
)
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
            (?!\d+[?\#]) ([^\s/"`]{1,200}) @""",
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
        ("mysql", "mariadb", "sshpass", "mongo", "login ", "redis-cli", "sqlcmd", "ldap", "zip "),
        r"""(?: (?:mysql|mariadb)\w{0,5}          (?:\ [^\s|;&]{1,60}){0,8}? \ -p(?!\ )
              | (?:sshpass|\ login|mongo\w{0,7})  (?:\ [^\s|;&]{1,60}){0,8}? \ -p\ ?
              | redis-cli                         (?:\ [^\s|;&]{1,60}){0,8}? \ -a\ ?
              | (?:sqlcmd|zip)                    (?:\ [^\s|;&]{1,60}){0,8}? \ -P\ ?
              | ldap[a-z]{3,6}                    (?:\ [^\s|;&]{1,60}){0,8}? \ -w\ ?
            ) ["']? (?![$<{\[-]|\d+:\d) ([^\s"'`]{3,})""",
    ),
)

_NOT_A_VALUE = r"""(?x)
      [<{\[(] | [$%]\W | \$[A-Z_][A-Z0-9_]*(?![a-z]) | \$[A-Za-z_:]+$ | %\w+%?$ | [*&@:!\#-]{1,2}[A-Za-z_.-]+$
    | .*(?: \.\.\. | … | \*\*\* | (?i:xxxx) | \$\{ | \{\{ | :// | \[redacted )  # a placeholder, or an address
    | (?: ~ | \.{1,2} )?/[A-Za-z.]?[a-z_.-]*(?:/|$) | [A-Z]:\\ | [\w.-]+(?:/[a-z_.-]+)+/?$  # a path
    | [\w./@+-]+\.[a-z]{1,7}(?::\d+)*$  # a file, a host or an e-mail address
    | [A-Za-z_]\w*(?: (?:\??\.|::|->)[A-Za-z_]+ )+!?$  # an attribute
    | [&*]?[A-Za-z_][\w.:!?]*(?: [(\[{] | <[A-Za-z] )  # a call, an index or a generic type
    | (?i: argon|sha|md|base|utf|oauth|auth|pbkdf|aes|rsa|[her]s|ed|x|u?int|[uif]|float|ipv|ntlmv|v )-?\d+[a-z]{0,2}$
    | \d{1,4}-?[a-z]+$  # a quantity
"""
_TIE = r"""(?x)
    (?P<mark>
        ["'`\]*]{0,3} (?: :\ ?[&A-Za-z][\w.\[\]' ]{1,20}? | \ +string )? [ \t]{0,40} (?: := | => | =(?!=) )  # with a type
      | ["']? ,? \s{1,40} ["']?value["']?\ ?[:=]  # Kubernetes: a name, then its value
      | ["'], (?=\ ?["'])  # define('NAME', 'value')
      | >(?=[^<>\s]{1,200}</)  # XML
      | \ {0,40}\| (?=\ {0,40}[^\s|]{1,200}\ {0,40}\|)  # a table
      | (?: \ (?:for|to|of|on|de|für) (?:\ [^\s:=,]{1,30}){1,4}? )?  # "the password for the VPN is"
        (?: ["'`*]{0,3}\ ?[:：](?!:)\*{0,2} (?:\ ?\r?\n){0,2} | \ (?:is|was|to|ist|lautet|es|est|é|è|[—–→-])(?:\ now)?:?\  )
      | \ ?[は是为는은]
    )?
    [ \t]{0,40}
    (?: [bru]?(?P<quote>["'`]) (?P<quoted>(?:(?!(?P=quote)).){1,500}) (?P=quote)
      | ["'`“「]? (?P<bare>[^\s"'`”\u3000-\ud7ff\uff00-\uffef]{1,200}) )
"""
_CLAUSE_END = r"""(?x) 
    ["'`.,:;!)]* [ \t]* (?: $ | [\r\n|\#(—。] | (?<=[.,:;!)]\ ) | \w+[:=] | (?:and|but|for|if|so|on|by)\b )
"""
_OPAQUE_LENGTH = 12  # characters; a shorter value is too short to tell
_LONG_VALUE = 200  # characters of a bare value that are judged
_NAME_REACH = 60  # characters on each side of a name in which a value is near it
_ALPHANUMERIC = bytes(byte if bytes([byte]).isalnum() else ord(" ") for byte in range(256))  # all else to spaces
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


def _word_look(value: str) -> int:
    """The look of a value that is neither code nor opaque, by the kinds of characters in it."""
    if _pattern(r"[\w!][!@#$%^&*+?~]+\w|\d[!@#$%^&*?]|^[!@#$%^&*].*\d|[a-z][@#$%^&]$").search(value):
        return Look.MIXED
    # Words with one short number among them, as in `my-cert-v2` and `LoginFormV2`, are a name.
    words = [part for part in _name_parts(value) if part.isalpha()]
    digits = sum(map(str.isdigit, value))
    if not words or not digits or (digits == 1 and len(words) > 2 and min(map(len, words[:-1])) > 2):
        return Look.WORD
    has_both_cases = value not in (value.lower(), value.upper())
    if has_both_cases and len(value) >= 8 and _pattern(r"[A-Za-z]\d{3}|\d[a-z]|\d[A-Z].*\d").search(value):
        return Look.MIXED  # but Windows11 is only numbered
    if len(value) >= 6 and (value.isalnum() or (has_both_cases and digits > 1)):
        return Look.NUMBERED
    return Look.WORD


@lru_cache(maxsize=256)
def _look(value: str) -> int:
    if len(value) < 3 or value.lower() in _NOT_PASSWORDS or not any(map(str.isalnum, value)):
        return Look.CODE
    if _pattern(_NOT_A_VALUE).match(value):
        return Look.CODE
    if " " in value:
        return Look.WORD
    if len(value) >= _OPAQUE_LENGTH and _is_opaque(value):
        return Look.OPAQUE
    return _word_look(value)


def _is_labelled_public(text: str, start: int) -> bool:
    """Whether the word before `start` says that a hash or an id follows."""
    before = text[max(0, start - 30) : start].rpartition("\n")[2]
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
    whole_run = r"(?a)(?:(?<=\\n)|(?<![\w+/\\%-]))[A-Za-z0-9][\w+/-]{23,200}={0,2}(?![\w+/-]|\.[a-z])"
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


def _is_in_identifier(character: str) -> bool:
    return character.isascii() and (character.isalnum() or character in "_-")


def _name_needs(head: str, word: str, tail: str) -> Needs | None:
    """What a secret's word means in the identifier `head + word + tail`, if anything."""
    needs = _SECRET_WORDS[word]
    rest = {part.lower() for part in _name_parts(tail) if part.isalpha()} - _STAGES if tail else set()
    if rest & _PUBLIC_LABELS or head.lower().rstrip("_- ").endswith(("public", "publishable", "idempotency")):
        return None
    if rest:  # PASSWORD_HASHER is about a password
        return _KEY_NEEDS
    is_qualified = head.lower().rstrip("_- ").endswith(_CREDENTIAL_KINDS)
    if (word in ("key", "token") and is_qualified) or (word == "secret" and head.endswith("_")):
        return _CREDENTIAL_NEEDS
    if word in _SHORT_PASSWORD_WORDS and head.endswith("_") and head.isupper():
        return _PASSWORD_NEEDS
    return needs


def _name_at(text: str, start: int, word: str) -> SecretName | None:
    """The name around a secret's word, unless that is only part of another word, as in "keyboard" or "bypass"."""
    end = start + len(word)
    if word == "credential" and text[end : end + 1] in ("s", "S"):
        end += 1
    tail = "".join(takewhile(_is_in_identifier, text[end : end + 30]))
    if word.isascii() and tail[:1].isalpha() and tail[0].isupper() == text[end - 1].isupper():
        return None
    before = text[max(0, start - 30) : start]
    head = "".join(takewhile(_is_in_identifier, reversed(before)))[::-1]
    is_glued = head[-1:].isalpha() and (text[start].islower() or head[-1].isupper())
    if is_glued and len(word) <= 4 and word.isascii() and not head.lower().endswith((*_CREDENTIAL_KINDS, "db", "ssh")):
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
    if not mark:
        return name.startswith("--")
    if mark == "=":
        return True
    describes = _pattern(r"[a-z-]{3,}(?:ed|ing|ly|[ai]ble|ive|less|only)$|[a-z]+_[a-z_]+$|\d{1,3}$").match(value)
    ends_clause = _pattern(_CLAUSE_END).match(tie.string, tie.start("bare") + len(value))
    return bool(ends_clause) and not describes and not mark.endswith((" to ", "- ", "|"))


def _quoted_secret(tie: re.Match[str], name: str, needs: Needs) -> Secret | None:
    value = tie["quoted"]
    look = _look(value)
    if look == Look.WORD:
        is_label = " " in value and not _FUNCTION_WORDS.isdisjoint(value.lower().split())
        is_listed = (tie["mark"] or "").endswith(",") and not name.isupper()
        is_mentioned = not tie["mark"] and tie["quote"] == "`"
        if is_label or is_listed or is_mentioned or _is_stand_in(name, value):
            return None
    least = needs.literal if tie["mark"] else needs.stated
    return Secret(*tie.span("quoted")) if look >= least else None


def _bare_secret(tie: re.Match[str], name: str, needs: Needs) -> Secret | None:
    value, start = _trimmed(tie["bare"]), tie.start("bare")
    look = _look(value)
    is_literal = tie["mark"] == ">" or (tie["mark"] == "=" and (name.isupper() or not name.isidentifier()))
    is_literal = is_literal or (tie["mark"] == "=" and tie.string.endswith(("?" + name, "&" + name), 0, tie.start()))
    if look < (needs.literal if is_literal else needs.stated):
        return None
    if look == Look.WORD and (_is_stand_in(name, value) or not (is_literal or _is_given(tie, name, value))):
        return None
    end = start + len(value)
    if len(value) == _LONG_VALUE and (rest := _pattern(r"""[^\s"'`]+""").match(tie.string, end)):
        end = rest.end()
    return Secret(start, end, maybe_variable=not is_literal and look < Look.OPAQUE and value.isidentifier())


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
    """Secrets in the sentence around a name, as in "log in as bob with Hunter2024!". Hashes and UUIDs stay."""
    stops = _pattern(r"\n|[.?;] |\[redacted\]")
    before = stops.split(text[max(0, name.start - _NAME_REACH // 2) : name.start])[-1]
    after = stops.split(text[name.end : name.end + _NAME_REACH])[0]
    hash_or_uuid = _pattern(r"(?i)[0-9a-f]{7,12}|[0-9a-f]{40}|[0-9a-f]{8}-[0-9a-f-]{27}")
    for secret in _loose_secrets(text, name.start - len(before), name.end + len(after), name.needs.near):
        is_name = secret.start <= name.start < secret.end
        if not is_name and not hash_or_uuid.fullmatch(text, secret.start, secret.end):
            yield secret


def _named_secrets(text: str, lower: str) -> Iterator[Secret]:
    covered = 0
    for name in _secret_names(text, lower):
        if name.start < covered:
            continue
        if secret := _tied_secret(text, name):
            covered = secret.end
            yield secret
        elif not text.startswith(REDACTED, text.find("[", name.end, name.end + _NAME_REACH)):
            yield from _secrets_near(text, name)


def _lower_in_place(text: str) -> str:
    """Lower case with every character where it was: "İ" alone would become two."""
    return text.replace("İ", "i").lower()


def _find_secrets(text: str) -> Iterator[Secret]:
    """Every secret in a text, in no order. They may overlap."""
    for pattern in _user_patterns:
        yield from (Secret(*match.span()) for match in pattern.finditer(text) if match[0])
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
    return _hide(text, _find_secrets(text))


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
    ending = question[-600:]
    if not _secret_names(ending, _lower_in_place(ending)):
        return
    for sentence in _sentences(ending)[-4:]:
        for name in _secret_names(sentence, _lower_in_place(sentence)):
            yield name.needs.stated if _asks_for(sentence, name) else name.needs.near


def _redact_answer(question: str, answer: str) -> str:
    """`answer` redacted, knowing that it replies to `question`, which may have asked for a password or a token."""
    answer = _redact(answer)
    least = min(_answer_needs(question), default=None)
    if least is None:
        return answer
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


def _is_machine_line(line: str) -> bool:
    """Whether a line of a message looks like a log, a trace, a diff, code or quoted text."""
    return bool(
        _pattern(
            r"\s{0,9}(?:[>$│|⎿●⏺❯✗✓×{}]|//|# [a-z]|/\*|@@|\+\+\+|at \S{1,99} \(|File \"|Traceback|E {3}|npm (?:WARN|ERR"
            r"|warn|err)"
            r"|\[?\d\d(?:\d\d)?[-:/]\d\d[-:/]\d\d|\[(?:\w{2,12}|[\d. ]{3,14})\] (?![Dd]o|[Nn]ever)|\S{1,200}:\d+[:)]"
            r"|(?i:[\w.]{0,40}(?:error|warning|exception)|fatal|panic|hint|help|remote|usage|info"
            r"|debug)(?:\[\w{1,9}\])?:"
            r"|(?:ERROR|WARN(?:ING)?|INFO|DEBUG|FAIL(?:ED)?|PASS(?:ED)?)\b|(?:def|class|func|fn|const"
            r"|import) \S{1,60}(?:$|[ (:]\W))"
            r"|(?: {4}|\t)\s{0,40}[^\s\d*•-]"
        ).match(line)
    ) or line.rstrip().endswith(("{", ");", "};"))


def _paste_pointer(lines: Sequence[str]) -> str:
    first = next((line for line in lines if line.strip() and "```" not in line), "")
    return f"[paste, {_count(len(lines), 'line')}: {_clip(_quotable(first[:2000]), 24)}]"


def _without_pastes(text: str) -> tuple[str, str]:
    """A message as (what to quote, with long pastes as pointers; the lines that the user wrote themselves)."""
    if "\n" not in text and ":" not in text and "`" not in text and text[:1].isalpha():
        return text, text
    shown: list[str] = []
    own: list[str] = []
    for kind, lines in _runs(text.replace("\\\n", "\n")):
        if kind == "own":
            own += lines
        elif kind == "paste":  # what is typed right after a paste often lands inside it
            own += [line for line in "\n".join(lines).rstrip().split("\n")[-1:] if not _is_machine_line(line)]
        long = kind in ("machine", "paste") and (len(lines) > 5 or sum(map(len, lines)) > 400)
        shown += [_paste_pointer(lines)] if long else lines
    return "\n".join(shown), "\n".join(own)


# What stands before a colon when the words after it are someone else's, or a text that the user wants written.
_RELAYING = (
    r"(?i)(?<!\bi)(?<!\bwe)(?<!\byou)(?<!\bit)(?<!\bas)(?<!ve)(?<!error)(?<!log)(?<!just)(?<!already)(?<!that) "
    r"(?:said|says|wrote|writes|suggest(?:ed|s)|recommend(?:ed|s)|replied|answered|sent (?:me|us|this))\b[^:]{0,60}:"
    r"|\b(?:got this|e-?mail|(?<!error )message|reply|answer|letter) (?:back )?from (?!now|me\b)[^:]{1,60}:"
    r"|(?P<dictated>\b(?:text|message|label|banner|copy|title|tooltip|wording|string|prompt) to|(?:should|to) "
    r"(?:say|read)|\btranslate\b[^:]{0,40}):"
)


def _relayed_lines(following: Sequence[str]) -> int:
    """How many lines are the relayed text: a letter up to its sign-off, else a paragraph. Machine output is neither."""
    start = next((index for index, line in enumerate(following) if line.strip()), 0)
    if following and following[start].lower().startswith(("hi ", "hi,", "hello", "dear ", "hey ")):
        closing = ("regards", "best", "kind regards", "thanks", "cheers", "sincerely")
        start = next((index for index, line in enumerate(following) if line.lower().startswith(closing)), start)
    paragraph = takewhile(
        lambda line: line.strip() and "```" not in line and not _is_machine_line(line), following[start:]
    )
    return start + len(list(paragraph))


def _runs(text: str) -> Iterator[tuple[str, list[str]]]:
    """A message's lines in runs: `own`, `relayed`, `machine` (fenced, or like a log) or `paste` (so marked)."""
    parts = _pattern(r"</?pasted_content\b[^<>]{0,60}>").split(text) if "pasted_content" in text else [text]
    if not "".join(parts[::2]).strip():
        parts = ["\n".join(parts)]  # a paste with nothing around it is the message
    for index, part in enumerate(parts):
        if index % 2:
            yield "paste", part.strip().split("\n")
            continue
        kind, run, fenced = "own", list[str](), False
        lines, relayed_to = part.splitlines(), 0
        for number, line in enumerate(lines, 1):
            fence = line.count("```") % 2 == 1
            if fence and not fenced and line.partition("```")[0].strip():  # the user's words, then the fence opens
                yield kind, run
                kind, run, line = "own", [line.partition("```")[0]], "```"
            now = "machine" if fenced or fence or _is_machine_line(line) else "own" if line.strip() else kind
            fenced ^= fence
            if number <= relayed_to:
                now = "relayed" if now == "own" else now
            elif now == "own" and line.rstrip().endswith(":") and _pattern(_RELAYING).search(line[-200:]):
                relayed_to = number + _relayed_lines(lines[number : number + 60])
            if now != kind:
                yield kind, run
                kind, run = now, []
            run.append(line)
        yield kind, run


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
_TARGETS = {
    **dict.fromkeys("test tests nextest spec e2e check ci verify".split(), "test"),
    **dict.fromkeys("lint vet clippy typecheck type tsc analyze".split(), "lint"),
    **dict.fromkeys("build compile all package assemble".split(), "build"),
}
_WRAPPERS = _set("""env time timeout sudo nice uv uvx poetry pipenv pdm hatch bundle npx bunx exec run dlx coverage
    python python3 py xvfb-run do then""")
_NOT_A_RUN = _set("""--version --help install --write --collect-only --co --fixtures --no-run --list -list --listTests
    --list-tests --dry-run --showConfig -DskipTests""")
_QUIET_FLAGS = ("-v", "-q", "-x", "-s", "--tb", "--no-", "--verbose", "--quiet", "--color", "--reporter", "-count",
                "--silent", "--noEmit", "--run", "--all", "--workspace", "-j", "-race",
                "-timeout", "--maxfail")  # fmt: skip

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
_FAILURE_SIGNS = (
    r"(?m)^FAIL|\b[1-9]\d{0,5} (?:failed|failing|errors?\b)|^error(?:\[\w{1,9}\])?:|\*\*\* .{0,200}Error"
    r"|BUILD FAIL|Build FAILED|ELIFECYCLE|^npm (?:ERR!|error)|task failed|^panic:"
)


class Check(NamedTuple):
    """One test, build or lint command, cut out of a shell line."""

    command: str
    tool: str
    kind: str  # test, lint or build
    folder: str  # where the line went with `cd`
    scope: tuple[str, ...]  # the arguments that narrow it; none when it checks everything


def _check(words: list[str], folder: str) -> Check | None:
    start = 0
    while start < len(words):
        word = words[start].rpartition("/")[2]
        handed_on = word in _TASK_RUNNERS and words[start + 1 : start + 2] in (["exec"], ["dlx"])
        wraps = word in _WRAPPERS or word.startswith("python3.") or "=" in words[start] or word[:1] in "-0123456789"
        if not (wraps or handed_on):
            break
        start += 1
    else:
        return None
    tool, rest = word, [word for word in words[start + 1 :] if word not in ("run", "--")]
    kind = _CHECKERS.get(tool)
    if tool in _TASK_RUNNERS or tool in _TOOLCHAINS:
        if (rest[:1] and rest[0] in ("install", "i", "add", "remove", "get")) or (tool, rest[:1]) == ("npm", ["ci"]):
            return None
        for word in rest[:4]:
            name = word.lstrip("-").replace("-", ":").replace("_", ":").partition(":")[0]
            if (kind := _TARGETS.get(name) or _CHECKERS.get(word)) and (
                word[0] != "-" or word in ("--test", "--build")
            ):
                kind = "build" if (tool, word) == ("cargo", "check") else kind
                tool, rest = word if word in _CHECKERS else tool, [w for w in rest if w != word or ":" in w or "-" in w]
                break
        else:
            kind = "build" if tool == "make" and all(word[0] == "-" for word in rest) else None
    if not kind or not _NOT_A_RUN.isdisjoint(rest) or (tool == "make" and "-n" in rest):
        return None
    scope = [
        word.strip("\"'").removeprefix("./").removesuffix("...").rstrip("/")
        for word in rest
        if not word.startswith(_QUIET_FLAGS)
    ]
    return Check(" ".join(words), tool, kind, folder, tuple(word for word in scope if word not in ("", ".", "check")))


@lru_cache(256)
def _checks(line: str) -> tuple[tuple[Check, ...], bool]:
    """The checks in a shell line, and whether the line's exit status is theirs alone."""
    line = line.partition("<<")[0][:2000].replace("\\\n", " ").replace("2>&1", "").strip()
    checks, folder, alone = [], "", True
    words: list[str] = []
    for word in (*_pattern(r"""(?:[^\s"';&|()]|"[^"]*"|'[^']*')+|&&|[;&|\n]""").findall(line), "&&"):
        if word not in ("&&", ";", "&", "|", "\n"):
            words += [word] if ">" not in word and words[-1:] != [">"] else [">"] if word.endswith(">") else [""]
            continue
        words = [word for word in words if word not in ("", ">")]
        if words[:1] == ["cd"]:
            folder = "".join(words[1:2])
        elif check := _check(words, folder):
            checks.append(check)
        elif words:
            alone = False
        alone &= word == "&&"
        words = []
    return tuple(checks), alone


def _verdicts(line: str, output: str, failed: bool) -> list[tuple[Check, tuple[str, ...] | None]]:
    """Each check that a shell line proves something about, with its failing names, or None if it passed.

    A pipe hides the exit status and another command may own it, so then only the output counts.
    """
    checks, alone = _checks(line)
    if not checks or (alone and not failed):
        return [(check, None) for check in checks]
    output = _printable(output if len(output) < 100_000 else output[:50_000] + output[-50_000:])
    names = {
        name: kind
        for kind, hint, pattern in _FAILURE_NAMES
        if hint in output
        for name in _pattern(pattern).findall(output)
    }
    if not (names or alone or _pattern(_FAILURE_SIGNS).search(output)):
        return [] if failed else [(check, None) for check in checks]
    blamed = [check for check in checks if check.kind in names.values()] or checks
    command = " && ".join(check.command for check in blamed)  # of several, it is not known which one failed
    return [(blamed[-1]._replace(command=command), tuple(names)[:50])]


def _still_failing(old: Check, names: Sequence[str], new: Check) -> list[str] | None:
    """The names of an earlier failure that a later run did not repeat, or None if it ran all of them again."""
    runner = new.tool in _TASK_RUNNERS or old.tool in _TASK_RUNNERS
    same_job = old.kind == new.kind or (old.kind, new.kind) == ("build", "test")
    if not same_job or not (old.tool == new.tool or (runner and old.kind == new.kind)):
        return list(names)
    if old.folder and new.folder and os.path.basename(old.folder) != os.path.basename(new.folder):
        return list(names)
    inside = tuple(part + mark for part in new.scope for mark in "/:")
    narrowed = [place for place, part in enumerate(new.scope) if part in ("-k", "-run", "-t", "-m")]
    if all(part in old.scope for part in new.scope) or (
        old.scope and not narrowed and all(part in new.scope or part.startswith(inside) for part in old.scope)
    ):
        return None
    ran = new.scope[narrowed[0] + 1 : narrowed[0] + 2] if narrowed else new.scope
    parts = [piece.strip("^$") for part in ran for piece in part.split("|") if len(piece) > 3 and piece[0] != "-"]
    left = [name for name in names if not any(part in name for part in parts)]
    return left if left or not names else None


# ==== Transcript ======================================================================================================


class Event(NamedTuple):
    """One thing that happened. What `text`, `about`, `state` and `items` hold depends on `kind`:

    prompt, queued   text: the user's words, at the start of a turn or during one
    command          text: a slash command without arguments
    refusal          text: the user's reason; about: the call; state: refused, stopped or plan
    answer           text: the user's answer; about: the question
    handover         text: a plan that the client made the session's first prompt
    unsaid           the user's words at `at` were taken back, or are about to arrive another way
    reply            text: the assistant's
    edit             text: a path
    todos            items: (id, text, status) for the whole list; `todo` has them for one, empty where unchanged
    check            items: a verdict of `_verdicts`
    job              about: the id of background work; text: what it is; state: started or ended
    plan             text: the plan; about: its file; state: draft, rejected or approved
    mode             state: the permission mode
    place            text: the directory; about: the branch
    interrupt, compaction, skipped (a line past the limit)
    output, summary  only for `Reader(keep=…)`; output has about: the command
    """

    kind: str
    at: int  # the row's byte offset, which also serves as its id
    turn: int
    text: str = ""
    about: str = ""
    state: str = ""
    items: Sequence[Any] = ()


class Rewound(Exception):
    """A rewind reaches back before the place where this reader started; read again from the top."""


# Texts that the client puts in the user's role.
_CLIENT_OPENINGS = (
    "<local-command-", "<bash-", "<task-notification", "<agent-notification", "<teammate-message", "<tick>",
    "<cross-session-message", "<channel ", "<scheduled-task", "<ci-monitor", "<original-goal-and-constraints>",
    "[Request interrupted by", "[Image: ", "[Uncompact]", "[SYSTEM NOTIFICATION", '{"task_id"', "Tool loaded.",
    "Caveat: The messages below", "This session is being continued from", "Operation stopped by hook",
    "Stop hook feedback:", "SessionStart hook ", "SessionStart:", "Base directory for this skill:",
    "Unknown slash command:", "Unknown skill:", "Continue from where you left off.", "API Error:",
    "Another Claude session sent a message",
)  # fmt: skip
_CLIENT_TAGS = ("system-reminder", "ide_opened_file", "ide_selection", "ide_diagnostics", "user-prompt-submit-hook",
                "session-start-hook", "system_instruction", "system-instruction", "task-notification")  # fmt: skip
_CLIENT_COMMANDS = _set("""add-dir agents bashes branch btw bug chrome clear color compact config context copy cost
    doctor effort exit export fast feedback fork help hooks ide login logout mcp memory model output-style permissions
    plugin plugins quit release-notes reload-plugins rename resume rewind sandbox skills stats status statusline tasks
    terminal-setup theme todos upgrade usage vim""")
_REFUSALS = (
    "The user doesn't want to proceed with this tool use",
    "The user doesn't want to take this action",
    "Permission for this tool use was denied",
)
_HANDOVER = "Implement the following plan:"
_EDIT_TOOLS = _set("Edit Write MultiEdit NotebookEdit")
_JOB_TOOLS = _set("BashOutput TaskOutput AgentOutputTool KillShell KillBash TaskStop")
_PLAN_TOOLS = _set("ExitPlanMode exit_plan_mode")
_TOOLS_THAT_MATTER = _EDIT_TOOLS | _JOB_TOOLS | _PLAN_TOOLS | {
    "Bash", "PowerShell", "TodoWrite", "TaskCreate", "TaskUpdate", "TaskList", "AskUserQuestion", "EnterPlanMode",
    "Agent", "Task"}  # fmt: skip
_SPELT_TOOLS = {tool.encode(): tool for tool in _TOOLS_THAT_MATTER}
# How the client usually starts a row of the main conversation that holds a tool's result (group 1: the call's id), a
# call (its id, tool and file) or the assistant's text. A quote in a JSON string is escaped, so no text can imitate it.
_USUAL_ROW = (
    rb'\{"parentUuid":[^,]*,"isSidechain":false,[^{]*(?<="message":)\{(?:'
    rb'"role":"user","content":\[\{"(?:type":"tool_result",")?tool_use_id":"([^"]+)"|(?!"role":"user")'
    rb'[^\[]*(?<="content":)\[\{"type":"(?:tool_use","id":"([^"]*)","name":"([^"]+)","input":'
    rb'(?=\{(?:"replace_all":false,)?"file_path":"([^"\\]*)"|)|text","text":))'
)
_NOWHERE = b"\n\n"  # in no line
_UNUSED_ROWS = (b'{"type":"api-request', b'{"type":"file-history-snapshot"')  # large, so not even parsed
_UNUSED_ATTACHMENT = b'"attachment":{"type":"prompt_snapshot"'


def _between(text: str, tag: str) -> str:
    return text.partition(f"<{tag}>")[2].partition(f"</{tag}>")[0].strip()


def _content_text(content: object) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(_text(_object(block).get("text")) for block in _array(content))


def _without_client_tags(text: str) -> str:
    """`text` less the elements that the client adds at the start of a line or at the very end."""
    for tag in _CLIENT_TAGS if "<" in text else ():
        head, *rest = text.split(f"<{tag}>")
        kept = [head]
        for part in rest:
            _, closed, after = part.partition(f"</{tag}>")
            inline = kept[-1].rstrip(" ")[-1:] not in ("", "\n", ">") and after.partition("\n")[0].strip()
            kept.append(after if closed and not inline else f"<{tag}>{part}")
        text = "".join(kept)
    return text.strip()


def _typed(content: object) -> str:
    """What the user typed in a message's content, a slash command as `/name arguments`; empty if nothing."""
    if not isinstance(content, str):
        return "\n".join(filter(None, [_typed(_text(_object(block).get("text"))) for block in _array(content)]))
    text = _without_client_tags(content)
    if text.startswith(_CLIENT_OPENINGS) or content.lstrip().startswith("<task-notification"):
        return ""
    if text.startswith("<command-"):
        text = f"/{_between(text, 'command-name').lstrip('/')} {_between(text, 'command-args')}".strip()
    elif text.startswith("<user-memory-input>"):
        text = _between(text, "user-memory-input")
    return "" if text[:1] == "/" and text.split(None, 1)[0][1:] in _CLIENT_COMMANDS else text


def _is_human(row: dict[str, Any]) -> bool:
    origin = row.get("origin")
    return not (
        row.get("isMeta")
        or row.get("isVisibleInTranscriptOnly")
        or row.get("promptSource") == "system"
        or (origin and _object(origin).get("kind", "human") != "human")
    )


def _refusal_reason(row: dict[str, Any], output: str) -> str | None:
    """The user's reason for refusing a call (empty if they gave none), or None if the error is no refusal."""
    if output.startswith(_REFUSALS):
        reason = _pattern(r"(?:[Tt]he user said|reason for the rejection):").split(output, maxsplit=1)[1:]
        said = "".join(reason).partition("\n\nNote: The user")[0]
        return _text(row.get("userFeedback")) or _without_client_tags(said)
    if _object(row.get("permissionDecision")).get("source") == "user_reject":
        return output  # through the SDK, the bare message
    return _text(row.get("userFeedback")) if row.get("toolDenialKind") == "user-rejected" else None


def _is_plan_file(path: str) -> bool:
    folders = path.replace("\\", "/").split("/")[-3:-1]
    return path.endswith(".md") and folders[1:] == ["plans"] and "claude" in folders[0] and folders[0][0] == "."


class Reader:
    """Reads a transcript's rows into events, in one pass, from the top or from where an earlier reader stopped.

    Most bytes are tool output that the brief never uses, so `_skim` settles what it can without parsing. With
    `keep`, texts are whole, outputs and summaries are events too, and only the events that it accepts are kept.
    """

    def __init__(self, file: BinaryIO, keep: Callable[[Event], bool] | None = None) -> None:
        self.file, self.keep = file, keep
        self.events: list[Event] = []
        self.offset = 0
        self.turn = 0
        self.rows = 0  # parsed; none means that this is no transcript
        self.busy = False  # the assistant has not had the last word
        self.rooted = False  # a second prompt without a parent would replace the first
        self.where = ["", ""]
        self.queue: list[list[int]] = []  # [offset, fingerprint, still waiting] of messages typed mid-turn
        self.seen: set[int] = set()  # fingerprints of rows, and of prompts' parents
        self.calls: dict[bytes, tuple[int, str, dict[str, Any] | None]] = {}  # id: row offset, tool, input if parsed
        self.forks: dict[int, tuple[int, int]] = {}  # a prompt's parent: events and turns before that prompt
        self.resumed = False
        self.spelt, self.spelt_at = _NOWHERE, 0  # `where` as the rows spell it, and its place in the last one
        self._decode = json.JSONDecoder().raw_decode

    _SAVED = ("offset", "turn", "rows", "busy", "rooted", "where", "queue")

    def save(self) -> dict[str, Any]:
        """All that `resume` needs besides `seen`; it holds none of the user's words."""
        return {
            **{name: getattr(self, name) for name in self._SAVED},
            "calls": {name.decode("latin-1"): call[0] for name, call in list(self.calls.items())[-200:]},
        }

    def resume(self, saved: dict[str, Any], seen: Iterable[int]) -> None:
        for name in self._SAVED:
            setattr(self, name, saved[name])
        self.calls = {name.encode("latin-1"): (at, "", None) for name, at in saved["calls"].items()}
        self.seen, self.resumed = set(seen), True

    def read(self, deadline: float = NEVER) -> bool:
        """Add the rest of the file to `events`; False if the deadline came first."""
        self.file.seek(self.offset)
        readline, usual_row, clock_at = self.file.readline, re.compile(_USUAL_ROW).match, self.offset + (1 << 20)
        while line := readline(MAX_LINE):
            usual = usual_row(line) if line[-2:] == b"}\n" else None
            if usual and (
                self._skim_result(line, usual) if usual.lastindex == 1 else self._skim_assistant(line, usual)
            ):
                self.offset += len(line)
            elif not self._take(line):
                break  # still being written
            if self.offset > clock_at:
                clock_at = self.offset + (1 << 20)
                if time.monotonic() > deadline:
                    return False
        return True

    def _take(self, line: bytes) -> bool:
        """Parse a line, or pass over it; False if it has no end yet."""
        size, whole = len(line), line[-1:] == b"\n"
        if size == MAX_LINE and not whole:
            while not whole and (line := self.file.readline(1 << 20)):
                size, whole = size + len(line), line[-1:] == b"\n"
            if whole:
                self._emit("skipped")
        elif not line.startswith(_UNUSED_ROWS) and line.find(_UNUSED_ATTACHMENT, 0, 200) < 0:
            whole |= self._parse(line)
        self.offset += size * whole
        return whole

    def _emit(
        self,
        kind: str,
        text: str = "",
        about: str = "",
        state: str = "",
        items: Sequence[Any] = (),
        at: int | None = None,
    ) -> None:
        # In a third of the time of Event(…), which a large transcript feels.
        event = tuple.__new__(Event, (kind, self.offset if at is None else at, self.turn, text, about, state, items))
        if not self.keep or self.keep(event):
            self.events.append(event)

    def _skim_assistant(self, line: bytes, usual: re.Match[bytes]) -> bool:
        """Settle a row of one call or one text without parsing all of it; False if it has to be parsed."""
        _, call, spelt_tool, path = usual.groups()
        start, tool = usual.end(), _SPELT_TOOLS.get(spelt_tool)
        if line.find(b'},{"type"', start) > 0:
            return False
        if call and not tool:
            self.calls[call], self.busy = (self.offset, "other", None), True
            return True
        uuid = line.rfind(b'"uuid":"') + 8
        if uuid < start or not (line.startswith(self.spelt, self.spelt_at) or self._is_here(line)):
            return False
        try:
            value = (
                {"file_path": path.decode()} if path and tool == "Edit" else self._decode(line[start:uuid].decode())[0]
            )
        except (ValueError, RecursionError):
            return False
        if not tool and (self.turn < 2 or line.find(b"<s", 0, start) > 0):  # the model `<synthetic>` is the client
            return False
        if not self._is_new(line[uuid : line.find(b'"', uuid)]):
            return True
        if tool:
            self._called(call, tool, _object(value))
        else:
            self._replied(_text(value))
        return True

    def _is_here(self, line: bytes) -> bool:
        self.spelt_at = line.find(self.spelt)
        return self.spelt_at > 0

    def _skim_result(self, line: bytes, usual: re.Match[bytes]) -> bool:
        """Settle the result of a call that succeeded, where that is all there is to know."""
        call, start = usual[1], usual.end()
        _, tool, arguments = self.calls.get(call) or (0, "", None)
        if tool == "other" and (len(self.calls) == 1 or line.find(b'},{"', start) < 0):
            # Only a refusal matters, and it shows at one end of the row.
            if (
                line.find(b"er doesn't", start, start + 60) > 0
                or line.find(b"Permission", start, start + 60) > 0
                or line.find(b"reject", -700) > 0
            ):
                return False
            del self.calls[call]
            return True
        end = line.find(b'"toolUseResult":{', start)  # an error's is a string
        if end < 0 or not arguments or line.find(b'},{"', start, end) > 0 or line.find(b'"is_error":t', start, end) > 0:
            return False
        if tool == "Bash":
            checks, alone = _checks(_text(arguments.get("command")))
            flags = line.rfind(b'"interrupted":false', end)
            if (
                self.keep
                or (checks and not alone)
                or flags < 0
                or "run_in_background" in arguments
                or line.find(b'"backgroundTaskId"', flags) > 0
            ):
                return False
            for check in checks:
                self._emit("check", "", "", "", (check, None))
        elif tool in _EDIT_TOOLS:
            self._edited(arguments, False)
        elif tool == "TodoWrite" and "todos" in arguments:
            self._todos(tool, arguments, {}, "")
        else:
            return False
        del self.calls[call]
        return True

    def _load(self, line: bytes) -> Any:
        return json.loads(line.decode("utf-8", "replace").removeprefix("\ufeff"))

    def _parse(self, line: bytes) -> bool:
        try:
            row = self._load(line)
        except (ValueError, RecursionError):
            return False
        if isinstance(row, dict) and (kind := _text(row.get("type"))):
            self.rows += 1
            self._row(kind, row)
        return True

    def _is_new(self, key: bytes) -> bool:
        """False the second time that it is asked about an id."""
        mark = int.from_bytes(key, "big") % _PRIME
        if mark in self.seen and key:
            return False
        self.seen.add(mark)
        return True

    def _row(self, kind: str, row: dict[str, Any]) -> None:
        aside = bool(row.get("isSidechain"))  # a subagent's
        if kind == "progress":
            row, aside = _object(_object(row.get("data")).get("message")), True
            kind = _text(row.get("type"))
        if kind == "queue-operation":
            identity = row.get("timestamp") and repr([row.get(key) for key in ("timestamp", "operation", "content")])
            if self._is_new(_id(identity)):
                self._queue(_text(row.get("operation")), row.get("content"))
        elif kind == "permission-mode":
            self._emit("mode", state=_text(row.get("permissionMode")))
        elif kind not in ("assistant", "user", "attachment", "system") or not self._is_new(_id(row.get("uuid"))):
            return
        elif kind == "assistant":
            self._assistant(row, aside)
        elif kind == "user":
            self._user(row, aside)
        elif kind == "attachment" and not aside:
            self._attachment(_object(row.get("attachment")))
        elif row.get("subtype") == "compact_boundary" and not aside:
            self.rooted = False
            self._emit("compaction")

    def _locate(self, row: dict[str, Any]) -> None:
        where = [_text(row.get("cwd")), _text(row.get("gitBranch"))]
        if where[0] and (where != self.where or self.spelt == _NOWHERE):
            keys = list(row)
            span = keys[keys.index("cwd") : keys.index("gitBranch") + 1] if "gitBranch" in row else ["cwd"]
            plain = {key: row[key] for key in span if not isinstance(row[key], (dict, list))}
            self.spelt = _id(json.dumps(plain, separators=(",", ":"), ensure_ascii=False)[1:-1]) or _NOWHERE
            if where != self.where:
                self.where = where
                self._emit("place", where[0], where[1])

    def _assistant(self, row: dict[str, Any], aside: bool) -> None:
        message = _object(row.get("message"))
        content = message.get("content")
        for block in map(_object, [{"type": "text", "text": content}] if isinstance(content, str) else _array(content)):
            if block.get("type") == "tool_use" and aside:
                self.calls[_id(block.get("id"))] = (self.offset, "", None)
            elif block.get("type") == "tool_use":
                if _text(block.get("name")) in _TOOLS_THAT_MATTER:
                    self._locate(row)
                self._called(_id(block.get("id")), _text(block.get("name")), _object(block.get("input")))
            elif block.get("type") == "text" and not aside and message.get("model") != "<synthetic>":
                self.rooted |= self.turn == 1 and bool(row.get("parentUuid")) and _fingerprint("^") in self.seen
                self._locate(row)
                self._replied(_text(block.get("text")))

    def _called(self, call: bytes, tool: str, arguments: dict[str, Any]) -> None:
        self.calls[call], self.busy = (self.offset, tool, arguments), True
        if tool in _PLAN_TOOLS:
            self._emit("plan", _text(arguments.get("plan")), _text(arguments.get("planFilePath")), "draft")

    def _replied(self, text: str) -> None:
        if text := text.strip():
            self.busy = False
            self._emit("reply", text if self.keep else text[-12_000:])

    def _user(self, row: dict[str, Any], aside: bool) -> None:
        content = _object(row.get("message")).get("content")
        approved = [
            self._result(row, block, aside) for block in _array(content) if _object(block).get("type") == "tool_result"
        ]
        if aside:
            return
        raw = _content_text(content).lstrip()
        if row.get("isCompactSummary") or raw.startswith("This session is being continued from a previous"):
            if self.keep:
                self._emit("summary", raw)
            return
        self._notified(raw)
        if raw.startswith("[Request interrupted by"):
            self._emit("interrupt")
        if raw and _is_human(row) and (text := _typed(content)):
            if not approved:
                self._prompt(row, text)
            elif any(approved):  # typed while allowing a call
                self._emit("queued", text)

    def _prompt(self, row: dict[str, Any], text: str) -> None:
        self._delivered(text)
        self._rewind(row)
        self.turn += 1
        self.busy = True
        self._locate(row)
        if mode := _text(row.get("permissionMode")):
            self._emit("mode", state=mode)
        if text.startswith(_HANDOVER) and (
            row.get("planContent") or text[len(_HANDOVER) :].startswith("\n\n#") or "before exiting plan mode" in text
        ):
            plan = text[len(_HANDOVER) :].partition("If you need specific details from before")[0]
            self._emit("handover", plan.strip())
        else:
            self._emit("command" if text[0] == "/" and " " not in text and text.count("/") == 1 else "prompt", text)

    def _rewind(self, row: dict[str, Any]) -> None:
        """A prompt with the same parent as an earlier one replaces it, and all that came of it."""
        parent = _text(row.get("parentUuid"))
        if not parent and self.turn and not self.rooted:
            return
        fork = _fingerprint("^" + parent)
        if fork in self.forks:
            kept, self.turn = self.forks[fork]
            del self.events[kept:]
            self.where, self.spelt, self.queue = ["", ""], _NOWHERE, []
            while self.forks.popitem()[0] != fork:
                pass
        elif fork in self.seen and self.resumed:
            raise Rewound
        self.seen.add(fork)
        self.forks[fork] = (len(self.events), self.turn)

    def _queue(self, operation: str, content: object) -> None:
        """Some clients record a message typed mid-turn only here, so it counts from the moment it is queued."""
        text = _typed(content)
        if operation == "enqueue":
            self._notified(_content_text(content))
            if text and not (text[0] == "/" and " " not in text):
                self.queue = [*self.queue[-19:], [self.offset, _fingerprint(text), True]]
                self._emit("queued", text)
        elif operation == "popAll":
            self._unsay([entry for entry in self.queue if entry[2] and (not content or entry[1] == _fingerprint(text))])
        elif text or not content:
            for entry in self.queue:
                if entry[2] and (not text or entry[1] == _fingerprint(text)):
                    entry[2] = False
                    break

    def _delivered(self, text: str) -> None:
        if self.queue:
            prints = {_fingerprint(part) for part in (text, *text.split("\n", 20))}
            self._unsay([entry for entry in self.queue if entry[1] in prints])

    def _unsay(self, entries: list[list[int]]) -> None:
        for entry in entries:
            self.queue.remove(entry)
            self._emit("unsaid", at=entry[0])

    def _attachment(self, attachment: dict[str, Any]) -> None:
        kind = attachment.get("type")
        if kind == "queued_command":
            self._notified(_content_text(attachment.get("prompt")))
            if text := _typed(attachment.get("prompt")):
                self._delivered(text)  # even if what was queued was not the user's after all
                if attachment.get("commandMode", "prompt") == "prompt" and _is_human(attachment):
                    self._emit("queued", text)
        elif kind in ("plan_mode", "plan_mode_reentry", "plan_mode_exit") and not attachment.get("isSubAgent"):
            self._emit("mode", state="default" if kind == "plan_mode_exit" else "plan")
        elif kind == "task_status":
            self._job_status(_text(attachment.get("taskId")), _text(attachment.get("status")))

    def _notified(self, text: str) -> None:
        if text.startswith(("<task-notification", "<agent-notification", "<bash-notification", "<system-", "[SYSTEM")):
            for notice in text.split("-notification>")[1::2]:
                job = _between(notice, "task-id") or _between(notice, "agent-id") or _between(notice, "shell-id")
                self._job_status(job, _between(notice, "status"))

    def _job_status(self, job: str, status: str, output: str = "") -> None:
        if job and status not in ("", "running", "pending"):
            self._emit("job", about=job, state="ended", items=(status, output[-20_000:]))

    def _call(self, name: str) -> tuple[str, dict[str, Any]]:
        """The tool and input of a call, read again from its row if that was only skimmed."""
        at, tool, arguments = self.calls.pop(_id(name), (0, "", {}))
        if arguments is not None:
            return tool, arguments
        position = self.file.tell()
        self.file.seek(at)
        line = self.file.readline(MAX_LINE)
        self.file.seek(position)
        with suppress(ValueError, RecursionError):
            row = _object(self._load(line))
            row = _object(_object(row.get("data")).get("message")) or row
            for block in _array(_object(row.get("message")).get("content")):
                if _object(block).get("id") == name:
                    return _text(block.get("name")), _object(block.get("input"))
        return "", {}

    def _result(self, row: dict[str, Any], block: dict[str, Any], aside: bool) -> bool:
        """Emit what a call's result proves; True for a successful call that the user may have been asked about."""
        tool, arguments = self._call(_text(block.get("tool_use_id")))
        output = _content_text(block.get("content"))
        if not block.get("is_error"):
            self._succeeded(tool, arguments, _object(row.get("toolUseResult")), output, aside)
            return tool in _TOOLS_THAT_MATTER
        if tool and (reason := _refusal_reason(row, output)) is not None:
            state = "stopped" if "stopped while running" in output[:400] else "refused"
            target = _first_text(arguments, "command", "file_path", "notebook_path", "url", "description")
            if tool in _PLAN_TOOLS:
                state = "plan"
                self._emit("plan", state="rejected")
            self._emit("refusal", reason.strip(), target if tool == "Bash" else f"{tool} {target}".strip(), state)
        elif (
            tool in ("Bash", "PowerShell")
            and not output.startswith(("<tool_use_error>", "Permission", "PreToolUse"))
            and not row.get("toolDenialKind")
        ):
            self._ran(_text(arguments.get("command")), output, True)
        elif tool in _JOB_TOOLS and ("not running" in output or "found with ID" in output):
            self._job_result(tool, arguments, {"status": "gone"}, "")
        return False

    def _ran(self, command: str, output: str, failed: bool) -> None:
        if self.keep:
            self._emit("output", output, command)
        for verdict in _verdicts(command, output, failed):
            self._emit("check", items=verdict)

    def _succeeded(
        self, tool: str, arguments: dict[str, Any], result: dict[str, Any], output: str, aside: bool
    ) -> None:
        if tool in _EDIT_TOOLS:
            self._edited(arguments, aside)
        elif tool in ("Bash", "PowerShell"):
            if job := _text(result.get("backgroundTaskId")):
                self._emit("job", _text(arguments.get("command")), job, "started")
            elif not (result.get("interrupted") or arguments.get("run_in_background")):
                self._ran(_text(arguments.get("command")), output, False)
        elif tool in ("Agent", "Task"):
            what = "agent: " + _text(arguments.get("description"))
            if result.get("isAsync") or result.get("status") == "async_launched":
                self._emit("job", what, _text(result.get("agentId")), "started")
            elif self.keep:
                self._emit("output", output, what)
        elif tool in _JOB_TOOLS:
            self._job_result(tool, arguments, _object(result.get("task")) or result, output)
        elif tool.startswith("Task") or (tool == "TodoWrite" and not aside):  # a subagent's TodoWrite list is its own
            self._todos(tool, arguments, result, output)
        elif tool == "AskUserQuestion":
            for index, (question, answer) in enumerate(_object(result.get("answers")).items()):
                text = _text(answer) or ", ".join(map(_text, _array(answer)))
                self._emit("answer", text, question, at=self.offset + index)
        elif tool == "EnterPlanMode" and not aside:
            self._emit("mode", state="plan")
        elif tool in _PLAN_TOOLS and not aside:
            self._emit("plan", _text(result.get("plan")), _text(result.get("filePath")), "approved")

    def _edited(self, arguments: dict[str, Any], aside: bool) -> None:
        if path := _text(arguments.get("file_path") or arguments.get("notebook_path")):
            self._emit("edit", path)
            if "plans" in path and not aside and _is_plan_file(path):
                self._emit("plan", _text(arguments.get("content")), path, "draft" if "content" in arguments else "")

    def _job_result(self, tool: str, arguments: dict[str, Any], result: dict[str, Any], output: str) -> None:
        job = _first_text(arguments, "task_id", "shell_id", "bash_id", "agentId")
        status = _text(result.get("status")) or _between(output, "status") if "Output" in tool else "killed"
        self._job_status(job, "failed" if status == "completed" and result.get("exitCode") else status, output)

    def _todos(self, tool: str, arguments: dict[str, Any], result: dict[str, Any], output: str) -> None:
        subject = _text(arguments.get("subject"))
        if tool == "TodoWrite":
            todos = enumerate(map(_object, _array(arguments.get("todos", result.get("newTodos")))))
            self._emit(
                "todos", items=[(f"-{n}", _text(todo.get("content")), _text(todo.get("status"))) for n, todo in todos]
            )
        elif tool == "TaskList" and "tasks" in result:
            tasks = [
                [_text(_object(task).get(key)) for key in ("id", "subject", "status")]
                for task in _array(result["tasks"])
            ]
            self._emit("todos", items=sorted(tasks, key=lambda task: task[0].zfill(9)))
        elif tool == "TaskCreate":
            task = _object(result.get("task")).get("id") or output.partition("#")[2].partition(" ")[0]
            self._emit("todo", items=[(str(task), subject, "pending")])
        elif tool == "TaskUpdate" and result.get("success", "not found" not in output[:60]):
            self._emit("todo", items=[(str(arguments.get("taskId")), subject, _text(arguments.get("status")))])


# ==== Instructions ====================================================================================================

# Words that may stand before an imperative without ending the opening of its clause.
_LEAD_INS = _set("""please pls plz ok okay also oh yes yeah yep no well so now just hey btw fyi actually again
    important note remember rule reminder kindly ideally basically really simply definitely seriously still first lets
    let us good great cool thanks hmm ah alright right sure absolutely generally otherwise instead bitte""")
_CLAUSE_STARTS = _set(", and but then so though however or und aber et mais y pero e mas и но а")
_ADVERBS = _set("also really basically just absolutely definitely still probably actually simply all please now do")
_POLITE = _set("can could would will")
_ASKING = _set("""what why how where which who whats hows is are was does did has should shall am isnt arent doesnt
    didnt shouldnt wouldnt cant wont any anything""")
_VERBS = _set("""add address answer apply ask assume back base branch build bump call change check clean comment
    commit confirm continue convert copy create default define delete deploy describe do document double drop edit end
    ensure explain fix flag focus follow format generate get give go handle implement import include indent install
    keep let limit link lint list log look make mark match mention merge mock modify move name note open pass pause
    ping pin place prefix print propose push put quote read rebase record refactor reference remove rename reply
    report respond restart return reuse review rewrite run save say send set ship show sign skip sort speak spell
    split squash start stay stop store summarise summarize tag take talk target tell test think touch track treat try
    type update use validate verify wait warn work wrap write""")
_TYPOS = {"dnt": "dont", "donot": "dont", "dotn": "dont", "dint": "dont", "nver": "never", "nevr": "never",
          "neve": "never", "nevre": "never", "allways": "always", "alway": "always", "alwyas": "always",
          "alwasy": "always", "alwys": "always", "aways": "always", "shoudl": "should", "shuold": "should",
          "shoud": "should", "shoudlnt": "shouldnt", "onyl": "only", "olny": "only", "kepp": "keep", "u": "you",
          "ur": "your", "befor": "before", "plese": "please", "pleas": "please", "avoide": "avoid",
          "evry": "every", "everytime": "whenever", "anytime": "whenever"}  # fmt: skip

# Where in its clause a cue's first word must stand.
OPENING = "o"  # where an imperative would: after nothing but lead-ins or "can you"
OURS = "w"  # after "you" or "we"
MINE = "i"  # after "I"
THEIRS = "t"  # after another subject, such as "they" or "which"
ELSEWHERE = "e"
INSIDE = THEIRS + ELSEWHERE
ANYWHERE = OPENING + OURS + MINE + INSIDE
_PLACE_AFTER = {
    "you": OURS,
    "we": OURS,
    "i": MINE,
    "please": OPENING,
    "lets": OPENING,
    **dict.fromkeys(("they", "that", "which", "who", "he", "she", "those", "these", "it", "everything"), THEIRS),
}

_NOT_AN_OPINION = (
    r"(?!(?:know|think|see|understand|get it|remember|recall|like|have|really|even|seem|care|mind|believe"
    r"|you|we|they|i|those|these|that|it|ask me (?:why|how)|get me|quite|rush|worry about (?:it|that)|worry ,"
    r"|\w{2,}[^e]ed) )\w"
)
_NOT_A_DESCRIPTION = (
    r"(?!(?:mind|\w{2,}[^e]ed|\w{2,}[^su]s|been|seen|got|saw|had|was|is|has|heard|knew|thought|said|did"
    r"|ran|made|the|a|an|at|when|if|same|sure|fun|good|nice|true|false|null|\d+) )\w"
)
_CHANGE = (
    r"(?:touch|chang|modif|edit|commit|push|merg|add|delet|remov|renam|break|updat|upgrad|introduc|hard ?cod|us[ei])"
)
_SHIP = r"(?:commit|push|merg|deploy|releas|publish)"
_SOON = r"(?:\w+ ){0,9}?"  # a few words of the same clause


class Cue(NamedTuple):
    """One of `words` at `place`, followed by `then`, is evidence of `kind`. Evidence of 2 close together is a rule."""

    kind: str
    weight: float
    place: str
    words: str
    then: str = ""  # matched against the words that follow: lower case, no apostrophes, any punctuation as a comma


_CUES = (
    Cue("prohibition", 3, OPENING, "dont", _NOT_AN_OPINION),
    Cue("prohibition", 3.5, OPENING, "never", _NOT_A_DESCRIPTION),
    Cue("prohibition", 3, OPENING, "avoid refrain"),
    Cue("prohibition", 2.5, ELSEWHERE, "dont never",
        r"(?:touch|change|modify|edit|commit|push|add(?! up)|delete|remove|forget|ever|write|make(?! sense)|put"
        r"|bother) "),
    Cue("prohibition", 2, OPENING, "stop quit", r"\w+ing "),
    Cue("prohibition", 2, OPENING, "no",
        r"more |new |extra |force |changes to |(?!(?:\w+ )?(?:el|la|los|las|en|de|que|me|se|es|hay|nada) |no |idea|worr"
        r"|problem|luck|thank|error|change"
        r"|diff|rush|th[aei]|its? |i |we |you |need|dice|good|go |way|wait|just|not|sorry|output|result|response|clue"
        r"|matching|conflict|longer|lets|do|such|one |matter|still|use |keep)\w+ (?:\w+ ){0,2}(?:,|$|in |on |for |or "
        r"|unless|until|please|\w+er than|any)"),
    Cue("prohibition", 2, OURS, "shouldnt mustnt cannot cant",
        r"(?:ever |be )?(?:concern|rely|afford|" + _CHANGE + ")"),
    Cue("prohibition", 2, INSIDE, "shouldnt mustnt cannot cant",
        r"(?:ever |be )?(?:touch|chang|modif|break|end up|exceed|(?:go|grow) (?:over|above|past|below) "
        r"|(?:take )?(?:more|longer|bigger|larger) than)"),
    Cue("prohibition", 2, MINE, "hate dislike dont cant", r"(?:like |stand )?(?:it )?when you "),
    Cue("prohibition", 2.5, MINE + OURS, "dont never",
        r"(?:ever |really )?(?:want|wanna) (?!to (?:know|bother|lose my))"),
    Cue("prohibition", 2, OURS, "dont never", r"(?:use|do|allow|commit|push|merge|mock|ship) (?!the |it |that |this )"
        r"|" + _SOON + r"(?:here|in this (?:repo|project|codebase)) "),
    Cue("prohibition", 3, ANYWHERE, "should must shall",
        r"never |(?:not |ever )(?:ever|(?:be )?" + _CHANGE + r"|be \w+ed (?:,|$|ever))"),
    Cue("prohibition", 3, OURS, "should are", r"not (?!have |see |get |need |sure |\w+ing )(?:to |be \w+ing |ever )"),
    Cue("prohibition", 2, MINE + OURS, "want like need", r"to (?:avoid|stay away|stick|keep (?!going|working))"),
    Cue("prohibition", 3, ANYWHERE, "off out", r"(?:of )?(?:limits|bounds|scope|the table) "),
    Cue("prohibition", 2.5, INSIDE, "forbidden banned prohibited untouchable frozen", r",|$|in |here|for |until"),
    Cue("prohibition", 2.5, ANYWHERE, "not isnt arent",
        r"(?:allowed|permitted) to|to be \w+ed|yours|negotiable|an option"),
    Cue("prohibition", 3, ANYWHERE, "under whatever", r"no circumstance|you do "),
    Cue("prohibition", 3, OPENING, "hands stay steer", r"(?:off|away|out|clear) "),
    Cue("prohibition", 1, ANYWHERE, "without", _CHANGE),
    Cue("prohibition", 1.5, ELSEWHERE + OPENING, "never", r"(?:on|in|to|from|directly|with) "),
    Cue("keep", 2.5, OPENING, "keep",
        r"(?!(?:on|at it|in mind|up|it up|it coming|\w+[^h]ing|what|both|the (?:first|second|one)"
        r"|that one|an eye) |(?:it|them) (?:,|$))\w"),
    Cue("keep", 2, ANYWHERE, "keeping", r"(?:it|them|things|everything) "),
    Cue("keep", 2, ANYWHERE, "to", r"keep (?:it|them|things|everything|the|our|this|all) " + _SOON +
        r"(?:same|as is|as it|simple|unchanged|intact|small|compatib|free|separate)"),
    Cue("keep", 3, OPENING, "leave",
        _SOON + r"(?:alone|as is|as it|as they|un\w+ed|intact|be |to me|for me|in place|where"
        r"|exactly|the others?|the rest|off |out )"),
    Cue("keep", 2.5, OPENING, "preserve maintain retain stick stay respect honor honour"),
    Cue("keep", 2, OURS, "stick stay"),
    Cue("keep", 2, INSIDE + OURS, "must should to",
        r"stay|remain|survive|keep \w+ing|still work|be (?:preserved|kept)"),
    Cue("keep", 2, INSIDE, "stays stay remains",
        r"(?:as|exactly|the same|untouched|unchanged|put|where|pinned|behind|on \d+) "),
    Cue("keep", 1, INSIDE, "keeps stays remains"),
    Cue("keep", 1, OPENING, "ensure make", r"sure " + _SOON + r"(?:keeps?|stays?|remains?|never|always|still) "),
    Cue("scope", 2.5, OPENING, "only",
        r"(?:ever|touch|change|edit|modify|work|use|do|add|commit|push|run|fix|write|read"
        r"|look|update|make|test|stage|deploy|focus|create|comment|ask|install|import|refactor|target|support|talk) "),
    Cue("scope", 2, ANYWHERE, "should must were youre", r"only (?:ever |be |" + _CHANGE + "|work)"),
    Cue("scope", 2, OURS, "only", r"(?:ever|use|support|touch|target|deploy|work) "),
    Cue("scope", 2, ELSEWHERE, "only", r"(?:touch|change|edit|modify|run|use|commit|push) (?:the|what|files) "),
    Cue("scope", 2, OPENING, "consider treat", _SOON + r"(?:read ?only|frozen|locked|final) "),
    Cue("scope", 1, OPENING, "only"),
    Cue("scope", 0.5, OPENING, "just"),
    Cue("scope", 1, INSIDE, "only", r",|$|for |please"),
    Cue("scope", 2, OPENING, "scope priority", r", " + _SOON + r"only "),
    Cue("scope", 2, INSIDE, "only", r"for (?:now|the moment|today|you|this (?:session|pr|task)) "),
    Cue("scope", 2.5, OPENING, "limit restrict confine", r"(?:the scope|scope|your|yourself|changes|edits|all|this) "),
    Cue("scope", 1, OPENING, "ignore skip park use leave", _SOON + r"(?:for now|for the moment|today|until) "),
    Cue("scope", 2, OPENING, "focus", r"only |just |" + _SOON + r"(?:for now|only) "),
    Cue("scope", 1, ANYWHERE, "nothing", r"(?:else|more|outside) "),
    Cue("gate", 2, OPENING, "nothing", r"(?:goes|gets|ships|is) " + _SOON + r"(?:before|until|without|unless) "),
    Cue("scope", 2, OPENING, "just only", r"(?:\w+ ){1,12}?for (?:now|the moment|the time being) "),
    Cue("scope", 1, ANYWHERE, "for", r"(?:the time being|this (?:session|pr|branch|project|task)) "),
    Cue("scope", 1, OPENING, "for", r"now "),
    Cue("scope", 1, ANYWHERE, "at", r"a time "),
    Cue("hold", 2.5, OPENING, "hold", r"(?:off|back|the) "),
    Cue("gate", 2.5, OPENING, "wait pause stop",
        r"for (?:my|me|approval|confirm|review)|until|till|before|after|between"
        r"|and (?:ask|wait|tell|let|check|show)|at (?:each|every)|there|when|if"),
    Cue("gate", 2, ANYWHERE, "ask asking check checking confirm tell show ping warn let run",
        r"(?:in )?(?:with |it by )?me " + _SOON + r"(?:first|before(?! and)|rather than|instead of) "),
    Cue("gate", 2, OPENING, "ask confirm", r"first|before"),
    Cue("gate", 2, ANYWHERE, "until unless till",
        r"i (?!am)|ive |we (?:have )?(?:agree|decid)|told|asked|explicit|further"),
    Cue("gate", 2, ANYWHERE, "my without", r"(?:explicit )?(?:approval|ok|okay|sign ?off|go ahead|permission|say so"
        r"|green light|confirmation|asking|checking with) "),
    Cue("gate", 2, ANYWHERE, "to",
        r"(?:review|approve|see|check|read|look at|sign off) " + _SOON + r"before (?:you|we|any|\w+ing)"),
    Cue("gate", 2, ANYWHERE, "approve", r"(?:\w+ ){0,3}(?:before|first) "),
    Cue("reserved", 2, ANYWHERE, "ill", r"be the one|handle|take care|deal with|(?:do the )?" + _SHIP),
    Cue("reserved", 2, MINE, "handle own manage", r"the |all "),
    Cue("reserved", 2, MINE, "will do", r"handle|take care|(?:do )?(?:all )?(?:the )?" + _SHIP),
    Cue("reserved", 2, ANYWHERE, "ill will let",
        r"(?:\w+ ){1,9}?(?:myself|manually|by hand) |me (?:be the one|handle|do the|take care)"),
    Cue("reserved", 2, MINE, "commit push merge deploy review do run", _SOON + r"(?:myself|manually|by hand) "),
    Cue("reserved", 2, INSIDE, "is are thats only", r"(?:mine|my (?:job|call|decision)|by me) "),
    Cue("habit", 3.5, OPENING, "always", _NOT_A_DESCRIPTION),
    Cue("habit", 2.5, OURS, "always",
        r"(?!(?:get|have|see|end|rush|forget|seem|say|do this|do that) )" + _NOT_A_DESCRIPTION),
    Cue("habit", 2, ELSEWHERE, "always",
        r"(?:go|goes|belong) (?:in|to|through|under) |with |" + _SOON + r"in this (?:repo|proj|code)"),
    Cue("habit", 2.5, MINE, "always", r"(?:want|need) "),
    Cue("habit", 3, ANYWHERE, "should must", r"always "),
    Cue("habit", 3, ANYWHERE, "from going moving", r"(?:now|here on|this point|forward) "),
    Cue("habit", 3, ANYWHERE, "for",
        r"the (?:rest|remainder) of (?:this|the) (?:session|conversation|work|task|day|project)"),
    Cue("habit", 1.5, OPENING, "in next", r"(?:(?:the )?future|time|general|this (?:repo|project|codebase)) "),
    Cue("habit", 1, OPENING, "whenever"),
    Cue("habit", 2, ANYWHERE, "every each any whenever", r"(?:time )?(?:you|youre|possible) "),
    Cue("habit", 2, OPENING, "when if before after",
        r"(?:you|youre) (?:ever |add|chang|touch|writ|creat|mak|commit|push"
        r"|edit|finish|open|run|hit|find|notice|spot|cant|unsure|not sure|give|modif|updat|use|delet|remov|renam)"
        r"(?!\w*ed )|in doubt|unsure|" + _SHIP + r"\w*ing"),
    Cue("habit", 1, ANYWHERE, "before after", r"(?:you|every|each|any|committing|pushing|merging|moving on) "),
    Cue("habit", 1, OPENING, "if when", r"(?:somethings?|anything|any|\w+ing) "),
    Cue("habit", 1, INSIDE, "every each any",
        r"(?:new|future|time|global|public) |(?:commit|change|step|edit|pr|pull request|task"
        r"|phase|milestone|section|response|answer|reply|replies)s? "),
    Cue("habit", 1, INSIDE, "all",
        r"(?:of )?(?:the )?(?:new|future|remaining|commits|prs|pull requests|responses|answers) "),
    Cue("habit", 1, INSIDE, "everywhere throughout consistently atomically separately"),
    Cue("habit", 1, ANYWHERE, "as at", r"(?:you go|we go|all times) "),
    Cue("habit", 2, OPENING, "one", _SOON + r"per "),
    Cue("preference", 2.5, OPENING + MINE + OURS, "prefer favor favour"),
    Cue("preference", 2, ANYWHERE, "id wed would",
        r"(?:really |much )?(?:rather|prefer) (?:you|we|not|to keep|if you)"),
    Cue("preference", 1, OPENING, "use follow", r"(?!(?:the|this|that|it|a|an|my|your|those|these|option|up|in) )\w+ "
        r"(?:\w+ )?(?:,|$|for |please|in |from |over )|" + _SOON + r"(?:spelling|style|conventions?|format|english) "),
    Cue("preference", 1, OPENING, "use reuse", _SOON + r"(?:, )?(?:not|instead of|rather than) "),
    Cue("preference", 1, OPENING, "reply respond answer speak treat be"),
    Cue("preference", 1, INSIDE, "in",
        r"(?:english|german|french|spanish|portuguese|chinese|japanese|korean|russian) "),
    Cue("preference", 2, OURS, "use", _SOON + r"(?:, )?(?:here|not|in this|for everything|everywhere) "),
    Cue("preference", 2, INSIDE, "go goes belong belongs live",
        r"(?:in|under|into|next to) " + _SOON + r", (?:not|never) "),
    Cue("preference", 2, OPENING, "british american conventional tabs spaces",
        r"spelling|english|commits|, not|not "),
    Cue("requirement", 2.5, OURS, "must", r"(?!have |be (?:\w+ing|right|wrong|on|in|close))"),
    Cue("requirement", 2, OPENING + ELSEWHERE, "must",
        r"(?!(?:have (?:been|\w+ed|\w+en|got)|be (?:\w+s|a|an|the|some\w*|due"
        r"|because|why|that|wrong|broken|stale|\w+ing|in|from|it)|this|it|we|i) )"),
    Cue("requirement", 2, OPENING, "every each all any anything new",
        r"(?:\w+ ){1,7}?(?:should|needs?|(?:has|have) to|gets?|goes) (?!to (?:fail|break))"),
    Cue("requirement", 1.5, OPENING, "remember important rule", r",|that|to"),
    Cue("requirement", 2, MINE, "want need expect", r"(?:all|every|each|no) " + _SOON + r"(?:to|\w+ed) "),
    Cue("requirement", 2, ANYWHERE, "important essential crucial critical", r"(?:to (?!note|me|know)|that (?:you|we))"),
    Cue("requirement", 2, MINE, "want", r"only |(?:you|us) to (?:\w+ ){0,2}?(?:only|always|never|stop) "),
    # Evidence against: guesses, reports and stories
    Cue("doubt", -1, ANYWHERE, "maybe guess might wonder perhaps why whether"),
    Cue("doubt", -1, ANYWHERE, "so that", r"it must |we dont "),
    Cue("doubt", -2, INSIDE, "say says saying complains claims reads"),
    Cue("doubt", -2, OURS + MINE, "used", r"to "),
    # German, French, Spanish, Portuguese and Russian
    Cue("prohibition", 2.5, ANYWHERE, "niemals keinesfalls vermeide evite evita évite évitez избегай избегайте нельзя"),
    Cue("prohibition", 2.5, OPENING, "ändere ändern fass fasse benutze verwende verwenden nutze lösche committe "
        "pushe füge lass lasse mach mache schreib schreibe frag frage antworte halte führe",
        _SOON + r"(?:nicht|nichts|nie|kein\w*|immer|nur|vor|bevor|vorher|auf|in ruhe) "),
    Cue("prohibition", 2.5, OPENING, "nicht nichts nie kein keine keinen immer nur", _SOON + r"\w+(?:en|ern) (?:,|$)"),
    Cue("prohibition", 2.5, ANYWHERE, "darf darfst dürfen bitte", _SOON + r"(?:nicht|nichts|nie|kein\w*|nur|immer) "),
    Cue("prohibition", 2.5, ANYWHERE, "ne",
        r"(?:\w+ez|touche|modifie|change|supprime|fais|commite?|pousse) (?:pas|jamais|rien|à) "),
    Cue("reserved", 2.5, ANYWHERE, "mache übernehme", r"ich (?:\w+ )?selbst "),
    Cue("prohibition", 2.5, OPENING, "ne nutilise nutilisez najoute najoutez nécris nefface ninstalle",
        _SOON + r"(?:pas|jamais|rien|aucune?|que) "),
    Cue("prohibition", 2.5, OPENING, "pas interdit", r"de "),
    Cue("habit", 2.5, OPENING, "utilise utilisez écris réponds lance fais demande garde gardez laisse usa use utiliza "
        "escribe escreva responde responda ejecuta rode execute haz faça actualiza atualize pregunta pergunte",
        _SOON + r"(?:toujours|uniquement|siempre|sempre|solo|apenas|chaque|cada|avant|antes) "),
    Cue("prohibition", 2.5, ANYWHERE, "no nunca jamás",
        r"(?:me |lo |la )?(?:toques|cambies|modifiques|hagas|borres|añadas"
        r"|agregues|subas|edites|elimines|instales|crees|escribas|ejecutes|uses|utilices) "),
    Cue("prohibition", 2.5, ANYWHERE, "não nao nunca jamais",
        r"(?:mexa|mexe|altere|mude|use|faça|faca|toque|apague|adicione"
        r"|edite|modifique|remova|crie|instale|rode|suba|escreva|commite) "),
    Cue("habit", 2.5, OPENING, "siempre sempre",
        r"(?!(?:falla|falha|da|dá|es|é|se|sale|está|aparece|retorna|devuelve) )"),
    Cue("keep", 2.5, OPENING, "mantén manten mantenha behalte conserve"),
    Cue("habit", 3, ANYWHERE, "désormais dorénavant впредь отныне"),
    Cue("habit", 3, ANYWHERE, "ab a à de", r"(?:jetzt|sofort|partir de (?:ahora|agora|maintenant)|ahora en adelante"
        r"|agora em diante) "),
    Cue("prohibition", 2.5, ANYWHERE, "не всегда только",
        r"(?:\w+(?:ай|яй|уй|йте|ьте|ите)|пиши|вноси|коммить?|пушь?|мержи|смей|надо \w+ть) "),
    Cue("prohibition", 2.5, OPENING, "не никогда ничего", r"(?:не )?\w+ть "),
    Cue("habit", 2.5, OPENING, "используй пиши отвечай запускай делай спрашивай"),
)  # fmt: skip
# Chinese, Japanese and Korean mark commands with fixed forms, so a pattern on the sentence is enough.
_CJK_RULE = (
    r"(?<!要)不要|(?<![特分区级类识性个告])别(?![的人])|不许|不准(?!确)|不得(?!不)|禁止|请勿|切勿|不能(?:改|动|删|用)"
    r"|务必|必须|一律"
    r"|始终|以后|今后|从现在|只(?:能|准|改|修改|用)|保持|记得|之前先|每次[^，。]{0,20}(?:都要|先|请)"
    r"|ないで(?!す)|ないこと|今後|これからは|(?:必ず|常に|だけ)[^。]{0,40}(?:ください|こと|[てで](?:ね|。|$))"
    r"|ようにして|てはいけ|てはなら"
    r"|のままに|지 ?마|지 ?말|금지|반드시|앞으로|면 안 ?[돼됩]|(?:항상|절대|꼭)[^.]{0,40}(?:세요|줘|것)|유지해"
)

# Sentences that take something back. A `permit` counts only when it concerns an earlier rule.
_REVISIONS = (
    Cue("withdrawal", 1, OPENING, "scratch scrap forget disregard ignore cancel drop lift strike undo",
        r"(?:about )?(?:that (?:,|$|last|rule)|what i|everything i|my (?:earlier|previous|last|rule|instruction"
        r"|comment)"
        r"|(?:the|that) " + _SOON + r"(?:rule|restriction|constraint|requirement|ban|freeze|instruction|bit about"
        r"|part about))"),
    Cue("withdrawal", 1, ANYWHERE, "changed take", r"(?:my mind|(?:that|it) back|back what)"),
    Cue("withdrawal", 1, OPENING, "never", r"mind "),
    Cue("withdrawal", 1, OPENING, "nevermind nvm vergiss oublie olvida esquece esqueça забудь"),
    Cue("withdrawal", 1, ANYWHERE, "no doesnt",
        r"longer (?:appl|hold|stand|off|frozen|a rule|need to|have to)|apply any"),
    Cue("withdrawal", 1, ANYWHERE, "on change", r"second thought|reflection|of (?:plans?|heart) "),
    Cue("withdrawal", 1, MINE, "was", r"(?:wrong|too strict) about"),
    Cue("withdrawal", 1, ANYWHERE, "rule restriction freeze ban",
        r"(?:is|has) (?:now )?(?:off|over|gone|dropped|ended) "),
    Cue("withdrawal", 1, ELSEWHERE, "is are",
        r"(?:now (?:ok|okay|fine|allowed|in scope)|(?:ok|okay|fine|allowed|in scope"
        r"|acceptable|permitted) (?:now|again|after all|from now)) "),
    Cue("withdrawal", 1, OURS, "can may", r"now |" + _SOON + r"(?:after all|from now on) "),
    Cue("withdrawal", 1, ELSEWHERE, "is", r"(?:now )?(?:lifted|unfrozen|revoked|withdrawn|fair game) "),
    Cue("permit", 1, OURS, "can may", r"(?!not )"),
    Cue("permit", 1, ANYWHERE, "feel go fine ok okay free safe", r"(?:free|ahead|to|now|with) "),
    Cue("permit", 1, ELSEWHERE, "is are its thats", r"(?:now |actually |totally )?(?:fine|ok|okay|allowed|over|open) "),
    Cue("permit", 1, ANYWHERE, "anymore instead actually allowed switch except exception"),
    Cue("permit", 1, ANYWHERE, "darfst kannst peux puedes pode можно"),
    Cue("permit", 1, ANYWHERE, "after no", r"(?:all|need|longer) "),
    Cue("permit", 1, ANYWHERE, "whatever anything", r"you (?:need|want|like|must) "),
    Cue("permit", 1, OPENING, "forget scratch scrap ignore disregard"),
    Cue("correction", 1, OPENING, "no nope nah",
        r", (?!(?:thanks|thank|thats (?:fine|ok|all|it)|its fine|worries) )\w+ \w"),
    Cue("correction", 1, OPENING, "wrong incorrect correction falsch faux incorrecto errado неверно",
        r"(?:\w+ )?(?:,|$)"),
    Cue("correction", 1, OPENING, "nope nein non não нет", r",|$"),
    Cue("correction", 1, OPENING, "switch", r"(?:back )?to "),
    Cue("correction", 1, OPENING, "we weve were",
        r"(?:have |are |just )?(?:switch|mov|migrat)(?:ed|ing) (?:over |back )?(?:to|from|off|away) "),
    Cue("correction", 1, OPENING, "were im", r"(?:dropp|abandon|scrapp|ditch|cancell?|shelv)ing "),
    Cue("correction", 1, OPENING, "abandon scrap ditch cancel shelve drop forget",
        r"(?:the|this|that) (?:\w+ ){0,2}(?:plan|idea|approach) "),
    Cue("correction", 1, OPENING, "revert undo", r"(?:all|everything|it all|the whole) "),
    Cue("correction", 1, ANYWHERE, "thats that this youre it its",
        r"(?:is |was )?(?:the )?(?:wrong|incorrect|mistaken|backwards"
        r"|(?:not|isnt) (?:quite )?(?:right|correct|true|what i|how))"),
    Cue("correction", 1, MINE, "meant said told asked", r"(?!about)"),
    Cue("correction", 1, OURS, "misunderstood misread"),
    Cue("correction", 1, OPENING, "actually not", r"(?:, )?(?:its|the|it|we|use|make|that|like|quite) "),
)  # fmt: skip
_CJK_WITHDRAWAL = (
    r"算了|撤回|作废|取消(?:之前|刚才)|现在可以|可以.{0,20}了|忘れて|取り消|てもいい|ても大丈夫"
    r"|취소|잊어|도 (?:돼|됩|괜찮)"
)

# A message of these words alone agrees, thanks or greets: it asks for nothing by itself.
_NOD_WORDS = _LEAD_INS | _set("""y n yup ya yea k kk nope nah go on ahead continue proceed carry keep going do it that
    this them both all one the a b c d option with and for sounds looks seems is its thats was fine perfect nice
    awesome excellent amazing brilliant lgtm approved agreed agree correct exactly thank you thx ty cheers much very
    lot work job done works worked try retry push ship commit merge apply next resume to me i like idea plan hi hello
    there claude yo morning got indeed makes sense lovely love way second third last why not course of fix pls start
    wait thing where left off make by your recommendation suggestion nicely appreciated helpful im lunch back in an hour
    minute minutes later tomorrow today bye night see brb ja weiter danke oui merci vas sí si dale gracias
    sim obrigado да давай спасибо продолжай 好 好的 继续 可以 是 谢谢 はい 続けて お願いします ありがとう 네 응 계속""")
_STOP_WORDS = (
    _LEAD_INS
    | _CLAUSE_STARTS
    | _set("""the a an any all some this that these those it its to of in on at
    for from with by as about into is are was be been do does dont not never always only must should can could may
    will would you your we our i me my im ill ive they them what when if until unless before after yet there here have
    has had get make use using keep leave add new want need said fine go ahead up out one thing things anything else
    more than ever forget scratch ignore rule earlier feel free anymore longer mind change file files code id like ask
    were youre lets which how""")
)
_FIRM_WORDS = _set(
    "should must need needs only keep don't dont not never always prefer use make want ensure stay without"
)
_RULE_HEADING = (
    r"(?i)\b(?:rules?|constraints?|conventions?|guidelines|guardrails|requirements|in mind|remember|always"
    r"|from now on|going forward|preferences|non.negotiables?)\W{0,4}$"
)
_NEGATIVE_HEADING = (
    r"(?i)(?:\b(?:never|don.?ts?|do not|must not|avoid|off.limits|not allowed|forbidden"
    r"|out of scope)\b[^.:]{0,40})\W{0,4}$"
)


@cache
def _cue_index() -> tuple[dict[str, list[Cue]], frozenset[str]]:
    """The cues by their first words, and all the words that matter in the middle of a clause."""
    index: dict[str, list[Cue]] = {}
    for cue in _CUES + _REVISIONS:
        for word in cue.words.split():
            index.setdefault(word, []).append(cue)
    return index, _CLAUSE_STARTS.union(index, _PLACE_AFTER, ("to", "where", "whether"))


def _clause_words(sentence: str) -> list[str]:
    """A sentence's words, with a comma for each break between clauses; code and quotations become one word."""
    text = sentence.lower().rstrip(".")
    if not _is_plain(text):
        if '"' in text or "`" in text or "“" in text:
            text = _pattern(r'`[^`]{1,200}`|"[^"]{1,200}"|“[^”]{1,200}”').sub(" x ", text)
        text = text.replace("'", "").replace("’", "").replace("don;t", "dont").replace(".i ", ". i ")
        text = " ".join(word or "," for word in _pattern(r"(\w(?:\w|[./@]\w)*)|[,;:.!?)] | [-–>]+ |[(—]").findall(text))
        text = text.replace(".", "").replace("/", "").replace("@", "").replace(" _", " ").replace("_ ", " ")
    if " not " in text:
        text = f" {text}".replace(" sure not to ", " sure , dont ")
        for phrase in (" do not ", " lets not ", " try not to ", " can you not ", " can we not ", " please not "):
            text = text.replace(phrase, " dont ")
    words = text.split()
    return list(map(_TYPOS.get, words, words))


def _evidence(words: list[str]) -> list[tuple[int, str, float]]:
    """The cues in a sentence as (position, kind, weight). The kind `verb` is an imperative that opens a clause."""
    (index, telling), found = _cue_index(), []
    place, previous, commanding, relative = OPENING, "", False, False
    for position, word in enumerate(words):
        if place == ELSEWHERE and word not in telling:
            previous = word
            continue
        for cue in index.get(word, ()):
            if place in cue.place and (
                not cue.then or _pattern(cue.then).match(" ".join([*words[position + 1 : position + 15], ""]))
            ):
                found.append((position, cue.kind, cue.weight))
                commanding |= place == OPENING
        if place == OPENING and word in _VERBS:
            found.append((position, "verb", 1))
            commanding = True
        if (word == "and" and not commanding and place != OPENING) or (word in ("and", "but") and relative):
            place = THEIRS  # "it starts and never stops"
        elif (
            word in _CLAUSE_STARTS
            or (word in ("you", "we") and previous in _POLITE)
            or (word == "to" and previous in ("you", "us", "sure", "remember", "try", "forget"))
        ):
            place = OPENING
        elif word in _PLACE_AFTER:
            place = _PLACE_AFTER[word]
        elif word not in (_LEAD_INS if place == OPENING else _ADVERBS):
            place = ELSEWHERE
        previous, relative = word, word in ("where", "which", "whether") or (relative and word != ",")
    return found


def _weight(evidence: list[tuple[int, str, float]]) -> float:
    """The most evidence within a dozen words, each kind counted once, less the doubt that precedes it."""
    best = 0.0
    for start in [position for position, _, weight in evidence[:60] if weight > 0]:
        near: dict[str, float] = {}
        for position, kind, weight in evidence[:60]:
            if start <= position <= start + 12 and weight > 0:
                near[kind] = max(near.get(kind, 0), weight)
        doubt = min((weight for position, _, weight in evidence[:60] if start - 8 <= position < start), default=0)
        best = max(best, sum(near.values()) + min(doubt, 0))
    return best


def _is_question(sentence: str, words: list[str]) -> bool:
    """Whether a sentence only asks. "Can you keep…?" is a request, and so is a clause before the question."""
    first = 0
    while first < len(words) and (words[first] in _LEAD_INS or words[first] == ","):
        first += 1
    opening = words[first : first + 2]
    if len(opening) == 2 and (
        opening[0] in _ASKING or (opening[0] in ("do", "dont") and opening[1] in ("you", "we", "i"))
    ):
        softened = words[first : first + 3] in (["is", "it", "ok"], ["is", "it", "okay"], ["is", "it", "possible"])
        return not softened and (opening[0] not in ("any", "anything") or sentence.endswith("?"))
    if not sentence.rstrip("!) ").endswith(("?", "？")):
        return False
    polite = any(a in _POLITE and b in ("you", "we", "i") for a, b in zip(words, words[1:]))
    polite |= not {"please", "ok", "okay"}.isdisjoint(words[1:])
    return not polite and words[first : first + 1] not in (["dont"], ["never"])


class Finding(NamedTuple):
    """A sentence, judged. Its kind is a rule's, or withdrawal, permit, correction, order (an imperative) or empty."""

    text: str
    kind: str
    weight: float = 0
    revises: bool = False


def _judge(sentence: str, listed: bool) -> Finding:
    """What one sentence is; `listed` when it stands in a list of rules."""
    if not sentence.isascii() and any("\u3040" <= letter < "\ud7b0" for letter in sentence):
        if _pattern(_CJK_WITHDRAWAL).search(sentence) and not sentence.endswith(("?", "？")):
            return Finding(sentence, "withdrawal")
        if _pattern(_CJK_RULE).search(sentence) and not sentence.endswith(("?", "？", "吗", "か。")):
            return Finding(sentence, "requirement", 3)
        if sentence.startswith(("不对", "不是", "错了", "違い", "違う", "いいえ", "아니", "틀렸")):
            return Finding(sentence, "correction")
    words = _clause_words(sentence)
    evidence = _evidence(words)
    if not (evidence or listed) or _is_question(sentence, words):
        return Finding(sentence, "")
    kinds = {kind for _, kind, _ in evidence}
    if kinds == {"verb"} and not listed:
        return Finding(sentence, "order")
    if "withdrawal" in kinds:
        return Finding(sentence, "withdrawal")
    revision = next((kind for kind in ("correction", "permit") if kind in kinds), "")
    binding = [cue for cue in evidence if cue[1] not in ("correction", "permit")]
    weight = _weight(binding) + 2 * listed
    if weight < 2:
        return Finding(sentence, revision or ("order" if "verb" in kinds else ""))
    strongest = max((cue for cue in binding if cue[1] != "verb"), key=lambda cue: cue[2], default=(0, "requirement", 0))
    shouted = any(word in sentence for word in ("NEVER", "NOT ", "ALWAYS", "MUST", "IMPORTANT", "DON'T"))
    kind = strongest[1] if {"yet", "until", "till", "hold"}.isdisjoint(words) else "hold"  # a later order can end it
    if len(sentence) > 400:  # a run-on: quote the part around the cue, which clipping would lose
        parts = sentence.split()
        start = max(0, strongest[0] * len(parts) // len(words) - 15)
        sentence = "…" * (start > 0) + " ".join(parts[start : start + 55]) + "…" * (start + 55 < len(parts))
    return Finding(sentence, kind, min(weight, max(strongest[2], 2) + 0.5) + shouted, bool(revision))


def _findings(text: str) -> Iterator[Finding]:
    """A finding for each sentence of the user's own lines, in order."""
    if _is_plain(text.rstrip(".?")) and len(text) <= 400:
        yield _judge(text.strip(), False)
        return
    lines, index, listed = text.split("\n"), 0, False
    while index < len(lines):
        line, index = lines[index].strip(), index + 1
        bullet = _is_bullet(line)
        if (index < len(lines) and line.rstrip("*").endswith(":")) or line.startswith("#"):
            end = index
            while end < min(len(lines), index + 30) and (
                _is_bullet(lines[end].strip()) or (end == index and not lines[end].strip())
            ):
                end += 1
            heading = _sentences(line)[-1]
            if end > index and len(heading) < 80 and _pattern(_NEGATIVE_HEADING).search(heading):
                yield from (_judge(sentence, False) for sentence in _sentences(line)[:-1])
                whole = "\n".join([heading, *lines[index:end]]).strip()  # alone, the items would be inverted
                yield Finding(whole, "prohibition", 4)
                index = end
                continue
            if listed := bool(_pattern(_RULE_HEADING).search(heading[-80:])):
                yield from (_judge(sentence, False) for sentence in _sentences(line)[:-1])
                continue
        listed &= bullet or not line
        yield from _line_findings(line.split(None, 1)[-1] if bullet else line, listed)


def _line_findings(line: str, listed: bool) -> Iterator[Finding]:
    """A finding for each sentence of a line, except those inside a quotation or after rules that it passes on."""
    paired = line.count('"') % 2 == 0
    quotes = 0  # an odd number means inside a quotation of several sentences
    for sentence in _sentences(line):
        quoted = quotes % 2 or (sentence[0] == '"' and sentence.count('"') == 1)
        quotes += sentence.count('"')
        if quoted and paired:
            continue
        relaying = ": " in sentence[:200] and _pattern(_RELAYING).search(sentence[:200])
        if relaying and _judge(sentence[relaying.end() :][:400].strip() or "x", False).weight:
            yield Finding(sentence, "order") if relaying["dictated"] else _judge(sentence, listed)
            return
        breaks = r"(?<=[,;]) (?=(?:and|but|also|so) )|(?<=;) "
        for clause in _pattern(breaks).split(sentence) if len(sentence) > 400 else [sentence]:
            yield _judge(clause, listed)


def _is_bullet(line: str) -> bool:
    return line[:2] in ("- ", "* ", "• ") or (line[:1].isdigit() and line[:5].lstrip("0123456789")[:2] in (". ", ") "))


def _is_nod(text: str) -> bool:
    return len(text) < 80 and all(map(str.isdigit, set(_words(text)) - _NOD_WORDS))


@lru_cache(20_000)
def _word_stems(word: str) -> tuple[str, ...]:
    if word[-1] >= "\u3040":
        return tuple(word[index : index + 2] for index in range(len(word) - 1))
    return () if word in _STOP_WORDS else (word.removesuffix("ing").removesuffix("ed").rstrip("se")[:6] or word,)


def _stems(text: str) -> set[str]:
    """What a sentence is about, roughly: its rarer words without their endings, and pairs of CJK characters."""
    return set().union(*map(_word_stems, _words(text)))


def _hard_rules(memory: str) -> list[str]:
    """The firmest rules of a CLAUDE.md, in its order."""
    _, prose = _without_pastes(memory[:40_000].replace("**", ""))
    found = [finding for finding in _findings(prose) if finding.weight >= 3 and len(finding.text) < 300]
    firmest = sorted(found, key=lambda finding: -finding.weight)[:6]
    return [_quotable(finding.text) for finding in found if finding in firmest]


# ==== Session =========================================================================================================

MAX_NOTES, MAX_MESSAGES, MAX_EDITS = 1000, 200, 500  # kept for a session; the weakest or oldest go first
_GO_AHEAD = _stems("implement proceed approved start")  # lift a hold on the work without naming it,
_SHIPPING = _stems("commit push merge deploy release publish")  # but not a hold on one of these
_TOPICS = {  # words that bear on one another without sharing a stem: "install lodash" and "no new dependencies"
    stem: topic for topic, words in {
        "dependencies": "dependencies deps packages library libraries libs crates gems install",
        "package managers": "npm pnpm yarn bun pip uv poetry conda",
        "databases": "sqlite postgres mysql mariadb mongodb",
    }.items() for word in words.split() for stem in _word_stems(word)}  # fmt: skip
STEPS_TURNS = 12  # next steps that the assistant laid out longer ago than this are stale
_DECISIONS = ("withdrawal", "correction", "refusal", "answer")


class Message(NamedTuple):
    """Something the user typed, ready to quote."""

    at: int
    turn: int
    kind: str  # the event's: prompt, queued, command or handover
    role: str  # request; nod, which asks for nothing by itself; or rule, which is nothing but that
    text: str
    answers: str = ""  # the end of the assistant's message before it, if this one is too short to stand alone
    firm: bool = False  # worded as if it might hold a rule that was not recognised


class Note(NamedTuple):
    """A rule, or one of `_DECISIONS`, in the user's words."""

    at: int  # the message's, plus the sentence's place in it: an id and the order said
    source: int  # the message's `at`
    turn: int
    kind: str
    text: str
    weight: float
    about: str = ""  # the refused call or the question, as the brief words it
    lifts: Sequence[int] = ()  # the earlier rules that this may withdraw or replace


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


def _plan_steps(plan: str) -> str:
    """A plan's title and steps: its numbered headings if it has any, else its outermost list, else its text."""
    lines = [line.rstrip() for line in "".join(plan[:50_000].split("```")[::2]).split("\n") if line.strip()]
    title = [line.lstrip("# ") for line in lines[:1] if line.startswith("#")]
    headings = [line.lstrip("# ") for line in lines[1:] if line.startswith("#")]
    body = "\n".join(lines[len(title) :])
    listed = _pattern(r"(?im)^#{1,6} (?:verif|testing|test plan)").split(body)[0].split("\n")
    steps = (
        [line for line in headings if _pattern(r"(?i)(?:step |phase |task |part )?\d").match(line)]
        or [line for line in listed if _is_bullet(line) and line[0].isdigit()]
        or [line[2:] for line in listed if _is_bullet(line)]
        or [line for line in lines[len(title) :] if line[0] != "#"]
    )
    return _clip(_quotable("; ".join(title + steps).replace("**", "")), 150)


def _next_steps(reply: str) -> tuple[int, str]:
    """How plainly a reply lays out what comes next (0 not, 1 in passing, 2 as steps), and that part of it."""
    lower = reply.lower()
    if "\n" not in reply and "then" not in lower and "steps" not in lower:
        return int(lower.startswith(("next", "plan:", "remaining", "still to")) or ". next" in lower), reply
    cue = _pattern(
        r"next steps?\b|\b(?:remaining|still to do|to-?dos?|left to do|what.s left|what remains|next|plan"
        r"|steps)\b[^\n.]{0,40}(?::|\n)|\b(?:next,? i|then i|i)(?:.ll| will|.m going to)\b"
    ).search(lower)
    if not cue or len(lower) != len(reply):
        return int(bool(cue)), reply
    steps = reply[max(reply.rfind("\n", 0, cue.start()), reply.rfind(". ", 0, cue.start())) + 1 :].strip()
    if sum(_is_bullet(line.strip()) for line in steps.split("\n")[:8]) >= 2 or " then " in steps[:400].lower():
        return 2, steps
    return int(cue[0][0] != "i"), steps


class Session:
    """The state of the work. Every text in it is redacted, and its size is bounded however long the transcript."""

    def __init__(self) -> None:
        self.turns = self.compactions = self.skipped_lines = self.dropped_messages = self.dropped_notes = 0
        self.forked = False  # a compaction came before any prompt, so the first request is in another file
        self.interrupted = self.planning = self.replied = False
        self.folder = self.branch = self.first_folder = ""
        self.messages: list[Message] = []
        self.notes: list[Note] = []
        self.todos: dict[str, list[str]] = {}  # id: [text, status]
        self.todos_turn = 0
        self.edits: dict[str, int] = {}  # path: turn, oldest first
        self.failures: list[Failure] = []
        self.jobs: dict[str, list[Any]] = {}  # id: [turn, what]
        self.plan = Plan()
        self.reply, self.answered = "", False  # the assistant's last text, and whether the user has spoken since
        self.steps, self.steps_turn, self.steps_rank = "", 0, 0
        self._subjects: dict[str, list[tuple[Note, set[str]]]] | None = None  # rules and their stems, by stem
        self._replies: list[Event] = []

    def save(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name[0] != "_"}

    @classmethod
    def restore(cls, saved: dict[str, Any]) -> Session:
        session = cls()
        vars(session).update({name: saved[name] for name in session.save()})
        session.messages = list(map(Message._make, saved["messages"]))
        session.notes = list(map(Note._make, saved["notes"]))
        session.failures = [Failure(Check._make(check), *rest) for check, *rest in saved["failures"]]
        session.plan = Plan._make(saved["plan"])
        return session

    def fold(self, events: Iterable[Event]) -> Session:
        """Take in events. Texts that a later event usually replaces are redacted once, at the end."""
        before = (self.reply, self.steps, dict(self.todos))
        for event in events:
            self.turns = event.turn
            if handler := _HANDLERS.get(event.kind):
                handler(self, event)
        for event in self._replies:
            rank, steps = _next_steps(event.text) if event.turn > self.turns - STEPS_TURNS else (0, "")
            if rank and (rank >= self.steps_rank or event.turn > self.steps_turn):
                self.steps, self.steps_turn, self.steps_rank = steps, event.turn, rank
        self._replies = []
        self.reply = self.reply if self.reply is before[0] else _redact(self.reply)
        self.steps = self.steps if self.steps is before[1] else _redact(self.steps)
        for name, todo in self.todos.items():
            if todo is not before[2].get(name):
                todo[0] = _quotable(todo[0][:2000])
        return self

    @property
    def goal(self) -> Message | None:
        return self._best(self.messages)

    @property
    def task(self) -> Message | None:
        return self._best(self.messages[::-1])

    @staticmethod
    def _best(messages: list[Message]) -> Message | None:
        """The first request; failing that, the first rule or bare command; failing that, anything."""
        for message in messages:
            if message.role == "request":
                return message
        return min(messages, key=lambda message: message.role == "nod" and message.kind != "command", default=None)

    @property
    def open_todos(self) -> list[list[str]]:
        return [todo for todo in self.todos.values() if todo[0] and todo[1] in ("pending", "in_progress")]

    def _said(self, event: Event) -> None:
        shown, own = _without_pastes(event.text)
        if own[:1] == "/" and own.partition(" ")[0].count("/") == 1:  # a slash command: the arguments are the sentence
            own = own.partition(" ")[2]
        safe = _redact(_both_ends(own, MAX_MESSAGE))
        notes, asks_more = self._notes_in(safe, event, event.at)
        self._keep(notes)
        text = _inert(safe if shown is own and len(own) <= 12_000 else _redact(_both_ends(shown, 12_000)))
        if event.kind == "command" or _is_nod(text):
            role = "nod"
        else:
            role = "rule" if notes and not asks_more and len(text) < 120 else "request"
        answers = ""
        if not self.answered and event.kind == "prompt" and role != "rule" and (role == "nod" or _leans_on_reply(text)):
            answers = _inert(_redact(self.reply))[-700:]
        firm = len(text) < 600 and (event.kind == "queued" or not _FIRM_WORDS.isdisjoint(text.lower().split()))
        if self.interrupted and self.messages and _is_retyped(self.messages[-1].text, text):
            self.messages.pop()
        self._add(Message(event.at, event.turn, event.kind, role, _both_ends(text, 2400), answers, firm))
        if event.kind != "queued":
            self.interrupted, self.answered = False, True

    def _add(self, message: Message) -> None:
        self.messages.append(message)
        if len(self.messages) > MAX_MESSAGES:
            anchors = (self.goal, self.task)
            older = self.messages[: MAX_MESSAGES // 4]
            self.messages[: len(older)] = kept = [m for m in older if m in anchors]
            self.dropped_messages += len(older) - len(kept)

    def _notes_in(self, own: str, event: Event, first_id: int) -> tuple[list[Note], bool]:
        """The notes in a message's own lines, and whether it says anything besides rules and their withdrawal."""
        notes: list[Note] = []
        asks_more, read = False, 0
        waiting = list(_findings(own))[::-1]
        while waiting:
            finding = waiting.pop()
            text, kind, weight, _ = finding
            read += len(text)
            lifts = self._lifted_by(finding, event) if kind and self.notes else []
            asks_more |= not (weight or kind == "withdrawal" or (kind == "permit" and lifts))
            if weight:
                weight -= 1.5 if 600 < read < len(own) - 600 else 0  # deep in a long text, probably not the user's own
            elif lifts or kind == "withdrawal" or (kind == "correction" and not _is_nod(own)):
                bare = kind == "correction" or not (_stems(text) or len(text) > 20)  # "Never mind!" names no rule
                kind, weight = ("correction", 2.5) if bare and not lifts else ("withdrawal", 5)
                if waiting and not waiting[-1].weight and len(text) < 60 and finding.kind != "order":
                    reason = waiting.pop()  # "No, that's wrong." says nothing without what comes next
                    text += " " + reason.text
                    asks_more |= reason.kind == "order" or len(reason.text) >= 50
                    lifts += self._lifted_by(reason._replace(kind="permit"), event)
            else:
                continue
            text = _both_ends(_inert(text), 1200)
            notes.append(Note(first_id + len(notes), event.at, event.turn, kind, text, weight, "", lifts))
        return notes, asks_more

    def _keep(self, notes: list[Note]) -> None:
        for note in notes:
            self.notes.append(note)
            self._index(note)
        if len(self.notes) > MAX_NOTES:
            strongest = sorted(self.notes, key=lambda note: (not note.lifts, -note.weight))[: MAX_NOTES * 3 // 4]
            self.dropped_notes += len(self.notes) - len(strongest)
            self.notes, self._subjects = sorted(strongest), None

    def _lifted_by(self, finding: Finding, event: Event) -> list[int]:
        """The earlier rules that a sentence may take back. Too many is safe: both are shown and neither is reworded."""
        if self._subjects is None:
            self._subjects = {}
            for note in self.notes:
                self._index(note)
        stems = _stems(finding.text)
        if finding.kind in ("withdrawal", "permit", "correction"):
            stems |= _topics(stems)
        unmatched = finding.kind == "withdrawal" and self._subjects.keys().isdisjoint(stems)
        if unmatched and "about" not in _words(finding.text):
            stems.update(f"turn {event.turn - back}" for back in (0, 1))  # "scratch that" means what was just said
        if not finding.weight and (not stems.isdisjoint(_GO_AHEAD) or "go ahead" in finding.text.lower()):
            stems.add("any hold")
        if self._subjects.keys().isdisjoint(stems):
            return []
        candidates = {note.at: (note, about) for stem in stems for note, about in self._subjects.get(stem, ())[-30:]}
        lifted = [at for at, (note, about) in sorted(candidates.items()) if _lifts(finding, stems, note, about)]
        if lifted and not (finding.kind in ("withdrawal", "permit") or finding.revises):  # one such hint is enough
            taken = {at for note in self.notes for at in note.lifts}
            lifted = [at for at in lifted if at not in taken]
        return lifted[-20:]

    def _index(self, note: Note) -> None:
        if self._subjects is not None and note.kind not in _DECISIONS:
            about = _stems(note.text)
            holds_work = note.kind == "hold" and about.isdisjoint(_SHIPPING)
            for stem in (*about, *_topics(about), f"turn {note.turn}", *(["any hold"] if holds_work else [])):
                self._subjects.setdefault(stem, []).append((note, about))

    def _unsaid(self, event: Event) -> None:
        self.messages = [message for message in self.messages if message.at != event.at]
        if any(note.source == event.at for note in self.notes[-200:]):
            self.notes, self._subjects = [note for note in self.notes if note.source != event.at], None

    def _decided(self, event: Event) -> None:
        """A refusal or an answer: one note for the whole, and one for each rule in it."""
        if event.state == "plan" and not event.text:
            return
        subject = event.about[:4000].replace(self.folder + "/", "") if self.folder else event.about[:4000]
        subject = _clip(_quotable(subject), 40)
        about = {
            "plan": "sent the plan back",
            "stopped": f"stopped `{subject}` while it ran",
            "refused": f"refused `{subject}` (did not run)",
        }.get(event.state, f'asked "{subject}", answered')
        shown, own = _without_pastes(event.text)
        inner, _ = self._notes_in(_redact(_both_ends(own, MAX_MESSAGE)), event, event.at + 20)  # past a row's answers
        settled = event.kind == "refusal" and own.rstrip().endswith("?")  # a question, answered at the time
        weight = max([1.5 if settled else 2.6 if event.text else 0.5, *(note.weight for note in inner)])
        text, lifts = _both_ends(_quotable(_both_ends(shown, 12_000)), 1200), [at for n in inner for at in n.lifts]
        whole = Note(event.at, event.at, event.turn, event.kind, text, weight, about, lifts)
        self._keep([whole, *(note for note in inner if note.kind not in _DECISIONS)])

    def _handover(self, event: Event) -> None:
        title, *lines = event.text[:3000].split("\n")
        opening = f"{title.lstrip('# ')}: {' '.join(line for line in lines if not line.startswith('#'))}"
        self._add(Message(event.at, event.turn, "handover", "request", _clip(_quotable(opening), 90)))
        self.plan = Plan(event.turn, "approved", "", _plan_steps(event.text))

    def _replied(self, event: Event) -> None:
        self.reply, self.answered = event.text, False
        self._replies.append(event)

    def _edited(self, event: Event) -> None:
        self.edits.pop(event.text, None)
        self.edits[event.text] = event.turn
        if len(self.edits) > MAX_EDITS:
            del self.edits[next(iter(self.edits))]
        if self.failures:
            self.failures = [failure._replace(edited_since=True) for failure in self.failures]

    def _todos(self, event: Event) -> None:
        if event.kind == "todos":
            self.todos = {}
        for name, text, status in event.items[:200]:
            old = self.todos.get(name, ["", ""])
            self.todos[name] = [text or old[0], status or old[1]]
        if len(self.todos) > 400:
            self.todos = dict([item for item in self.todos.items() if item[1][1] in ("pending", "in_progress")][-200:])
        self.todos_turn = event.turn

    def _checked(self, event: Event) -> None:
        check, names = event.items
        if self.failures:
            left = [(old, _still_failing(old.check, old.names, check)) for old in self.failures]
            self.failures = [old._replace(names=names) for old, names in left if names is not None][-9:]
        if names is not None:
            command, folder = _quotable(check.command), _quotable(check.folder)
            check = check._replace(command=command, folder=folder, scope=tuple(map(_redact, check.scope)))
            self.failures.append(Failure(check, [_quotable(name) for name in names], event.turn))

    def _job(self, event: Event) -> None:
        if event.state == "started":
            self.jobs = dict([*self.jobs.items(), (event.about, [event.turn, _redact(event.text[:2000])])][-50:])
        elif (job := self.jobs.get(event.about)) is not None:
            del self.jobs[event.about]
            status, output = event.items
            if status in ("completed", "failed") and (output or _checks(job[1])[1]):
                for verdict in _verdicts(job[1], output, status == "failed"):
                    self._checked(event._replace(items=verdict))

    def _planned(self, event: Event) -> None:
        revised = event.state != "draft" or self.plan.state in ("draft", "rejected")
        steps = _plan_steps(event.text) if event.text else self.plan.steps if revised else ""
        self.plan = Plan(
            event.turn if event.state else self.plan.turn,
            event.state or self.plan.state or "draft",
            event.about or (self.plan.path if revised else ""),
            steps,
        )
        self.planning = {"approved": False, "rejected": True}.get(event.state, self.planning)

    def _noticed(self, event: Event) -> None:
        if event.kind == "place":
            self.folder, self.branch, self.first_folder = event.text, event.about, self.first_folder or event.text
        elif event.kind == "mode":
            self.planning = event.state == "plan"
        elif event.kind == "compaction":
            self.compactions += 1
            self.forked |= not event.turn
        self.interrupted |= event.kind == "interrupt"
        self.skipped_lines += event.kind == "skipped"


_HANDLERS: dict[str, Callable[[Session, Event], None]] = {
    **dict.fromkeys(("prompt", "queued", "command"), Session._said),
    **dict.fromkeys(("refusal", "answer"), Session._decided),
    **dict.fromkeys(("todos", "todo"), Session._todos),
    **dict.fromkeys(("place", "mode", "compaction", "interrupt", "skipped"), Session._noticed),
    "unsaid": Session._unsaid,
    "handover": Session._handover,
    "reply": Session._replied,
    "edit": Session._edited,
    "check": Session._checked,
    "job": Session._job,
    "plan": Session._planned,
}


def _topics(stems: set[str]) -> set[str]:
    return {f"topic {_TOPICS[stem]}" for stem in stems if stem in _TOPICS}


def _lifts(finding: Finding, stems: set[str], rule: Note, about: set[str]) -> bool:
    """Whether a sentence with `stems` bears on an earlier rule with the stems `about`, given that they have met."""
    shared = len(about & stems)
    if finding.weight and about == stems and finding.kind == rule.kind and not finding.revises:
        return False  # said again
    if finding.kind == "withdrawal" or (rule.kind == "hold" and not finding.weight) or _topics(about) & stems:
        return True
    if finding.kind == "permit" or finding.revises:
        return shared >= (1 if len(about) <= 4 else 2)
    if finding.weight:  # another rule on much the same subject
        return shared * 2 >= max(len(about), len(stems)) and finding.kind != rule.kind
    return rule.kind == "prohibition" and shared * 3 >= len(about) * 2  # an order to do the very thing


def _leans_on_reply(text: str) -> bool:
    """Whether a request picks from, or agrees to, what the assistant has just proposed."""
    return len(text) < 160 and (
        text.lower().startswith(("yes", "yeah", "yep", "sure", "a)", "b)", "c)", "a.", "b.", "c."))
        or (
            len(text) < 60
            and any(word.strip("#.,").isdigit() or word in ("option", "both", "those") for word in text.split())
        )
    )


def _is_retyped(old: str, new: str) -> bool:
    before, after = set(_words(old)), set(_words(new))
    return len(before & after) >= 0.8 * len(before) > 0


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
_NOT_PROSE = ("#", "..", ":", "|", "- ", "* ", "=")  # how headings, directives, tables and lists start
_NOT_A_DESCRIPTION = ("[", "Please ", "See ", "Visit ")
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
            yield " ".join(line.lstrip("> ") for line in lines if not line.startswith(_NOT_PROSE))


def _first_sentence(readme: str) -> str:
    """A README's first real sentence, past navigation and notices."""
    link, markup = _pattern(_README_LINK), _pattern(_README_MARKUP)
    for paragraph in _readme_paragraphs(readme):
        unlinked = markup.sub("", link.sub("", paragraph))
        says_something = len(_words(unlinked)) >= 3 or len(unlinked.encode()) > len(unlinked) + _UNSPACED_BYTES
        prose = " ".join(markup.sub("", link.sub(r"\1\2", paragraph)).split())
        if says_something and not prose.startswith(_NOT_A_DESCRIPTION):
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
    languages = Counter(filter(None, map(_language, files)))
    least = _LEADING_SHARE * sum(languages.values())
    leading = [name for name, number in languages.most_common(3) if number >= least]
    count = _count(len(files), "file")
    return ", ".join([*leading, count if complete else f"over {count}"])


def _domains(source: Sequence[str]) -> list[str]:
    """The folders that hold the source. One that holds most of it is shown as its subfolders and its own files."""
    sizes: Counter[str] = Counter()
    opened, inside = "", source
    while True:
        level = Counter(path[: path.find("/", len(opened)) + 1] or opened for path in inside)
        sizes.update(level)
        large = [folder for folder, number in level.items() if number > _OPENED_SHARE * len(source)]
        if large in ([], [opened]):
            break
        opened = large[0]
        del sizes[opened]
        inside = [path for path in inside if path.startswith(opened)]
    del sizes[""]
    return [f"{folder} ({number})" for folder, number in sizes.most_common(MAX_DOMAINS) if number > 1]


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
    "together": 2.1,  # the share of its changes that came with an edited file's
    "recent": 0.6,  # it changed lately
    "folder": 1.2,  # it lies beside an edited file
    "kind": 3.4,  # it has an edited file's extension
    "path_words": 2.4,  # the task's words are in its path
    "content_words": 4.6,  # the task's words are in its text
    "names": 1.6,  # it shares rare identifiers with the edited files
}
MAX_RELATED, MAX_TASK_WORDS = 25, 40
_SWEEPING_COMMIT = 60  # files; a larger commit says nothing of any one of them

# Each of these is the amount at which something counts half.
_HALF_AGE, _HALF_RECENT = 200, 15  # later commits: for changing together, and for having changed lately
_HALF_COMMIT = 5  # files in a commit
_HALF_CHANGES = 0.5  # weighted changes of a file, as evidence for a share of them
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
    changes: Signal = {}
    shared: Signal = {}
    for age, commit in _aged_commits(history):
        weight = 1 / (1 + age / _HALF_AGE) / (1 + len(commit) / _HALF_COMMIT)
        overlap = len(edited.intersection(commit))
        for path in commit:
            changes[path] = changes.get(path, 0) + weight
            if overlap and path not in edited:
                shared[path] = shared.get(path, 0) + weight * overlap
    return _scaled({path: value / (changes[path] + _HALF_CHANGES) for path, value in shared.items()})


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
    words = [word for word in map(str.lower, whole + parts) if word not in _STOP_WORDS]
    singular = [word.removesuffix("s") if len(word) > 4 else word for word in words]
    return list(dict.fromkeys(singular))[:MAX_TASK_WORDS]


def _word_signal(texts: Texts, words: Sequence[str], strength: Callable[[str, str], float]) -> Signal:
    """How much of `words` each text holds, by `strength(word, text)`. Words that few texts hold count most."""
    from math import log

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


# ==== Brief ===========================================================================================================

_OPEN_GOAL, _CLOSE_GOAL = "<original-goal-and-constraints>", "</original-goal-and-constraints>"
_HEADINGS = {
    "goal": _OPEN_GOAL,
    "rules": "## From the user (rules hold until lifted)",
    "work": "## Work",
    "said": "## History, not new work",
    "project": "## Project",
}
GOAL_BLOCK, GOAL_REQUEST, GOAL_RULES = 200, 120, 80  # tokens
_CALLING_OFF = _set("""abandon abandoning scrap scrapping ditch ditching cancel canceling cancelling shelve shelving
    drop dropping revert undo plan plans approach""")


class Item(NamedTuple):
    """One fact for the brief. Neighbours with the same `lead` and a `joint` share a line."""

    section: str
    rank: float  # lowest first for the budget; the order of the list is the order shown
    lead: str
    text: str
    joint: str = ""
    counts_as: tuple[str, int] = ("", 0)  # a noun and a number, for saying what was left out
    notes: Sequence[int] = ()  # the `at` of each note that this shows
    needs: Sequence[int] = ()  # notes that must be shown if this is


class Brief(NamedTuple):
    text: str
    shown: Sequence[Item] = ()
    left_out: Sequence[Item] = ()


class Layout(NamedTuple):
    """How one brief is to be made."""

    budget: int
    sections: Sequence[str]
    pins: Sequence[str] = ()
    unpinned: Sequence[int] = ()  # turns whose rules the user has struck out
    recall: str = ""  # the command that searches this session


def _live_notes(session: Session, unpinned: Sequence[int] = ()) -> list[Note]:
    """The notes in the order said. A repeated one stands once, at its last saying, and weighs more."""
    last: dict[tuple[str, str], Note] = {}
    for note in sorted(session.notes):
        key = (" ".join(word for word in _words(note.text) if word not in _LEAD_INS) or note.text, note.about)
        if note.kind == "withdrawal":  # the same words may lift a different rule each time
            key = (key[0], str(note.at))
        earlier = last.pop(key, None)
        if earlier:
            note = note._replace(weight=max(note.weight, earlier.weight) + 0.75, lifts=[*earlier.lifts, *note.lifts])
        last[key] = note
    return [note for note in last.values() if note.turn not in unpinned or note.lifts or note.kind == "withdrawal"]


class Facts:
    """Turns a session into items. Ranks: under 10 is essential, 10 to 50 is wanted, and the rest fills spare room."""

    def __init__(self, session: Session, layout: Layout) -> None:
        self.session, self.layout = session, layout
        self.notes = _live_notes(session, layout.unpinned)
        self.goal, self.task = session.goal, session.task
        self.lifted: dict[int, list[Note]] = {}
        self.by_message: dict[int, list[Note]] = {}
        for note in session.notes:
            self.by_message.setdefault(note.source, []).append(note)
        for note in self.notes:
            for at in note.lifts:
                self.lifted.setdefault(at, []).append(note)
        self.unsure = [note for note in self.notes if note.kind == "withdrawal" and not note.lifts][-5:]
        self.quoted: set[int] = set()  # notes that a longer quote already shows
        self.used: set[int] = set()  # messages that are quoted
        self.request = self._first_request() if "goal" in layout.sections else []

    def items(self) -> list[Item]:
        sections = self.layout.sections
        work = self._work() if "work" in sections else []
        history = self._history() if "said" in sections else []
        return [*self.request, *self._pins(), *self._rules(), *work, *history]

    def _needs(self, note: Note) -> list[int]:
        if note.kind in ("withdrawal", "correction"):
            return []
        own = [note] if note.kind not in _DECISIONS else self.by_message.get(note.source, [])
        return [
            later.at
            for rule in own
            if rule.kind not in _DECISIONS
            for later in (*self.lifted.get(rule.at, ()), *self.unsure)
            if later.source > note.source
        ]

    def _but_see(self, notes: Iterable[Note]) -> str:
        turns = sorted({later.turn for note in notes for later in self.lifted.get(note.at, ())})[-3:]
        return f" (but see {', '.join(f't{turn}' for turn in turns)})" if turns else ""

    def _quote(self, section: str, rank: float, lead: str, message: Message, tokens: int, skip: int = 0) -> Item:
        """A message as an item. It stands for the notes inside it, and so needs whatever withdraws them."""
        text, notes = message.text, self.by_message.get(message.at, [])
        if message.turn in self.layout.unpinned:
            text = _without_notes(text, [note for note in notes if note.kind not in _DECISIONS])
        text = _clip("…" + text[skip:].lstrip() if skip else text, tokens)
        inside = [note for note in notes if note.text[:20] in text]
        whole = [note.at for note in inside if note.text in text]
        self.quoted.update(whole)
        self.used.add(message.at)
        needs = [at for note in inside for at in self._needs(note)]
        return Item(section, rank, lead, f'"{text}"{self._but_see(inside)}', "", ("message", 1), whole, needs)

    def _first_request(self) -> list[Item]:
        goal = self.goal
        if not goal or (goal is self.task and not self.notes and "work" in self.layout.sections):
            return []
        lead = "Earliest request on file" if self.session.forked else "First request"
        lead += f" (t{goal.turn}{'' if goal is self.task else ', may be done'}): "
        lead += "carry out the approved plan " if goal.kind == "handover" else ""
        marks = self._but_see(self.by_message.get(goal.at, []))
        room = min(GOAL_REQUEST, self.layout.budget // (3 if len(self.layout.sections) > 1 else 2))
        return [self._quote("goal", 1, lead, goal, max(8, room - estimate_tokens(lead + marks) - 3))]

    def _strength(self, note: Note) -> float:
        if note.kind == "withdrawal" and note.lifts:
            return 2.6  # it comes in with its rule, and matters little without it
        age = self.session.turns - note.turn
        return note.weight + (age <= 2) - (note.kind == "hold" and age > 20) - (note.at in self.lifted)

    def _unquoted_notes(self) -> list[Note]:
        """The notes that need a line: not those inside another quote, nor edits refused long ago without a word."""
        wholes = {note.source: _clip(note.text, 110) for note in self.notes[-200:] if note.about}
        edits = tuple(f"refused `{tool} " for tool in _EDIT_TOOLS)
        return [
            note
            for note in self.notes
            if note.at not in self.quoted
            and (note.about or note.text not in wholes.get(note.source, ""))
            and (note.text or note.turn >= self.session.turns - 1 or not note.about.startswith(edits))
        ]

    def _rules(self) -> list[Item]:
        """The notes. The strongest rules that nothing withdraws join the first request in the goal block."""
        items = {}
        spent = sum(estimate_tokens(item.lead + item.text) for item in self.request)
        room = min(GOAL_RULES, GOAL_BLOCK - 30 - spent) if self.request else 0
        for place, note in enumerate(sorted(self._unquoted_notes(), key=self._strength, reverse=True)):
            inside = self.by_message[note.source] if note.about else [note]
            words = note.text if place > 200 or len(note.text) < 100 else _clip(note.text, 110)
            words = self._subject(note) + words
            text = ": ".join(filter(None, (note.about, words and f'"{words}"')))
            text = f"t{note.turn} {text}{self._but_see(inside)}"
            section, plain_rule = "rules", not (note.kind in _DECISIONS or note.lifts or note.at in self.lifted)
            if plain_rule and place < 12 and (cost := estimate_tokens(f"- {text}\n")) <= room:
                section, room = "goal", room - cost
            rank = 4 + place / 100 if place < 4 else min(10 + place / 2, 30 + place / 1000)
            rank += 15 if self._strength(note) < 2 else 0
            noun = "decision" if all(part.kind in _DECISIONS for part in inside) else "rule"
            items[note.at] = Item(section, rank, "- ", text, "", (noun, 1), [note.at], self._needs(note))
        return [items[at] for at in sorted(items)]

    def _subject(self, rule: Note) -> str:
        """For a rule that opens with a pronoun, the sentence before it, which says what is meant."""
        if rule.kind in _DECISIONS or not rule.text.lower().startswith(("it ", "they ", "this ", "these ", "those ")):
            return ""
        message = next((message.text for message in self.session.messages if message.at == rule.source), "")
        before, found, _ = message.partition(rule.text)
        if not (found and before.strip()) or any(before.endswith(n.text + " ") for n in self.by_message[rule.source]):
            return ""
        return _clip_start(_sentences(before)[-1], 30) + " "

    def _pins(self) -> Iterator[Item]:
        for place, pin in enumerate(self.layout.pins):
            yield Item("rules", 2 + place / 1000, "- pinned: ", f'"{_quotable(pin)}"', "", ("pin", 1))

    def _work(self) -> list[Item]:
        parts = (
            self._task,
            self._last_words,
            self._failures,
            self._todos,
            self._plan,
            self._steps,
            self._jobs,
            self._edits,
        )
        return [item for part in parts for item in part()]

    def _task(self) -> Iterator[Item]:
        """The task, after what led to it."""
        task, budget = self.task, self.layout.budget
        if not task:
            return
        if task.kind == "queued":
            yield from self._work_under_way(task)
        yield from self._proposal(task, 9)
        lead = f"Task (t{task.turn}{', typed mid-turn' if task.kind == 'queued' else ''}"
        lead += ", replied to, may be done): " if self.session.replied else "): "
        if task.at not in self.used:
            lead += "carry out the approved plan " if task.kind == "handover" else ""
            yield self._quote("work", 0, lead, task, max(12, min(budget // 4, 400)))
            return
        shown = self.request[0].text[1:].rpartition('"')[0]
        if len(shown) < len(task.text) and task.turn not in self.layout.unpinned:
            yield self._quote("work", 3, lead + "the first request, which goes on ", task, budget // 5, len(shown) - 1)
        else:
            yield Item("work", 3, lead, "the first request.")

    def _work_under_way(self, task: Message) -> Iterator[Item]:
        """For a task typed mid-turn, which may be a mere aside: the request that the turn was carrying out."""
        earlier = [m for m in self.session.messages if m.at < task.at and m.kind != "queued"]
        request = next((m for m in reversed(earlier) if m.role == "request"), None)
        if request and request.at not in self.used:
            lead = "This turn began" if request.turn == task.turn else "The request before it"
            yield self._quote("work", 6, f"{lead} (t{request.turn}): ", request, self.layout.budget // 12)
        yield from self._nods([m for m in earlier if not request or m.at > request.at])

    def _last_words(self) -> Iterator[Item]:
        return self._nods([m for m in self.session.messages if self.task and m.at > self.task.at])

    def _nods(self, messages: list[Message]) -> Iterator[Item]:
        """Of the nods in `messages`, the last that answered a question (else the first), and the very last."""
        nods = [message for message in messages if message.role == "nod"]
        telling = next((m for m in reversed(nods) if "?" in m.answers[-200:]), nods[0] if nods else None)
        for message in nods:
            if message is telling:
                yield from self._proposal(message, 7)
            if message is telling or message is nods[-1]:
                yield self._quote("work", 7, f"Then the user said (t{message.turn}): ", message, 40)

    def _proposal(self, message: Message, rank: float) -> Iterator[Item]:
        mere_thanks = not {"thank", "thanks", "thx"}.isdisjoint(_words(message.text)) and "?" not in message.answers
        if message.answers and not mere_thanks:
            text = _clip_start(message.answers, self.layout.budget // 14)
            yield Item("work", rank, f"Before t{message.turn} you wrote: ", f'"{text}"')

    def _failures(self) -> Iterator[Item]:
        for place, (check, names, turn, edited_since) in enumerate(reversed(self.session.failures)):
            lead = f"Failed when last run (t{turn}{', files edited since' if edited_since else ''}): "
            folder = _relative(check.folder.strip("\"'") + "/", self.session.folder)
            text = f"`{_clip(check.command, 40)}`" + (f" in {_clip(folder, 30)}" if folder.strip("./") else "")
            text += ": " + _clip(", ".join(names[:6]), 120) if names else ""
            text += f" and {len(names) - 6} more" if len(names) > 6 else ""
            yield Item("work", 8 + 6 * place, lead, text, "", ("failing check", 1))

    def _called_off(self, turn: int) -> tuple[str, list[int]]:
        """For work laid out at `turn`: a pointer to the last words since then that may cancel it, and their note."""
        for note in reversed(self.notes):
            taken_back = note.turn > turn and note.kind in ("correction", "withdrawal") and not note.lifts
            if taken_back and not _CALLING_OFF.isdisjoint(_words(note.text)):
                return f", but see t{note.turn}", [note.at]
        return "", []

    def _todos(self) -> Iterator[Item]:
        turn = self.session.todos_turn
        age, (doubt, needs) = self.session.turns - turn, self._called_off(turn)
        lead = f"Open todos (as of t{turn}{', ' + _count(age, 'turn') + ' ago' if age else ''}{doubt}): "
        for place, (text, status) in enumerate(self.session.open_todos):
            rank, mark = (5, "doing") if status == "in_progress" else (8.5 + place / 2, "open")
            yield Item("work", rank, lead, f"[{mark}] {_clip(text, 50)}", "; ", ("todo", 1), needs=needs)

    def _plan(self) -> Iterator[Item]:
        plan, goal = self.session.plan, self.goal
        if self.session.planning:
            yield Item("work", 5, "", "Still in plan mode: change nothing until the user approves a plan.")
        if not (plan.steps or plan.path):
            return
        state = {"approved": "approved", "draft": "draft, not approved", "rejected": "draft, sent back by the user"}
        steps = _clip(plan.steps, 80 if plan.path else 150) if plan.state != "rejected" else ""
        title, _, rest = steps.partition("; ")
        if rest and goal and goal.kind == "handover" and goal.at in self.used and goal.text.startswith(title):
            steps = rest
        text = ": ".join(filter(None, (_inert(plan.path), steps))) or "to be revised"
        rank = 12 if self.task and plan.turn + 3 >= self.task.turn else 32
        doubt, needs = self._called_off(plan.turn)
        yield Item("work", rank, f"Newest plan (t{plan.turn}, {state[plan.state]}{doubt}): ", text, needs=needs)

    def _steps(self) -> Iterator[Item]:
        """The assistant's own next steps, if they belong to the task and nothing newer says what comes next."""
        session, turn = self.session, self.session.steps_turn
        if not (self.task and session.steps) or turn <= session.turns - STEPS_TURNS:
            return
        led_to_task = turn == self.task.turn - 1 and session.steps_rank > 1 and not session.replied
        outdone = (session.open_todos and session.todos_turn >= turn) or session.plan.turn >= turn
        steps = _inert(session.steps[:3000])
        quoted = len(steps) < 400 and any(message.answers.endswith(steps) for message in session.messages[-3:])
        if (turn >= self.task.turn or led_to_task) and not (outdone or quoted):
            steps = _clip(steps, self.layout.budget // 5)
            steps = steps if len(steps) <= 1500 else steps[:1499].rpartition(" ")[0] + "…"
            yield Item("work", 13, f"Next steps as you put them (t{turn}; some may be done): ", f'"{steps}"')

    def _jobs(self) -> Iterator[Item]:
        for place, (name, (turn, what)) in enumerate(reversed(self.session.jobs.items())):
            text = f"{_inert(name)[:40]} `{_clip(_inert(what), 24)}` (t{turn})"
            yield Item("work", 11 + 3 * place, "In the background, no end seen: ", text, "; ", ("background job", 1))

    def _edits(self) -> Iterator[Item]:
        """The newest files by their paths; older ones by folder, which costs a third as much."""
        session = self.session
        branch = f" on branch {session.branch}" if session.branch not in ("", "HEAD") else ""
        if session.folder:
            yield Item("work", 6, "In ", _clip(_inert(session.folder + branch), 120))
        paths = [
            _inert(_relative(path, session.folder)) for path in reversed(session.edits) if path != session.plan.path
        ]
        folders: dict[str, list[list[str]]] = {}
        groups: list[tuple[str, list[str]]] = []
        for place, path in enumerate(paths):
            folder, slash, name = path.rpartition("/")
            if place < 2 or (place < 10 and len(folder) < 20):
                groups.append(("", [path]))
                continue
            batches = folders.setdefault(folder, [])
            if not batches or len(batches[-1]) == 8:
                batches.append([])
                groups.append((folder + slash, batches[-1]))
            batches[-1].append(name)
        newer = 0
        for folder, names in groups:
            rank = (9 if newer < 3 else 12 if newer < 60 else 100) + min(newer / 4, 15 + newer / 100)
            text = folder + (names[0] if len(names) == 1 else "{" + ", ".join(names) + "}")
            yield Item("work", rank, "Edited, newest first: ", text, ", ", ("edited file", len(names)))
            newer += len(names)

    def _history(self) -> list[Item]:
        """The other messages, less the sentences that stand as notes. The newest come first for the budget."""
        seen = {message.text for message in self.session.messages if message.at in self.used}
        rest = []
        for message in reversed(self.session.messages):
            if message.role != "nod" and message.text not in seen:
                seen.add(message.text)
                notes = self.by_message.get(message.at, [])
                text = _without_notes(message.text, notes) if notes else message.text
                if not notes or not _is_nod(text):
                    rest.append((message, text))
        for size in (250, 120, 60):  # tokens for one message: the most at which all of them would fit
            if sum(min(len(text) / 3, size) + 8 for _, text in rest) < self.layout.budget / 3:
                break
        items = []
        for place, (message, text) in enumerate(rest):
            rank = 14 + 8 * place if place < 3 else (55 if message.firm else 60) + place / 100
            if len(text) >= 100 and (place <= 40 or message.firm):  # the others have no chance of a place
                text = _clip(text, max(size, 100) if place < 3 else size)
            items.append(Item("said", rank, "", f't{message.turn} "{text}"', "", ("message", 1)))
        return items[::-1]


def _without_notes(text: str, notes: Iterable[Note]) -> str:
    for note in notes:
        text = text.replace(note.text, "…")
    return _pattern(r"…(?:[ *-]{1,5}…)+").sub("…", text) if text.count("…") > 1 else text


def _project_items(project: ProjectMap, edited: Iterable[str] = ()) -> list[Item]:
    """The first of each list ranks with the session's facts; the rest wait for spare room."""
    named = project.description.lower().startswith(project.name.lower())
    about = project.description if named else ": ".join(filter(None, (project.name, project.description)))
    line = " ".join(part if part[-1] in ".!?。…" else part + "." for part in (about, project.size) if part)
    items = [Item("project", 9.5, "", line)]
    items += [Item("project", 9.5, "", project.notice)] if project.notice else []
    items += [Item("project", 15 + place, "", line) for place, line in enumerate(project.git)]
    said = {path.replace("\\", "/") for path in edited}
    related, key_files = (
        [path for path in paths if path != ".gitignore" and not any(other.endswith("/" + path) for other in said)][:12]
        for paths in (project.related, project.key_files)
    )
    for lead, texts, joint, start, step in (
        ("Likely needed next: ", related, ", ", 16, 3),
        ("Domains: ", project.domains, "; " if project.relations or ": " in "".join(project.domains) else ", ", 33, 3),
        ("Domain relations: ", project.relations, ", ", 48, 2),
        ("Key files: ", [path for path in key_files if path not in related], ", ", 36, 5),
        ("Dependencies: ", project.dependencies, ", ", 42, 2),
        ("From CLAUDE.md: ", [f'"{rule}"' for rule in project.rules], " ", 34, 6),
    ):
        for place, text in enumerate(texts):
            rank = start + step * place
            items.append(Item("project", rank if rank < 50 else 200 + rank, lead, text, joint))
    return items


def _render(header: str, items: Sequence[Item], footer: str) -> str:
    lines = [header]
    for section, heading in _HEADINGS.items():
        previous = None
        for item in items:
            if item.section == section:
                lines += [] if previous else [heading]
                if previous and item.joint and item.lead == previous.lead:
                    lines[-1] += item.joint + item.text
                else:
                    lines.append(item.lead + item.text)
                previous = item
        lines += [_CLOSE_GOAL] if previous and section == "goal" else []
    return "\n".join(filter(None, [*lines, footer])) if items else ""


def _tally(items: Iterable[Item]) -> Counter[str]:
    """How many rules, todos and so on the items stand for."""
    counts: Counter[str] = Counter()
    for noun, number in (item.counts_as for item in items):
        counts[noun] += number
    return counts


def _footer(left_out: Iterable[Item], dropped: dict[str, int], recall: str) -> str:
    counts = Counter(dropped)
    counts.update(_tally(left_out))
    omitted = ", ".join(_count(number, noun) for noun, number in counts.items() if noun and number)
    return " ".join(filter(None, (omitted and f"Left out: {omitted}.", recall and f"To search: `{recall} WORDS`")))


def _choose(items: list[Item], room: float, budget: int, sections: Sequence[str]) -> list[list[int]]:
    """Indexes of the items that fit, best first, each together with those that it needs. It may move an item."""
    by_note = {at: index for index, item in enumerate(items) for at in item.notes}
    limits = {"goal": GOAL_BLOCK - 3.0, "said": budget / 3}
    chosen: list[list[int]] = []
    taken: set[int] = set()
    opened: set[str] = set()  # the sections and leads that are paid for
    misses: Counter[str] = Counter()
    for index in sorted(range(len(items)), key=lambda index: items[index].rank):
        item = items[index]
        given_up = misses[item.section + item.lead] >= (1 if item.joint else 12)
        if index in taken or item.section not in sections or given_up:
            continue
        is_goal_rule = (item.section, item.lead) == ("goal", "- ")
        if is_goal_rule and "rules" in sections and _cost(item.text) + 4 > limits["goal"]:
            item = items[index] = item._replace(section="rules")
        group = [index]
        for member in group:
            group += {by_note[at] for at in items[member].needs if at in by_note} - taken - set(group)
        costs: dict[str, float] = {}
        opens: set[str] = set()
        for member in group:
            if items[member].section not in sections:  # a withdrawal goes wherever its rule does
                items[member] = items[member]._replace(section=item.section)
            section, _, lead, text, joint, *_ = items[member]
            added = (joint if joint and lead in opened else "\n" + lead) + text
            if section not in opened and section not in opens:
                added = f"{_HEADINGS[section]}\n{_CLOSE_GOAL * (section == 'goal')}{added}"
            costs[section] = costs.get(section, 0) + _cost(added)
            opens |= {section, lead}
        if sum(costs.values()) > room or any(cost > limits.get(section, room) for section, cost in costs.items()):
            misses[item.section + item.lead] += 1
            continue
        room -= sum(costs.values())
        limits.update({section: limits[section] - cost for section, cost in costs.items() if section in limits})
        chosen.append(group)
        taken.update(group)
        opened |= opens
    return chosen


def _fit(items: list[Item], layout: Layout, header: str = "", dropped: dict[str, int] | None = None) -> Brief:
    """The brief that holds the best-ranked items. It is never over the budget or the client's cap."""
    budget, dropped, recall = layout.budget, dropped or {}, layout.recall
    if tuple(layout.sections) == ("goal",) or budget < 120:
        header, dropped, recall, counted = "", {}, "", False
    else:
        counted, recall = True, recall if estimate_tokens(recall) * 8 < budget else ""
    wanted = [item for item in items if item.section in layout.sections]
    frame = _cost(header + "\n" + _footer(wanted * counted, dropped, recall))
    chosen = _choose(items, min(budget, MAX_UNITS) - frame, budget, layout.sections)
    while True:
        taken = {index for group in chosen for index in group}
        shown = [item for index, item in enumerate(items) if index in taken]
        left_out = [item for index, item in enumerate(items) if index not in taken and item.section in layout.sections]
        text = _render(header, shown, _footer(left_out * counted, dropped, recall))
        excess = max(_units(text) - MAX_UNITS, estimate_tokens(text) - budget)
        if excess <= 0 or not chosen:
            return Brief(text, shown, left_out)
        while excess > 0 and chosen:
            excess -= sum(len(items[index].lead + items[index].text) + 2 for index in chosen.pop())


def _brief(session: Session, project: ProjectMap | None, layout: Layout, warning: str = "") -> Brief:
    items = Facts(session, layout).items()
    if project and "project" in layout.sections:
        items += _project_items(project, list(session.edits)[-50:])
    if not session.turns and not session.notes and not session.edits:
        return _fit(items, layout._replace(recall=""), f"[Uncompact] About this project. {warning}".strip())
    header = f"[Uncompact] Quoted from {_count(session.turns, 'turn')}. Later words win. {warning}"
    dropped = {
        "message": session.dropped_messages,
        "rule": session.dropped_notes,
        "oversize transcript line": session.skipped_lines,
    }
    return _fit(items, layout, header.strip(), dropped)


# ==== Recall ==========================================================================================================

# Who speaks in each kind of event, and how much a match there counts.
_SPEAKERS = {
    "prompt": ("user", 4.0), "queued": ("user", 4.0), "command": ("user", 4.0),
    "refusal": ("user, refusing a call", 4.0), "answer": ("user, answering", 3.5),
    "handover": ("plan", 2.5), "plan": ("plan", 1.8), "todo": ("todo", 2.2),
    "todos": ("todo", 2.2), "edit": ("edited", 2.2), "reply": ("assistant", 1.5), "output": ("command", 1.0),
    "job": ("command", 1.0),
}  # fmt: skip


class Hit(NamedTuple):
    turn: int
    speaker: str
    text: str


def _passage(event: Event) -> str:
    if event.kind in ("todo", "todos"):
        return "\n".join(text for _, text, _ in event.items)
    if event.kind == "output":
        return f"$ {event.about}\n{event.text}"
    return f"{event.about}: {event.text}" if event.kind in ("answer", "refusal") else event.text


def _fold_case(text: str) -> str:
    return text.casefold().replace("’", "'")


def _terms(query: str) -> dict[str, float]:
    """What to look for, and its worth: each word as typed and, for less, its parts."""
    terms: dict[str, float] = {}
    for word in query.split()[:20]:
        word = word.strip("\"'`,;:!?()[]").rstrip(".") or word
        parts = _pattern(r"[A-Z]?[a-z]{3,}|[^\W_]{3,}").findall(word)
        if word[-1] >= "\u0e00":
            parts = [word[index : index + 2] for index in range(min(len(word) - 1, 20))]
        terms.update({_fold_case(part): 0.5 / len(parts) for part in parts[:20] if _fold_case(part) not in terms})
        terms[_fold_case(word)] = 1
    return terms


def _spoken(events: Sequence[Event]) -> list[Event]:
    unsaid = {event.at for event in events if event.kind == "unsaid"}
    return [event for event in events if event.kind in _SPEAKERS and event.at not in unsaid and _passage(event)]


def _search(events: Sequence[Event], query: str) -> Iterator[Hit]:
    """The best sentence of each event that matches, best first: all the words, rare words, the user's words."""
    from math import log

    terms, phrase = _terms(query), " ".join(_fold_case(query).split())
    texts = [(event, _fold_case(_passage(event))) for event in _spoken(events)]
    holds = [[term for term in terms if term in text] for _, text in texts]
    spread = Counter(term for found in holds for term in found)
    worth = {term: value * log(2 + (len(texts) + 20) / spread[term]) for term, value in terms.items() if spread[term]}
    total = sum(worth.values())

    def closeness(text: str) -> float:
        words = " ".join(["", *_pattern(r"[^\W_]+").findall(text), ""])
        found = sum(
            value * (1 if f" {term} " in words or not term.isalnum() else 0.8)
            for term, value in worth.items()
            if term in text
        )
        return float((found / total) ** 3 * (1.3 if phrase in text else 1) * (1 + 0.1 / (1 + len(text) / 100)))

    def ceiling(event: Event, text: str, found: list[str]) -> float:
        """About what the event would score if one sentence held all of its matches."""
        share = sum(worth[term] for term in found) / total
        return float(share**3 * _SPEAKERS[event.kind][1] * (1.3 if phrase in text else 1))

    matches = [(ceiling(event, text, found), event) for (event, text), found in zip(texts, holds) if found]
    hits = []
    for most, event in sorted(matches, key=lambda match: (match[0], match[1].at), reverse=True)[:150]:
        sentences = [piece for sentence in _sentences(_redact(_passage(event))) for piece in _pieces(sentence, 600)]
        folded = enumerate(map(_fold_case, sentences))
        if scores := {index: closeness(text) for index, text in folded if any(term in text for term in worth)}:
            index, (speaker, weight) = max(scores, key=scores.__getitem__), _SPEAKERS[event.kind]
            hit = Hit(event.turn, speaker, _in_context(event, sentences, index))
            hits.append((scores[index] * weight + most / 4, sentences[index], hit))
    seen, floor = set(), max(hits, default=[0])[0] / 50  # far below the best, a match is noise
    for score, sentence, hit in sorted(hits, key=lambda entry: -entry[0]):
        if score >= floor and (sentence, hit.speaker) not in seen:
            seen.add((sentence, hit.speaker))
            yield hit


def _in_context(event: Event, sentences: Sequence[str], index: int) -> str:
    """A sentence between its neighbours; one of a command's output also has the command before it."""
    before, after = " ".join(sentences[max(0, index - 1) : index]), " ".join(sentences[index + 1 : index + 2])
    command = f"$ {_clip(_quotable(event.about[:2000]), 25)} →" if event.kind == "output" and index > 1 else ""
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


def _turn_lines(events: Sequence[Event], tokens: int) -> list[str]:
    """All that was said and run in one turn's events, redacted, in lines that each fit a page of `tokens`."""
    lines = []
    for event in _spoken(events):
        lines.append(f"[{_SPEAKERS[event.kind][0]}]")
        for line in _redact(_passage(event)).splitlines():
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


def _keeps(summary: str, fact: str) -> bool:
    """Whether a summary holds a fact, perhaps paraphrased: two thirds of its stems in two neighbouring sentences."""
    wanted = _stems(fact)
    if len(wanted) < 2:
        return " ".join(_words(fact)) in " ".join(_words(summary))
    stems = _sentence_stems(summary)
    return any(len(wanted & (one | two)) * 3 >= len(wanted) * 2 for one, two in zip(stems, (*stems[1:], set())))


@lru_cache(2)
def _sentence_stems(text: str) -> tuple[set[str], ...]:
    return tuple(map(_stems, _sentences(text)))


def _compare(session: Session, summary: str, layout: Layout) -> dict[str, Any]:
    """What a summary kept of the session before it, beside what the brief would have held."""
    brief = _brief(session, None, layout)
    notes = _live_notes(session)
    lifted = {at for note in notes for at in note.lifts}
    rules = [note for note in notes if note.kind not in _DECISIONS and note.at not in lifted]
    todos = [text for text, _ in session.open_todos]
    files = [_relative(path, "").rpartition("/")[2] for path in session.edits]

    def rule_kept(text: str) -> bool:
        return any(_keeps(summary, part) for part in (text, *(c for c in text.split(", ") if _judge(c, False).weight)))

    def tally(facts: list[str], kept: Callable[[str], bool]) -> dict[str, int]:
        return {
            "total": len(facts),
            "summary": sum(map(kept, facts)),
            "brief": sum(fact[:80] in brief.text for fact in facts),
        }

    return {
        "turn": session.turns,
        "rules": tally([note.text for note in rules], rule_kept),
        "todos": tally(todos, lambda text: _keeps(summary, text)),
        "files": tally(files, summary.__contains__),
        "lost_rules": [{"text": note.text, "turn": note.turn} for note in rules if not rule_kept(note.text)],
        "questions_after": 0,
        "todos_completed_later": 0,
        **_fact_tokens(brief),
    }


def _fact_tokens(brief: Brief) -> dict[str, int]:
    """A brief's size, and how much of it is fact: the items, and the turn and state in their labels' brackets."""
    labels = {item.lead for item in brief.shown}
    facts = [item.text for item in brief.shown]
    facts += [label[label.find("(") : label.find(")") + 1] for label in labels if "(" in label]
    return {"brief_tokens": estimate_tokens(brief.text), "fact_tokens": round(sum(map(_cost, facts)))}


def _audit(events: Sequence[Event], layout: Layout) -> dict[str, Any]:
    """A report on each compaction in a session's events, and the size of the brief at its end."""
    session, reports = Session(), list[dict[str, Any]]()
    waiting: list[tuple[dict[str, Any], set[str]]] = []  # each compaction's todos that are still open
    listening = False  # from a compaction until the user answers the model's first words after it
    for index, event in enumerate(events):
        if event.kind == "summary":
            reports.append(_compare(session, event.text, layout))
            waiting.append((reports[-1], {text for text, _ in session.open_todos}))
            listening, session.reply = True, ""
        elif listening and event.kind == "answer":
            reports[-1]["questions_after"] += 1
        session.fold([event])
        if listening and session.reply and all(e.kind in ("prompt", "command") for e in events[index + 1 : index + 2]):
            questions = [text for text in _sentences(session.reply) if text.rstrip("*").endswith(("?", "？"))]
            reports[-1]["questions_after"] += len(questions)
            listening = False
        if event.kind in ("todo", "todos"):
            done = {text for text, status in session.todos.values() if status == "completed"}
            for report, texts in waiting:
                report["todos_completed_later"] += len(texts & done)
                texts -= done
    return {"compactions": reports, **_fact_tokens(_brief(session, None, layout))}


# ==== Hook settings ===================================================================================================
# A settings file is changed by splicing its text, so every byte that is not ours stays as it was.

HOOK_EVENTS = {"SessionStart": {"matcher": "compact"}, "PreCompact": {}}
HOOK_TIMEOUT = 30  # seconds; a hook's own deadline is well below it
_GO_COMMANDS = ("pre-compact", "show-cache", "pregen")  # the Go Uncompact's, which its leftover hooks still call


class Span(NamedTuple):
    """A member of a JSON object or array: its key (or index), and where it starts, its value starts, and it ends."""

    key: str | int
    start: int
    value: int
    end: int


def _our_arguments(hook: object) -> list[str]:
    """The words of a hook's command if it runs Uncompact (this one or the Go one) and nothing else, else none."""
    command = _text(_object(hook).get("command"))
    arguments = list(map(_text, _array(_object(hook).get("args"))))
    if "uncompact" not in command + "".join(arguments):
        return []
    import shlex

    try:
        words = [command, *arguments] if arguments else shlex.split(command.replace("\\", "/"))
        if words[:2] == ["bash", "-c"] and len(words) == 3 and words[2].startswith("export PATH="):
            words = shlex.split(words[2].partition("; ")[2])
    except ValueError:
        return []
    if any(word in ("&&", "|") or word.endswith(";") for word in words):
        return []
    first = words[: words.index("||")] if "||" in words else words
    names = [word.replace("\\", "/").rpartition("/")[2].removesuffix(".exe") for word in first]
    for place, name in enumerate(names):
        if name in ("uncompact", "uncompact.pyz", "uncompact.py"):
            rest = names[place + 1 :]
            return first[place:] if "run" in rest or (rest and rest[0] in _GO_COMMANDS) else []
        if not (name.startswith(("python", "pypy", "-")) or name in ("py", "env") or "=" in first[place]):
            break
    return []


def _our_hooks(settings: dict[str, Any]) -> Iterator[tuple[str, int, int, dict[str, Any]]]:
    """Each hook of ours as (event, index of its group, index in the group, the hook)."""
    for event, groups in _object(settings.get("hooks")).items():
        for group_index, group in enumerate(_array(groups)):
            for index, hook in enumerate(_array(_object(group).get("hooks"))):
                if _our_arguments(hook):
                    yield event, group_index, index, hook


def _working_hooks(settings: dict[str, Any], event: str) -> list[dict[str, Any]]:
    """Our hooks that the client would run for this event of a compaction, and wait for."""

    def fires(group: dict[str, Any]) -> bool:
        matcher = _text(group.get("matcher"))
        return event != "SessionStart" or matcher in ("", "*", ".*") or "compact" in matcher

    return [
        hook
        for name, group, _, hook in _our_hooks(settings)
        if name == event
        and not hook.get("async")
        and "run" in _our_arguments(hook)
        and fires(settings["hooks"][name][group])
    ]


def _parse_object(text: str | bytes, name: str) -> dict[str, Any]:
    """The JSON object in a file that people edit; an empty file is an empty object."""
    try:
        text = text.lstrip("\ufeff") if isinstance(text, str) else text.removeprefix(b"\xef\xbb\xbf")
        value = json.loads(text) if text.strip() else {}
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


def _members(text: str, start: int) -> tuple[list[Span], int]:
    """The members of the object or array that opens at `start` in valid JSON, and where it closes."""

    def skip(position: int) -> int:
        while text[position] in " \t\r\n,:":
            position += 1
        return position

    spans: list[Span] = []
    decode, position = json.JSONDecoder().raw_decode, skip(start + 1)
    while text[position] not in "]}":
        key, value = decode(text, position) if text[start] == "{" else (len(spans), position)
        spans.append(Span(key, position, skip(value), decode(text, skip(value))[1]))
        position = skip(spans[-1].end)
    return spans, position


def _opening(text: str, path: Sequence[str | int]) -> int:
    position = text.index("{")
    for key in path:
        position = [span for span in _members(text, position)[0] if span.key == key][-1].value
    return position


def _appended(text: str, path: Sequence[str], key: str, value: object) -> str:
    """`text` with a member added to the object (or, with no key, the array) at `path`, in the file's own style."""
    start = _opening(text, path)
    spans, close = _members(text, start)
    newline = "\r\n" if "\r\n" in text else "\n"
    indented = _pattern(r"\n([ \t]+)\"").search(text)
    unit = indented[1] if indented else "  "
    outer = newline + unit * len(path)
    gap = text[start + 1 : spans[0].start] if spans else outer + unit if indented or not path else ""
    gap = newline + gap.rpartition("\n")[2] if "\n" in gap else ""
    spelt = json.dumps(value, indent=unit if gap else None, ensure_ascii=False).replace("\n", gap)
    member = f'"{key}": {spelt}' if key else spelt
    if spans:
        return f"{text[: spans[-1].end]},{gap or ' '}{member}{text[spans[-1].end :]}"
    return f"{text[: start + 1]}{gap}{member}{outer if gap else ''}{text[close:]}"


def _removed(text: str, path: Sequence[str | int]) -> str:
    start = _opening(text, path[:-1])
    spans, close = _members(text, start)
    index = max(index for index, span in enumerate(spans) if span.key == path[-1])
    if len(spans) == 1:
        return text[: start + 1] + text[close:]
    if index:
        return text[: spans[index - 1].end] + text[spans[index].end :]
    return text[: spans[0].start] + text[spans[1].start :]


def _without_hooks(text: str, name: str) -> str:
    """Settings less our hooks, and less the groups, events and `hooks` key that held nothing else."""
    while found := next(_our_hooks(settings := _parse_object(text, name)), None):
        event, group, index, _ = found
        hooks = settings["hooks"]
        path: list[str | int] = ["hooks", event, group, "hooks", index]
        for size, length in ((len(hooks[event][group]["hooks"]), 3), (len(hooks[event]), 2), (len(hooks), 1)):
            if size > 1:
                break
            del path[length:]
        text = _removed(text, path)
    return text


def _with_hooks(text: str, name: str, commands: dict[str, str]) -> str:
    """Settings with exactly our hooks for `commands`; unchanged if they are there, whatever their timeout."""
    settings = _parse_object(text, name)
    working = {event: [hook.get("command") for hook in _working_hooks(settings, event)] for event in commands}
    no_others = len(list(_our_hooks(settings))) == len(commands)
    if no_others and all(working[event] == [commands[event]] for event in commands):
        return text
    text = _without_hooks(text, name) if settings or "{" in text else "{}\n"
    for event, command in commands.items():
        group = {**HOOK_EVENTS[event], "hooks": [{"type": "command", "command": command, "timeout": HOOK_TIMEOUT}]}
        settings = _parse_object(text, name)
        if "hooks" not in settings:
            text = _appended(text, [], "hooks", {event: [group]})
        elif isinstance(settings["hooks"], dict) and event not in settings["hooks"]:
            text = _appended(text, ["hooks"], event, [group])
        elif isinstance(_object(settings["hooks"]).get(event), list):
            text = _appended(text, ["hooks", event], "", group)
        else:
            raise Problem(f'{name}: "hooks" must be an object, and "{event}" in it a list; mend that and try again')
    return text


# ==== System ==========================================================================================================


def _home() -> str:
    return os.path.expanduser("~")


def _user_folder(kind: str) -> str:
    """Our folder for `config`, `data` or `cache`. The launcher works out the cache folder in the same way."""
    base = os.environ.get(f"XDG_{kind.upper()}_HOME", "")
    if not os.path.isabs(base):
        usual = {"config": ".config", "cache": ".cache", "data": ".local/share"}[kind]
        usual = "Library/Application Support" if (kind, sys.platform) == ("data", "darwin") else usual
        windows = os.name == "nt" and os.environ.get("APPDATA" if kind == "config" else "LOCALAPPDATA")
        base = windows or os.path.join(os.path.abspath(_home()), usual)
    return os.path.normpath(os.path.join(base, "uncompact"))


def _claude_folder() -> str:
    return os.path.abspath(os.path.expanduser(os.environ.get("CLAUDE_CONFIG_DIR") or "~/.claude"))


_ON = ("1", "true", "yes", "on")


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in _ON


def _in_hook() -> bool:
    """Whether the environment is the one that the client gives a hook."""
    return _is_on("CLAUDECODE") and "CLAUDE_PROJECT_DIR" in os.environ


def _read_bytes(path: str, limit: int = 4 << 20) -> bytes:
    """A file that people edit; no bytes if there is none."""
    try:
        if not os.path.exists(path):
            return b""
        if not os.path.isfile(path) or os.path.getsize(path) > limit:
            raise Problem(f"{path} is not a file of at most {limit >> 20} MB")
        with open(path, "rb") as file:
            return file.read()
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


def _write(path: str, data: bytes, mode: int = 0o600, keep_mode: bool = False) -> None:
    """Replace a file (through a symlink) in one step, so that a kill leaves the old one or the new one."""
    path = os.path.realpath(path)
    temporary = f"{path}.{os.getpid()}.tmp"
    try:
        os.makedirs(os.path.dirname(path), 0o700 if mode == 0o600 else 0o777, exist_ok=True)
        with suppress(FileNotFoundError):
            os.remove(temporary)
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if keep_mode and os.path.exists(path):
                os.chmod(temporary, stat.S_IMODE(os.stat(path).st_mode))
            file.write(data)
        os.replace(temporary, path)
    except OSError as error:
        with suppress(OSError):
            os.remove(temporary)
        raise Problem(f"cannot write {path}: {error.strerror}") from None


@contextmanager
def _editing(path: str, read: Callable[[], dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Change a JSON file of ours, one process at a time. A file that `read` refuses is never overwritten."""
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    with open(path + ".lock", "ab") as lock:  # the system releases the lock of a killed process
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(lock.fileno(), msvcrt.LK_LOCK, 1)
        else:
            import fcntl

            fcntl.flock(lock, fcntl.LOCK_EX)
        data = read()
        yield data
        _write(path, (json.dumps(data, indent=2, ensure_ascii=False) + "\n").encode("utf-8", "replace"))


def _config_path() -> str:
    return os.path.join(_user_folder("config"), "config.json")


def _config_file() -> dict[str, Any]:
    return _parse_object(_read_bytes(_config_path()), _config_path())


def _config_key(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def _setting(key: str, value: object) -> Any:
    """A config value or a flag's, checked and in its proper type. The ValueError says what it must be."""
    word = str(value).strip().lower().removesuffix(".0")
    if key == "max_tokens":
        if not (word.isdecimal() and len(word) < 10 and int(word)):
            raise ValueError("a whole number above 0")
        return int(word)
    if key in ("mode", "strict"):
        choices: dict[str, Any] = (
            {"true": True, "false": False} if key == "strict" else {m: m for m in ("auto", "api", "local")}
        )
        if word not in choices:
            raise ValueError(" or ".join(choices))
        return choices[word]
    if key not in ("sections", "exclude"):
        if not isinstance(value, str):
            raise ValueError("a string")
        if key == "base_url" and not word.startswith(("https://", "http://")):
            raise ValueError("an https:// address")
        return value.strip()
    parts = value.split(",") if isinstance(value, str) else value
    if not isinstance(parts, list) or not all(isinstance(part, str) for part in parts):
        raise ValueError("a list of strings")
    names = tuple(
        dict.fromkeys(part.strip().lower() if key == "sections" else part.strip() for part in parts if part.strip())
    )
    if key == "sections" and not (names and set(names) <= set(SECTIONS)):
        raise ValueError("a list out of " + ",".join(SECTIONS))
    return names


def _load_config() -> tuple[Config, list[str]]:
    """The config, and what is wrong with it. A fault costs that key, and uploads too if it might have limited them."""
    try:
        stored = _config_file()
    except Problem as problem:
        return Config(mode="local"), [str(problem)]
    values, problems, safe = {}, [], True
    for name, value in stored.items():
        key = _config_key(name)
        try:
            if key not in Config._fields:
                if key := _nearest(key, Config._fields):
                    raise ValueError(f'spelt "{key}"')
            elif value not in (None, "", []) and (value != 0 or key == "strict"):
                values[key] = _setting(key, value)
        except ValueError as error:
            problems.append(f'{_config_path()}: "{name}" must be {error}')
            safe &= key not in ("mode", "exclude", "base_url")
    config = Config(**values)
    return config if safe else config._replace(mode="local"), problems


def _nearest(word: str, known: Iterable[str]) -> str:
    import difflib

    return "".join(difflib.get_close_matches(word[:40], list(known), 1, 0.7))


def _pins_path() -> str:
    return os.path.join(_user_folder("config"), "pins.json")


def _pins_file() -> dict[str, Any]:
    """`projects`: a project's path to its pins; `unpinned`: a session's id to the turns struck out."""
    data = {"version": 1, "projects": {}, "unpinned": {}, **_parse_object(_read_bytes(_pins_path()), _pins_path())}
    if data["version"] != 1:
        raise Problem(f"{_pins_path()} is from a newer Uncompact; upgrade to use it")
    for key, kind in (("projects", str), ("unpinned", int)):
        if not isinstance(data[key], dict) or not all(
            isinstance(entries, list) and all(isinstance(entry, kind) for entry in entries)
            for entries in data[key].values()
        ):
            raise Problem(f'{_pins_path()}: "{key}" is damaged; mend the file or remove it')
    return data


def _python() -> str:
    """This interpreter, outside any virtual environment, which may be deleted."""
    if sys.prefix == sys.base_prefix:
        return sys.executable
    return os.path.realpath(getattr(sys, "_base_executable", sys.executable))


def _entry() -> str:
    """The file that starts this program when given to Python."""
    return os.path.abspath(globals().get("__launcher__") or __file__)


def _shell_word(word: str) -> str:
    word = word.replace("\\", "/") if os.name == "nt" else word  # the client runs commands in Git Bash
    if word.translate(str.maketrans("", "", "/.-_")).isalnum():
        return word
    return "'" + word.replace("'", "'\"'\"'") + "'"


def _own_command() -> str:
    """A shell command that runs this very program from any folder."""

    def short(path: str, name: str) -> str:
        found = (os.path.join(folder, name) for folder in os.get_exec_path() if os.path.isabs(folder))
        first = next(filter(os.path.exists, found), "")
        return name if first and os.path.samefile(first, path) else _shell_word(path)

    if os.path.basename(sys.argv[0]) in ("uncompact", "uncompact.exe") and _entry() == os.path.abspath(__file__):
        return short(os.path.abspath(sys.argv[0]), "uncompact")
    return f"{short(sys.executable, 'python3')} {_shell_word(_entry())}"


def _detach(arguments: list[str], variables: dict[str, str]) -> None:
    """Start this program again in the background, holding none of our pipes."""
    command, environment = [sys.executable, "-I", _entry(), *arguments], {**os.environ, **variables}
    with suppress(OSError):
        if sys.platform == "win32":
            import subprocess

            null, apart = subprocess.DEVNULL, subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP
            subprocess.Popen(command, env=environment, stdin=null, stdout=null, stderr=null, creationflags=apart)
        else:  # a tenth of the cost of importing subprocess
            silence = [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_RDWR, 0) for stream in range(3)]
            os.posix_spawn(sys.executable, command, environment, setpgroup=0, file_actions=silence)


def _execute(
    command: list[str], seconds: float, environment: dict[str, str], given: bytes = b""
) -> tuple[int, bytes, bytes]:
    """A program's exit status, output and errors; -1 if it cannot start or times out. Its children are killed."""
    import subprocess

    pipe = subprocess.PIPE
    try:
        process = subprocess.Popen(
            command, env=environment, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
        )
    except OSError as error:
        return -1, b"", str(error).encode()
    with process:
        try:
            output, errors = process.communicate(given, seconds)
            return process.returncode, output, errors
        except subprocess.TimeoutExpired:
            return -1, b"", b"no answer in time"
        finally:
            if sys.platform != "win32":
                with suppress(OSError):
                    os.killpg(process.pid, 9)
            process.kill()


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
    main, linked, _ = _git_folder(root).partition(os.path.join(os.sep, ".git", "worktrees", ""))
    return main if linked else _git_root(root) or root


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


class Change(NamedTuple):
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


def _uncommitted(root: str, deadline: float, untracked: str = "normal") -> list[Change]:
    """What `git status` shows under `root`. With `untracked` as "all", a new folder is shown as its files."""
    blanks = _without_filters(root, deadline)
    if blanks is None:
        return []
    options = ("--porcelain", "-z", "--no-renames", "--ignore-submodules=all", f"--untracked-files={untracked}")
    entries = _git_entries(root, deadline, *blanks, "status", *options, ".")
    return [Change(status=entry[:2].strip(), path=entry[3:]) for entry in entries]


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


def _own_changes(root: str, deadline: float) -> list[Change]:
    """The uncommitted changes, with paths from `root`, which may be a subfolder of its checkout."""
    prefix = _relative(root + "/", _git_root(root))
    return [change._replace(path=change.path.removeprefix(prefix)) for change in _uncommitted(root, deadline)]


def _git_state(root: str, changes: Sequence[Change], deadline: float) -> list[str]:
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
    event: str  # injection, snapshot, blocked, api or error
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
        import _sqlite3  # `sqlite3` adds only date types to this, and twice the time to load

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
            kinds += ["scan", "map"]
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


# ==== Snapshots =======================================================================================================

SNAPSHOTS_KEPT = 5
_SNAPSHOT_MARK = "<!-- uncompact snapshot, format 1 -->"
_SNAPSHOT_PARTS = {  # heading: its section and rank when a snapshot has to stand in for the transcript
    "Current task": ("work", 0),
    "Active todos": ("work", 8),
    "Files edited": ("work", 20),
    "Last assistant message": ("work", 40),
    "Goal": ("goal", 1),
    "Rules and decisions": ("rules", 4),
}


class Snapshot(NamedTuple):
    path: str
    when: str
    trigger: str
    session: str
    task: str
    text: str


def _snapshot_text(session: Session, unpinned: Sequence[int], when: float, trigger: str, name: str) -> str:
    notes = [note for note in _live_notes(session, unpinned) if note.text]
    wholes = {note.source for note in notes if note.about}
    reply = _inert(session.reply)
    parts = (
        [f'"{session.task.text}"'] if session.task else [],
        [f"[{status}] {text}" for text, status in session.open_todos],
        [_inert(path) for path in reversed(session.edits)],
        [f'"{reply if len(reply) <= 1498 else "…" + reply[-1497:].partition(" ")[2]}"'] if reply else [],
        [f'"{session.goal.text}"'] if session.goal else [],
        [
            f't{note.turn} {note.about}{": " * bool(note.about)}"{note.text}"'
            for note in notes
            if note.about or note.source not in wholes
        ],
    )
    lines = [
        _SNAPSHOT_MARK,
        "# Compact snapshot",
        "",
        f"- When: {time.strftime('%Y-%m-%d %H:%M:%S UTC', time.gmtime(when))}",
        f"- Trigger: {_inert(trigger)[:40] or 'unknown'}",
        f"- Session: {_inert(name)[:200]}",
    ]
    for heading, entries in zip(_SNAPSHOT_PARTS, parts):
        lines += ["", f"## {heading}", *(f"- {entry}" for entry in entries)] if entries else []
    return "\n".join(lines) + "\n"


def _snapshot_items(text: str) -> list[Item]:
    """A snapshot as items. Each rule needs the lines after it, one of which may withdraw it."""
    items: list[Item] = []
    for part in text.split("\n## ")[1:]:
        heading, *lines = part.strip().split("\n")
        section, rank = _SNAPSHOT_PARTS.get(heading, ("work", 50))
        for place, line in enumerate(lines[-60:] if section == "rules" else lines):
            line = _clip(_inert(line.removeprefix("- ")), 110)
            if section == "rules":
                newest_first = rank + (len(lines) - place) / 10
                items.append(Item(section, newest_first, "- ", line, "", ("rule", 1), [place], range(place, 60)))
            else:
                items.append(Item(section, rank + place, f"{heading}: ", line, "; ", ("line", 1)))
    return items


def _snapshot_folders(root: str, config: Config) -> list[str]:
    """Where a project's snapshots go, then where they go if that cannot be written. No symlink is followed."""
    chosen = os.path.expanduser(config.snapshot_dir)
    folder = os.path.realpath(chosen) if os.path.isabs(chosen) else os.path.normpath(os.path.join(root, chosen))
    spare = os.path.join(_user_folder("data"), "snapshots", _project_name(root))
    return [folder, spare] if os.path.realpath(folder) == folder and os.path.dirname(root) != root else [spare]


def _snapshots(root: str, config: Config) -> list[Snapshot]:
    """Our own snapshots of a project, newest first."""
    found = []
    for folder in _snapshot_folders(root, config):
        for name in os.listdir(folder) if os.access(folder, os.R_OK) and os.path.isdir(folder) else ():
            path = os.path.join(folder, name)
            text = _peek(path, 4 << 20) if name[:4].isdigit() and name.endswith("Z.md") else ""
            if text.startswith(_SNAPSHOT_MARK):
                when, trigger, session, task = (
                    text.partition(label)[2].partition("\n")[0]
                    for label in ("\n- When: ", "\n- Trigger: ", "\n- Session: ", "\n## Current task\n- ")
                )
                found.append(Snapshot(path, when, trigger, session, task, text))
    return sorted(found, key=lambda snapshot: os.path.basename(snapshot.path), reverse=True)


def _save_snapshot(root: str, config: Config, text: str, when: float) -> None:
    """Write a snapshot under a name that sorts after the others of its second, and prune the oldest."""
    folders, older = _snapshot_folders(root, config), _snapshots(root, config)
    second = time.strftime("%Y-%m-%dT%H-%M-%S", time.gmtime(when))
    taken = [name for snapshot in older if (name := os.path.basename(snapshot.path)).startswith(second)]
    names = (f"{second}.{micro:06}Z.md" for micro in range(int(when % 1 * 1e6), 2_000_000))
    name = next(name for name in names if name > max(taken, default="") or len(name) > 30)
    for folder in folders:
        try:
            ours = not os.path.exists(folder) or config.snapshot_dir == Config().snapshot_dir
            if ours and not os.path.lexists(os.path.join(folder, ".gitignore")):
                _write(os.path.join(folder, ".gitignore"), b"*\n", 0o644)
            _write(os.path.join(folder, name), text.encode("utf-8", "replace"))
            break
        except Problem:
            if folder is folders[-1]:
                raise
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
        return "the job has completed"
    if reply.status in _API_ERRORS:
        return f"{_API_ERRORS[reply.status]} (HTTP {reply.status})"
    faults = {_NO_REPLY: "no connection", 200: "HTTP 200, but not the expected JSON"}
    return f"{faults.get(reply.status, f'HTTP {reply.status}')} {said}".rstrip()


def _final_graph(reply: ApiReply, news: str) -> ProjectMap | None:
    """The graph, or None if the job may yet give one."""
    if reply.job_state == "failed" or reply.is_refusal:
        raise JobFailed(f"Supermodel: {news}")
    if reply.job_state != "completed":
        return None
    if not _object(reply.body.get("result")):
        raise JobFailed("Supermodel ended the job but sent no graph")
    return _graph_map(reply.body["result"])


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

SCOPES = ("local", "project", "user", "plugin")  # the most specific first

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


def _zipapp() -> bytes:
    """This program as an executable zip, the same wherever it is made."""
    source = globals()["__loader__"].get_data(__file__).replace(b"\r\n", b"\n")
    files = {"__main__.py": LAUNCHER.encode(), "uncompact.py": source}
    return b"#!/usr/bin/env python3\n" + _zip(files, compress=False)


def _settings_path(scope: str, root: str) -> str:
    folder = _claude_folder() if scope == "user" else os.path.join(root, ".claude")
    return os.path.join(folder, "settings.local.json" if scope == "local" else "settings.json")


def _settings_scopes(root: str) -> Sequence[str]:
    """In the home folder, the project's settings file is the user's."""
    same = os.path.realpath(_settings_path("project", root)) == os.path.realpath(_settings_path("user", root))
    return ("local", "user") if same else SCOPES[:3]


def _settings_text(path: str) -> str:
    try:
        return _read_bytes(path).decode("utf-8")
    except UnicodeError:
        raise Problem(f"{path} is not UTF-8 text; save it as UTF-8") from None


def _copy_path(scope: str, root: str) -> str:
    """The copy of the program that a scope's hooks run."""
    return os.path.join(os.path.join(root, ".claude") if scope == "project" else _user_folder("data"), "uncompact.pyz")


def _backup_path(scope: str, root: str) -> str:
    if scope == "user":
        return _settings_path(scope, root) + ".uncompact-backup"
    return os.path.join(_user_folder("data"), "backups", f"{_project_name(root)}-{scope}.json")


def _hook_commands(scope: str, root: str, flags: str = "") -> dict[str, str]:
    """Each event's shell command. Python exits 2 for a missing file, which would block compaction, hence the `||`."""
    shared = {
        "project": '"$CLAUDE_PROJECT_DIR/.claude/uncompact.pyz"',
        "plugin": '"${CLAUDE_PLUGIN_ROOT}/.claude-plugin/launch.py"',
    }
    pythons = ("python3", "python") if scope in shared else (_shell_word(_python()),)
    program = shared.get(scope) or _shell_word(_copy_path(scope, root))
    start = " || ".join(f"{python} -IS {program} run --scope {scope}{flags}" for python in pythons)
    notice = json.dumps(
        {"systemMessage": "Uncompact could not start: its file or Python 3.9+ is missing. Install it again."}
    )
    return {"SessionStart": f"{start} || echo '{notice}'", "PreCompact": f"{start} || exit 0"}


def _is_outranked(scope: str, event: str, root: str) -> bool:
    """Whether a more specific install will answer this event. A hook written by hand has no `--scope`."""
    installs = []
    for other in _settings_scopes(root):
        if other == scope:
            break
        with suppress(Problem):
            data = _read_bytes(_settings_path(other, root))
            settings = _parse_object(data, "") if b"uncompact" in data else {}
            for hook in _working_hooks(settings, event):
                words = _our_arguments(hook)
                program = words[0].replace("${CLAUDE_PROJECT_DIR}", root).replace("$CLAUDE_PROJECT_DIR", root)
                if not os.path.isabs(program) or os.path.exists(program):
                    installs.append("--scope" in words)
    return bool(installs) if scope else False in installs[1:] and installs[0]


class Install(NamedTuple):
    scope: str
    path: str  # the settings file or the plugin's manifest
    settings: dict[str, Any]
    hooks: dict[str, list[dict[str, Any]]]  # by event, those that work
    problem: str = ""


def _is_managed(install: Install) -> bool:
    """Whether `install` wrote these hooks, and so made the copy that they run."""
    return any("--scope" in _our_arguments(hook) for *_, hook in _our_hooks(install.settings))


def _installs(root: str) -> list[Install]:
    """Every settings file that applies in a project, and the plugin if it is enabled there."""
    found = []
    for scope in _settings_scopes(root):
        path = _settings_path(scope, root)
        try:
            settings = _parse_object(_settings_text(path), path)
            hooks = {event: _working_hooks(settings, event) for event in HOOK_EVENTS}
            found.append(Install(scope, path, settings, hooks))
        except Problem as problem:
            found.append(Install(scope, path, {}, {}, str(problem)))
    enabled = {
        name: on for install in reversed(found) for name, on in _object(install.settings.get("enabledPlugins")).items()
    }
    plugins = [name for name, on in enabled.items() if on and name.startswith("uncompact@")]
    return found + [_plugin_install(name) for name in plugins[:1]]


def _plugin_install(name: str) -> Install:
    path = os.path.join(_claude_folder(), "plugins", "installed_plugins.json")
    try:
        entries = _object(_parse_object(_read_bytes(path), path).get("plugins")).get(name)
        folder = _text(_object((_array(entries) or [entries])[0]).get("installPath"))
        path = os.path.join(folder, ".claude-plugin", "plugin.json")
        events = _object(_parse_object(_read_bytes(path), path).get("hooks")) if folder else {}
        if not events:
            raise Problem(f"the plugin is enabled but its files are gone; run `claude plugin install {name}`")
    except Problem as problem:
        return Install("plugin", path, {}, {}, str(problem))
    hooks = {
        event: [hook for group in _array(events.get(event)) for hook in _array(_object(group).get("hooks"))]
        for event in HOOK_EVENTS
    }
    return Install("plugin", path, {}, hooks)


def _try_hook(install: Install, event: str, hook: dict[str, Any], root: str) -> str:
    """Run an installed hook on a sample transcript, as the client would; what went wrong, or empty."""
    import tempfile

    rule = "Never rename the sample folder."
    variables = {"CLAUDE_PROJECT_DIR": root, "CLAUDE_PLUGIN_ROOT": os.path.dirname(os.path.dirname(install.path))}
    command = [_text(hook.get("command")), *map(_text, _array(hook.get("args")))]
    for name, value in variables.items() if command[1:] else ():
        command = [word.replace("${" + name + "}", value) for word in command]
    with tempfile.TemporaryDirectory() as folder:
        transcript = os.path.join(folder, "sample.jsonl")
        _write(transcript, json.dumps({"type": "user", "message": {"role": "user", "content": rule}}).encode())
        payload = {
            "hook_event_name": event,
            "source": "compact",
            "trigger": "auto",
            "session_id": "sample",
            "transcript_path": transcript,
            "cwd": root,
            "uncompact_trial": True,
        }
        status, output, errors = _execute(
            command if command[1:] else ["bash" if os.name == "nt" else "/bin/sh", "-c", *command],
            HOOK_TIMEOUT,
            {**os.environ, **variables, "UNCOMPACT_DISABLE": ""},
            json.dumps(payload).encode(),
        )
    if status == 0 and (rule if event == "SessionStart" else "word for word").encode() in output:
        return ""
    said = _clip(_quotable(errors.decode("utf-8", "replace").strip().rpartition("\n")[2]), 80)
    return (f"exits {status}" if status else "gives no brief") + (f" ({said})" if said else "")


def _disablers(installs: Sequence[Install]) -> Iterator[str]:
    """What would keep installed hooks from running, each with its mend."""
    folders = {"darwin": "/Library/Application Support/ClaudeCode", "win32": "C:/Program Files/ClaudeCode"}
    managed = folders.get(sys.platform, "/etc/claude-code") + "/managed-settings.json"
    with suppress(Problem):
        policy = _parse_object(_read_bytes(managed), managed)
        if policy.get("disableAllHooks") or policy.get("allowManagedHooksOnly"):
            yield f"{managed} forbids these hooks; ask your administrator"
    for install in [install for install in installs if "disableAllHooks" in install.settings][:1]:
        if install.settings["disableAllHooks"]:
            yield f'{install.path} turns off all hooks; remove "disableAllHooks" from it'
    for install in installs:
        if str(_object(install.settings.get("env")).get("UNCOMPACT_DISABLE")).lower() in _ON:
            yield f'{install.path} silences Uncompact; remove UNCOMPACT_DISABLE from its "env"'
    if _is_on("UNCOMPACT_DISABLE"):
        yield "UNCOMPACT_DISABLE silences Uncompact; unset it"


def _verify(install: Install, root: str) -> Iterator[tuple[bool, str]]:
    """Each check of one install as (passed, what was found and its mend)."""
    plugin, ours = install.scope == "plugin", list(_our_hooks(install.settings))
    mend = (
        "run `claude plugin update uncompact@uncompact`"
        if plugin
        else f"run `uncompact install --scope {install.scope}`"
    )
    if install.problem:
        yield False, install.problem + ("" if plugin else ". The client runs no hook from it until that is mended")
    elif ours or plugin:
        if any(event not in HOOK_EVENTS or "run" not in _our_arguments(hook) for event, _, _, hook in ours):
            yield False, f"{install.path} has hooks of the Go Uncompact, which do nothing now; {mend}"
        for event, hooks in install.hooks.items():
            if not hooks and (event == "SessionStart" or _is_managed(install)):  # by hand, that one is enough
                yield False, f"{install.path} has no {event} hook that runs at a compaction; {mend}"
            for hook in hooks:
                fault = _try_hook(install, event, hook, root)
                outcome = f"{fault}; {mend}" if fault else "works on a sample transcript"
                yield not fault, f"the {install.scope} {event} hook {outcome}"
        copy = _copy_path(install.scope, root)
        if _is_managed(install) and _read_bytes(copy) not in (b"", _zipapp()):
            yield False, f"{copy} is stale: it is not the program that you are running; {mend}"


# ==== Briefing ========================================================================================================

HOOK_SECONDS, FOLD_SECONDS = 10, 5  # a hook stops reading, then taking in what it read, and gives what it has
MAP_SECONDS = 0.2  # of SessionStart's 300 ms for a map, the part in which new steps may start
SCAN_FORMAT = f"{__version__}/1"  # a scan saved by any other version is done again


class Context:
    """What one invocation knows: flags, config, project and store, and what the user should be told."""

    def __init__(self, flags: dict[str, Any], words: list[str], problems: list[str], started: float) -> None:
        self.flags, self.words, self.started = flags, words, started
        config, self.config_problems = _load_config()
        self.problems = problems
        keys = (
            ("--api-key", flags.get("api_key", "")),
            ("SUPERMODEL_API_KEY", os.environ.get("SUPERMODEL_API_KEY", "").strip()),
            (_config_path(), config.api_key * config.api_key.startswith("smsk_")),
        )
        self.key_source, key = next(((source, key) for source, key in keys if key), ("", ""))
        self.foreign_key = bool(config.api_key) and not key  # the Go tool stored it encrypted
        given = {name: flags[name] for name in Config._fields if name in flags}
        self.config = config._replace(**given)._replace(api_key=key)
        self.root = _project_root()
        self.store = Store()
        self.served = "none"  # the step that gave the project's map, for the log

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


@contextmanager
def _transcript(path: str) -> Iterator[BinaryIO]:
    try:
        if not os.path.isfile(path):
            raise Problem(f"there is no transcript at {path}" if path else "the client named no transcript")
        with open(path, "rb", buffering=1 << 18) as file:
            yield file
    except OSError as error:
        raise Problem(f"cannot read the transcript {path}: {error.strerror}") from None


def _require_rows(path: str, rows: int) -> None:
    if not rows and os.path.getsize(path):
        raise Problem(f"{path} holds no transcript rows (JSON lines in UTF-8)")


def _signature(file: BinaryIO, size: int) -> list[int]:
    """Tells whether a file is still the one whose first `size` bytes were read: its identity, and samples of those."""
    checksum = 0
    for start in (*range(0, size, size // 16 + 1), max(0, size - 4096)):
        if hasattr(os, "pread"):  # which does not fill the file's large buffer for each sample
            sample = os.pread(file.fileno(), min(4096, size - start), start)
        else:
            file.seek(start)
            sample = file.read(min(4096, size - start))
        checksum = zlib.crc32(sample, checksum)
    return [os.fstat(file.fileno()).st_ino, checksum]


def _scan(path: str, store: Store, save: bool = False, deadline: float = NEVER) -> tuple[Session, bool]:
    """A transcript's session, continued from the saved offset if that still holds; and whether all of it was read."""
    from array import array

    with _transcript(path) as file:
        saved, seen = store.get("scan", f"{SCAN_FORMAT} {path}")
        reader, session, complete = Reader(file), None, False
        with suppress(Rewound, KeyError, TypeError, ValueError):  # also a saved scan that is damaged
            if saved and saved["signature"] == _signature(file, saved["reader"]["offset"]):
                reader.resume(saved["reader"], array("Q", seen))
                complete = reader.read(deadline)
                session = Session.restore(saved["session"])
        if session is None:
            reader, session, saved = Reader(file), Session(), None
            complete = reader.read(deadline)
        session.fold(takewhile(lambda _: time.monotonic() < deadline + FOLD_SECONDS, reader.events))
        if time.monotonic() >= deadline + FOLD_SECONDS:  # then the session is behind the reader, and cannot be saved
            return session, False
        session.replied = not reader.busy
        _require_rows(path, reader.rows + session.skipped_lines)
        if save and reader.offset > (saved["reader"]["offset"] + (1 << 16) if saved else 0):
            state = {"signature": _signature(file, reader.offset), "reader": reader.save(), "session": session.save()}
            store.put("scan", f"{SCAN_FORMAT} {path}", state, 30 * DAY, array("Q", reader.seen).tobytes())
    return session, complete


def _focus(session: Session) -> Focus:
    task = session.task.text if session.task else ""
    return Focus(task, list(reversed(session.edits)), session.first_folder, bool(session.turns))


def _session_name(transcript: str) -> str:
    return os.path.basename(transcript).removesuffix(".jsonl")


def _layout(context: Context, transcript: str) -> Layout:
    sections = context.config.sections
    if os.environ.get("PROMPT_IMPROVER_PRESERVE", "").strip().lower() in ("0", "false", "no", "off"):
        sections = tuple(section for section in sections if section != "goal")
    layout = Layout(context.config.max_tokens, sections, recall=f"{_own_command()} recall")
    try:
        pins = _pins_file()
        return layout._replace(
            pins=pins["projects"].get(_pin_key(context.root), []),
            unpinned=pins["unpinned"].get(_session_name(transcript), []),
        )
    except Problem as problem:
        context.problems.append(str(problem))
        return layout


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


def _cached_graph(context: Context) -> tuple[Graph | None, bool]:
    """The last graph for this project and branch, if the mode uses graphs, and whether it is fresh."""
    config = context.config
    if config.mode == "local" or (config.mode == "auto" and not config.api_key):
        return None, False
    graph = context.store.graph(context.root, _branch(context.root))
    return graph, bool(
        graph and 0 <= time.time() - graph.fetched < GRAPH_FRESH and "force_refresh" not in context.flags
    )


def _fetch_by_hand(context: Context) -> Graph | None:
    """Refresh the graph while the user waits. From then on, hooks may upload this project too."""
    graph, deadline = None, time.monotonic() + context.flags.get("timeout", JOB_SECONDS)
    try:
        graph = _refresh_graph(
            context.root, context.config, context.store, "force_refresh" in context.flags, deadline, _warn
        )
    except Problem as problem:
        context.problems.append(str(problem))
        if not isinstance(problem, Pending):
            return None
    context.store.put("fetched", context.root, True, 36_500 * DAY)
    return graph


def _project(context: Context, offline: Callable[[], ProjectMap | None], fetch: bool = False) -> ProjectMap | None:
    """The fallback chain: a fresh graph, a stale one, the offline map, a minimal one, nothing."""
    config, (graph, fresh) = context.config, _cached_graph(context)
    why = "cached" if fresh else "no refresh has finished"
    if not fresh and (config.mode == "local" or not config.api_key):
        why = _upload_policy(context)[1]
    if fetch and not fresh and config.mode != "local" and config.api_key:
        new = _fetch_by_hand(context)
        graph, fresh = new or graph, bool(new)
        why = "just fetched" if new else "the refresh failed or is still running"
    elif fetch and config.mode != "local" and not config.api_key and (config.mode == "api" or context.foreign_key):
        context.problems.append(f"no graph was fetched: {why}")
    project = offline() if graph or config.mode != "api" else None
    minimal = ProjectMap(_inert(os.path.basename(context.root) or context.root))
    if graph:
        parts = {name: value for name, value in graph.map._asdict().items() if value}
        stale = "" if fresh else f"⚠️ STALE: this map is from a graph made {_age(time.time() - graph.fetched)} ago."
        step, project = "fresh graph" if fresh else "stale graph", (project or minimal)._replace(**parts, notice=stale)
    elif project:
        step = "offline map"
    elif context.flags.get("fallback") or _is_on("CLAUDE_CODE_REMOTE"):
        step = "minimal map"
        project = minimal._replace(notice="No map is available; read the README and list the files.")
    else:
        step = "no map"
    context.served = step
    context.debug(f"project: {step} ({why})")
    return project


def _compose(
    context: Context, session: Session, project: ProjectMap | None, layout: Layout, warning: str = ""
) -> Brief:
    brief = _brief(session, project, layout, warning)
    if lost := _tally(brief.left_out)["pin"]:
        context.problems.append(f"{_count(lost, 'pin')} did not fit; raise max_tokens or `uncompact unpin` some")
    return brief


# ==== Hooks ===========================================================================================================

_TO_SUMMARISER = (
    "Keep the user's standing instructions, and any later withdrawal of them, word for word in the summary."
)


def _payload(context: Context) -> dict[str, Any] | None:
    """The hook's payload; None in a terminal or CI, where there is none."""

    def whole(data: bytes) -> bool:
        with suppress(ValueError, RecursionError):
            return data.rstrip().endswith(b"}") and json.loads(data) is not None
        return False

    hooked = "scope" in context.flags or _in_hook()
    data = _read_input(5 if hooked else 1, whole)
    try:
        payload = _parse_object(data.decode("utf-8", "replace"), "the hook's payload")
        return payload if payload or "scope" in context.flags else None
    except Problem as problem:
        context.problems.append(str(problem))
        return {}


def _tell_user(message: str) -> None:
    _say(json.dumps({"systemMessage": message}))


def _hook(context: Context, payload: dict[str, Any]) -> None:
    event, transcript = _text(payload.get("hook_event_name")), os.path.expanduser(_text(payload.get("transcript_path")))
    context.root = _project_root(_text(payload.get("cwd")))
    if payload.get("uncompact_trial"):  # from verify-install: the same path, with nothing stored or started
        context.store, context.config = Store(usable=False), Config(mode="local")
    elif event in HOOK_EVENTS and _is_outranked(context.flags.get("scope", ""), event, context.root):
        context.problems.clear()
        return context.debug("a more specific install answers this event")
    if event == "SessionStart" and payload.get("source") == "compact":
        return _after_compaction(context, payload, transcript)
    if event == "PreCompact" and not payload.get("agent_id"):
        return _before_compaction(context, payload, transcript)
    if event == "SessionStart" and payload.get("source") == "startup":
        _start_background(context)
    elif event == "Stop" and context.store.claim("told", _text(payload.get("session_id")), 30 * DAY):
        _tell_user("A Stop hook cannot reach the model. Run `uncompact install` to set Uncompact up.")
    elif not event and context.problems:
        _tell_user(f"Uncompact: {_quotable(context.problems[0])}")
    return None


def _start_background(context: Context, transcript: str = "") -> None:
    """Have the map ranked for a transcript, and the graph refreshed if that is due, allowed and not under way."""
    if "project" not in context.config.sections or _is_too_wide(context.root):
        return
    refresh = (
        _upload_policy(context)[0]
        and not _cached_graph(context)[1]
        and context.store.claim("refresh", context.root, JOB_SECONDS + 2 * MINUTE)
    )
    if (refresh or transcript) and not context.store.trouble:
        arguments = ["background", "--mode", context.config.mode if refresh else "local", "--transcript", transcript]
        arguments += ["--force-refresh"] if "force_refresh" in context.flags else []
        _detach(arguments, {"CLAUDE_PROJECT_DIR": context.root, "SUPERMODEL_API_KEY": context.config.api_key * refresh})


def _background(context: Context) -> int:
    """The detached process. Every step in it has a time limit."""
    store, root = context.store, context.root
    try:
        if transcript := context.flags.get("transcript"):
            project = _offline_map(root, _focus(_scan(transcript, store)[0]), time.monotonic() + MINUTE)
            store.put("map", f"{root} {transcript}", project and project._asdict(), 30 * MINUTE)
    except Problem as problem:
        context.log("error", detail=str(problem))
    if _upload_policy(context)[0]:
        try:
            force, deadline = "force_refresh" in context.flags, time.monotonic() + JOB_SECONDS
            _refresh_graph(root, context.config, store, force, deadline, context.debug)
            store.forget("refresh", root)
        except Problem as problem:
            failures = store.get("failures", root)[0] or 0
            store.put("failures", root, failures + 1, DAY)
            store.put("refresh", root, True, min(5 * MINUTE * 2**failures, 6 * HOUR))
            context.log("error", detail=str(problem))
    return 0


def _before_compaction(context: Context, payload: dict[str, Any], transcript: str) -> None:
    session = Session()
    with suppress(Problem):  # an empty session has no transcript yet; SessionStart reports any other cause
        session, _ = _scan(transcript, context.store, True, context.started + HOOK_SECONDS)
    strict = context.config.strict and payload.get("trigger") == "manual"
    if strict and (reason := _strict_refusal(context, session, transcript)):
        context.log("blocked")
        return _say(json.dumps({"decision": "block", "reason": reason}))
    _say(_TO_SUMMARISER)
    if (session.messages or session.edits) and not payload.get("uncompact_trial"):
        now, name = time.time(), _text(payload.get("session_id")) or _session_name(transcript)
        text = _snapshot_text(session, _layout(context, transcript).unpinned, now, _text(payload.get("trigger")), name)
        try:
            _save_snapshot(context.root, context.config, text, now)
        finally:
            _start_background(context, transcript)
    return None


def _strict_refusal(context: Context, session: Session, transcript: str) -> str:
    """Why to refuse this /compact, or empty. Only a refusal that is on record is made, so the next try goes through."""
    reserve = ProjectMap("project " * 40)  # the map is not made yet
    left_out = _brief(session, reserve, _layout(context, transcript)).left_out
    lost = [item.text for item in left_out if item.counts_as[0] in ("rule", "pin")]
    if not lost or not context.store.claim("refused", f"{session.compactions} {transcript}", 30 * DAY):
        return ""
    named = "; ".join(_clip(text, 40) for text in lost[:10])
    named += f"; and {len(lost) - 10} more" if len(lost) > 10 else ""
    return (
        f"Uncompact (strict): {_count(len(lost), 'rule')} would not fit in the brief: {named}. Raise max_tokens in "
        f"{_config_path()}, or drop old rules with `uncompact unpin --turn N`. Run /compact again to go ahead anyway."
    )


def _ready_map(context: Context, session: Session, transcript: str) -> ProjectMap | None:
    """The map that PreCompact had ranked, else what can be made at once."""
    with suppress(TypeError):
        return ProjectMap(**context.store.get("map", f"{context.root} {transcript}")[0])
    context.debug("no ranked map is ready")
    return _offline_map(context.root, _focus(session), time.monotonic() + MAP_SECONDS)


def _session_brief(context: Context, payload: dict[str, Any], transcript: str) -> Brief:
    session, warning = Session(), ""
    try:
        session, complete = _scan(transcript, context.store, True, context.started + HOOK_SECONDS)
        if not complete:
            warning = "Only the earlier part was read in time: where the summary differs, it is newer."
            context.problems.append("only part of the transcript was read in time")
    except Problem as problem:
        context.problems.append(str(problem))
        name = _text(payload.get("session_id"))
        own = next((s for s in _snapshots(context.root, context.config) if name and s.session == name), None)
        if own:
            layout = _layout(context, transcript)
            layout = layout._replace(recall="", sections=("rules",) if payload.get("agent_id") else layout.sections)
            context.served = "snapshot"
            header = f"[Uncompact] From this session's snapshot of {_inert(own.when)}. Later words win."
            return _fit(Facts(session, layout).items() + _snapshot_items(own.text), layout, header)
    if payload.get("agent_id"):  # a subagent has its own task
        session.notes = [note for note in session.notes if note.kind not in ("answer", "correction") and note.text]
        layout = _layout(context, transcript)._replace(sections=("rules",), recall="")
        header = "[Uncompact] The user's rules, quoted from the main session. Later words win."
        return _fit(Facts(session, layout).items(), layout, header)
    project = None
    if "project" in context.config.sections:
        try:
            project = _project(context, lambda: _ready_map(context, session, transcript))
        except Exception as error:  # no fault in the map may cost the session's brief
            context.problems.append(f"no project map: {_describe(error)}")
    return _compose(context, session, project, _layout(context, transcript), warning)


def _restored(brief: Brief) -> str:
    """What a brief holds, in a line for the user."""
    counts = _tally(brief.shown)
    nouns = ("pin", "rule", "todo", "failing check", "edited file")
    parts = ["your task"] * any(item.lead.startswith(("Task", "Current task")) for item in brief.shown)
    parts += [_count(counts[noun], noun) for noun in nouns if counts[noun]]
    parts += ["the project map"] * any(item.section == "project" for item in brief.shown)
    return f"Uncompact restored {', '.join(parts) or 'your first request'} ({estimate_tokens(brief.text):,} tokens)."


def _after_compaction(context: Context, payload: dict[str, Any], transcript: str) -> None:
    brief = _session_brief(context, payload, transcript)
    message = _restored(brief) if brief.text else "Uncompact:"
    if lost := _tally(brief.left_out)["rule"]:
        message += f" {_count(lost, 'rule')} did not fit."
    message += "".join(f" Problem: {_quotable(problem)}." for problem in context.problems[:2])
    if brief.text:
        output = {"hookEventName": "SessionStart", "additionalContext": brief.text}
        _say(json.dumps({"hookSpecificOutput": output, "systemMessage": message}))
        context.log("injection", estimate_tokens(brief.text), "subagent" if payload.get("agent_id") else context.served)
    elif context.problems:
        _tell_user(message)
    if not payload.get("agent_id"):
        _start_background(context)


def _describe(error: BaseException) -> str:
    """An error in one line that holds none of the user's text."""
    if isinstance(error, (Problem, KeyboardInterrupt)):
        return str(error) or "interrupted"
    if isinstance(error, OSError):
        return f"{error.strerror or type(error).__name__}{f': {error.filename}' if error.filename else ''}"
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    where = f" in {trace.tb_frame.f_code.co_name}, line {trace.tb_lineno}" if trace else ""
    return f"a bug in Uncompact {__version__} ({type(error).__name__}{where}); --debug shows more"


# ==== Terminal ========================================================================================================

_COLOURS = {"red": 31, "green": 32, "cyan": 36}


def _paint(text: str, colour: str) -> str:
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb" or not (sys.stdout and sys.stdout.isatty())
    return text if plain or not colour else f"\x1b[{_COLOURS[colour]}m{text}\x1b[0m"


def _table(rows: Sequence[Sequence[object]]) -> list[str]:
    cells = [[_printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in cells]


def _report(context: Context, data: object, *lines: str) -> int:
    _say(json.dumps(data, indent=2) if context.flags.get("json") else "\n".join(lines))
    return 0


def _confirm(context: Context, question: str) -> bool:
    """Ask on a terminal, or take an answer that is piped in. With neither, `--yes` is needed."""
    if context.flags.get("yes"):
        return True
    if sys.stdin and sys.stdin.isatty():
        _put(sys.stderr, f"{question} [y/N] ")
        answer = sys.stdin.readline()
    elif not (answer := _read_input(1, lambda data: b"\n" in data).decode("utf-8", "replace")):
        raise Problem("nothing was changed, because there is no terminal to ask on; add --yes to go ahead")
    return answer.strip().lower() in ("y", "yes")


# ==== Set-up commands =================================================================================================


def _show_diff(path: str, old: str, new: str) -> None:
    import difflib

    lines = difflib.unified_diff(old.splitlines(), new.splitlines(), path, path, lineterm="", n=2)
    _say(*(_paint(_redact(line), {"+": "green", "-": "red", "@": "cyan"}.get(line[:1], "")) for line in lines))


def _scope(context: Context) -> str:
    scope = str(context.flags.get("scope", "user"))
    if scope == "plugin":
        raise Problem("the plugin is managed by `claude plugin`")
    if scope not in _settings_scopes(context.root):
        raise Problem("run this in a project, not in the home folder")
    return scope


def _install(context: Context) -> int:
    scope, root = _scope(context), context.root
    path, copy, program = _settings_path(scope, root), _copy_path(scope, root), _zipapp()
    old = _settings_text(path)
    given = {
        "mode": context.config.mode,
        "max_tokens": context.config.max_tokens,
        "sections": ",".join(context.config.sections),
    }
    flags = "".join(f" --{name.replace('_', '-')} {value}" for name, value in given.items() if name in context.flags)
    new = _with_hooks(old, path, _hook_commands(scope, root, flags + " --fallback" * ("fallback" in context.flags)))
    if "api_key" in context.flags:
        context.problems.append("the key is not written into the hooks; save it with `uncompact auth login`")
    stale = _read_bytes(copy) != program
    if new == old and not stale:
        _say(f"Uncompact is already installed in {path}.")
        return 0
    if new != old:
        _show_diff(path, old, new)
    if stale:
        _say(f"The hooks run a copy of this program at {copy}.")
    if context.flags.get("dry_run"):
        return 0
    if not _confirm(context, "Install?"):
        raise Problem("nothing was changed")
    if _settings_text(path) != old:
        raise Problem(f"{path} changed meanwhile; run install again")
    _write(copy, program, 0o755)
    if new != old:
        if os.path.exists(path):
            _write(_backup_path(scope, root), old.encode())
            _say(f"The old settings are kept in {_backup_path(scope, root)}.")
        _write(path, new.encode(), 0o644, keep_mode=True)
    _say(f"Installed in {path}. To check it: {_own_command()} verify-install")
    return 0


def _uninstalled(scope: str, root: str) -> tuple[str, str | None]:
    """A settings file's text now, and without our hooks; None if `install` made the file and nothing else is in it."""
    path, backup = _settings_path(scope, root), _backup_path(scope, root)
    old = _settings_text(path)
    new = _without_hooks(old, path)
    if new != old and os.path.exists(backup):
        with suppress(Problem):  # only the backup knows of an empty "hooks" object or list that was there before
            before = _settings_text(backup)
            if _without_hooks(_with_hooks(before, path, _hook_commands(scope, root)), path) == new:
                return old, _without_hooks(before, path)
    made_by_install = not os.path.exists(backup) and not os.path.islink(path)
    return old, None if made_by_install and new == "{}\n" != old else new


def _uninstall(context: Context) -> int:
    import shutil

    root, total = context.root, context.flags.get("total")
    scopes = [_scope(context)] if "scope" in context.flags else _settings_scopes(root)
    changes = {scope: texts for scope in scopes if (texts := _uninstalled(scope, root))[0] != texts[1]}
    if "project" in changes and len(changes) > 1 and not total:
        del changes["project"]
        _say("This project's shared install stays; `uncompact uninstall --scope project` removes it.")
    doomed = [_copy_path("project", root)] if "project" in changes else []
    doomed += [*map(_user_folder, ("config", "data", "cache")), _backup_path("user", root)] if total else []
    doomed = [path for path in dict.fromkeys(doomed) if os.path.lexists(path)]
    if not changes and not doomed:
        _say(
            "No Uncompact hooks are set here. The plugin is removed with `claude plugin uninstall uncompact@uncompact`."
        )
        return 0
    for scope, (old, new) in changes.items():
        _show_diff(_settings_path(scope, root), old, new or "")
    if doomed:
        also = ", with your API key, pins, cache, logs and the program that any `--scope local` install runs"
        _say(f"To be deleted{also if total else ''}:", *(f"  {path}" for path in doomed))
    if context.flags.get("dry_run"):
        return 0
    if not _confirm(context, "Uninstall?"):
        raise Problem("nothing was changed")
    for scope, (old, new) in changes.items():
        path = _settings_path(scope, root)
        if _settings_text(path) != old:
            raise Problem(f"{path} changed meanwhile; run uninstall again")
        if new is None:
            os.remove(path)
        else:
            _write(path, new.encode(), 0o644, keep_mode=True)
    for path in doomed:
        remove = shutil.rmtree if os.path.isdir(path) and not os.path.islink(path) else os.remove
        remove(path)
    _say("Uninstalled.")
    return 0


def _verify_install(context: Context) -> int:
    installs = _installs(context.root)
    checks = [check for install in installs for check in _verify(install, context.root)]
    checks = checks or [(False, f"no hooks are installed; run `{_own_command()} install`")]
    try:
        _pins_file()
    except Problem as problem:
        context.config_problems.append(str(problem))
    checks += [(False, problem) for problem in (*_disablers(installs), *context.config_problems)]
    working = all(passed for passed, _ in checks)
    marks = {True: _paint("ok  ", "green"), False: _paint("FAIL", "red")}
    data = {"ok": working, "checks": [{"ok": passed, "message": message} for passed, message in checks]}
    _report(context, data, *(f"{marks[passed]}  {_printable(message)}" for passed, message in checks))
    return 0 if working else 1


def _status(context: Context) -> int:
    now, entries, installs = time.time(), context.store.entries(), _installs(context.root)
    hooks = {
        install.scope: [event for event, found in install.hooks.items() if found]
        for install in installs
        if any(install.hooks.values())
    }
    injection, error = (
        next((e for e in reversed(entries) if e.event == event), None) for event in ("injection", "error")
    )
    graph, (uploads, why) = context.store.graph(context.root, _branch(context.root)), _upload_policy(context)
    problems = [
        *context.config_problems,
        *filter(None, (context.store.trouble, *(i.problem for i in installs))),
        *_disablers(installs),
    ]
    problems += [
        f"{path} is missing; run `uncompact install --scope {install.scope}`"
        for install in installs
        if _is_managed(install) and not os.path.exists(path := _copy_path(install.scope, context.root))
    ]
    data = {
        "version": __version__,
        "project": context.root,
        "hooks": hooks,
        "mode": context.config.mode,
        "last_injection": injection and injection._asdict(),
        "last_error": error and error._asdict(),
        "cache_age": graph and round(now - graph.fetched),
        "key_source": context.key_source or None,
        "hooks_upload": uploads,
        "upload_reason": why,
        "problems": problems,
    }
    installed = "; ".join(f"{scope} ({', '.join(events)})" for scope, events in hooks.items())
    injected = injection and f"{_age(now - injection.at)} ago, {injection.tokens:,} tokens in {injection.ms} ms"
    rows = [
        ("Project", context.root),
        ("Hooks", installed or "none; run `uncompact install`"),
        ("Last injection", injected or "none yet; one follows each compaction"),
        ("Graph cache", f"version {graph.version}, {_age(now - graph.fetched)} old" if graph else "empty"),
        ("API key", f"from {context.key_source}" if context.key_source else "none; the offline map needs none"),
        ("Uploads", f"hooks {'may' if uploads else 'do not'} upload this project: {why}"),
        ("Last error", f"{_age(now - error.at)} ago: {error.detail} (in {error.project})" if error else "none"),
        *(("Problem", problem) for problem in problems),
    ]
    return _report(context, data, *_table(rows))


# ==== Log commands ====================================================================================================


def _log_entries(context: Context, since: float = 0) -> list[Entry]:
    entries = context.store.entries(since)
    if context.store.trouble:
        raise Problem(context.store.trouble)
    return entries


def _logs(context: Context) -> int:
    entries = _log_entries(context)[-context.flags.get("tail", 20) :]
    rows: list[Sequence[object]] = [("Time", "Event", "Tokens", "ms", "Project", "Detail")]
    for at, event, project, tokens, ms, detail in entries:
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(at))
        rows.append((when, event, tokens or "", ms or "", os.path.basename(project), detail))
    empty = "Nothing is logged yet. Each compaction adds a line; `uncompact verify-install` checks the hooks."
    return _report(context, [entry._asdict() for entry in entries], *(_table(rows) if entries else [empty]))


def _stats(context: Context) -> int:
    from statistics import median

    entries = _log_entries(context, context.flags.get("since", 0))
    injections = [entry for entry in entries if entry.event == "injection"]
    steps, events = Counter(entry.detail for entry in injections), Counter(entry.event for entry in entries)
    times = [entry.ms for entry in injections]
    lookups = steps["fresh graph"] + steps["stale graph"]
    lookups += steps["offline map"] if lookups or events["api"] else 0
    data = {
        "injections": len(injections),
        "tokens": sum(entry.tokens for entry in injections),
        "cache_hit_rate": steps["fresh graph"] / lookups if lookups else None,
        "api_calls": events["api"],
        "errors": events["error"],
        "median_ms": median(times) if times else None,
        "worst_ms": max(times, default=None),
    }
    hit_rate = f"{data['cache_hit_rate']:.0%} of maps came from a fresh graph" if lookups else "no graph is in use"
    rows = [
        ("Injections", f"{len(injections):,}"),
        ("Tokens", f"{data['tokens']:,}"),
        ("Cache hit rate", hit_rate),
        ("API calls", events["api"]),
        ("Errors", events["error"]),
        ("Time", f"median {median(times):.0f} ms, worst {max(times)} ms" if times else "none measured"),
    ]
    empty = "Nothing is logged for this period. Each compaction adds to these figures."
    return _report(context, data, *(_table(rows) if entries else [empty]))


def _cache_clear(context: Context) -> int:
    if context.words and "project" not in context.flags:
        raise Problem("to clear one project, use `cache clear --project PATH`")
    project = context.root if "project" in context.flags else None
    if context.words:
        folder = os.path.realpath(context.words[0])
        project = _git_root(folder) or folder
    removed = context.store.clear(project)
    if context.store.trouble:
        raise Problem(context.store.trouble)
    whose = f" of {project}" if project else ""
    return _report(context, {"removed": removed}, f"Removed {_count(removed, 'graph')}{whose}. Pins are kept.")


# ==== Account commands ================================================================================================


def _store_key(key: str) -> None:
    with _editing(_config_path(), _config_file) as config:
        for name in [name for name in config if _config_key(name) == "api_key"]:
            del config[name]
        config.update({"api_key": key} if key else {})


def _ask_for_key(terminal: bool, browser: bool) -> str:
    import getpass
    import webbrowser

    _say(f"Get a key at {KEY_PAGE}")
    if not terminal:
        return _read_input(30, lambda data: b"\n" in data.lstrip()).decode("utf-8-sig", "replace")
    if browser:
        webbrowser.open(KEY_PAGE)
    return getpass.getpass("API key (not shown): ")


def _auth_login(context: Context) -> int:
    _say(
        "With a key, Uncompact uploads a project's source code to Supermodel to have it mapped.",
        "`uncompact dry-run --list-upload` shows which files. Hooks upload only a project that you have fetched once.",
    )
    terminal = bool(sys.stdin and sys.stdin.isatty())
    key = (context.flags.get("api_key") or _ask_for_key(terminal, "no_browser" not in context.flags)).strip()
    if not key.startswith("smsk_"):
        raise Problem("a Supermodel key starts with smsk_; nothing was saved")
    context.config = context.config._replace(api_key=key)
    validity = _key_validity(context.config)
    if validity == "invalid":
        raise Problem("Supermodel refused that key; nothing was saved")
    _store_key(key)
    _say(f"Saved in {_config_path()}" + ("." if validity == "valid" else ", but it could not be checked."))
    offered = (
        context.config.mode != "local" and not _is_too_wide(context.root) and (terminal or context.flags.get("yes"))
    )
    if offered and _confirm(context, f"Upload {context.root} now, and let hooks refresh its map from then on?"):
        if not _fetch_by_hand(context):
            return 1
        _say("The project's map is cached.")
    else:
        _say("To fetch a project's map, run `uncompact run` in it.")
    return 0


def _auth_status(context: Context) -> int:
    if not context.config.api_key:
        reason = "No API key; the offline map needs none."
        if context.foreign_key:
            reason = "The stored key is not usable (the Go Uncompact encrypted it)."
        return _report(context, {"source": None, "status": "none"}, f"{reason} To log in: uncompact auth login")
    validity = _key_validity(context.config)
    why = {
        "unknown": "not checked in local mode" if context.config.mode == "local" else "the API gave no clear answer",
        "invalid": "run `uncompact auth login`",
    }.get(validity)
    rows = [("API key", f"from {context.key_source}"), ("Status", validity + (f" ({why})" if why else ""))]
    _report(context, {"source": context.key_source, "status": validity}, *_table(rows))
    return int(validity == "invalid")


def _auth_logout(context: Context) -> int:
    if os.path.exists(_config_path()):
        _store_key("")
    context.store.forget("fetched")
    _say("Logged out." + " SUPERMODEL_API_KEY is still set in this shell." * bool(os.environ.get("SUPERMODEL_API_KEY")))
    return 0


# ==== Session commands ================================================================================================


def _sessions(folder: str) -> list[str]:
    """The transcripts in the project folders whose names match a glob, newest first."""
    import glob

    found = glob.glob(os.path.join(glob.escape(_claude_folder()), "projects", folder))
    main_sessions = [path for path in found if not os.path.basename(path).startswith("agent-") and os.path.isfile(path)]
    return sorted(main_sessions, key=os.path.getmtime, reverse=True)


def _find_transcript(context: Context, needed: bool = True) -> str:
    """The transcript named by the flag, else the running session's, else this project's newest."""
    if "transcript" in context.flags:
        return str(os.path.abspath(os.path.expanduser(context.flags["transcript"])))
    if name := os.environ.get("CLAUDE_CODE_SESSION_ID"):
        for path in _sessions(f"*/{_pattern(r'[^A-Za-z0-9_-]').sub('', name)}.jsonl"):
            return path
        raise Problem(f"session {name} has no transcript in {_claude_folder()}; name one with --transcript")
    for folder in (os.getcwd(), context.root):
        slug = _pattern("[^A-Za-z0-9]").sub("-", folder)
        for path in _sessions(f"{slug if len(slug) <= 200 else slug[:200] + '*'}/*.jsonl"):
            _warn(f"reading this project's newest session, {path}")
            return path
    if needed:
        raise Problem(f"Claude Code has no session for {context.root}; name a transcript with --transcript")
    return ""


def _events(path: str, keep: Callable[[Event], bool]) -> list[Event]:
    with _transcript(path) as file:
        reader = Reader(file, keep)
        reader.read()
    _require_rows(path, reader.rows)
    return reader.events


def _print_brief(context: Context, session: Session, transcript: str, fetch: bool) -> int:
    wanted = "project" in context.config.sections
    project = _project(context, lambda: _offline_map(context.root, _focus(session)), fetch) if wanted else None
    layout = _layout(context, transcript)
    brief, notes = _compose(context, session, project, layout), _live_notes(session, layout.unpinned)

    def listed(decisions: bool) -> list[dict[str, object]]:
        return [
            {"text": note.text, "turn": note.turn, "kind": note.kind}
            for note in notes
            if (note.kind in _DECISIONS) == decisions and note.text
        ]

    data = {
        "text": brief.text,
        "tokens": estimate_tokens(brief.text),
        "goal": session.goal and session.goal.text,
        "task": session.task and session.task.text,
        "rules": listed(False),
        "decisions": listed(True),
        "todos": [{"text": text, "status": status} for text, status in session.open_todos],
        "edited_files": list(reversed(session.edits)),
        "related_files": list(project.related) if project else [],
    }
    return _report(context, data, brief.text) if brief.text or context.flags.get("json") else 0


def _run(context: Context) -> int:
    if (payload := _payload(context)) is not None:
        try:
            _hook(context, payload)
        except Exception as error:
            if payload.get("hook_event_name") == "SessionStart":
                _tell_user(f"Uncompact restored nothing: {_describe(error)}")
            raise
        return 0
    session, transcript = Session(), context.flags.get("transcript", "")
    try:
        session = _scan(transcript, context.store)[0] if transcript else session
    except Problem as problem:
        context.problems.append(str(problem))
    return _print_brief(context, session, transcript, fetch=not _in_hook() and not context.flags.get("mistyped"))


def _dry_run(context: Context) -> int:
    if context.flags.get("list_upload"):
        files, withheld = _upload_files(context.root, context.config)
        size = sum(map(len, files.values()))
        _warn(f"{_count(len(files), 'file')}, {size / 1e6:.1f} MB before compression; nothing was sent")
        for path in withheld:
            _warn(f"{path} is left out: it seems to contain a secret")
        return _report(context, {"files": list(files), "bytes": size, "withheld": withheld}, *files)
    transcript = _find_transcript(context, needed=False)
    _print_brief(context, _scan(transcript, context.store)[0] if transcript else Session(), transcript, fetch=False)
    return 1 if context.config_problems else 0


def _list_snapshots(context: Context) -> int:
    found = _snapshots(context.root, context.config)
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
    if not (number.isdecimal() and len(number) < 9 and 1 <= int(number) <= count):
        raise Problem(
            f"there is no {noun} {number}; `uncompact {listing}` lists them" if count else f"there are no {noun}s here"
        )
    return int(number) - 1


def _show_snapshot(context: Context) -> int:
    found = _snapshots(context.root, context.config)
    snapshot = found[_chosen(context.words, len(found), "snapshot", "snapshots")]
    return _report(context, snapshot._asdict(), _printable(snapshot.text).rstrip("\n"))


RECALL_TOKENS = 1500


def _recall(context: Context) -> int:
    query, budget = " ".join(context.words).strip(), context.flags.get("max_tokens", RECALL_TOKENS)
    turn, page = context.flags.get("turn"), context.flags.get("page", 1)
    if not query and turn is None:
        raise Problem("say what to look for: `uncompact recall WORDS`, or `uncompact recall --turn N`")
    terms, room = _terms(query), max(budget - 70, 40)

    def keep(event: Event) -> bool:
        if event.kind not in _SPEAKERS or turn not in (None, event.turn):
            return event.kind == "unsaid"
        text = _fold_case(_passage(event))
        own_output = event.kind == "output" and "uncompact" in event.about and " recall " in event.about
        return not query or (not own_output and any(term in text for term in terms))

    events = _events(_find_transcript(context), keep)
    hits = [hit._replace(text=_clip(hit.text, room - 20)) for hit in _search(events, query)] if query else []
    lines = [f"t{hit.turn} {hit.speaker}: {hit.text}" for hit in hits] if query else _turn_lines(events, room)
    pages = _pages(lines, room)
    if not pages and not query:
        raise Problem(f"this session has no turn {turn}")
    if page > max(1, len(pages)):
        raise Problem(f"there is no page {page}; the last is {max(1, len(pages))}")
    start, shown = sum(map(len, pages[: page - 1])), pages[page - 1] if pages else []
    data: dict[str, object] = {"page": page, "pages": len(pages)}
    more = [f"Page {page} of {len(pages)}; add `--page {page + 1}` for more."] if page < len(pages) else []
    if query:
        data["results"] = [hit._asdict() for hit in hits[start : start + len(shown)]]
        more += [
            "`recall --turn N` prints a whole turn." if pages else "No match in this session. Try fewer or other words."
        ]
    else:
        data.update(turn=turn, text="\n".join(shown))
    return _report(context, data, *shown, *filter(None, [" ".join(more)]))


MAX_PIN = 1000  # characters


def _pin(context: Context) -> int:
    words = [] if context.words == ["list"] else context.words
    key, text = _pin_key(context.root), " ".join(_redact(" ".join(words)).split())
    if len(text) > MAX_PIN or (words and not text):
        raise Problem(f"a pin has from 1 to {MAX_PIN:,} characters; put longer text in CLAUDE.md")
    if text:
        with _editing(_pins_path(), _pins_file) as data:
            if text not in data["projects"].setdefault(key, []):
                data["projects"][key].append(text)
    pins = _pins_file()["projects"].get(key, [])
    _compose(context, Session(), None, _layout(context, ""))  # reports the pins that do not fit
    if not pins:
        return _report(context, [], f'Nothing is pinned for {key}. To keep a rule in every brief: uncompact pin "TEXT"')
    listed = [{"number": number, "text": pin} for number, pin in enumerate(pins, 1)]
    return _report(context, listed, f"Pinned for {key}:", *_table([(f"{n:3}", pin) for n, pin in enumerate(pins, 1)]))


def _unpin(context: Context) -> int:
    if ("turn" in context.flags) == bool(context.words):
        raise Problem("use `uncompact unpin N` for a pin, or `uncompact unpin --turn N` for a rule of this session")
    if context.words:
        with _editing(_pins_path(), _pins_file) as data:
            pins = data["projects"].get(_pin_key(context.root), [])
            gone = [pins.pop(_chosen(context.words, len(pins), "pin", "pin"))]
    else:
        transcript, turn = _find_transcript(context), context.flags["turn"]
        notes = _scan(transcript, context.store)[0].notes
        if not (gone := [note.text for note in notes if note.turn == turn and note.kind != "withdrawal" and note.text]):
            raise Problem(f"turn {turn} holds no rule; `uncompact dry-run` shows each rule's turn")
        with _editing(_pins_path(), _pins_file) as data:
            turns = data["unpinned"].pop(_session_name(transcript), [])
            data["unpinned"] = {
                **dict(list(data["unpinned"].items())[-499:]),
                _session_name(transcript): sorted({*turns, turn}),
            }
    return _report(context, {"removed": gone}, *(f'Unpinned: "{text}"' for text in dict.fromkeys(gone)))


def _audit_totals(sessions: Sequence[dict[str, Any]]) -> dict[str, Any]:
    reports = [report for session in sessions for report in session["compactions"]]
    briefs = reports + list(sessions)
    tokens = sum(brief["brief_tokens"] for brief in briefs)
    return {
        "sessions": len(sessions),
        "compactions": len(reports),
        **{
            kind: {column: sum(report[kind][column] for report in reports) for column in ("total", "summary", "brief")}
            for kind in ("rules", "todos", "files")
        },
        **{name: sum(report[name] for report in reports) for name in ("questions_after", "todos_completed_later")},
        "fact_share": round(sum(brief["fact_tokens"] for brief in briefs) / tokens, 3) if tokens else None,
    }


def _audit_table(report: dict[str, Any]) -> list[str]:
    names = {"rules": "Rules", "todos": "Open todos", "files": "Edited files"}
    rows = [(f"  {name}", *report[kind].values()) for kind, name in names.items()]
    return _table([("", "Before it", "Summary kept", "Brief holds"), *rows])


def _audit_summary(totals: dict[str, Any]) -> list[str]:
    counts = [
        ("  Questions the model asked after a compaction", totals["questions_after"]),
        ("  Todos open at a compaction and completed later", totals["todos_completed_later"]),
        ("  Share of the briefs' tokens that is fact", f"{totals['fact_share'] or 0:.0%}"),
    ]
    method = "Kept means that two thirds of a fact's word stems are in two neighbouring sentences: a heuristic."
    return [*_audit_table(totals), *_table(counts), method]


def _audit_command(context: Context) -> int:
    every = context.flags.get("all")
    if every and "transcript" in context.flags:
        raise Problem("use --all or --transcript, not both")
    paths, sessions, lines = _sessions("*/*.jsonl") if every else [_find_transcript(context)], [], []
    layout = Layout(context.config.max_tokens, context.config.sections, recall="uncompact recall")
    for number, path in enumerate(paths, 1):
        if every:
            ending = "\r" if sys.stderr.isatty() and number < len(paths) else "\n"
            _put(sys.stderr, f"Reading session {number} of {len(paths)}{ending}")
        try:
            sessions.append({"transcript": path, **_audit(_events(path, lambda event: event.kind != "output"), layout)})
        except Problem as problem:
            if not every:
                raise
            context.problems.append(f"skipped: {problem}")
            continue
        for index, report in enumerate(sessions[-1]["compactions"], 1):
            lines += [
                f"{path}: compaction {index}, after turn {report['turn']}",
                *_audit_table(report),
                *(f'  The summary lost t{rule["turn"]}: "{_clip(rule["text"], 80)}"' for rule in report["lost_rules"]),
                "",
            ]
    totals = _audit_totals(sessions)
    lines += [f"Totals: {_count(totals['compactions'], 'compaction')} in {_count(len(sessions), 'session')}"]
    if totals["compactions"]:
        lines += _audit_summary(totals)
    else:
        lines += ["Nothing to compare until a session has been compacted." + ("" if every else " Try `audit --all`.")]
    return _report(context, {"sessions": sessions, "totals": totals}, *lines)


# ==== Command line ====================================================================================================


class Command(NamedTuple):
    action: Callable[[Context], int]
    summary: str  # empty for one that help does not list
    flags: str = ""
    operand: str = ""  # WORDS and TEXT take any number of words; any other, one
    example: str = ""


_COMMANDS = {
    "install": Command(_install, "Set the hooks in Claude Code's settings", "scope yes dry-run", "", "--scope project"),
    "verify-install": Command(_verify_install, "Run the installed hooks on a sample and say what to mend", "json"),
    "uninstall": Command(_uninstall, "Remove the hooks", "scope total yes dry-run", "", "--total"),
    "run": Command(_run, "Answer a hook; in a terminal or CI, print the project's brief",
        "timeout transcript json scope", "", "--mode local"),
    "dry-run": Command(_dry_run, "Print the brief that a compaction would get now",
        "transcript json list-upload", "", "--sections goal"),
    "recall": Command(_recall, "Search all that was said and run in a session",
        "transcript turn page json", "WORDS", "retry timeout"),
    "pin": Command(_pin, "Keep a rule in every brief for this project, or list the pins",
        "json", "TEXT", '"Never push to main."'),
    "unpin": Command(_unpin, "Remove pin N, or with --turn a rule of this session",
        "turn transcript json", "N", "--turn 12"),
    "audit": Command(_audit_command, "Show what past compactions lost and the brief keeps",
        "transcript all json", "", "--all"),
    "snapshots": Command(_list_snapshots, "List the snapshots saved at compactions", "json"),
    "snapshots show": Command(_show_snapshot, "Print snapshot N (1, the newest, by default)", "json", "N", "2"),
    "status": Command(_status, "Show hooks, last injection, cache, key and last error", "json"),
    "logs": Command(_logs, "List injections and failures", "tail json", "", "--tail 50"),
    "stats": Command(_stats, "Sum up injections, tokens, cache hits and time", "since json", "", "--since 7d"),
    "cache clear": Command(_cache_clear, "Remove cached graphs; pins stay", "project json yes", "PATH", "--project"),
    "auth login": Command(_auth_login, "Save a Supermodel API key", "no-browser yes timeout", "", "--no-browser"),
    "auth status": Command(_auth_status, "Say where the key comes from and whether it is valid", "json"),
    "auth logout": Command(_auth_logout, "Remove the saved key", "yes"),
    "background": Command(_background, "", "transcript"),
}  # fmt: skip
_GLOBAL_FLAGS = "max-tokens sections mode api-key force-refresh fallback debug version help"
_FLAGS = {  # name: its value, if it takes one, and its help
    "max-tokens": ("N", "Token budget (2,000 for a brief, 1,500 for recall)"),
    "sections": ("LIST", "Which of " + ",".join(SECTIONS) + " to give"),
    "mode": ("MODE", "auto, api (Supermodel for every project) or local (no network)"),
    "api-key": ("KEY", "Supermodel key; beats SUPERMODEL_API_KEY and the saved one"),
    "force-refresh": ("", "Fetch a new graph even if the cached one is fresh"),
    "fallback": ("", "Give a minimal project section when no map can be had"),
    "debug": ("", "Say on standard error which step served, and why"),
    "version": ("", "Print the version"),
    "help": ("", "Print help; after a command, that command's"),
    "scope": ("SCOPE", "user (the default), project (shared, vendored) or local"),
    "yes": ("", "Do not ask"),
    "dry-run": ("", "Only show the changes"),
    "total": ("", "Also delete config, pins, cache and logs"),
    "timeout": ("SECONDS", "How long to wait for a graph (900)"),
    "transcript": ("FILE", "Read this transcript"),
    "json": ("", "Print JSON"),
    "list-upload": ("", "List the files that an upload would hold"),
    "turn": ("N", "A turn's number, as in t12"),
    "page": ("N", "Which page of a long answer"),
    "all": ("", "Every session of every project"),
    "tail": ("N", "How many of the newest entries (20)"),
    "since": ("WHEN", "A date (2026-01-31) or a span (90m, 24h, 7d, 2w)"),
    "project": ("", "Only this project, or the one at PATH"),
    "no-browser": ("", "Do not open the key page"),
}


def _flag_value(name: str, text: str) -> object:
    """A flag's value in its proper type. The ValueError says what it must be."""
    word = text.strip().lower()
    if name == "scope" and word not in SCOPES:
        raise ValueError("user, project or local")
    if name == "since":
        units = {"m": MINUTE, "h": HOUR, "d": DAY, "w": 7 * DAY}
        with suppress(ValueError, KeyError, IndexError, OverflowError):
            if "-" in word:
                return time.mktime(time.strptime(word, "%Y-%m-%d"))
            return time.time() - int(word[:-1]) * units[word[-1]]
        raise ValueError("a date like 2026-01-31 or a span like 7d")
    if name == "timeout":
        with suppress(ValueError):
            if 0 < float(word.removesuffix("s")) <= DAY:
                return float(word.removesuffix("s"))
        raise ValueError(f"a number of seconds above 0, at most {DAY}")
    if name in ("turn", "page", "tail"):
        return _setting("max_tokens", word.removeprefix("t"))
    return word if name == "scope" else text if name == "transcript" else _setting(name.replace("-", "_"), text)


def _parse(argv: Sequence[str]) -> tuple[str, dict[str, Any], list[str], list[str]]:
    """The command, its flags and words, and each mistake. It never gives up, so a hook can go on with what is right."""
    flags: dict[str, Any] = {}
    words, mistakes, rest = list[str](), list[str](), list(argv)
    while rest:
        word = {"-h": "--help", "-y": "--yes"}.get(rest[0], rest[0])
        name, equals, value = word[2:].partition("=")
        del rest[0]
        if word == "--":
            words, rest = words + rest, []
        elif not word.startswith("--") or " " in name:
            words.append(word)
        elif name not in _FLAGS:
            near = _nearest(name, _FLAGS)
            mistakes.append(f"there is no flag --{name[:40]}" + (f"; did you mean --{near}?" if near else ""))
        elif not _FLAGS[name][0]:
            flags[name.replace("-", "_")] = True
            words += [value] * (name == "project" and bool(equals))
            mistakes += [f"--{name} takes no value"] * (name != "project" and bool(equals))
        elif not equals and (not rest or rest[0].startswith("--") or (rest[0] == "run" and not words)):
            mistakes.append(f"--{name} needs a value")
        else:
            try:
                flags[name.replace("-", "_")] = _flag_value(name, value if equals else rest.pop(0))
            except ValueError as error:
                mistakes.append(f"--{name} must be {error}")
    size = 2 if " ".join(words[:2]) in _COMMANDS else 1
    if mistakes and "run" in words and words[0] not in _COMMANDS:  # a mistyped flag's value stands before it
        words = ["run"]
    command, words = " ".join(words[:size]), words[size:]
    if command in _COMMANDS:
        _, _, own, operand, _ = _COMMANDS[command]
        known = f"{own} {_GLOBAL_FLAGS}".replace("-", "_").split()
        mistakes += [f"{command} takes no --{name.replace('_', '-')}" for name in flags if name not in known]
        if operand not in ("WORDS", "TEXT") and len(words) > bool(operand) and not mistakes:
            mistakes.append(f"too many words after {command}; see `uncompact {command} --help`")
    return command, flags, words, mistakes


def _help(name: str) -> list[str]:
    def flag_rows(names: str) -> list[str]:
        return _table([(f"  --{flag} {_FLAGS[flag][0]}", _FLAGS[flag][1]) for flag in names.split()])

    if command := _COMMANDS.get(name):
        return [
            f"Usage: uncompact {name} {command.operand and f'[{command.operand}] '}[flags]",
            "",
            command.summary + ".",
            "",
            "Flags:",
            *flag_rows(f"{command.flags} {_GLOBAL_FLAGS}"),
            "",
            f"Example: uncompact {name} {command.example}".strip(),
        ]
    return [
        "Usage: uncompact COMMAND [flags]",
        "",
        "Gives Claude Code your goal, rules and place in the work back after a compaction.",
        "",
        "Commands:",
        *_table(
            [(f"  {name} {c.operand and f'[{c.operand}]'}", c.summary) for name, c in _COMMANDS.items() if c.summary]
        ),
        "",
        "Flags, before or after any command:",
        *flag_rows(_GLOBAL_FLAGS),
        "",
        "Examples:",
        "  uncompact install               set it up",
        "  uncompact audit --all           see what compaction lost in your own sessions",
        "  uncompact dry-run               preview the brief",
        "  uncompact recall retry timeout  find what was said",
    ]


def _unknown_command(name: str) -> str:
    listed = [known for known, command in _COMMANDS.items() if command.summary]
    family = _nearest(name, ("auth", "cache"))
    near = [known for known in listed if known.startswith(f"{family} ")] or [_nearest(name, listed)]
    hint = f"did you mean `{'` or `'.join(near)}`?" if near[0] else "see `uncompact --help`"
    return f"there is no such command; {hint}"


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status: 0 or 1, never 2, and for `run` always 0."""
    started, arguments = time.monotonic(), list(sys.argv[1:] if argv is None else argv)
    name, flags, words, mistakes = _parse(arguments)
    hook, context = name == "run", None
    if flags.get("version"):
        _say(f"uncompact {__version__}")
        return 0
    if flags.get("help") or name == "help" or not (name or mistakes):
        _say(*_help(" ".join(words) if name == "help" else name))
        return 0
    if name in _GO_COMMANDS or (hook and ("--post-compact" in arguments or _is_on("UNCOMPACT_DISABLE"))):
        return 0
    if not hook and (mistakes or name not in _COMMANDS):
        _warn(_quotable(mistakes[0] if mistakes else _unknown_command(name)))
        return 1
    problems = list(mistakes)
    try:
        context = Context({**flags, "mistyped": bool(mistakes)}, words, problems, started)
        if name not in ("status", "verify-install"):  # which report them
            problems += context.config_problems
        return _COMMANDS[name].action(context)
    except (Exception, KeyboardInterrupt) as error:
        if flags.get("debug"):
            import traceback

            traceback.print_exc()
        problems.append(_describe(error))
        return 0 if hook else 1
    finally:
        for problem in dict.fromkeys(map(_quotable, problems)):
            _warn(problem)
            if context and name in ("run", "background"):
                context.log("error", detail=problem)
        if context:
            context.store.close()


if __name__ == "__main__":
    sys.exit(main())
