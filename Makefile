PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint venv venv-tpu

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

# A second environment with no torch and with the TPU compiler (Linux on x86-64). Tests that need it skip without it.
venv-tpu: .venv-tpu/installed

.venv-tpu/installed: requirements-tpu.txt
	test -x .venv-tpu/bin/pip || $(PYTHON) -m venv .venv-tpu
	.venv-tpu/bin/pip install --quiet -r requirements-tpu.txt
	touch $@
