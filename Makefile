PYTHON ?= python3
VENV ?= .venv
INSTALL = $(VENV)/bin/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test test-llama bench-tools

demo: $(VENV)/.has-all
	$(VENV)/bin/pocketlm demo
	@echo "To have pocketlm on your path: source $(VENV)/bin/activate"

# Two workers whose idle threads spun would starve each other.
test: $(VENV)/.has-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 $(VENV)/bin/pytest -q -n 2 --dist loadfile

test-llama: $(VENV)/.has-llama
	$(VENV)/bin/pytest -q tests/test_llama_cpp.py

bench-tools: $(VENV)/.has-bench

$(VENV)/.has-%: pyproject.toml constraints.txt | $(VENV)/bin/python
	$(INSTALL) ".[$*]"
	@touch $@

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)
