PYTHON ?= python3
DEVICE ?= cuda
TESTS ?= -m "not slow"
BIN := .venv/bin
KERNELS := build_kernels.py $(wildcard src/memfit/runtime/kernels/native/*.[ch])
# Compiled when they are first imported, and not at install.
SELDOM_IMPORTED := tests|testing|mypy|mypyc|openai|polars|scipy|sklearn|sympy|transformers/models

export DO_NOT_TRACK := 1

.PHONY: demo docs test test-all lint pytest bench check-gpu test-container

demo: .venv/has-memfit
	$(BIN)/memfit predict dslim/bert-base-NER examples/news.csv -o build/demo/entities.jsonl \
		--budget 256MiB --receipt build/demo/receipt.json --overwrite
	@$(BIN)/python examples/show_entities.py build/demo/entities.jsonl

test: .venv/has-test
	$(MAKE) --no-print-directory -j2 lint pytest

# The tests start hundreds of processes, which must not each compile the source. Two files run at a
# time, in their own order: pytest-xdist would leave those with a few long tests for last.
pytest: .venv/has-test
	$(BIN)/python -m compileall -q src
	PYTHONDONTWRITEBYTECODE= OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -q --numprocesses 2 --dist loadfile \
		--no-loadscope-reorder $(TESTS)

test-all:
	$(MAKE) test TESTS=

lint: .venv/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/has-memfit
	$(BIN)/python scripts/write_flags_page.py

include benchmarks/published.mk

# It installs nothing: PYTHON must have a CUDA build of torch. docs/gpu.md has the rest.
check-gpu:
	$(PYTHON) benchmarks/gpu/check.py --device $(DEVICE)

# It needs the Debian packages that docs/memory.md lists.
test-container: .venv/has-test
	$(BIN)/python benchmarks/container/check.py

.venv/has-pip:
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	touch $@

# Installing compiles the kernels.
.venv/has-memfit: pyproject.toml $(KERNELS) .venv/has-pip
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# torch goes first and by its exact version, so that no other package chooses a build for it. pip would compile
# everything, on one core; a few files are for a newer Python, and fail harmlessly.
.venv/has-references: pyproject.toml | .venv/has-memfit
	$(BIN)/python -m pip install --quiet --no-compile torch==2.13.0
	$(BIN)/python -m pip install --quiet --no-compile --group test
	-$(BIN)/python -m compileall -qq -j 0 -x '/($(SELDOM_IMPORTED))/' .venv/lib
	touch $@

# Building PySpark's wheel takes a minute on one core; `make -j2` installs the rest meanwhile.
.venv/has-wheels: .venv/has-pip
	$(BIN)/python -m pip wheel --quiet --wheel-dir .venv/wheels pyspark
	touch $@

.venv/has-test: .venv/has-references .venv/has-wheels
	$(BIN)/python -m pip install --quiet --no-compile --no-index --find-links .venv/wheels pyspark
	touch $@

.venv/has-bench: .venv/has-test
	$(BIN)/python -m pip install --quiet --group bench
	touch $@
