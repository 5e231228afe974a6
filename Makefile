# Every target sets up what it needs, from the locks in requirements/. See docs/development.md.

PYTHON ?= python3
QUANTIZERS ?= llm-compressor auto-round gptqmodel modelopt
CONSUMERS := onnxruntime nncf quark torchao mlx-lm megatron exllamav3 llama-cpp
PYTHONS ?= 3.10 3.13
TRANSFORMERS ?= oldest llm-compressor newest
# More for pytest, the benchmarks or `uv pip compile`, as in `make test ARGS="-k ranks"`.
ARGS ?=
FAULTS ?= 1000

# The tests start hundreds of processes, and each would compile the same source again.
unexport PYTHONDONTWRITEBYTECODE

UV := .envs/uv/.ready
DEV := .venv/.ready
PROTO := .envs/proto/.ready
TOOLS := .envs/tools/.ready
LLAMA_CPP := .envs/llama-cpp/.ready
PEERS := .envs/llm-compressor/.ready .envs/auto-round/.ready
PYTEST := .venv/bin/pytest --numprocesses auto --maxprocesses 4 --dist loadfile
# These have targets of their own.
APART := --ignore tests/integration --ignore tests/cluster --ignore tests/release \
	--ignore tests/transformers_4 --ignore tests/ray --ignore tests/consumers --ignore tests/containers

