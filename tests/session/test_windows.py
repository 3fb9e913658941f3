"""Windows commands and paths. `make test-windows` runs these under wine."""

import pytest
from support.briefs import after, work
from support.rows import Chat, opened


@pytest.mark.parametrize("tool", ["Bash", "PowerShell"])
@pytest.mark.parametrize("line", [r".venv\Scripts\pytest.exe -q", r".\gradlew.bat test"])
def test_a_windows_command_is_quoted_as_it_was_written(machine, tool, line):
    chat = opened().call(tool, {"command": line}, "Exit code 1\r\n1 failed\r\n", error=True)
    assert f'- `{line}` exit 1; of its output: "1 failed"' in work(machine.brief(chat))


@pytest.mark.parametrize("path", [r"c:\a\src\b.py", r"C:\A\src\b.py", "C:/a/src/b.py"])
def test_a_path_under_a_drive_is_made_relative_in_any_spelling(machine, path):
    chat = Chat(cwd=r"C:\a").turn("Paint the shed.").call("Edit", {"file_path": path})
    assert after("Edited in any turn, roughly newest first: ", machine.brief(chat)) == "src/b.py"
