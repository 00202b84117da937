# Each target first creates .venv, with the Python in .python-version.
# To use an environment of your own: make test PYTHON=python3
PYTHON ?= .venv/bin/python
READY := $(if $(filter .venv/%,$(PYTHON)),.venv/.installed)

.PHONY: install demo test test-slow lint bench bench-accuracy gpu-check FORCE

install: $(READY)

# This checks the environment's Python on every run. Replacing it makes its .installed out of date.
.venv/pyvenv.cfg build/peers/pyvenv.cfg: FORCE
	@scripts/create-venv $(@D)

.venv/.installed: .venv/pyvenv.cfg pyproject.toml
	scripts/install-packages .venv --editable ".[dev]"
	@touch $@

demo: $(READY)
	$(PYTHON) examples/demo.py

test: $(READY)
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q -n auto --maxprocesses 8 --dist worksteal -m "not slow"

test-slow: $(READY)
	$(PYTHON) -m pytest -q -m slow

lint: $(READY)
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy
	$(PYTHON) -c "from importlinter.cli import lint_imports_command; lint_imports_command()"

bench: $(READY)
	$(PYTHON) -m benchmarks.kernels
	$(PYTHON) benchmarks/service/run.py
	$(PYTHON) benchmarks/interfaces/run.py
	$(PYTHON) -m benchmarks.data_reading

# The peers pin other versions than ours, so they get an environment of their own.
build/peers/.installed: build/peers/pyvenv.cfg
	scripts/install-packages build/peers llmcompressor auto-round torchao
	@touch $@

# DATA holds wikitext2/ and sst2/: see docs/accuracy.md. RUNS is a pattern of the runs' names.
bench-accuracy: $(READY) build/peers/.installed
	OMP_NUM_THREADS=1 $(PYTHON) -m benchmarks.accuracy "$(or $(DATA),data)" "$(or $(RUNS),*)" --peers build/peers/bin/python

gpu-check: $(READY)
	$(PYTHON) -m benchmarks.gpu_check
