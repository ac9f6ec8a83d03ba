# This has not run yet. `.ci/run` is the check that every change has passed, on x86-64 Linux.
name: test
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        python: ["3.11", "3.13"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install --editable ".[dev]"
      - run: python -m perflab doctor
      - run: python -m perflab run inside_a_kernel loop_schedules -p effort quick
      # The tests guard arrays with mprotect, and fork.
      - if: runner.os != 'Windows'
        run: python -m pytest --numprocesses 2
