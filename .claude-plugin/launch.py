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
