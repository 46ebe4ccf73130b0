PYTHON ?= python3
BIN := .venv/bin
EXTRAS := dev,phonemes,onnx,hub,metrics,whisper

.PHONY: demo test lint gpu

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

# Everything that needs a CUDA card. DATA is a folder of speech with transcripts. A missed target stops nothing.
gpu: .venv/.extras
	@test -n "$(DATA)" || { echo "Name a corpus: make gpu DATA=FOLDER"; exit 2; }
	$(BIN)/python -m pytest tests/test_gpu.py
	-$(BIN)/python benchmarks/budget.py "$(DATA)" --device cuda
	-$(BIN)/python benchmarks/speed.py --device cuda --gib 16
	-$(BIN)/python benchmarks/speed.py --device cuda --gib 16 --works batch32 vits -- train.precision=bf16
	-$(BIN)/python benchmarks/speed.py --device cuda --gib 16 --works batch32 vits -- train.precision=bf16 train.compile=true

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml requirements.txt | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

.venv/.extras: pyproject.toml requirements.txt | $(BIN)/python
	$(BIN)/python -m pip install -e ".[$(EXTRAS)]"
	touch $@ .venv/.runtime
