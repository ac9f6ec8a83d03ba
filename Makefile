PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

OUT ?= data/gpu

.PHONY: report test test-quick lint gpu-check default-rates recorded-bounds

# For example: make report ARGS="conv_dispatch -p workload resnet50"
report: $(VENV)/.installed
	$(BIN)/python -m perflab run $(ARGS)

# Idle threads of OpenBLAS and OpenMP would spin on the core that the other process needs.
test: export OPENBLAS_THREAD_TIMEOUT = 4
test: export OMP_WAIT_POLICY = passive
test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal $(ARGS)

# For the loop of edit and test. It leaves out the tests that compile much, start processes or emulate a GPU.
test-quick:
	$(MAKE) test ARGS="-m 'not slow and not shipped_rates' $(ARGS)"

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# For a machine with a GPU. It installs nothing, and uses the environment if there is one.
gpu-check: GPU_PYTHON = $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
gpu-check:
	$(GPU_PYTHON) -m benchmarks.gpu_check tests $(OUT) $(ARGS); tests=$$?; \
		$(GPU_PYTHON) -m benchmarks.gpu_check timings $(OUT) $(ARGS) && exit $$tests

# For a maintainer, on an idle machine, before a release. It renews the shipped rates only if they have lapsed.
default-rates: $(VENV)/.installed-dev
	$(BIN)/python -m pytest --quiet --tb=no -m shipped_rates \
		|| $(BIN)/python -m perflab calibrate --device cpu --threads 1 2 --out data/default_rates.json
	$(BIN)/python -m pytest --quiet -m shipped_rates

# Run after any change to the trilinear .cu files, with a version 12 nvdisasm on the PATH so that sm_70 is read too.
recorded-bounds: $(VENV)/.installed
	$(BIN)/python -c "from perflab.cudalab.voxel_bounds import record_shipped_sweep as record; record()"

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@ $(VENV)/.installed
