PYTHON ?= python3
BIN := .venv/bin
READY := .venv/installed

STRICT := -O2 -Wall -Wextra -Werror
CLOCK := faultinject/keeper/clock/preload

.PHONY: demo library test test-frameworks lint check-install clean

demo: $(READY) library
	PATH="$(CURDIR)/$(BIN):$$PATH" bash examples/demo.sh

# Fast-forward's C library. pip builds it too, but lets warnings pass, and goes on if it fails.
library: $(CLOCK).abi3.so

$(CLOCK).abi3.so: $(CLOCK).c
	$(CC) $(STRICT) -shared -fPIC -o $@.new $<
	mv $@.new $@

test: $(READY) library
	$(BIN)/pytest -n auto -m 'not framework'

test-frameworks: $(READY) library
	$(BIN)/pytest -n auto -m framework

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(CC) $(STRICT) -S -o /dev/null $(CLOCK).c
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

check-install: $(READY)
	bash .ci/check-install

clean:
	rm -rf .venv build *.egg-info .mypy_cache .pytest_cache .ruff_cache .hypothesis $(CLOCK).abi3.so

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@# An editable install compiles nothing, and some machines forbid Python to cache what it does.
	$(BIN)/python -m compileall -q hangsim hangsim/*/
	touch $@
