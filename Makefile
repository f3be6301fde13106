PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
WORKERS ?= 2
# PyTorch lives beside the environment, not in it: TVM imports it wherever it finds it, which costs
# every process about 2 s.
TORCH := .venv/torch
TORCH_REQUIREMENT ?= torch==2.13.0
# A host with no network cannot make .venv; it brings its own packages, and TVM comes packed.
OFFLINE := $(if $(wildcard .venv),,$(wildcard packed/tvm.tar.xz))

export OPENBLAS_NUM_THREADS ?= 1
# Many tests start Python anew, and each would compile the whole package again.
unexport PYTHONDONTWRITEBYTECODE
# Most of the installed modules are never imported.
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile
# glibc would give NVRTC's and NumPy's memory back after each use, and fault it in again.
test test-torch: export GLIBC_TUNABLES = glibc.malloc.trim_threshold=0x10000000:glibc.malloc.mmap_threshold=0x2000000

.PHONY: demo llama test test-torch lint gpu-check gpu-rehearse gpu-pack bench calibrate

demo: $(INSTALLED)
	$(BIN)/tilegen demo

llama: $(INSTALLED)
	$(BIN)/python -m examples.llama --prompt "The capital of France is" --tokens 8 $(ARGS)

test: $(INSTALLED)
	$(BIN)/python -m pytest -n $(WORKERS) --dist worksteal

test-torch: $(INSTALLED) $(TORCH)/installed
	PYTHONPATH=$(abspath $(TORCH)) $(BIN)/python -c "import torch"
	PYTHONPATH=$(abspath $(TORCH)) $(BIN)/python -m pytest -n $(WORKERS) --dist worksteal -m torch

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

ON_GPU_HOST := $(if $(OFFLINE),$(PYTHON),PYTHONPATH=$(abspath $(TORCH)) $(BIN)/python)

gpu-check: $(if $(OFFLINE),,$(INSTALLED) $(TORCH)/installed)
	$(ON_GPU_HOST) -m benchmarks.gpu_check $(ARGS)

gpu-rehearse: $(INSTALLED) $(TORCH)/installed
	$(ON_GPU_HOST) -m benchmarks.gpu_check --rehearse $(ARGS)

bench: $(if $(OFFLINE),,$(INSTALLED) $(TORCH)/installed)
	$(ON_GPU_HOST) -m benchmarks.bench $(ARGS)

calibrate: $(if $(OFFLINE),,$(INSTALLED))
	$(ON_GPU_HOST) -m benchmarks.microbenchmarks.calibrate $(ARGS)

gpu-pack:
	$(PYTHON) -m benchmarks.gpu_pack

$(INSTALLED): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP) --editable '.[dev,llama,ray]'
	touch $@

$(TORCH)/installed: | $(INSTALLED)
	$(PIP) --upgrade --target $(TORCH) '$(TORCH_REQUIREMENT)'
	touch $@
