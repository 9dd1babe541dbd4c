PYTHON ?= python$(shell cat .python-version)

.PHONY: demo test test-newest constraints gpu

demo: .venv/installed
	.venv/bin/fastssl demo

test: .venv-dev/installed
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy -p fastssl
	.venv-dev/bin/lint-imports
	.venv-dev/bin/pytest -n 2

# The newest versions that setup.cfg allows, in a new environment.
test-newest:
	$(PYTHON) -m venv --clear .venv-newest
	.venv-newest/bin/pip install -e '.[dev]'
	.venv-newest/bin/fastssl doctor
	.venv-newest/bin/pytest -n 2

# Pins the newest versions, once they have passed.
constraints: test-newest
	.venv-newest/bin/pip list --format freeze --exclude-editable --exclude pip | sed 's/+.*//' > constraints/tested.txt

# Uses the Python it is given, so that it runs where nothing can be installed. Every part runs, whichever fails.
OUT ?= runs/gpu-$(shell date +%Y%m%d-%H%M%S)
gpu: PYTHON = python3
gpu:
	$(PYTHON) -c 'import torch; assert torch.cuda.is_available(), "torch finds no GPU"'
	status=0; \
	timeout 240 $(PYTHON) -m pytest -m gpu -q tests/test_gpu.py tests/pipelines/test_engines.py || status=1; \
	timeout 170 $(PYTHON) -m fastssl bench cifar10 --seconds 3 --out $(OUT)/cifar10 || status=1; \
	timeout 170 $(PYTHON) -m fastssl bench imagenet --seconds 3 --out $(OUT)/imagenet || status=1; \
	exit $$status

.venv/installed: .python-version setup.cfg constraints/tested.txt
	$(PYTHON) -m venv --clear .venv
	.venv/bin/pip install -e . -c constraints/tested.txt
	touch $@

.venv-dev/installed: .python-version setup.cfg constraints/tested.txt
	$(PYTHON) -m venv --clear .venv-dev
	.venv-dev/bin/pip install -e '.[dev]' -c constraints/tested.txt
	touch $@
