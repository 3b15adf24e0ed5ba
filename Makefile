# Every target but check-device sets up what it needs in .venv. PYTHON must be 3.11 or later.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet
PYTEST := $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal
ARGS ?=

.PHONY: demo test test-all lint docs bench check-device study torch clean

demo: $(VENV)/.base
	$(BIN)/jaxgrad compare --recipes dense_adamw,dense_muon,shared_soap $(ARGS)

test: $(VENV)/.test
	$(PYTEST) -m "not slow" $(ARGS)

test-all: $(VENV)/.test
	$(PYTEST) $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright

# The manual, as site/index.html.
docs: $(VENV)/.docs
	$(BIN)/mkdocs build $(ARGS)

# The compilers install into an environment of their own, and need no peer.
bench: $(if $(filter accelerators soap,$(ARGS)),$(VENV)/.base,$(VENV)/.bench torch)
	$(BIN)/python -m benchmarks $(ARGS)

# With the JAX that PYTHON already has. It installs nothing.
check-device:
	$(PYTHON) -m benchmarks.device $(ARGS)

study: $(VENV)/.study
	$(BIN)/python -m benchmarks.study $(ARGS)

# PyTorch is only a peer: cross-checks in the tests, and the benchmarks.
torch: $(VENV)/.base
	$(BIN)/pip install --quiet --no-compile torch==2.13.0 torchdata==0.11.0

clean:
	rm -rf .venv .venv-newest .venv-accelerators site device-report.md jaxgrad-compare

$(VENV)/.base: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "jaxgrad needs Python 3.11 or later: run make with PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.docs $(VENV)/.bench $(VENV)/.study: $(VENV)/.%: $(VENV)/.base
	$(INSTALL) --editable '.[$*]'
	touch $@
