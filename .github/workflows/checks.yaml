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
      - uses: mamba-org/setup-micromamba@v3
        with:
          micromamba-binary-path: ${{ runner.temp }}/bin/micromamba
          init-shell: none
      # The cluster tests need Debian 12 and root. containerd's overlays cannot lie on the container's own, so /tmp is a volume.
      - name: Run .ci/run
        run: |
          docker run --rm --privileged \
            --volume "$PWD:/src" --workdir /src --volume /tmp \
            --volume "$RUNNER_TEMP/bin/micromamba:/usr/local/bin/micromamba:ro" \
            "$(sed -n 's/^ARG BASE=//p' deploy/Dockerfile)" \
            bash -c 'rustup component add clippy rustfmt && .ci/run'
