# make test           lint, type-check and test, in a virtual environment of its own
# make test-windows   run the tests on Windows Python under wine
# make bench          time the hooks on real rows: REPOSITORY=<the git folder of entireio/cli>
# make fit            write the sentence weights into uncompact.py, and print their scores
# make mutate         see how many small faults the tests catch
# make build          write uncompact.pyz
# ARGS passes options on to pytest or to the script.

PYTHON ?= python3
VENV ?= .venv
REPOSITORY ?= ../.mirror/entireio+cli/repo
CLIENT_VERSION = 2.1.358
CLIENT = .venv/client-$(CLIENT_VERSION)

.PHONY: test lint pytest client test-windows bench fit mutate build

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

test-windows:
	PYTHON="$(PYTHON)" tests/wine.sh $(ARGS)

bench:
	$(PYTHON) tests/bench.py "$(REPOSITORY)" $(ARGS)

fit: $(VENV)/fit-tools
	$(VENV)/bin/python tests/fit.py $(ARGS)

mutate: $(VENV)/test-tools
	$(VENV)/bin/python tests/mutate.py $(ARGS)

build:
	$(PYTHON) build_zipapp.py

$(VENV)/test-tools: Makefile
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --disable-pip-version-check "pytest>=8,<10" "pipx>=1.7,<2"
	touch $@

$(VENV)/lint-tools: $(VENV)/test-tools
	$(VENV)/bin/python -m pip install --quiet --disable-pip-version-check "ruff>=0.17,<0.18" "mypy>=1.19,<2.6"
	touch $@

$(VENV)/fit-tools: $(VENV)/test-tools
	$(VENV)/bin/python -m pip install --quiet --disable-pip-version-check "numpy==2.4.6" "scikit-learn==1.9.1"
	touch $@
