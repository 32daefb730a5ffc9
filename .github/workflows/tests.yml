name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  suite:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install --editable '.[dev,torch]'
      - run: ruff check . && ruff format --check . && mypy && lint-imports
      - run: pytest -m 'not shared'
        env:
          MRCNN_NO_SKIPS: "1"

  # One job, because the rows swap checkpoints.
  matrix:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/matrix --engine docker tf2.10 tf2.15 tf2.16 tf2.19 tf2.22
