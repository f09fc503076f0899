PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo test lint docs bench bench-quick bench-long bench-publish

demo: $(VENV)/base
	$(BIN)/ssdcache demo

test: $(VENV)/dev
	$(BIN)/pytest -n 2 --dist loadfile -p no:benchmark

lint: $(VENV)/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/dev
	$(BIN)/python -m tests.support.doc_tables

bench: $(VENV)/dev
	$(BIN)/pytest bench -q -m "not long" --benchmark-quiet

bench-quick: $(VENV)/dev
	$(BIN)/pytest bench -q -m quick --benchmark-quiet

bench-long: $(VENV)/dev
	$(BIN)/pytest bench -q -m long --benchmark-quiet

bench-publish: $(VENV)/dev
	$(BIN)/python -m bench.published

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/base: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/dev: pyproject.toml Makefile | $(BIN)/python
	$(BIN)/pip install --quiet torch==2.13.0 tensordict torchmetrics tqdm pyre-extensions iopath
	$(BIN)/pip install --quiet --editable '.[dev,dask,prometheus,tensorboard,torch]'
# With its dependencies, TorchRec would bring FBGEMM's CUDA build.
	$(BIN)/pip install --quiet --no-deps fbgemm-gpu-cpu==1.8.0 torchrec==1.8.0
	touch $@
