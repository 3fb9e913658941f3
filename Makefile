# make test           lint, type-check and test, in a virtual environment of its own
# make test-windows   run the tests on Windows Python under wine
# make bench          time the hooks on real rows: REPOSITORY=<the git folder of entireio/cli>
# make fit            write the sentence weights into uncompact.py, and print their scores
# make mutate         see how many small faults the tests catch
# make build          write uncompact.pyz
# ARGS passes options on to pytest or to the script: make pytest ARGS=tests/guard. WORKERS=0 tests in one process.

PYTHON ?= python3
VENV ?= .venv
REPOSITORY ?= ../.mirror/entireio+cli/repo
WORKERS ?= 2
CLIENT = .venv/client-2.1.358/node_modules/.bin/claude
OLD_CLIENT = .venv/client-2.0.76/node_modules/.bin/claude
CODEX = .venv/codex-0.177.3/node_modules/.bin/codex
NPM_INSTALL = npm install --silent --no-audit --no-fund

.PHONY: test lint pytest clients test-windows bench fit mutate build

test: lint pytest

lint: $(VENV)/lint-tools
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy --strict uncompact.py build_zipapp.py

pytest: $(VENV)/test-tools clients
	UNCOMPACT_TEST_CLIENT="$(CURDIR)/$(CLIENT)" \
	UNCOMPACT_TEST_OLD_CLIENT="$(CURDIR)/$(OLD_CLIENT)" \
	UNCOMPACT_TEST_CODEX="$(CURDIR)/$(CODEX)" \
	$(VENV)/bin/python -m pytest -q -n $(WORKERS) --dist worksteal $(ARGS)

ifeq ($(shell command -v npm),)
clients:
	@echo "Node is missing, so the tests with real clients are skipped."
else
clients: $(CLIENT) $(OLD_CLIENT) $(CODEX)
endif

.venv/client-%/node_modules/.bin/claude:
	$(NPM_INSTALL) --prefix .venv/client-$* @anthropic-ai/claude-code@$*

.venv/codex-%/node_modules/.bin/codex:
	$(NPM_INSTALL) --prefix .venv/codex-$* @openai/codex@$*

test-windows:
	PYTHON="$(PYTHON)" tests/tools/wine.sh $(ARGS)

bench:
	PYTHONPATH=tests $(PYTHON) tests/tools/bench.py "$(REPOSITORY)" $(ARGS)

fit: $(VENV)/fit-tools
	$(VENV)/bin/python tests/tools/fit.py $(ARGS)

mutate: $(VENV)/test-tools
	$(VENV)/bin/python tests/tools/mutate.py $(ARGS)

build:
	$(PYTHON) build_zipapp.py

$(VENV)/test-tools: Makefile
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --disable-pip-version-check "pytest>=8,<10" "pytest-xdist>=3.6,<4" "pipx>=1.7,<2"
	touch $@

$(VENV)/lint-tools: $(VENV)/test-tools
	$(VENV)/bin/python -m pip install --quiet --disable-pip-version-check "ruff>=0.17,<0.18" "mypy>=1.19,<2.6"
	touch $@

$(VENV)/fit-tools: $(VENV)/test-tools
	$(VENV)/bin/python -m pip install --quiet --disable-pip-version-check "numpy==2.4.6" "scikit-learn==1.9.1"
	touch $@
