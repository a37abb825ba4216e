PYTHON ?= python3
VENV ?= .venv
# Options for pytest, such as one notebook or one case
TESTS ?=
WORKERS ?= 2
# Which versions are installed
VERSIONS ?= --constraint requirements.lock
OLDEST_PYTHON ?= python3.10
OLDEST := torch==2.9.1 torchvision==0.24.1 fastai==2.8.12 accelerate==1.10.0

PIP = $(VENV)/bin/python -m pip install --quiet --no-compile

# Python compiles what is imported, which is a small part of what is installed
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: demo test test-all test-quick test-cuda cuda-lines test-oldest test-newest test-uncapped lock lint docs bench

# The demo and the tests use the CPU, so that they need no GPU for each rank
demo: $(VENV)/.runtime
	CUDA_VISIBLE_DEVICES= $(VENV)/bin/fastai-ddp run --nproc 2 examples/digits.py

# Every feature, with each case on 2 or on 3 ranks. A later `-m` in TESTS wins.
test:
	SIZES=one $(MAKE) test-all TESTS="-m 'not slow and not long' $(TESTS)"

test-all: $(VENV)/.dev
	CUDA_VISIBLE_DEVICES= $(VENV)/bin/pytest --numprocesses $(WORKERS) $(TESTS)

test-quick:
	$(MAKE) test TESTS="-m quick $(TESTS)"

test-cuda: $(VENV)/.runtime
	$(VENV)/bin/python nbs/tests/cuda_cases.py $(TESTS)

# Runs those tests on pretend GPUs, and lists the CUDA lines that they miss
cuda-lines: $(VENV)/.dev
	$(VENV)/bin/python nbs/tests/cuda_lines.py $(TESTS)

# The other packages stay as locked, but for those that come with torch
test-oldest:
	mkdir -p .venv-oldest
	{ grep -vE '^((torch|torchvision|triton|fastai|accelerate)==|nvidia-|cuda-)' requirements.lock; \
		printf '%s\n' $(OLDEST); } > .venv-oldest/versions.txt
	$(MAKE) test-all PYTHON=$(OLDEST_PYTHON) VENV=.venv-oldest VERSIONS="--constraint .venv-oldest/versions.txt"

# What `pip install` would give a user today
test-newest:
	rm -rf .venv-newest
	$(MAKE) test-all VENV=.venv-newest VERSIONS=
	@if .venv-newest/bin/python -m pip install --dry-run --upgrade --no-deps fastai | grep "Would install"; then \
		echo "A limit in settings.ini holds that release back."; exit 1; fi

# The newest releases, past the upper limits in settings.ini. When this passes, they can go.
test-uncapped:
	rm -rf .venv-newest
	$(MAKE) .venv-newest/.dev VENV=.venv-newest VERSIONS=
	.venv-newest/bin/python -m pip install --quiet --upgrade fastai fastcore nbdev execnb torch torchvision accelerate
	$(MAKE) test-all VENV=.venv-newest VERSIONS=

# `make lock UPGRADE=` keeps the versions that still fit
UPGRADE ?= --upgrade
lock: | $(VENV)/bin/python
	$(PIP) --constraint requirements.lock uv
	$(VENV)/bin/uv pip compile pyproject.toml $(UPGRADE) --output-file requirements.lock --quiet --refresh-package fastai_ddp_safe \
		--all-extras --universal --python-version 3.10 --no-annotate --custom-compile-command "make lock"

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

# Needs Quarto on the PATH
docs: $(VENV)/.dev
	$(VENV)/bin/nbdev-readme
	sed -i -E 's#\]\((tutorials|guides)/#](nbs/\1/#g' README.md
	$(VENV)/bin/nbdev-docs

bench: $(VENV)/.bench
	$(VENV)/bin/python benchmarks/stopwatch.py
	$(VENV)/bin/python benchmarks/inference.py
	$(VENV)/bin/python benchmarks/global_view.py
	$(VENV)/bin/python benchmarks/host_cost.py
	$(VENV)/bin/python benchmarks/run.py

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

# setuptools comes first, so that the package is not built with an unlocked one
$(VENV)/.runtime $(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: settings.ini pyproject.toml requirements.lock | $(VENV)/bin/python
	$(PIP) $(VERSIONS) 'setuptools>=77'
	$(PIP) $(VERSIONS) --no-build-isolation --editable '.$(if $(filter runtime,$*),,[$*])'
	touch $@
