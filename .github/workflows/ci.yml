name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      # A fixed version, so that a new release's lints cannot fail an unrelated change.
      - run: rustup toolchain install 1.95.0 --profile minimal --component clippy,rustfmt
      - run: rustup default 1.95.0
      # With no GPU here, this installs NVRTC and compiles every kernel for sm_80, sm_90 and sm_121.
      - run: .ci/run --full
