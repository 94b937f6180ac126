# Loading rests on private parts of transformers, and adapters on those of PEFT, which any release may change.
name: Newest transformers

on:
  schedule:
    - cron: "23 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      - uses: actions/setup-python@v6
        with: {python-version: "3.12"}
      - run: make .venv/developing
        env:
          TORCH_INDEX: https://download.pytorch.org/whl/cpu
      - name: Upgrade from the floors, and transformers even past another package's cap
        run: |
          .venv/bin/pip install --upgrade accelerate compressed-tensors datasets huggingface-hub onnx onnx-ir \
            onnxruntime onnxscript peft sentence-transformers
          .venv/bin/pip install --upgrade transformers
          .venv/bin/pip list
      - run: make test
        env:
          PYTEST_ADDOPTS: --ignore tests/kernels/test_instruction_sets.py  # C alone, with tools of its own
