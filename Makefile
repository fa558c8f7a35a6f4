PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow lint docs generated install

demo: .venv/demo-installed
	$(BIN)/bridge-flower run simulations --flower

test: install
	$(BIN)/pytest -m "not slow" --numprocesses 2 --dist loadfile --no-loadscope-reorder

test-slow: install
	$(BIN)/pytest -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: install
	$(BIN)/mkdocs build --strict

generated: install
	$(BIN)/python scripts/generate.py

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

# The demo needs neither torch nor the development tools, and leaves a full install as it is.
.venv/demo-installed: pyproject.toml device/pyproject.toml
	if [ -e .venv/installed ]; then $(MAKE) install; else \
	    $(PYTHON) -m venv .venv && \
	    $(BIN)/python -m pip install --quiet --no-compile --editable './device[simulation]'; fi
	touch $@
