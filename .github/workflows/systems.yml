# NOT YET RUN. It has only been checked with actionlint, so expect its first run to find faults.
# `.ci/platform` covers Windows under Wine and Arm under qemu; macOS has never run snuggrad.
name: Windows, macOS and Arm (not yet run)

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: windows-latest, drivers: "cuda,opencl" }
          - { os: macos-latest, drivers: opencl }
          - { os: ubuntu-24.04-arm, drivers: opencl }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install ".[test,${{ matrix.drivers }}]"
      - name: List the devices, and why the others are missing
        run: snuggrad devices
      - run: snuggrad generate "In one sentence, what is a compiler?" --temperature 0
      - run: pytest -n auto --long --devices reference,cpu
