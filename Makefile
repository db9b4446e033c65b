PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint venv

demo: venv
	$(BIN)/python train_gpt2_muon.py --preset cpu

test: venv
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal

lint: venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

venv: .venv/installed

# The stamp is written last, so an install that was cut short is tried again.
.venv/installed: requirements.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements.txt
	touch $@
