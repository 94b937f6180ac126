name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      - uses: actions/setup-python@v6
        with: {python-version: "3.12"}
      - run: .ci/run
        env:
          TORCH_INDEX: https://download.pytorch.org/whl/cpu

  onnx-clients:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      - uses: actions/setup-python@v6
        with: {python-version: "3.12"}
      - run: make test-clients
        env:
          TORCH_INDEX: https://download.pytorch.org/whl/cpu
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu  # for sentence-transformers' own environment

  other-machines:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    defaults:
      run: {shell: bash}
    env:
      OMP_NUM_THREADS: "1"
      PYTHONUTF8: "1"  # the tests read and write their own files in the default encoding
    steps:
      - run: git config --global core.autocrlf false  # the fixtures must keep their bytes
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      - uses: actions/setup-python@v6
        with: {python-version: "3.12"}
      - run: python -m pip install --constraint .ci/floors.txt torch --index-url https://download.pytorch.org/whl/cpu
      - run: python -m pip install --constraint .ci/floors.txt --editable '.[dev]'
      - name: Check that the kernels were built, since the install succeeds without them
        run: python -c 'from hfquant.kernels import cpu; assert cpu.backend()'
      - if: runner.os != 'Windows'
        run: python -m pytest --numprocesses auto --dist loadfile -rfEs
      # The guides and the Action's steps are bash scripts, and the Action is for Linux and macOS runners.
      - if: runner.os == 'Windows'
        run: python -m pytest --numprocesses auto --dist loadfile -rfEs --ignore tests/test_guides.py -k 'not _action'
