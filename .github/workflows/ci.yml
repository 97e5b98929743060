name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
      # The last version is the default. The first is for the short run on the oldest JAX.
      - uses: actions/setup-python@v7
        with:
          python-version: |
            3.12
            3.15
      # Entries in these directories are named by their content, so those of any earlier run are safe.
      - uses: actions/cache@v6
        with:
          path: |
            ~/.cache/ccache
            ~/.cache/pip
            build/cache
          key: ci-${{ runner.os }}-${{ runner.arch }}-${{ github.sha }}
          restore-keys: ci-${{ runner.os }}-${{ runner.arch }}-
      - run: .ci/run
        env:
          CCACHE_DIR: /home/runner/.cache/ccache
          CCACHE_MAXSIZE: 500M

  # .ci/run needs NVIDIA's tools and Linux's sanitizers, so these take what a user would run.
  installs:
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: macos-15, python: "3.15" }
          - { runner: ubuntu-24.04, python: "3.15t" }
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - run: pip install . hypothesis pytest pytest-timeout pytest-xdist scipy
      - run: jaxscan check && python examples/quickstart.py
      - run: pytest -n 2 -k "not emulator" tests/loops tests/patching tests/api/test_threads.py

  wheels:
    if: startsWith(github.ref, 'refs/tags/')
    runs-on: ${{ matrix.runner }}
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
    steps:
      - uses: actions/checkout@v7
      - run: pipx run build --sdist && pipx run cibuildwheel --output-dir dist
      - uses: actions/upload-artifact@v7
        with:
          name: dist-${{ matrix.runner }}
          path: dist
