# Every target installs what it needs first. `make demo EXTRAS=cuda` (or tpu) adds an accelerator's packages.
EXTRAS ?=
UV := $(or $(shell command -v uv),$(CURDIR)/.tools/bin/uv)
BIN := .venv/bin
INSTALLED := .venv/.installed$(EXTRAS:%=-%)
PEERS := $(foreach name,peers xpk vllm tunix,.venv-$(name)/.installed) .venv-tunix/tunix-0.1.8
PYTEST := $(BIN)/python -m pytest
# Without cached bytecode, each command that a test starts takes three seconds longer.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install peers tpu-compiler demo test test-fresh test-slow test-peers test-gpu test-tpu test-gpu-compile test-tpu-compile test-released lint docs

install: $(INSTALLED)

peers: $(PEERS)

# Without libtpu, the tests that compile for TPU skip and say so.
tpu-compiler: install .venv-vllm/.installed
	$(UV) pip install --quiet --python $(BIN)/python -c constraints.txt libtpu
	$(UV) pip install --quiet --python .venv-vllm/bin/python -c tests/peers/vllm-constraints.txt libtpu

demo: install
	$(BIN)/maxqwen rl quickstart

test: install
	$(PYTEST) -n 2 --dist loadfile --no-loadscope-reorder

# What `pip install .` gives today: resolved anew on each run, without constraints.txt.
test-fresh: | $(UV)
	test -x .venv-fresh/bin/python || $(UV) venv --python 3.12 .venv-fresh
	$(UV) pip install --quiet --upgrade --exact --python .venv-fresh/bin/python -e . pytest pytest-xdist
	.venv-fresh/bin/python -m pytest -m 'not slow or fresh' -n 2 --dist loadfile --no-loadscope-reorder \
		tests/test_packaging.py tests/storage/test_hub.py tests/storage/test_hub_ranges.py $(foreach name,sources formats,tests/data/test_$(name).py)

test-slow: install $(PEERS) .venv-gyms/.installed
	$(PYTEST) -m slow -n 2 --dist worksteal

test-peers: install $(PEERS)
	$(PYTEST) -m 'peers and not slow' -n 2 --dist loadfile

# The small tests mostly compile, so they share the card. The full-size ones need its memory in one piece.
SMALL_ON_GPU := tests/kernels tests/ops tests/rl/test_learning.py
test-gpu:
	$(MAKE) install EXTRAS=cuda
	JAX_PLATFORMS=cuda,cpu XLA_PYTHON_CLIENT_PREALLOCATE=false \
		$(PYTEST) -m gpu -n auto --maxprocesses 7 --dist worksteal $(SMALL_ON_GPU)
	JAX_PLATFORMS=cuda,cpu XLA_FLAGS=--xla_gpu_autotune_level=0 $(PYTEST) -m gpu -s $(SMALL_ON_GPU:%=--ignore=%)

test-tpu:
	$(MAKE) install EXTRAS=tpu
	JAX_PLATFORMS=tpu $(PYTEST) -m tpu

test-gpu-compile:
	$(MAKE) install EXTRAS=cuda
	$(PYTEST) -m gpu_compile -rP

test-tpu-compile: tpu-compiler
	$(PYTEST) -m tpu_compile -rP

# MAXQWEN_RELEASED_MODEL names another folder or hub id. With EXTRAS=cuda or tpu, it runs on the accelerator.
test-released: install .venv-peers/.installed
	JAX_PLATFORMS=$(or $(EXTRAS),cpu) XLA_PYTHON_CLIENT_PREALLOCATE=false $(PYTEST) -m released -rP

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python -m tools

$(INSTALLED): pyproject.toml constraints.txt | $(UV)
	test -x $(BIN)/python || $(UV) venv --python 3.12 .venv
	$(UV) pip install --quiet --python $(BIN)/python -c constraints.txt -e '.$(EXTRAS:%=[%])' --group dev
	touch $@

# `cd /` gets the machine's own python3: here, .python-version would make pyenv insist on 3.12.
$(CURDIR)/.tools/bin/uv:
	cd / && (python3 -m venv $(CURDIR)/.tools && $(CURDIR)/.tools/bin/pip install --quiet uv \
		|| python3 -m pip install --quiet --upgrade --target $(CURDIR)/.tools uv)

# xpk pins old versions of libraries that maxqwen also uses. The Dockerfile's linter lives here too.
.venv-xpk/.installed: tests/integrations/requirements.txt | $(UV)
	test -x .venv-xpk/bin/python || $(UV) venv --python 3.12 .venv-xpk
	$(UV) pip install --quiet --compile-bytecode --python .venv-xpk/bin/python -r $<
	touch $@

# Each extra gets an environment of its own, since they pin libraries that the core does not. They run on CPU,
# so libtpu is left to `make tpu-compiler`.
.venv-vllm/.installed .venv-tunix/.installed: .venv-%/.installed: pyproject.toml tests/peers/%-constraints.txt | $(UV)
	test -x .venv-$*/bin/python || $(UV) venv --python 3.12 .venv-$*
	echo libtpu | $(UV) pip install --quiet --python .venv-$*/bin/python -c tests/peers/$*-constraints.txt \
		--excludes - -e '.[$*]' pytest
	touch $@

# It declares an older jax than ours, so it is installed without its requirements.
.venv-tunix/tunix-0.1.8: | .venv-tunix/.installed
	$(UV) pip install --quiet --python .venv-tunix/bin/python --no-deps --target $@ google-tunix==0.1.8

# OpenEnv needs an older mcp than .venv has.
.venv-gyms/.installed: pyproject.toml | $(UV)
	test -x .venv-gyms/bin/python || $(UV) venv --python 3.12 .venv-gyms
	$(UV) pip install --quiet --python .venv-gyms/bin/python -e '.[openenv,reasoning-gym]' pytest
	touch $@

# torch stays out of .venv.
.venv-peers/.installed: tests/peers/requirements.txt
	cd / && python3 -m venv $(CURDIR)/.venv-peers
	.venv-peers/bin/pip install --quiet -r $<
	touch $@
