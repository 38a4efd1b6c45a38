PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
LOWEST := .venv-lowest
SPHINX := sphinx-build --quiet --fail-on-warning --fresh-env docs site

.PHONY: demo docs test test-avx2 test-lowest lint format

demo: $(INSTALLED)
	$(BIN)/grf run conf/quickstart.toml

docs: $(INSTALLED)
	$(BIN)/$(SPHINX)

test: lint docs
	$(BIN)/pytest -q -n 2 --dist worksteal

# The kernels as most laptops compile them, whatever this processor has.
test-avx2: $(INSTALLED)
	NUMBA_CPU_NAME=znver3 NUMBA_CPU_FEATURES=+avx2,+fma,+bmi,+bmi2,+popcnt,+lzcnt \
		$(BIN)/pytest -q -n 2 --dist worksteal tests/kernels --ignore tests/kernels/test_compilation.py

test-lowest: $(LOWEST)/.installed
	$(LOWEST)/bin/$(SPHINX)
	$(LOWEST)/bin/pytest -q -n 2 --dist worksteal

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(INSTALLED)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

# Each direct dependency at the floor that pyproject.toml declares. pip cannot resolve downwards.
$(LOWEST)/.installed: pyproject.toml
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/pip install --quiet uv
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST) --resolution lowest-direct --editable ".[dev]"
	touch $@
