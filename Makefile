PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PORT ?= 8000
ENGINE ?= vllm

BIN := .venv/bin
UV := .tools/bin/uv
UV_VERSION := 0.13.15
# Without cached bytecode every start of vLLM is much slower.
INSTALL := $(UV) pip install --compile-bytecode

export VLLM_NO_USAGE_STATS ?= 1
export HF_HUB_DISABLE_TELEMETRY ?= 1
# With it, each of the tests' hundreds of processes would compile inferpulse again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-system test-versions lint bench soak fuzz reference lock

# SGLang has an environment of its own.
ENGINE_VENV := $(if $(filter sglang,$(ENGINE)),.venv-sglang,.venv)

run: $(ENGINE_VENV)/ready ## Serve MODEL on 127.0.0.1 with ENGINE; pass its flags in FLAGS
	@$(ENGINE_VENV)/bin/inferpulse serve $(MODEL) --engine $(ENGINE) --host 127.0.0.1 --port $(PORT) $(FLAGS)

# The tests keep their downloads in the checkout. pip, uv, Hugging Face, vLLM and Zig follow
# XDG_CACHE_HOME unless a variable of their own is set. The GPU compilers do not.
test test-system test-versions: export XDG_CACHE_HOME ?= $(CURDIR)/.tools/cache
test test-system test-versions: export TRITON_HOME ?= $(XDG_CACHE_HOME)
test test-system test-versions: export TORCHINDUCTOR_CACHE_DIR ?= $(XDG_CACHE_HOME)/torchinductor
test test-system test-versions: export CUDA_CACHE_PATH ?= $(XDG_CACHE_HOME)/cuda

test: .venv/ready .venv-newest/ready .venv-sglang/ready .tools/grpc/ready ## The middleware under the newest FastAPI, then all that needs only Python
	.venv-newest/bin/pytest -q --without-system-programs -n 2 --dist loadfile tests/asgi
	$(BIN)/pytest -q --without-system-programs --require-every-kind -n 2 --dist loadgroup

test-system: .venv/ready .venv-sglang/ready ## The tests that need system programs, which it installs; needs root
	@scripts/install-test-programs.sh
	$(BIN)/pytest -q -m system -n 2 --dist loadgroup

test-versions: .venv/ready ## The engine contract on each release of vLLM, or on ONLY; rewrites the docs' table
	$(BIN)/python scripts/try_vllm_versions.py $(ONLY)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/python scripts/write_reference.py --check

bench: .venv/ready .venv-sglang/ready
	$(BIN)/python -m benchmarks $(ONLY)

soak: .venv/ready ## Mixed requests under faults, on loopback; ONLY=LEG runs one, with REQUESTS=N
	$(BIN)/python -m soak $(ONLY) $(REQUESTS)

fuzz: .venv/ready ## Fuzz each parser of outside input, for a minute
	$(BIN)/python -m fuzz $(ONLY)

reference: .venv/ready ## Rewrite the generated parts of docs/
	$(BIN)/python scripts/write_reference.py

lock: $(UV) ## Pin today's versions
	$(UV) pip compile -q --upgrade --universal --python-version 3.11 --no-header --no-annotate \
		pyproject.toml --extra alerts --extra vllm --extra training --extra ray --group dev -o constraints.txt
	$(UV) pip compile -q --upgrade --universal --python-version 3.11 --no-header --no-annotate \
		pyproject.toml --group newest -o constraints-newest.txt

$(UV):
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "inferpulse needs Python 3.11 or newer. Try: make PYTHON=python3.11")'
	@echo "==> Installing uv into .tools"
	@$(PYTHON) -m venv .tools
	@.tools/bin/pip install --quiet uv==$(UV_VERSION)

.venv/ready: pyproject.toml constraints.txt | $(UV)
	@echo "==> Installing vLLM and inferpulse into .venv (about 9 GB; compiling it takes a minute or two)"
	@$(UV) venv --quiet --allow-existing --python $(PYTHON) .venv
	@$(INSTALL) --python .venv -c constraints.txt --reinstall-package inferpulse -e '.[alerts,vllm,training,ray]' --group dev
	@touch $@

# SGLang pins another PyTorch. On the CPU it also runs on vLLM's, which saves 9 GB and minutes.
.venv-sglang/ready: .venv/ready constraints-sglang.txt
	@echo "==> Installing SGLang into .venv-sglang, on top of .venv"
	@scripts/layer-environment.sh .venv-sglang -r constraints-sglang.txt
	@touch $@

.venv-newest/ready: pyproject.toml constraints-newest.txt | $(UV)
	@echo "==> Installing the newest FastAPI, without vLLM, into .venv-newest"
	@$(UV) venv --quiet --allow-existing --python $(PYTHON) .venv-newest
	@$(INSTALL) --quiet --python .venv-newest -c constraints-newest.txt -e . --group newest
	@touch $@

# For the test of `vllm serve --grpc`. In .venv, their plugin would make vLLM's `auto` choose Python.
.tools/grpc/ready: Makefile | .venv/ready
	@$(INSTALL) --quiet --python .venv --target .tools/grpc --no-deps \
		grpcio-health-checking==1.86.0 smg-grpc-proto==0.4.28 smg-grpc-servicer==0.15.0
	@touch $@
