PYTHON ?= python3
# The package index of another build of PyTorch, such as the CPU-only one.
TORCH_INDEX_URL ?=
# The processes that `make draft` runs: one for each GPU, or for each of a few cores.
RANKS ?= 1
BIN := .venv/bin
INSTALLED := .venv/installed
DEFAULT := models/smolvlm-256m-instruct

.PHONY: run test lint bench gpu-check draft peers proto

run: $(INSTALLED)
	@$(BIN)/tgi-eagle generate "Describe this picture in detail." \
		--image $(DEFAULT)/held-out/cat.jpg --max-new-tokens 128 --compare
	@printf '\nTo serve this model over HTTP: $(BIN)/tgi-eagle serve\n'

# A file stays on one worker, so that its servers start once. The slow files go first, so that the
# workers end together.
test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 \
		--dist loadfile --no-loadscope-reorder integration tests

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	$(BIN)/tgi-eagle bench

# Installs nothing: without a .venv, $(PYTHON) must have PyTorch. See docs/gpu-check.md.
gpu-check:
	@$(or $(wildcard $(BIN)/python),$(PYTHON)) -m tgi_eagle.bench.gpu_check $(PARTS) \
		$(if $(REPORT),--report '$(REPORT)') $(if $(MINUTES),--minutes $(MINUTES))

# Rebuilds the default draft. Run it again to resume. Only its last step touches models/.
draft: build/draft-tuned/finished
	cp $(<D)/config.json $(<D)/model.safetensors $(DEFAULT)/draft/

TRAIN = $(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node $(RANKS) \
	-m tgi_eagle.cli train --data build/corpus/corpus.jsonl --out $(@D) --work-dir build/draft-work \
	--quantize int8 --loss acceptance --batch-tokens 3072

build/draft-tuned/finished: build/draft/finished | $(INSTALLED)
	$(TRAIN) --init $(<D) --epochs 1 --learning-rate 0.0006 --seed 1
	touch $@

build/draft/finished: build/corpus/corpus.jsonl | $(INSTALLED)
	$(TRAIN) --lookback 256 --epochs 3
	touch $@

build/corpus/corpus.jsonl: | $(INSTALLED)
	$(BIN)/python $(DEFAULT)/recipe/build_corpus.py --out $(@D)

# Compares drafts with speculators, SpecForge and ModelOpt, and serves lm-eval and guidellm, in an
# environment of its own.
peers:
	$(PYTHON) -m venv build/peers
	$(if $(TORCH_INDEX_URL),build/peers/bin/pip install --quiet --no-deps \
		--index-url '$(TORCH_INDEX_URL)' --constraint peers/dependencies.txt torch)
	build/peers/bin/pip install --quiet --editable . pytest --requirement peers/dependencies.txt
	build/peers/bin/pip install --quiet --no-deps --requirement peers/trainers.txt
	TORCHDYNAMO_DISABLE=1 build/peers/bin/pytest peers

# The stubs refuse a runtime older than their generator, so that is pinned to our oldest.
proto:
	$(PYTHON) -m venv build/protoc
	build/protoc/bin/pip install --quiet grpcio-tools==1.76.0 mypy-protobuf==3.6.0
	PATH="build/protoc/bin:$$PATH" python -m grpc_tools.protoc -Itgi_eagle/wire=proto \
		--python_out=. --grpc_python_out=. --mypy_out=. proto/*.proto

$(INSTALLED): pyproject.toml setup.py $(wildcard tgi_eagle/backends/cpu/kernels/*)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"tgi-eagle needs Python 3.11 or newer; name one with make PYTHON=...")'
	$(PYTHON) -m venv .venv
	@# The tests' torchvision must be of the same build as PyTorch.
	$(if $(TORCH_INDEX_URL),$(BIN)/pip install --no-deps --index-url '$(TORCH_INDEX_URL)' \
		torch torchvision)
	$(BIN)/pip install --editable '.[dev]'
	@# TGI's client, for the tests. Its own requirements would downgrade huggingface_hub.
	$(BIN)/pip install --no-deps text-generation==0.7.0
	@# Without kernels there is no stamp, so a compiler that is installed later gets its turn.
	@if ls tgi_eagle/backends/cpu/_kernels_baseline* >/dev/null 2>&1; then touch $@; fi
