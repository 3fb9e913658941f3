#!/usr/bin/env python3
"""Build uncompact.pyz. The same source gives the same bytes on any system and any Python."""

import argparse
import json
import sys
from pathlib import Path

import uncompact

PLUGIN = Path(__file__).with_name(".claude-plugin")


def plugin_files() -> dict[Path, str]:
    """The plugin's files as the module would have them: the launcher, the slash commands, the version and hooks."""
    hooks = {event: [group] for event, group in uncompact.make_handlers("plugin", Path(), guard=False).items()}
    manifest = json.loads((PLUGIN / "plugin.json").read_text(encoding="utf-8"))
    manifest.update(version=uncompact.__version__, hooks=hooks)
    files = {PLUGIN / "plugin.json": json.dumps(manifest, indent=2) + "\n", PLUGIN / "launch.py": uncompact.LAUNCHER}
    for name, text in uncompact.write_slash_commands().items():
        files[PLUGIN / "commands" / f"{name}.md"] = text
    return files


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", metavar="PATH", type=Path, default=Path(__file__).with_name("uncompact.pyz"))
    parser.add_argument("--plugin", action="store_true", help="instead, bring .claude-plugin into line with the module")
    options = parser.parse_args()
    try:
        if options.plugin:
            for path, text in plugin_files().items():
                uncompact.write_file(path, text.encode(), 0o644)
        else:  # the module holds the recipe, because `install` must make the same file from a pipx install too
            uncompact.write_file(options.output, uncompact.build_zipapp(), 0o755)
    except uncompact.Problem as problem:
        print(problem, file=sys.stderr)
        return 1
    print(f"Built {PLUGIN if options.plugin else options.output}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
