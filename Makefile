PYTHON ?= $(shell cat .python-version)
PORT ?= 5000
BIN := .venv/bin
UV := sh scripts/uv.sh
READY := .venv/ready
FASHION := data/raw/fashion-mnist

.PHONY: repro test test-quick lint lock ui bench bench-gpu bench-photos bench-serve studies soak fashion

repro: $(READY) fashion
	$(BIN)/stillhouse run

# Three workers keep two cores busy, since several end-to-end tests wait for timeouts.
test: $(READY)
	$(BIN)/pytest -n 3 --maxschedchunk 1

test-quick: $(READY)
	$(BIN)/pytest -n 2 -m "not (e2e or browser or network or gpu or slow)"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lock:
	$(UV) pip compile --quiet --upgrade pyproject.toml --extra dev --universal --python-version $(PYTHON) --no-annotate \
		--custom-compile-command "make lock" --output-file constraints.txt

ui: $(READY)
	@$(BIN)/stillhouse ui --port $(PORT)

# PROJECTS names built photo projects, to time their steps too or, with TARGET, the time to that accuracy.
bench: $(READY) fashion
	$(BIN)/dvc repro teacher@fashion
	$(BIN)/python -m benchmarks.speed
	$(if $(PROJECTS),$(BIN)/python -m benchmarks.photo_speed $(PROJECTS) $(if $(TARGET),--target $(TARGET)))

bench-gpu: $(READY) fashion
	$(BIN)/dvc repro prepare@fashion
	$(BIN)/python -m benchmarks.gpu

# fastai is large, and only this needs it.
bench-photos: $(READY)
	@[ -n "$(DATA)" ] || { echo "Name folders that hold labeled/, unlabeled/ and test/: make bench-photos DATA=..."; exit 1; }
	$(UV) pip install --quiet --python .venv -c constraints.txt fastai
	$(BIN)/python -m benchmarks.photos $(DATA)

bench-serve: $(READY)
	@[ -n "$(MODEL)" ] && [ -n "$(PHOTOS)" ] || { echo "Name an ONNX file and JPEGs: make bench-serve MODEL=... PHOTOS=..."; exit 1; }
	$(BIN)/python -m benchmarks.light_install $(MODEL) $(PHOTOS)
	$(BIN)/python -m benchmarks.serve $(MODEL) $(PHOTOS)

studies: $(READY) fashion
	$(BIN)/dvc repro score@fashion baseline_student@fashion
	$(BIN)/python -m benchmarks.article
	$(BIN)/python -m benchmarks.methods

soak: $(READY)
	$(BIN)/python -m benchmarks.soak

# The .pth file keeps plain `mlflow` commands in this environment free of telemetry.
$(READY): pyproject.toml constraints.txt .python-version
	$(UV) venv --quiet --clear --python $(PYTHON) .venv
	$(UV) pip install --quiet --python .venv --compile-bytecode -c constraints.txt -e '.[dev]'
	echo 'import os; os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true"); os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")' \
		> "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/no-telemetry.pth"
	touch $@

# Where this finds nothing, the prepare stage downloads the data.
fashion:
	@[ -e $(FASHION)/t10k-labels-idx1-ubyte.gz ] || sh data/unpack-fashion-mnist.sh $(FASHION) || true
