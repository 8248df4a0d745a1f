PYTHON ?= python3
BIN := .venv/bin

.PHONY: install train test lint

install: .venv/installed

.venv/installed: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(PIP_FLAGS) --constraint constraints.txt --editable ".[test]"
	touch $@

train: install
	$(BIN)/python scripts/train.py agent=maddpg env=tennis

test: install
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
