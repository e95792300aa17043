PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv

.PHONY: demo test test-runtime lint

demo: $(VENV)/installed
	$(VENV)/bin/nnunet-dpu demo demo

test: $(VENV)/installed
	OMP_NUM_THREADS=1 $(VENV)/bin/pytest -q -n 2 --dist loadfile

test-runtime:
	$(PYTHON) -m venv --clear work/runtime
	work/runtime/bin/pip install -q ./runtime
	work/runtime/bin/pip check
	work/runtime/bin/nnunet-dpu info examples/acdc/model.onnx
	du -sm work/runtime

lint: $(VENV)/installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -e '.[dev]'
	touch $@
