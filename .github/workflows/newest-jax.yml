# Tenon uses private parts of JAX, so it is tried against each release before users report it.
name: Newest JAX

on:
  schedule:
    - cron: "17 4 * * 1,4"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      # JAX drops old Pythons, on which pip would settle for an old release.
      - uses: actions/setup-python@v6
        id: python
        with:
          python-version: "3.14"
      - run: make install .venv/test.tools PYTHON=${{ steps.python.outputs.python-path }}
      - run: .venv/bin/pip install --upgrade jax jaxlib
      - run: .venv/bin/tenon doctor
      - run: make test-python test-sharding
