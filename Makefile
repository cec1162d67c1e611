PYTHON ?= python3
BIN := .venv/bin
# One thread for each process, because idle OpenMP threads spin and slow the other test group.
PYTEST := env OMP_NUM_THREADS=1 $(BIN)/pytest
# The tests are split into two groups of similar duration, which run in parallel.
FIRST_GROUP := tests/experiment tests/tasks tests/commands tests/report tests/ensembles \
	tests/test_cli.py tests/test_demo.py tests/test_manual.py tests/test_recipes.py
# The unit tests of each layer that need neither Ray nor a whole run.
FAST_TESTS := tests/config tests/data/formats tests/data/test_readers.py tests/data/test_split.py \
	tests/ensembles/test_selection.py tests/experiment/test_callbacks.py \
	tests/experiment/test_search_runner.py tests/metrics/test_scores.py tests/search/gp \
	tests/search/swarms tests/search/test_space.py tests/storage/test_journal.py \
	tests/train/test_stage.py

.PHONY: demo test test-fast test-nodes test-first-group test-second-group docs lint install \
	gpu-check gpu-check-agreement gpu-check-job gpu-check-throughput gpu-check-recipes require-gpu

demo: install
	$(BIN)/bubblenet run demo --out runs/demo

# The node tests run alone, because they measure how busy their workers are.
test: lint
	$(MAKE) test-nodes
	$(MAKE) --jobs=2 --output-sync test-first-group test-second-group

test-fast: install
	$(PYTEST) $(FAST_TESTS)

test-nodes: install
	$(PYTEST) -rs tests/nodes

test-first-group: install
	$(PYTEST) -rsfE $(FIRST_GROUP)

test-second-group: install
	$(PYTEST) -rsfE $(addprefix --ignore=,tests/nodes $(FIRST_GROUP))

# Each part takes under four minutes and can run alone. DATA: a table to use instead of phantoms.
gpu-check:
	$(MAKE) --jobs=1 gpu-check-agreement gpu-check-job gpu-check-throughput gpu-check-recipes

gpu-check-agreement: require-gpu
	$(PYTEST) -vv tests/train/test_depthwise.py tests/train/test_gpu.py

gpu-check-job: require-gpu
	$(BIN)/python benchmarks/gpu/default_job.py $(if $(DATA),--data '$(DATA)')

gpu-check-throughput: require-gpu
	$(BIN)/python benchmarks/gpu/throughput.py

gpu-check-recipes: require-gpu
	$(BIN)/python benchmarks/gpu/recipes.py

require-gpu: install
	@$(BIN)/python -c 'import sys; from bubblenet.gpus import detect_gpus; s = detect_gpus(); s.count or sys.exit(s.problem or "No GPU.")'

docs: install
	$(BIN)/python -m bubblenet.config.reference > docs/reference/settings.md
	$(BIN)/python docs/generate_reference.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("bubblenet needs Python 3.11 or newer: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[all,dev]"
	touch $@
