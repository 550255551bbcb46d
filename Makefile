VENV ?= .venv
BIN := $(VENV)/bin
# Without a uv on the PATH, any python3 installs one into its own environment.
UV ?= $(or $(shell command -v uv),$(CURDIR)/.venv-uv/bin/uv)
export UV

.PHONY: demo test lint packages bench notebooks

demo: $(VENV)/.dev
	$(BIN)/truepost check --seed 1 --out figures

test: $(VENV)/.dev
	$(BIN)/pytest --quiet --numprocesses auto --maxprocesses 4 --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

packages: | $(UV)
	bash .ci/test-packages

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/breadth.py
	$(BIN)/python -m benchmarks.applied_speed

notebooks: $(VENV)/.notebooks
	$(BIN)/jupyter lab notebooks

# Each stamp file records the installation of one extra of pyproject.toml.
$(VENV)/.dev $(VENV)/.bench $(VENV)/.notebooks: pyproject.toml constraints.txt $(VENV)/.python
	@echo "Installing truepost into $(VENV)."
	@$(UV) pip install --quiet --compile-bytecode --python $(VENV) \
		--constraint constraints.txt --editable ".[$(subst .,,$(@F))]"
	@$(BIN)/python -m compileall -q src models
	@touch $@

# uv finds or downloads the interpreter in .python-version. A change there replaces the environment.
$(VENV)/.python: .python-version | $(UV)
	@$(UV) venv --quiet --clear $(VENV)
	@touch $@

$(CURDIR)/.venv-uv/bin/uv:
	@python3 -m venv .venv-uv
	@.venv-uv/bin/python -m pip install --quiet uv
