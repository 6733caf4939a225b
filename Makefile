VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = VENV='$(VENV)' scripts/install

# The tests start many interpreters, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

# The tests start Python hundreds of times, which is several times slower with no bytecode cache.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench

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

bench:
	@$(INSTALL) python test
	@$(INSTALL) tools bench
	'$(BIN)/python' -m benchmarks $(BENCH_ARGS)
