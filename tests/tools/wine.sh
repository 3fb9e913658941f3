#!/usr/bin/env bash
# Run the tests with Windows Python under wine. Arguments go to pytest.
# The first run puts Python, PowerShell, pytest and a wine prefix, about 2 GB, in WINDOWS_FOLDER.
set -euo pipefail

cd "$(dirname "$0")/../.."
folder=${WINDOWS_FOLDER:-.windows}

need() {
    command -v "$1" >/dev/null && return
    echo "$1 is missing. $2" >&2
    exit 1
}

need wine "On Debian or Ubuntu: apt-get install --no-install-recommends wine wine64"

fetch() {
    need micromamba "It fetches Python and PowerShell for Windows. Get it from the mamba project and put it on PATH."
    micromamba create --quiet --yes --prefix "$1" --platform win-64 --override-channels --channel conda-forge "$2"
}

case $folder in /*) ;; *) folder=$PWD/$folder ;; esac
python=$folder/winpy
export WINEPREFIX="$folder/prefix" WINEDEBUG=-all
export LC_ALL=C.UTF-8 # wine spells file names in the locale's encoding

[ -e "$python/python.exe" ] || fetch "$python" python=3.11
[ -e "$folder/pwsh/powershell/pwsh.exe" ] || fetch "$folder/pwsh" powershell=7.5
if [ ! -e "$python/Lib/site-packages/pytest" ]; then
    "${PYTHON:-python3}" -m pip install --quiet --disable-pip-version-check --no-compile \
        --python-version 3.11 --only-binary :all: --target "$python/Lib/site-packages" "pytest>=8,<10" colorama
fi
if [ ! -e "$WINEPREFIX/ready" ]; then
    WINEDLLOVERRIDES='mscoree,mshtml=' wine wineboot --init # without the offer to download Mono and Gecko
    wine winecfg -v win10
    touch "$WINEPREFIX/ready"
fi

# Drive Z: is the root. PowerShell needs a console under wine, so pytest starts in a hidden one.
export WINEDLLOVERRIDES=ucrtbase=n,b # Microsoft's C runtime, which comes with Python; wine's gives a refused lock no errno
export WINEPATH="Z:$python;Z:$python/Library/bin;Z:$folder/pwsh/powershell"
in_console='import subprocess, sys
sys.exit(subprocess.call([sys.executable, *sys.argv[1:]], stdin=subprocess.DEVNULL, stdout=sys.stdout,
                         stderr=sys.stdout, creationflags=subprocess.CREATE_NO_WINDOW))'

# Under wine, Python cannot start with a file as its output, so it gets a pipe.
PYTHONIOENCODING=utf-8 wine "$python/python.exe" -c "$in_console" \
    -m pytest -q -o "cache_dir=Z:$folder/pytest-cache" "$@" </dev/null 2>&1 | cat
