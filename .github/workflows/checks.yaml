name: Checks

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
          # The test of an upgrade takes the last release's chart from the history.
          fetch-depth: 0
      - uses: mamba-org/setup-micromamba@v3
        with:
          micromamba-binary-path: ${{ runner.temp }}/bin/micromamba
          init-shell: none
      # The cluster tests need Debian 12 and root. git refuses a checkout of another user unless it is named as safe.
      - name: Run .ci/run --full
        run: |
          docker run --rm --privileged \
            --volume "$PWD:/src" --workdir /src \
            --volume "$RUNNER_TEMP/bin/micromamba:/usr/local/bin/micromamba:ro" \
            "$(sed -n 's/^ARG BASE=//p' deploy/Dockerfile)" \
            bash -c 'rustup component add clippy rustfmt && git config --global safe.directory /src && .ci/run --full'
