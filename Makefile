VERSION := $(shell cat .python-version)
BIN := .venv/bin
INSTALLED := .venv/installed
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
STUBS ?= proto

# PyPI's torch brings CUDA, gigabytes of it. TORCH=cpu takes PyTorch's own build without it.
TORCH :=
TORCH_INDEX ?= https://download.pytorch.org/whl/cpu
$(if $(filter-out cpu,$(TORCH)),$(error TORCH=$(TORCH) is not known; give TORCH=cpu, or leave it out))

# The first of some interpreters that runs and has the right version. A name proves neither:
# pyenv has a shim for every version, selected or not.
find_python = $(shell for python in $(1); do \
	"$$python" -V 2>/dev/null | grep -qF 'Python $(VERSION).' && echo "$$python" && break; done)
INTERPRETER = $(or \
	$(call find_python,$(PYTHON) python$(VERSION) python3), \
	$(call find_python,"$$(PYENV_VERSION=$(VERSION) pyenv which python 2>/dev/null)"), \
	$(call find_python,"$$(uv python find --system $(VERSION) 2>/dev/null)"), \
	$(error Python $(VERSION) was not found; get it with `uv python install $(VERSION)`, \
		`pyenv install $(VERSION)` or your package manager, or give its path as PYTHON=PATH))

.PHONY: install demo test test-compose dashboards lint proto bench

# An environment of another Python, or of one that has gone, is made anew.
ifeq ($(call find_python,$(BIN)/python),)
.PHONY: $(INSTALLED)
CLEAR := --clear
endif

# Without the compiled steps training still works, so a missing compiler stops nothing.
install: $(INSTALLED)
	$(BIN)/python -m fedids_common.training.install || true

$(INSTALLED): pyproject.toml constraints.txt
	'$(INTERPRETER)' -m venv $(CLEAR) .venv
	$(if $(TORCH),$(PIP) --no-deps --index-url $(TORCH_INDEX) torch)
	$(PIP) --editable ".[pcap]" --group dev
	$(BIN)/python -m compileall -q $(wildcard */fedids*/)
	touch $@

# Each demo gets its own directory, so that a second one overwrites nothing.
demo: install
	$(BIN)/fedids train $(DATA) --out runs/demo-$$(date +%Y%m%d-%H%M%S)

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

# Needs a Docker engine and real traffic. COMPOSE_TESTS=timed runs only the tests of that name.
test-compose: $(INSTALLED)
	$(BIN)/pytest tests/deploy/in_docker.py --capture=no -k '$(COMPOSE_TESTS)'

dashboards: $(INSTALLED)
	$(BIN)/python deploy/grafana/build.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Each peer gets an environment of its own, outside the checkout, that borrows this one's torch.
PEERS ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/fedids/peers
PACKAGES := lib/python$(VERSION)/site-packages
flower := flwr[simulation]==1.42.0
flare := nvflare==2.9.0
$(PEERS)/%/installed: $(INSTALLED)
	$(BIN)/python -m venv --clear $(@D)
	echo '$(CURDIR)/.venv/$(PACKAGES)' > $(@D)/$(PACKAGES)/borrowed.pth
	$(@D)/bin/pip install --quiet '$($*)'
	touch $@

bench: install $(PEERS)/flower/installed $(PEERS)/flare/installed
	$(BIN)/python benchmarks/step.py
	$(BIN)/python benchmarks/secure.py round $(PEERS)/flower/bin/python
	$(BIN)/python benchmarks/against_peers.py $(PEERS)/flower/bin/python $(DATA) \
		--flare $(PEERS)/flare/bin/python

proto: $(INSTALLED)
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m grpc_tools.protoc --proto_path=proto \
		--python_out=$(STUBS) --grpc_python_out=$(STUBS) \
		--mypy_out=quiet:$(STUBS) --mypy_grpc_out=quiet:$(STUBS) \
		proto/fedids_proto/v1/*.proto
