PYTHON ?= python3
BIN := .venv/bin
# Bytecode is most of an install's time. pip would compile it on one core, and the libraries' own tests too.
# A few libraries ship files for other Pythons, which do not compile.
COMPILE := -W ignore -m compileall -qq -j 0 -x '/tests/'

.PHONY: demo test test-slow lint pins venv venv-tpu venv-s3

demo: venv
	$(BIN)/python train_gpt2_muon.py --preset cpu

test: venv
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal -m 'not slow'

test-slow: venv
	$(BIN)/python -m pytest -n auto --maxprocesses 4 -m slow

lint: venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# After changing a pin. PyPI's torch for Linux brings pins of its own, which an install of the CPU build never meets.
# This reads the packages' metadata for each platform, and installs none of them.
pins: venv
	$(BIN)/pip install --quiet --target .venv/uv --upgrade uv
	for platform in x86_64-manylinux_2_34 aarch64-manylinux_2_34 aarch64-apple-darwin; do for python in 3.11 3.14; do \
		MACOSX_DEPLOYMENT_TARGET=14.0 .venv/uv/bin/uv pip compile --quiet --python $(BIN)/python \
			--python-platform $$platform --python-version $$python requirements.txt > /dev/null || exit; \
	done; done

venv: .venv/installed

# The stamp is written last, so an install that was cut short is tried again.
.venv/installed: requirements.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -r requirements.txt
	$(BIN)/python $(COMPILE) .venv/lib || true
	touch $@

# A second environment with no torch and with the TPU compiler (Linux on x86-64). Tests that need it skip without it.
# Some package indexes do not carry the compiler. The tests that need only the rest still run there.
venv-tpu: .venv-tpu/installed
	.venv-tpu/bin/pip install --quiet $(shell grep ^libtpu requirements-tpu.txt) || \
		echo "warning: libtpu could not be installed, so the tests that compile for a TPU will be SKIPPED" >&2

.venv-tpu/installed: requirements-tpu.txt
	test -x .venv-tpu/bin/pip || $(PYTHON) -m venv .venv-tpu
	grep -v '^libtpu' requirements-tpu.txt > .venv-tpu/requirements.txt
	.venv-tpu/bin/pip install --quiet --no-compile -r .venv-tpu/requirements.txt
	.venv-tpu/bin/python $(COMPILE) .venv-tpu/lib || true
	touch $@

# SeaweedFS, the S3 server of the tests. They skip without it, or take a `weed` on the PATH.
venv-s3: .venv-s3/bin/weed

.venv-s3/bin/weed:
	micromamba create --quiet --yes --prefix ./.venv-s3 --channel conda-forge --override-channels seaweedfs=4.18
