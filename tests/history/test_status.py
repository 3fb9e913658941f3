"""`status` shows the settings that decide what a session is given."""


def test_status_shows_the_settings_in_force(machine):
    assert "strict off, carry_over off, 0 patterns to redact" in machine.run("status").out
    machine.configure(carry_over=True, max_tokens=900, sections=["goal", "work"], redact=["falcon-\\d+"])
    text = machine.run("status").out
    assert "900 tokens of goal, work" in text and "carry_over on, 1 pattern to redact" in text and "falcon" not in text

    machine.run("install", "--yes", "--max-tokens", 1200)
    assert machine.run("status", "--json").json["settings"]["max_tokens"] == 1200


def test_status_says_nothing_of_supermodel_without_a_key(machine, monkeypatch):
    rows = ("Supermodel", "API key", "Graph cache", "Uploads")
    assert [row for row in rows if row in machine.run("status").out] == []
    monkeypatch.setenv("SUPERMODEL_API_KEY", "smsk_x")
    assert [row for row in rows[1:] if row not in machine.run("status").out] == []
