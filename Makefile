PYTHON ?= python3
BIN := .venv/bin
OUTAGES := tests/e2e/test_superlink_outages.py

.PHONY: demo test test-e2e test-outages test-processes test-slow test-nightly lint docs generated install

demo: .venv/demo-installed
	$(BIN)/bridge-flower run simulations --flower

# Many tests wait for peers or processes, so there are more workers than the two cores of CI.
test: install
	$(BIN)/pytest --ignore tests/e2e -m "not slow" -n 4 --dist loadfile --no-loadscope-reorder

# The outages are minutes of waiting, so they all run at once, beside the rest. Flower starts a
# ClientApp anew if it needs 30 s to load, so the other SuperNodes must not come first.
test-e2e: install
	$(MAKE) --jobs 2 --keep-going test-outages test-processes

test-outages: install
	$(BIN)/pytest $(OUTAGES) -n 4

test-processes: install
	$(BIN)/pytest tests/e2e --ignore $(OUTAGES) -m "not slow" -n 3 --dist loadgroup \
	    --no-loadscope-reorder

test-slow: install
	$(BIN)/pytest -m slow

test-nightly: install
	$(BIN)/python scripts/flower_versions.py nightly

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
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[dev]'
	touch $@

# The demo needs neither torch nor the development tools, and leaves a full install as it is.
.venv/demo-installed: pyproject.toml device/pyproject.toml
	if [ -e .venv/installed ]; then $(MAKE) install; else \
	    $(PYTHON) -m venv .venv && \
	    $(BIN)/python -m pip install --quiet --no-compile --editable './device[simulation]'; fi
	touch $@
