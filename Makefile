# make test     lint, type-check and test, in a virtual environment of its own
# make bench    time the hooks; pass options in ARGS (see tests/bench.py)
# make build    write uncompact.pyz

PYTHON ?= python3
VENV ?= .venv
CLIENT_VERSION = 2.1.358
CLIENT = .venv/client-$(CLIENT_VERSION)

.PHONY: test lint pytest client bench build

test: lint pytest

lint: $(VENV)/lint-tools
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy --strict uncompact.py build_zipapp.py

pytest: $(VENV)/test-tools client
	UNCOMPACT_TEST_CLIENT="$(CURDIR)/$(CLIENT)/node_modules/.bin/claude" $(VENV)/bin/python -m pytest -q $(ARGS)

client: $(VENV)/test-tools
	@if [ -e $(CLIENT)/node_modules/.bin/claude ]; then :; \
	elif command -v npm >/dev/null; then \
		npm install --silent --no-audit --no-fund --prefix $(CLIENT) @anthropic-ai/claude-code@$(CLIENT_VERSION); \
	else echo "Node is missing, so the tests with the real Claude Code are skipped."; fi

bench:
	$(PYTHON) tests/bench.py $(ARGS)

build:
	$(PYTHON) build_zipapp.py

$(VENV)/test-tools: Makefile
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --disable-pip-version-check "pytest>=8,<10" "pipx>=1.7,<2"
	touch $@

$(VENV)/lint-tools: $(VENV)/test-tools
	$(VENV)/bin/python -m pip install --quiet --disable-pip-version-check "ruff>=0.17,<0.18" "mypy>=1.19,<2.6"
	touch $@