stubs = .envs/proto/bin/python -m grpc_tools.protoc -Iproto \
	--python_out=$(1) --pyi_out=$(1) --grpc_python_out=$(1) proto/calibfeed/v1/*.proto

.DEFAULT_GOAL := help
.PHONY: environments help test test-slow test-cluster test-release test-ray test-transformers test-pythons test-integration test-consumers test-containers soak soak-latency bench study lint format proto demo lock

# All that the test targets install, so that CI can download it while the first tests run.
environments: $(DEV) $(TOOLS) $(QUANTIZERS:%=.envs/%/.ready) \
	$(TRANSFORMERS:%=.envs/transformers-%/.ready) .envs/transformers-4/.ready \
	$(PYTHONS:%=.envs/python-%/.ready)

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1|/p' Makefile | awk -F'|' '{printf "%-18s%s\n", $$1, $$2}'

test: $(DEV) ## Run the quick tests
	$(PYTEST) -m "not slow" $(APART) $(ARGS)

test-slow: $(DEV) $(TOOLS) ## Run the tests of many processes, crashes, installs and the docs
	$(PYTEST) -m slow $(APART) $(ARGS)

# In one process, since they share an S3 server that is slow to start.
test-cluster: $(DEV) $(TOOLS) ## Run replicas against real Valkey and S3 servers
	.venv/bin/pytest tests/cluster $(ARGS)

# In one process, since they share what the release wrote.
test-release: $(DEV) $(TOOLS) ## Check that the last release's clients and stored data still work
	.venv/bin/pytest tests/release $(ARGS)

# In a network namespace with only loopback, and in one process, since they share a Ray cluster.
test-ray: $(DEV) $(TOOLS) ## Build on a real Ray cluster of two nodes
	tests/ray/run .venv/bin/pytest tests/ray $(ARGS)

# The client on version 4 meets the server of .venv.
test-transformers: $(DEV) $(TRANSFORMERS:%=.envs/transformers-%/.ready) .envs/transformers-4/.ready ## Run the tokenizer tests on other releases of transformers
	for release in $(TRANSFORMERS); do \
		.envs/transformers-$$release/bin/pytest --numprocesses 2 --dist loadfile -m "not slow" \
			tests/server/pipeline/tokenizer tests/client/prepare/test_loaded_tokenizers.py $(ARGS) || exit; \
	done
	.venv/bin/pytest tests/transformers_4

test-integration: $(DEV) $(QUANTIZERS:%=.envs/%/.ready) ## Quantize with the real quantizers
	$(PYTEST) $(patsubst %,tests/integration/test_%.py,$(subst -,_,$(QUANTIZERS)) forward_loop \
		$(if $(filter llm-compressor,$(QUANTIZERS)),own_answers)) $(ARGS)

test-consumers: $(DEV) $(CONSUMERS:%=.envs/%/.ready) ## Run the further quantizers, and the readers of exports
	$(PYTEST) --dist load tests/consumers $(ARGS)

test-pythons: $(PYTHONS:%=.envs/python-%/.ready) ## Run the quick tests on the oldest and the newest Python and packages
	for version in $(PYTHONS); do \
		$(subst .venv,.envs/python-$$version,$(PYTEST)) -m "not slow" $(APART) $(ARGS) || exit; \
	done

test-containers: $(DEV) ## Run the Compose profiles on the Docker engine that `docker` finds
	.venv/bin/pytest tests/containers $(ARGS)

soak: $(DEV) $(TOOLS) ## Run mixed jobs on a small cache, among so many FAULTS of every kind
	PYTHONPATH=tests .venv/bin/python -m soak --faults $(FAULTS)

soak-latency: $(DEV) ## Measure a caller's first batch while others misbehave
	PYTHONPATH=tests .venv/bin/python -m soak.latency

# A quick run leaves TransferQueue out. In a full one, no peer may spend its time on compiling.
FULL = $(if $(filter --quick,$(ARGS)),,$(1))
bench: $(DEV) $(PEERS) $(call FULL,.envs/transfer-queue/.ready) ## Measure, beside the peers
	$(call FULL,-.venv/bin/python -m compileall -qq -j 0 $(PEERS:%/.ready=%/lib))
	.venv/bin/python -m benchmarks $(ARGS)

# The study runs in llm-compressor's environment, and its server in ours.
study: $(DEV) .envs/llm-compressor/.ready ## Measure like= with real GPTQ, on CALIBFEED_TEST_DATA
	.venv/bin/calibfeed serve --listen unix:$(CURDIR)/.envs/study.socket --log-level warning & \
	trap "kill $$!" EXIT; \
	CALIBFEED_SERVER=unix:.envs/study.socket CALIBFEED_TIMEOUT=60 TORCHDYNAMO_DISABLE=1 \
		.envs/llm-compressor/bin/python -m studies.like "$$CALIBFEED_TEST_DATA" $(ARGS)

lint: $(DEV) $(PROTO) $(TOOLS) ## Check style, types, layers, the contract and the workflow
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports
	.envs/tools/bin/buf lint proto
	.envs/tools/bin/actionlint
	rm -rf build/stubs && mkdir -p build/stubs
	$(call stubs,build/stubs)
	diff -r -x __init__.py -x __pycache__ build/stubs/calibfeed/v1 client/calibfeed/v1 \
		|| { echo "The stubs are out of date: run 'make proto'." >&2; exit 1; }

format: $(DEV) ## Sort imports and format the code
	.venv/bin/ruff check --select I --fix
	.venv/bin/ruff format

proto: $(PROTO) ## Regenerate the gRPC stubs
	$(call stubs,client)

demo: $(DEV) ## Feed four ranks in two groups, twice
	.venv/bin/python examples/demo.py

lock: $(UV) ## Rewrite the locks from pyproject.toml
	requirements/lock $(ARGS)

$(UV): requirements/uv.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --requirement $<
	@touch $@

$(DEV): requirements/dev.txt pyproject.toml | $(UV)
	requirements/install $(@D) --requirements $< --editable .
	@touch $@

$(PROTO): requirements/proto.txt | $(UV)
	requirements/install $(@D) --requirements $<
	@touch $@

$(TOOLS) $(LLAMA_CPP): .envs/%/.ready: requirements/%.txt
	@command -v micromamba >/dev/null || { \
		echo "This target needs micromamba, to install the programs in $<." >&2; exit 1; }
	rm -rf $(@D)
	micromamba create --yes --quiet --prefix $(abspath $(@D)) \
		--override-channels --channel conda-forge --file $<
	@touch $@

.envs/exllamav3/.ready: requirements/exllamav3.txt | $(UV)
	requirements/install $(@D) --requirements $< --no-deps --no-compile-bytecode
	@touch $@

# Everything that the quick tests need, on another version of Python.
.envs/python-%/.ready: requirements/python-%.txt pyproject.toml | $(UV)
	rm -rf $(@D) .envs/interpreter-$*
	micromamba create --yes --quiet --prefix $(abspath .envs/interpreter-$*) \
		--override-channels --channel conda-forge python=$*
	.envs/uv/bin/uv venv --quiet --python .envs/interpreter-$*/bin/python $(@D)
	requirements/install $(@D) --requirements $< --editable . --no-compile-bytecode
	@touch $@

# One quantizer and the thin client, or one release of transformers.
# Compiling all of an environment takes minutes, and a run needs little of it.
.envs/%/.ready: requirements/%.txt pyproject.toml | $(UV)
	requirements/install $(@D) --requirements $< --editable . --no-compile-bytecode
	@touch $@
