PYTHON ?= python3
VENV ?= .venv
# Options for nbdev-test, such as a notebook, or `--flags cuda` on a machine with a GPU
TESTS ?=
OLDEST_PYTHON ?= python3.10
OLDEST := torch==2.9.1 torchvision==0.24.1 fastai==2.8.12 accelerate==1.10.0

export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: demo test test-oldest lint docs bench

demo: $(VENV)/.runtime
	$(VENV)/bin/fastai-ddp run --nproc 2 examples/digits.py

test: $(VENV)/.dev
	$(VENV)/bin/nbdev-test --do-print $(TESTS)

test-oldest:
	$(MAKE) test PYTHON=$(OLDEST_PYTHON) VENV=.venv-oldest PINS="$(OLDEST)"

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/mypy

# Needs Quarto on the PATH
docs: $(VENV)/.dev
	$(VENV)/bin/nbdev-readme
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
