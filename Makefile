# Each target sets up what it needs. docs/development.md describes them.

# The first interpreter that is new enough, unless PYTHON names one.
IS_SUPPORTED := import sys; sys.exit(sys.version_info < (3, 11))
PYTHON ?= $(shell for python in python3 python3.13 python3.12 python3.11; do \
	$$python -c '$(IS_SUPPORTED)' 2>/dev/null && break; done; echo $$python)
BIN := .venv/bin
VLLM_PYTHON := $(or $(TEST_VLLM_DIR),.vllm)/venv/bin/python
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

.DEFAULT_GOAL := help
.PHONY: help demo test test-vllm test-pool test-k8s k8s-tools bench-vllm bench-pool bench-overhead vllm vllm-pool lint clean

help:
	@echo 'make demo       run the router in front of simulated workers'
	@echo 'make test       run the tests that need no model'
	@echo 'make test-vllm  run the tests against real vLLM on the CPU'
	@echo 'make test-pool  run the tests of the KV pool on real vLLM and Valkey'
	@echo 'make test-k8s   run the chart and discovery against a real Kubernetes API server'
	@echo 'make bench-pool compare reads from the KV pool with valkey-benchmark'
	@echo 'make bench-vllm compare with round-robin on two real workers on the CPU'
	@echo 'make bench-overhead  compare CPU and latency with vllm-router and smg'
	@echo 'make vllm       only install vLLM for the CPU, into .vllm'
	@echo 'make lint       check style and types'
	@echo 'make clean      delete what the other targets made'

demo: .venv/installed
	$(BIN)/warmroute demo $(ARGS)

test: .venv/installed-dev
	$(BIN)/pytest $(ARGS)

test-vllm: .venv/installed-dev vllm
	TEST_REQUIRE_VLLM=1 $(BIN)/pytest -m vllm $(ARGS)

test-pool: .venv/installed-dev vllm-pool
	TEST_REQUIRE_VLLM=1 $(BIN)/pytest -m pool $(ARGS)

test-k8s: k8s-tools .venv/installed-dev vllm-pool
	PATH="$(CURDIR)/.tools/bin:$$PATH" TEST_REQUIRE_VLLM=1 $(BIN)/pytest -m k8s $(ARGS)

k8s-tools:
	scripts/install_k8s_tools.sh

bench-pool: .venv/installed
	PYTHONPATH=pool $(BIN)/python -m scripts.bench_pool $(ARGS)

bench-overhead: .venv/installed
	$(BIN)/python -m scripts.peer_setup vllm-router smg
	$(BIN)/warmroute bench overhead --vllm-router .tools/peers/vllm-router/bin/vllm-router \
		--smg .tools/peers/smg/bin/smg $(ARGS)

bench-vllm: .venv/installed vllm
	$(BIN)/python -m scripts.bench_cpu $(ARGS)

vllm: .venv/created
	$(BIN)/python -m scripts.install_vllm

# There is no Python to install into where the processor cannot run vLLM.
vllm-pool: vllm
	test ! -e $(VLLM_PYTHON) || $(VLLM_PYTHON) -m pip install --quiet \
		--disable-pip-version-check -c scripts/vllm-requirements.txt -e pool

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

clean:
	rm -rf .venv .vllm .tools build dist .hypothesis .mypy_cache .pytest_cache .ruff_cache
	find . -name __pycache__ -type d -prune -exec rm -rf {} +

.venv/created:
	@$(PYTHON) -c '$(IS_SUPPORTED)' 2>/dev/null || { \
		echo 'warmroute needs Python 3.11 or newer. Install it, or set PYTHON to its path.' >&2; \
		exit 1; }
	$(PYTHON) -m venv .venv
	@touch $@

.venv/installed: .venv/created pyproject.toml constraints.txt
	$(INSTALL) -e .
	@touch $@

.venv/installed-dev: .venv/created pyproject.toml constraints.txt
	$(INSTALL) -e '.[dev]'
	@touch .venv/installed $@
