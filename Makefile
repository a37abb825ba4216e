PYTHON ?= python3
VENV ?= .venv
# Options for nbdev-test, such as one notebook
TESTS ?=
OLDEST_PYTHON ?= python3.10
OLDEST := torch==2.9.1 torchvision==0.24.1 fastai==2.8.12 accelerate==1.10.0

export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: demo test test-cuda test-oldest lint docs bench

# The demo and the tests use the CPU, so that they need no GPU for each rank
demo: $(VENV)/.runtime
	CUDA_VISIBLE_DEVICES= $(VENV)/bin/fastai-ddp run --nproc 2 examples/digits.py

test: $(VENV)/.dev
	CUDA_VISIBLE_DEVICES= $(VENV)/bin/nbdev-test --do-print $(TESTS)

test-cuda: $(VENV)/.dev
	$(VENV)/bin/nbdev-test --flags cuda nbs/tests/15_cuda.ipynb

test-oldest:
	$(MAKE) test PYTHON=$(OLDEST_PYTHON) VENV=.venv-oldest PINS="$(OLDEST)"

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/mypy

# Needs Quarto on the PATH
docs: $(VENV)/.dev
	$(VENV)/bin/nbdev-readme
	sed -i -E 's#\]\((tutorials|guides)/#](nbs/\1/#g' README.md
	$(VENV)/bin/nbdev-docs

bench: $(VENV)/.bench
	$(VENV)/bin/python benchmarks/run.py

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: settings.ini pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --editable . $(PINS)
	touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: settings.ini pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --editable '.[$*]' $(PINS)
	touch $@
