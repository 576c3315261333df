name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  all:
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    container:
      # .ci/run names Debian 12's packages. The tests of several hosts make network namespaces.
      image: python:3.12-bookworm
      options: --privileged
    steps:
      - uses: actions/checkout@v5
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: git config --global --add safe.directory '*'
      - run: .ci/run
