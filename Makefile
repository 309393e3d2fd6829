# Every target sets up what it needs in .venv.

PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint tools/constraints.txt
CSRC := $(shell find csrc -type f)
CPP := $(CSRC) tests/launch/plans.cpp
NATIVE := CMakeLists.txt $(wildcard tools/kvq_*.py) $(CSRC)
# Without a GPU nothing would run the kernels.
KVQ_KERNELS ?= $(if $(shell nvidia-smi --list-gpus 2>/dev/null | grep ^GPU),auto,skip)
export KVQ_KERNELS
ENGINES := $(CURDIR)/.venv/engines
VLLM_VERSIONS := 0.36.0 0.35.0
VLLM_TESTS := $(VLLM_VERSIONS:%=test-vllm-%)
# The engines are installed without bytecode, and each of their processes would compile it anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-engines test-vllm test-sglang test-sglang-fit test-sglang-serve
.PHONY: $(VLLM_TESTS) engines lint format bench wheel

demo: .venv/.kvq
	$(BIN)/kvq demo

test: .venv/.test
	$(BIN)/pytest

# The adapters against each real engine wheel. Their Python code runs without a GPU.
test-engines: test-vllm test-sglang

test-vllm: $(VLLM_TESTS)
$(wordlist 2,9,$(VLLM_TESTS)): OLDER := $() and not newest
$(VLLM_TESTS): test-vllm-%: .venv/.test $(ENGINES)/common $(ENGINES)/vllm-%
	export PYTHONPATH=$(ENGINES)/vllm-$*:$(ENGINES)/common; \
	$(BIN)/python -c "import vllm" && $(BIN)/pytest tests/engines/vllm -m "not gpu$(OLDER)"

# In two parts, so that two cores can share them.
test-sglang: test-sglang-fit test-sglang-serve
test-sglang-fit: SGLANG_TESTS := tests/engines/sglang/test_fit.py
test-sglang-serve: SGLANG_TESTS := tests/engines/sglang --ignore tests/engines/sglang/test_fit.py
test-sglang-fit test-sglang-serve: .venv/.test $(ENGINES)/common $(ENGINES)/sglang $(ENGINES)/lm-eval
	export PYTHONPATH=$(CURDIR)/tests/support/sglang_site:$(ENGINES)/sglang:$(ENGINES)/common; \
	export KVQ_TEST_LM_EVAL=$(ENGINES)/lm-eval; \
	$(BIN)/python -c "import sglang" && $(BIN)/pytest $(SGLANG_TESTS) -m "not gpu"

engines: $(ENGINES)/common $(ENGINES)/sglang $(ENGINES)/lm-eval $(VLLM_VERSIONS:%=$(ENGINES)/vllm-%)

lint: .venv/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.lint
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CPP)

bench: .venv/.test
	$(BIN)/kvq bench

wheel: .venv/.torch
	KVQ_KERNELS=require KVQ_CUDA_ARCHS=all $(BIN)/python -m pip wheel --no-deps --wheel-dir dist .

# Torch comes first, because the kernels build against its headers.
.venv/.torch: tools/constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) "pip>=25.1" torch
	touch $@

.venv/.kvq: .venv/.torch pyproject.toml $(NATIVE)
	@echo "Installing kvq. Beside a GPU this compiles the kernels, which takes a few minutes."
	$(PIP) --editable .
	touch $@

.venv/.test .venv/.lint: .venv/.%: .venv/.kvq
	$(PIP) --group $*
	touch $@

$(ENGINES)/common $(ENGINES)/sglang: $(ENGINES)/%: tools/%-requirements.txt | .venv/.torch
	rm -rf $@ && $(PIP) --no-deps --no-compile --target $@ --requirement $<

$(ENGINES)/vllm-%: | .venv/.torch
	$(PIP) --no-deps --no-compile --target $@ vllm==$*

$(ENGINES)/lm-eval: | .venv/.torch
	$(PIP) --no-compile --target $@ "lm-eval[api]==0.4.13"
