PYTHON ?= python3
BIN := .venv/bin
EXTRAS := dev,phonemes,onnx,hub,metrics,whisper

.PHONY: demo test lint gpu

demo: .venv/.runtime
	$(BIN)/tenuto demo

test: .venv/.extras
	$(BIN)/python -m pytest

lint: .venv/.extras
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Everything that needs a CUDA card.
gpu: .venv/.extras
	$(BIN)/python benchmarks/step_memory.py --device cuda
	$(BIN)/python benchmarks/voice_step_memory.py --device cuda
	$(BIN)/python -m pytest tests/test_gpu.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml requirements.txt | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

.venv/.extras: pyproject.toml requirements.txt | $(BIN)/python
	$(BIN)/python -m pip install -e ".[$(EXTRAS)]"
	touch $@ .venv/.runtime
