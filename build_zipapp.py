#!/usr/bin/env python3
"""Build uncompact.pyz. The same source gives the same bytes on any system and any Python."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import uncompact

PLUGIN = Path(__file__).with_name(".claude-plugin")


def plugin_files() -> dict[Path, str]:
    """The plugin's files as the module would have them: the launcher, the slash commands, the version and hooks."""
    hooks: dict[str, list[dict[str, Any]]] = {}
    for event, group in uncompact._group_handlers(uncompact._make_handlers("plugin", "", {}, guard=False)):
        hooks.setdefault(event, []).append(group)
    manifest = json.loads((PLUGIN / "plugin.json").read_text(encoding="utf-8"))
    manifest.update(version=uncompact.__version__, hooks=hooks)
    files = {PLUGIN / "plugin.json": json.dumps(manifest, indent=2) + "\n", PLUGIN / "launch.py": uncompact.LAUNCHER}
    for name in uncompact.SLASH_COMMANDS:
        files[PLUGIN / "commands" / f"{name}.md"] = uncompact._write_slash_command(name)
    return files


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", metavar="PATH", type=Path, default=Path(__file__).with_name("uncompact.pyz"))
    parser.add_argument("--plugin", action="store_true", help="instead, bring .claude-plugin into line with the module")
    options = parser.parse_args()
    try:
        if options.plugin:
            for path, text in plugin_files().items():
                uncompact._write(str(path), text.encode(), 0o644)
        else:  # the module holds the recipe, because `install` must make the same file from a pipx install too
            uncompact._write(str(options.output), uncompact._build_zipapp(), 0o755)
    except uncompact.Problem as problem:
        print(problem, file=sys.stderr)
        return 1
    print(f"Built {PLUGIN if options.plugin else options.output}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
