PYTHON ?= python3

.PHONY: demo test gpu

demo: .venv/installed
	.venv/bin/fastssl demo

test: .venv-dev/installed
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy -p fastssl
	.venv-dev/bin/lint-imports
	.venv-dev/bin/pytest -n 2

# Uses the Python it is given, so that it runs where nothing can be installed. Each part is on disk as soon as it ends.
OUT ?= runs/gpu-$(shell date +%Y%m%d-%H%M%S)
gpu:
	-timeout 150 $(PYTHON) -m pytest -m gpu -q
	-timeout 220 $(PYTHON) -m fastssl bench cifar10 --seconds 3 --out $(OUT)/cifar10
	timeout 220 $(PYTHON) -m fastssl bench imagenet --seconds 3 --out $(OUT)/imagenet

.venv/installed: setup.cfg
	$(PYTHON) -m venv .venv
	.venv/bin/pip install -e .
	touch $@

.venv-dev/installed: setup.cfg
	$(PYTHON) -m venv .venv-dev
	.venv-dev/bin/pip install -e '.[dev]'
	touch $@
