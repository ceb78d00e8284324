PYTHON ?= python3
CONDA ?= micromamba
VENV ?= .venv
BIN := $(VENV)/bin
DEMO_RUN := runs/demo-$(shell date +%Y%m%d-%H%M%S)

# Many tests wait for a timeout or a daemon, so two cores serve three workers.
PYTEST := $(BIN)/python -m pytest --numprocesses=3

# The oldest torch that pyproject.toml allows. The main environment gets the newest.
OLDEST_TORCH := 2.11
# For a GPU machine with no network: the wheels to take there, its Python, and the environment there.
WHEELS ?= .wheels
GPU_PYTHON_VERSION ?= 3.12
GPU_VENV ?= .venv-gpu
# Where Debian's dataset-fashion-mnist puts it.
FASHION_MNIST ?= /usr/share/datasets/fashion-mnist
COUNT_TESTS := tests/strategies/test_gpu_counts.py
# Other files may import what that machine lacks.
GPU_TESTS := $(filter-out $(COUNT_TESTS),$(shell grep -lE 'mark\.(gpu|emulated)' tests/*/test_*.py))

.PHONY: demo test test-slow test-cluster test-emulated test-counts test-soak test-image \
  test-tensorflow lint generated bench gpu-wheels gpu-check gpu-mfu

# Two CPU ranks, so that it runs the same with no GPU, one or many.
demo: $(VENV)/installed
	$(BIN)/pitstop train experiment=demo launch.nproc=2 train.device=cpu run.dir=$(DEMO_RUN)
	$(BIN)/pitstop sample $(DEMO_RUN) --prompt 'def ' --temperature 0.7

test: $(VENV)/installed-test
	$(PYTEST)

test-slow: $(VENV)/installed-test
	$(PYTEST) -m 'slow and not soak'

# As root, with the packages that .ci/run lists.
test-cluster: $(VENV)/installed-test $(VENV)/seaweedfs $(VENV)/minio $(VENV)/kubernetes
	$(PYTEST) -m 'cluster and not soak'

# Takes a Python, and the mark of further tests to leave out.
emulated = $(1) -m tests.testbed.emulated_gpu $(1) -m pytest --numprocesses=3 \
  -m '(gpu or emulated) and not (real_gpu or soak$(2:%= or %))' $(GPU_TESTS)

test-emulated: $(VENV)/installed-test $(VENV)/oldest/installed
	$(call emulated,$(BIN)/python)
	$(call emulated,$(VENV)/oldest/bin/python,newest_torch)

test-counts: $(VENV)/installed-test $(VENV)/oldest/installed
	$(BIN)/python -m pytest -m emulated $(COUNT_TESTS)
	$(VENV)/oldest/bin/python -m pytest -m 'emulated and not newest_torch' $(COUNT_TESTS)

test-soak: $(VENV)/installed-test
	$(PYTEST) --numprocesses=2 -m soak

# Also needs buildah and debootstrap.
test-image: $(VENV)/installed-test $(VENV)/kubernetes
	$(BIN)/python -m pytest -m extra -k dockerfile

test-tensorflow: $(VENV)/installed-test $(VENV)/tensorflow
	TENSORFLOW_PYTHON=$(abspath $(VENV))/tensorflow/bin/python $(BIN)/python -m pytest -m extra -k tensorflow

generated: $(VENV)/installed
	$(BIN)/python docs/generate.py

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

rounds = $(ROUNDS:%=--rounds %)

# As root, for the hosts that it powers off.
bench: export FIGURES := docs/figures
bench: $(VENV)/installed-bench $(VENV)/installed-test $(VENV)/peers $(VENV)/minio
	@test -f "$(TEXT)" || { echo "usage: make bench TEXT=tinyshakespeare.txt"; exit 2; }
	@test -d "$(FASHION_MNIST)" || { echo "install dataset-fashion-mnist, or give its folder as FASHION_MNIST"; exit 2; }
	@command -v catatonit >/dev/null && command -v ip >/dev/null && unshare --net true \
	  || { echo "run this as root, with catatonit and iproute2 installed"; exit 2; }
	$(BIN)/python benchmarks/shakespeare.py "$(TEXT)" $(rounds)
	$(BIN)/python benchmarks/engines.py $(rounds)
	$(BIN)/python benchmarks/startup.py "$(TEXT)" $(rounds)
	$(BIN)/python benchmarks/recovery.py "$(TEXT)" $(rounds)
	$(BIN)/python benchmarks/attach.py "$(TEXT)" $(rounds)
	$(BIN)/python benchmarks/lost_nodes.py "$(TEXT)"
	$(BIN)/python benchmarks/transfer.py "$(TEXT)" $(rounds)
	$(BIN)/python benchmarks/monitoring.py "$(TEXT)" $(rounds)
	$(BIN)/python benchmarks/data.py "$(TEXT)" --fashion-mnist "$(FASHION_MNIST)" $(rounds)
	$(BIN)/python benchmarks/streams.py "$(TEXT)" $(rounds)
	$(BIN)/python benchmarks/remote_tokens.py $(rounds)
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/checkpoints.py $(rounds)
	$(BIN)/python benchmarks/index.py $(rounds)
	$(BIN)/python benchmarks/finetune.py "$(TEXT)"
	$(BIN)/python benchmarks/sampling.py $(rounds)
	$(BIN)/python benchmarks/context_and_experts.py "$(TEXT)"
	$(BIN)/python benchmarks/published.py
	$(BIN)/python benchmarks/planner.py
	$(BIN)/python benchmarks/gpu_counts.py

gpu-wheels: $(VENV)/installed-gpu-test
	rm -f $(WHEELS)/*.whl
	$(BIN)/python tests/testbed/gpu_wheels.py $(WHEELS) $(GPU_PYTHON_VERSION)

gpu-check: $(GPU_VENV)/installed
	@$(GPU_VENV)/bin/python -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "this machine shows no GPU")'
	$(GPU_VENV)/bin/python -m pytest --numprocesses=auto --maxprocesses=6 -m 'gpu and not (emulated or soak)' $(GPU_TESTS)

gpu-mfu: $(GPU_VENV)/installed
	$(GPU_VENV)/bin/python benchmarks/mfu.py $(ARGS)

# It sees the packages of $(PYTHON), torch and pip among them, and adds only what they lack.
$(GPU_VENV)/installed: pyproject.toml
	@test -d $(WHEELS) || { echo "run make gpu-wheels where there is a network, and bring $(WHEELS) here"; exit 2; }
	$(PYTHON) -m venv --without-pip $(GPU_VENV)
	$(PYTHON) -c 'import site; print(*site.getsitepackages(), site.getusersitepackages(), sep="\n")' \
	  > "$$(echo $(GPU_VENV)/lib/python*/site-packages)/machine.pth"
	$(GPU_VENV)/bin/python -m pip install --quiet --no-index --find-links $(WHEELS) --editable '.[gpu-test]'
	touch $@

# pip leaves an editable package uncompiled, which slows every start under PYTHONDONTWRITEBYTECODE.
$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --editable .
	$(BIN)/python -m compileall -q trainer launch tests/testbed
	touch $@

$(VENV)/installed-%: $(VENV)/installed
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@

# A step of its own, which can run beside the other installs.
$(VENV)/oldest/torch:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet 'torch==$(OLDEST_TORCH).*'
	touch $@

$(VENV)/oldest/installed: pyproject.toml $(VENV)/oldest/torch
	$(@D)/bin/pip install --quiet 'torch==$(OLDEST_TORCH).*' --editable '.[gpu-test,emulator]'
	touch $@

$(VENV)/seaweedfs: | $(VENV)/installed
	$(CONDA) create --quiet --yes --prefix $(abspath $@) --channel conda-forge seaweedfs

$(VENV)/minio: | $(VENV)/installed
	$(CONDA) create --quiet --yes --prefix $(abspath $@) --channel conda-forge minio-server=2024.12.18

$(VENV)/kubernetes: | $(VENV)/installed
	$(CONDA) create --quiet --yes --prefix $(abspath $@) --channel conda-forge etcd cni-plugins coredns \
	  $(foreach part,server node client,kubernetes-$(part)=1.34.3)

$(VENV)/tensorflow: | $(VENV)/installed
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet tensorflow-cpu

# torchft and wandb need different versions of opentelemetry. torch is shared through a .pth file.
$(VENV)/peers: | $(VENV)/installed
	$(PYTHON) -m venv $@
	echo $(abspath $(VENV))/lib/python*/site-packages > "$$(echo $@/lib/python*/site-packages)/shared.pth"
	$@/bin/pip install --quiet torchft==0.2.0 'opentelemetry-sdk==1.39.*' nvidia-resiliency-ext
