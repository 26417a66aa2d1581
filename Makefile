PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
SUITE = pytest --numprocesses 2 --dist worksteal $(ARGS)
LOOPBACK := $(if $(filter Darwin,$(shell uname)),lo0,lo)
# CPU ranks that talk over loopback alone, on any machine.
TORCHRUN := env CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=$(LOOPBACK) \
	$(BIN)/torchrun --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1
TWO_RANKS := $(TORCHRUN) --nproc-per-node 2
ONE_THREAD := env CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/python

.PHONY: demo test test-oldest test-newest test-install test-two-hosts test-pretrained lint
.PHONY: bench bench-quick bench-data bench-fine-tuning bench-predictions bench-learning bench-memory
.PHONY: bench-experts bench-sharding bench-host bench-planner paper offline gpu-check

demo: $(READY)
	$(TWO_RANKS) examples/digits.py

test: $(READY)
	$(BIN)/$(SUITE)

test-oldest test-newest: test-%: .venv-%/ready
	.venv-$*/bin/$(SUITE)

test-install: $(READY)
	$(BIN)/pytest -m install tests/project/test_install.py $(ARGS)

test-two-hosts: $(READY)
	$(BIN)/pytest -m two_hosts tests/checkpoint/test_restarts.py

test-pretrained: $(READY)
	$(BIN)/pytest -m pretrained

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

FINE_TUNING := $(TWO_RANKS) -m benchmarks.runtime.fine_tuning
bench-quick: $(READY)
	$(FINE_TUNING) --peers ddp tuned --steps 10 --no-memory
	$(TWO_RANKS) -m benchmarks.runtime.compare pp --peers 1f1b $(QUICKLY)
	benchmarks/slow_loopback.sh $(TWO_RANKS) -m benchmarks.runtime.compare tp --peers megatron $(QUICKLY)
bench-quick: QUICKLY := --fills full --rounds 6 --splits 1 --tuning-rounds 1 --no-memory

bench: $(READY) bench-fine-tuning bench-experts bench-sharding
	$(TWO_RANKS) -m benchmarks.runtime.compare pp --rounds 13 $(ARGS)
	benchmarks/slow_loopback.sh $(TWO_RANKS) -m benchmarks.runtime.compare tp --rounds 13 $(ARGS)

bench-fine-tuning: $(READY)
	$(FINE_TUNING) --peers ddp tuned --steps 24
	$(FINE_TUNING) --sources --steps 12 --no-memory
	benchmarks/slow_loopback.sh $(FINE_TUNING) --peers tp --layouts TP=2 --steps 12
	$(FINE_TUNING) --job smolvlm --samples 8 --steps 12 --no-memory

bench-experts: $(READY)
	benchmarks/slow_loopback.sh $(FINE_TUNING) --job qwen3-vl-moe --peers ep ep-tp \
		--layouts EP=2,unfilled EP=2 --steps 16

SHARDED := $(FINE_TUNING) --peers fsdp fsdp-kept fsdp-tuned --layouts FSDP=2 FSDP=2,resharding --steps 14
bench-sharding: $(READY)
	$(SHARDED)
	benchmarks/slow_loopback.sh $(SHARDED) --no-memory
	$(TWO_RANKS) -m benchmarks.runtime.long_sequence

bench-data: $(READY)
	$(TWO_RANKS) -m benchmarks.runtime.varied_memory
	$(ONE_THREAD) -m benchmarks.capture.varlen
	$(TWO_RANKS) -m benchmarks.runtime.batch_aware skew
	$(TWO_RANKS) -m benchmarks.runtime.batch_aware second-epoch

bench-predictions: $(READY)
	$(TWO_RANKS) -m benchmarks.simulator.predictions pp
	benchmarks/slow_loopback.sh $(TWO_RANKS) -m benchmarks.simulator.predictions tp

bench-learning: $(READY)
	benchmarks/slow_loopback.sh $(TWO_RANKS) -m benchmarks.runtime.learning $(ARGS)

bench-memory: $(READY)
	set -e; folder=$$(mktemp -d); trap 'rm -r $$folder' EXIT; \
	for size in large small; do $(BIN)/python -m benchmarks.runtime.long_run $$size $$folder --prepare; done; \
	for ranks in 1 2 4; do \
		$(TORCHRUN) --nproc-per-node $$ranks -m benchmarks.runtime.long_run large $$folder; \
		$(TORCHRUN) --nproc-per-node $$ranks -m benchmarks.runtime.long_run small $$folder --steps 500; \
	done

bench-host: $(READY)
	$(ONE_THREAD) -m benchmarks.runtime.scale
	$(ONE_THREAD) -m benchmarks.capture.host_pass
	$(TWO_RANKS) -m benchmarks.runtime.host_overhead
	$(TWO_RANKS) -m benchmarks.compiler.startup smolvlm --microbatches 2
	for options in "--layers 4 --cold" "--layers 40 --cold" "--layers 4" "--layers 40"; do \
		$(TWO_RANKS) -m benchmarks.compiler.startup narrow --microbatches 8 $$options || exit; \
	done
	$(TWO_RANKS) -m benchmarks.compiler.startup narrow --layers 4 --microbatches 80

bench-planner: $(READY)
	$(BIN)/python -m benchmarks.simulator.planner
	$(BIN)/python -m benchmarks.compiler.explain_70b

paper: $(READY)
	$(BIN)/python -m benchmarks.simulator.paper

# GPU images seldom have these. Copy the folder along to a Linux machine that has no network.
OFFLINE_PYTHON ?= 3.12
offline: $(READY)
	$(BIN)/pip install --upgrade --target .offline --only-binary :all: --no-compile \
		--python-version $(OFFLINE_PYTHON) --platform manylinux2014_x86_64 \
		--platform manylinux_2_28_x86_64 cachetools ftfy psutil pydantic tomli_w

OFFLINE_PATH = $(shell $(PYTHON) -c 'import cachetools, ftfy, psutil, pydantic, tomli_w' 2>/dev/null || echo :.offline)

# It installs nothing, so that it works with no network: PYTHON must have the other dependencies.
gpu-check:
	PYTHONPATH=.:tests:$$PYTHONPATH$(OFFLINE_PATH) $(PYTHON) -u -m benchmarks.gpu_check $(ARGS)

# Each environment has the constraints file with the same suffix.
$(READY) .venv-oldest/ready .venv-newest/ready: .venv%/ready: constraints%.txt pyproject.toml
	$(PYTHON) -c 'import sys; sys.exit("Python 3.11 or newer is needed" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --constraint $< torch
	$(@D)/bin/pip install --constraint $< --editable '.[dev]'
	touch $@
