PYTHON ?= python3
BIN := .venv/bin
EXTRAS := dev,phonemes,japanese,thai,onnx,hub,metrics,mos,prepare,whisper
RESULTS ?= benchmarks/results
HAS_VENV := $(wildcard .venv/.extras)

.PHONY: demo test lint tables gpu gpu-wheels

demo: .venv/.runtime
	$(BIN)/tenuto demo

# The tests' networks are tiny, so cores are better spent on processes than on threads.
test: .venv/.extras
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal

lint: .venv/.extras
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Rewrite the tables in README.md and docs/ from benchmarks/results/.
tables: .venv/.runtime
	$(BIN)/python benchmarks/common.py

# The GPU tests and benchmarks, within 8 minutes and with no network or corpus. It uses .venv if `make test` has set
# that up. Otherwise it uses $(PYTHON), which must have PyTorch, with the wheels that `make gpu-wheels` has fetched.
gpu: export PYTHONPATH := $(CURDIR):$(CURDIR)/build/site$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu: $(if $(HAS_VENV),,$(if $(wildcard build/wheels),build/site))
	$(if $(HAS_VENV),$(BIN)/python,$(PYTHON)) benchmarks/speed.py gpu --results "$(RESULTS)" $(GPU_OPTIONS)

# For a GPU machine without a network. docs/benchmarks.md lists what that machine must have already.
gpu-wheels:
	rm -rf build/wheels build/site
	$(PYTHON) -m pip download --no-deps --only-binary=:all: --python-version 3.12 --implementation cp \
		--platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 -d build/wheels -r benchmarks/gpu-wheels.txt

build/site: build/wheels
	$(PYTHON) -m pip install -q --no-index --no-deps --no-compile --upgrade --target $@ build/wheels/*.whl

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml requirements.txt | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

# Resemblyzer cannot be an extra: it asks for webrtcvad, which needs a C compiler.
.venv/.extras: pyproject.toml requirements.txt Makefile | $(BIN)/python
	$(BIN)/python -m pip install -e ".[$(EXTRAS)]"
	$(BIN)/python -m pip install --no-deps Resemblyzer webrtcvad-wheels
	touch $@ .venv/.runtime
