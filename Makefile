# Each target first builds the virtual environment that it needs. EXTRAS=cuda or EXTRAS=tpu adds an accelerator's JAX.
PYTHON ?= python3
VENV ?= .venv
EXTRAS ?=
BIN := $(VENV)/bin
comma := ,
INSTALLED := $(VENV)/installed$(if $(EXTRAS),-$(subst $(comma),-,$(EXTRAS)))

.PHONY: quickstart install test test-gpu lint

quickstart: install
	$(BIN)/python run.py --config=configs/quickstart.py

install: $(INSTALLED)

test: install
	$(BIN)/python -m pytest -n auto --maxprocesses=8 --dist=loadfile $(ARGS)

test-gpu: install
	JAX_PLATFORMS=cuda,cpu $(BIN)/python -m pytest -m gpu $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(INSTALLED): pyproject.toml requirements.txt
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "lmscale needs Python 3.11 or later: make PYTHON=python3.12")'
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[test,lint$(if $(EXTRAS),$(comma)$(EXTRAS))]'
	touch $@
