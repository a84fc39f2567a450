PYTHON ?= python3
# The corpora that the benchmarks read; docs/benchmarks.md says where they come from.
DATA ?= ../shared/data
BENCHMARKS ?= speed streaming budgets growth install estimates reading prepare loader train serve
# `make test TESTS=` also runs those that repeat a check on more models and formats.
TESTS ?= -m "not slow"
BIN := .venv/bin

export ORT_DISABLE_TELEMETRY := 1
export DO_NOT_TRACK := 1

.PHONY: demo test lint bench

demo: .venv/has-memfit
	$(BIN)/memfit predict dslim/bert-base-NER examples/news.csv -o build/demo/entities.jsonl \
		--budget 256MiB --receipt build/demo/receipt.json --overwrite
	@$(BIN)/python examples/show_entities.py build/demo/entities.jsonl

# The tests start hundreds of processes, which must not each compile the source. Two files run at a time.
test: lint
	$(BIN)/python -m compileall -q src
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -q --numprocesses 2 --dist loadfile $(TESTS)

lint: .venv/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/has-bench
	for name in $(BENCHMARKS); do \
		$(BIN)/python benchmarks/$$name.py --data $(DATA) $(if $(JUDGE),--judge $(JUDGE)) || exit 1; \
	done

.venv/has-memfit: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# torch goes first and by its exact version, so that no other package chooses a build for it. pip would compile
# on one core, and the packages' own tests too; a few files are for a newer Python, and fail harmlessly.
.venv/has-test: .venv/has-memfit
	$(BIN)/python -m pip install --quiet --no-compile torch==2.13.0
	$(BIN)/python -m pip install --quiet --no-compile --group test
	-$(BIN)/python -m compileall -qq -j 0 -x '/tests/' .venv/lib
	touch $@

.venv/has-bench: .venv/has-test
	$(BIN)/python -m pip install --quiet --group bench
	touch $@
