PYTHON ?= python3
JOBS ?= 3
BIN := .venv/bin
VENV := .venv/installed

.PHONY: help run lint binaries test demo sandbox bench replay breadth paths scale faults churn image e2e

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z].*## / { printf "  %-9s %s\n", $$1, $$2 }' Makefile

$(VENV): pyproject.toml requirements.lock .python-version
	test -d .venv/lib/python$$(cat .python-version) || $(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet -c requirements.lock -e '.[dev]'
	touch $@

run: $(VENV) ## Serve HTTPS standalone, with development certificates and the example objects
	$(BIN)/muster certs
	$(BIN)/muster serve --cert-dir certs --objects examples

lint: $(VENV) ## Check style, types and import layers
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

binaries: $(VENV) ## Install the control plane, kubectl and Helm into .cache/
	$(BIN)/python -m sandbox.binaries

test: binaries lint ## Lint, then run all tests in JOBS processes; ARGS go to pytest
	$(BIN)/pytest -n $(JOBS) --dist worksteal $(ARGS)

demo: $(VENV) ## Show Jobs deadlock without muster, then finish with it
	$(BIN)/python -m sandbox.demo

sandbox: $(VENV) ## Keep a local cluster running with muster installed
	$(BIN)/python -m sandbox.demo --keep

bench: $(VENV) ## Measure admission throughput, then end-to-end workloads
	$(BIN)/python -m benchmarks.admission
	$(BIN)/python -m benchmarks.cluster

replay: $(VENV) ## Run a job trace through the scheduler; ARGS="TRACE --nodes N"
	$(BIN)/python -m benchmarks.replay $(ARGS)

breadth: $(VENV) ## Time every path that users call
	$(BIN)/python -m benchmarks.breadth $(ARGS)

paths: $(VENV) ## Time a preemption, a recovery, a service's pods, a large job array, and the commands on a long queue
	$(BIN)/python -m benchmarks.paths
	$(BIN)/python -m benchmarks.commands

scale: $(VENV) ## Measure muster on a large cluster
	$(BIN)/python -m benchmarks.scale $(ARGS)

faults: $(VENV) ## Run workloads under injected faults
	$(BIN)/python -m benchmarks.faults $(ARGS)

churn: $(VENV) ## Check for leaks under long, steady load
	$(BIN)/python -m benchmarks.churn $(ARGS)

image: $(VENV) ## Build the container image and run it once
	$(BIN)/python -m sandbox.image

e2e: binaries ## As root, run the chart and the image on real kubelets; ARGS go to pytest
	$(BIN)/python -m e2e $(ARGS)
