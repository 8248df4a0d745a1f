PYTHON ?= python3
BIN := .venv/bin
INSTALL = $(BIN)/pip install $(PIP_FLAGS) --constraint constraints.txt --editable
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: install train test test-slow lint

install: .venv/installed

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; v = sys.version_info[:2]; sys.exit(0 if (3, 11) <= v <= (3, 13) else "maddpg needs Python 3.11 to 3.13, but $(PYTHON) is %d.%d. Name another: make PYTHON=python3.13" % v)'
	$(PYTHON) -m venv .venv

.venv/installed-core: setup.cfg constraints.txt | $(BIN)/pip
	$(INSTALL) .
	touch $@

.venv/installed: setup.cfg constraints.txt | $(BIN)/pip
	$(INSTALL) ".[test]"
	$(BIN)/pip install $(PIP_FLAGS) --no-deps citylearn==2.1.2
	touch $@ .venv/installed-core

train: .venv/installed-core
	$(BIN)/python scripts/train.py agent=maddpg env=tennis

test: install
	$(PYTEST) -m "not slow"

test-slow: install
	$(PYTEST) -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
