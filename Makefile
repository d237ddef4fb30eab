PYTHON ?= python3
BIN := .venv/bin
READY := .venv/installed

.PHONY: demo test lint check-install clean

demo: $(READY)
	$(BIN)/hangsim simulate rank0-slow-load
	$(BIN)/hangsim crosscheck rank0-slow-load
	$(BIN)/hangsim crosscheck rank0-slow-load --backend gloo

test: $(READY)
	$(BIN)/pytest -n auto

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

check-install: $(READY)
	bash .ci/check-install

clean:
	rm -rf .venv build *.egg-info .mypy_cache .pytest_cache .ruff_cache .hypothesis

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@# An editable install compiles nothing, and some machines forbid Python to cache what it does.
	$(BIN)/python -m compileall -q hangsim hangsim/*/
	touch $@
