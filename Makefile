VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = VENV='$(VENV)' scripts/install

# The tests start Python hundreds of times, which is several times slower with no bytecode cache.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint sample matrix bench

# Without the Arm tools the demo still runs on the host, and ends with the line that installs them.
demo:
	@$(INSTALL) python demo
	@if $(INSTALL) tools demo; then \
	    '$(BIN)/pytest' examples --target=host,qemu-cortex-m3; \
	else \
	    '$(BIN)/pytest' examples --target=host; status=$$?; \
	    $(INSTALL) advice demo; exit $$status; \
	fi

# Three workers keep two cores busy, since many tests wait for an emulator or a board.
test: lint
	@$(INSTALL) tools test
	'$(BIN)/pytest' -n 3 $(PYTEST_ARGS)

lint:
	@$(INSTALL) python test
	'$(BIN)/ruff' check .
	'$(BIN)/ruff' format --check .
	'$(BIN)/mypy'
	'$(BIN)/lint-imports' --no-cache

# A few tests on the oldest dependencies and on the newest Python at hand. CI runs `test` and this.
sample:
	@$(INSTALL) python test
	@$(INSTALL) tools demo
	'$(BIN)/python' scripts/matrix.py sample

# The whole suite on the oldest dependencies, and on each Python at hand or in PYTHONS.
matrix:
	@$(INSTALL) python test
	@$(INSTALL) tools test
	'$(BIN)/python' scripts/matrix.py full -n 3 $(PYTEST_ARGS)

bench:
	@$(INSTALL) python test
	@$(INSTALL) tools bench
	'$(BIN)/python' -m benchmarks $(BENCH_ARGS)
