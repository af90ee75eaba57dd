PYTHON ?= python3
VENV ?= .venv
NLP_VENV ?= .venv-paddlenlp
HARNESS_VENV ?= .venv-harness
PADDLEX_VENV ?= .venv-paddlex
BUILD_INPUTS := pyproject.toml setup.py $(shell find paddlegen/backends/native/csrc -type f)
# The tests start hundreds of processes, which would each compile the package again if bytecode were not kept.
PYTEST := PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 PADDLEGEN_NUM_THREADS=1 $(VENV)/bin/pytest -n 2 --dist loadfile

.PHONY: demo test test-slow test-paddlenlp test-harness test-paddlex test-install sanitize lint benchmark

demo: $(VENV)/.installed
	$(VENV)/bin/paddlegen generate HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?" --chat --max-new-tokens 120

test: $(VENV)/.installed
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: $(VENV)/.installed
	$(PYTEST) -m slow $(ARGS)

test-paddlenlp: $(NLP_VENV)/.installed
	$(NLP_VENV)/bin/pytest tests/paddlenlp $(ARGS)

test-harness: $(VENV)/.installed $(HARNESS_VENV)/.installed
	HARNESS_PYTHON=$(HARNESS_VENV)/bin/python $(VENV)/bin/pytest tests/harness $(ARGS)

test-paddlex: $(VENV)/.installed $(PADDLEX_VENV)/.installed
	PADDLEX_PYTHON=$(abspath $(PADDLEX_VENV))/bin/python $(VENV)/bin/pytest tests/paddlex $(ARGS)

test-install:
	PYTHON=$(PYTHON) tools/check_install.sh $(ARGS)

sanitize: $(VENV)/.installed
	$(VENV)/bin/python -m tools.sanitize

lint: $(VENV)/.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

benchmark: $(VENV)/.installed
	$(VENV)/bin/python -m tools.benchmark $(ARGS)

$(VENV)/.installed: $(BUILD_INPUTS)
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --editable '.[cpu,dev]'
	touch $@

$(NLP_VENV)/.installed: $(BUILD_INPUTS)
	$(PYTHON) -m venv $(NLP_VENV)
	$(NLP_VENV)/bin/pip install --quiet --no-compile --editable '.[cpu,paddlenlp]' pytest hypothesis
	touch $@

$(HARNESS_VENV)/.installed:
	$(PYTHON) -m venv $(HARNESS_VENV)
	$(HARNESS_VENV)/bin/pip install --quiet --no-compile 'lm-eval[api,hf]' torch==2.13.0
	touch $@

$(PADDLEX_VENV)/.installed:
	$(PYTHON) -m venv $(PADDLEX_VENV)
	$(PADDLEX_VENV)/bin/pip install --quiet --no-compile 'paddlex[ocr,genai-client]' paddlepaddle
	touch $@
