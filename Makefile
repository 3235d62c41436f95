# Every target sets up its own environment, under .venv/. STACK=estimator or STACK=current chooses
# the TensorFlow stack; by default it is `estimator` if there is a Python that TensorFlow 2.15 runs on.

# The first interpreter whose version lies from 3.$(1) to 3.$(2).
find_python = $(shell for python in python3 python3.14 python3.13 python3.12 python3.11 python3.10; do \
	$$python -c 'import sys; sys.exit(not $(1) <= sys.version_info.minor <= $(2))' 2>/dev/null \
	&& echo $$python && break; done)

STACK ?= $(if $(call find_python,10,11),estimator,current)
ifeq ($(STACK),estimator)
  OTHER := current
  EXTRAS := dev,estimator
  OLDEST := 3.10
  VERSIONS := 3.10 or 3.11
  PYTHON ?= $(call find_python,10,11)
else ifeq ($(STACK),current)
  OTHER := estimator
  EXTRAS := dev,dev-beam,dev-mlflow,jax
  OLDEST := 3.11
  VERSIONS := 3.11 to 3.14
  PYTHON ?= $(call find_python,11,14)
  # TensorFlow's wheel for Python 3.14 needs another h5py than the others, and uv reads only one.
  UNPINNED := --no-emit-package h5py
else
  $(error STACK is estimator or current, not $(STACK))
endif

VENV := .venv/$(STACK)
BIN := $(VENV)/bin
# Where both stacks are set up, the tests hand a run from one to the other.
export TPUTRAIN_OTHER_PYTHON ?= $(if $(wildcard .venv/$(OTHER)/ready),$(CURDIR)/.venv/$(OTHER)/bin/python)

# Or every process of the tests would compile TensorFlow afresh.
unexport PYTHONDONTWRITEBYTECODE
MARKS ?= not slow
# A worker to a core, but few, since each holds its own TensorFlow.
PYTEST := $(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal

.PHONY: demo test test-slow lint docs constraints benchmark compile setup

demo: setup
	$(BIN)/tputrain demo

test: setup
	$(PYTEST) -m "$(MARKS)" $(ARGS)

test-slow: setup
	$(BIN)/python -m pytest -m slow $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: setup
	$(BIN)/python -m docs.configuration > docs/configuration.md
	$(BIN)/python -m docs.commands > docs/commands.md

# Keeps the pins that are there. ARGS=--upgrade moves them.
constraints:
	$(BIN)/uv pip compile --quiet --universal --python-version $(OLDEST) --no-header --no-annotate \
		$(UNPINNED) --extra $(EXTRAS) setup.cfg --output-file constraints/$(STACK).txt $(ARGS) > /dev/null
	$(BIN)/python -m constraints.vm $(ARGS)

benchmark: setup .venv/timm/ready
	$(BIN)/python -m benchmarks --timm_python=.venv/timm/bin/python $(ARGS)

compile: setup
	$(BIN)/tputrain preflight --install_compiler
	$(BIN)/python -m benchmarks.compile_models $(or $(ARGS),families)

setup: $(VENV)/ready
	@echo "Using the $(STACK) stack: $$(grep '^tensorflow==' constraints/$(STACK).txt), $$($(BIN)/python -V)."

$(VENV)/ready: setup.cfg constraints/$(STACK).txt
	$(if $(PYTHON),,$(error The $(STACK) stack needs Python $(VERSIONS); name one with PYTHON=PATH))
	test -x $(BIN)/pip || $(PYTHON) -m venv --clear $(VENV)
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints/$(STACK).txt \
		--editable '.[$(EXTRAS)]'
	touch $@

.venv/timm/ready: benchmarks/timm-requirements.txt
	$(PYTHON) -m venv --clear .venv/timm
	.venv/timm/bin/pip install --quiet --requirement $<
	touch $@
