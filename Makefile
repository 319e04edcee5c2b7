# TL=3 runs any target on TransformerLens 3.9, which has HookedTransformer. It is laid over the one
# environment, so that torch is installed once.
PYTHON ?= python3
TL ?= 4
VENV := .venv
READY := $(VENV)/.installed
ifeq ($(TL),3)
export PYTHONPATH := $(abspath $(VENV)/tl3)
READY := $(VENV)/tl3/.installed
endif

.PHONY: demo test lint docs notebooks bench wheel-test

demo: $(READY)
	$(VENV)/bin/tl-cyclic fourier --out results/fourier

# Tiny models are bound by Python, so each core runs tests of its own.
test: $(READY)
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 \
	    $(VENV)/bin/pytest --numprocesses auto --maxprocesses 4 --dist worksteal -m "not slow" $(ARGS)

lint: $(READY)
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

docs: $(READY)
	$(VENV)/bin/mkdocs build

notebooks: $(READY)
	mkdir -p notebooks
	for page in docs/tutorials/*.md; do \
	    made=notebooks/$$(basename $$page .md).ipynb; \
	    [ -e $$made ] || $(VENV)/bin/jupytext --output $$made $$page; \
	done

bench: $(READY)
	$(VENV)/bin/pip install --quiet --editable ".[bench]"
	$(VENV)/bin/python -m benchmarks $(ARGS)

# The wheel goes into an empty environment that borrows only the dependencies, outside the checkout.
wheel-test: $(READY)
	set -e; scratch=$$(mktemp -d); trap 'rm -rf "$$scratch"' EXIT; \
	site='import site; print(site.getsitepackages()[0])'; \
	$(VENV)/bin/pip wheel --quiet --no-deps --wheel-dir $$scratch .; \
	$(PYTHON) -m venv $$scratch/env; \
	$$scratch/env/bin/pip install --quiet --no-deps $$scratch/*.whl; \
	$(VENV)/bin/python -c "$$site" > $$($$scratch/env/bin/python -c "$$site")/borrowed.pth; \
	cd $$scratch; env/bin/tl-cyclic pairs --layers 0

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --editable ".[dev]" "transformer-lens>=4.2"
	touch $@

$(VENV)/tl3/.installed: $(VENV)/.installed
	$(VENV)/bin/pip install --quiet --no-deps --upgrade --target $(@D) "transformer-lens==3.9.*" better-abc
	touch $@
