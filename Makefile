BIN := .conda/bin
INSTALLED := .conda/.installed

.PHONY: setup demo test lint bench

setup: $(INSTALLED)

demo: setup
	$(BIN)/sunet demo

test: setup
	$(BIN)/python -m pytest -n 2 --dist worksteal

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

bench: setup
	$(BIN)/python -m pip install --quiet --root-user-action ignore --editable ".[bench]"
	$(BIN)/python -m benchmarks $(ARGS)

.conda/.created: environment.yml
	python3 -m venv --clear .bootstrap
	.bootstrap/bin/pip install --quiet "py-rattler>=0.30,<0.31" pyyaml
	.bootstrap/bin/python scripts/create_environment.py environment.yml .conda
	rm -rf .bootstrap
	touch $@

$(INSTALLED): .conda/.created pyproject.toml setup.py
	$(BIN)/python -m pip install --quiet --root-user-action ignore --editable ".[dev,onnx]"
	touch $@
