PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup test demo

setup: .venv/installed
	$(BIN)/hwgen tools

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[test]'
	touch $@

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --numprocesses logical --dist worksteal

demo: setup
	$(BIN)/hwgen train --faults saf:0.3 --model mlp:784-128-10 -o out/demo.safetensors
	$(BIN)/hwgen build out/demo.safetensors -o out/demo
	$(BIN)/hwgen verify out/demo --data sample
	@echo "The design is in out/demo; open out/demo/report.html"
