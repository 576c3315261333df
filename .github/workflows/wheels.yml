# Builds every sdist and wheel, and keeps them as artifacts of the run. It publishes nothing.
name: Wheels

on:
  push:
    tags: ["v*"]
  pull_request:
    paths: ["**/pyproject.toml", "**/CMakeLists.txt", ".github/**"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  sdists:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install -c tools/requirements.lock build
      - run: for folder in . plugins/{cpu,oneapi,rocm}; do python -m build --sdist --outdir dist "$folder"; done
      # It is pure Python, so one wheel serves every machine.
      - run: python -m build --outdir dist plugins/tpu
      - uses: actions/upload-artifact@v4
        with:
          name: sources
          path: dist

  wheels:
    needs: sdists
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: |
            3.11
            3.13
            3.12
      - uses: actions/download-artifact@v5
        with:
          name: sources
          path: dist
      - run: pip install -c tools/requirements.lock -r tools/requirements/wheels.txt cibuildwheel==4.4.0
      - name: Build each wheel from its sdist
        run: |
          for name in jax_tenon jax_tenon_{cpu,oneapi,rocm}; do
            cibuildwheel --output-dir dist dist/"$name"-*.tar.gz
          done
      - run: tools/check-wheels dist
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ runner.arch }}
          path: dist/*manylinux*.whl
      - run: tools/check-demo
      - run: tools/check-backends 3.13
