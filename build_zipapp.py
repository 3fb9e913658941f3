#!/usr/bin/env python3
"""Build uncompact.pyz. The same source gives the same bytes on any system and any Python."""

import argparse
import sys
from pathlib import Path

import uncompact


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", metavar="PATH", type=Path, default=Path(__file__).with_name("uncompact.pyz"))
    output = parser.parse_args().output
    try:
        # The module holds the recipe, because `install` must make the same file from a pipx install too.
        uncompact._write(str(output), uncompact._zipapp(), 0o755)
    except uncompact.Problem as problem:
        print(problem, file=sys.stderr)
        return 1
    print(f"Built {output}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
