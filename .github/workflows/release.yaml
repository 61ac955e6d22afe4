name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  checks:
    uses: ./.github/workflows/checks.yaml

  build:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - name: Compare the tag with the version
        run: |
          version=$(deploy/version)
          if [[ $GITHUB_REF_NAME != "v$version" ]]; then
            echo "the tag is $GITHUB_REF_NAME, and Cargo.toml has the version $version" >&2
            exit 1
          fi
      # An image's name must be in lower case, and an account's need not be.
      - name: Run deploy/release
        run: IMAGE="ghcr.io/${GITHUB_REPOSITORY_OWNER,,}/linkmap" deploy/release
      - uses: actions/upload-artifact@v7
        with:
          name: ${{ matrix.runner }}
          path: target/dist/linkmap-*
          if-no-files-found: error

  publish:
    needs: [checks, build]
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v8
        with:
          path: artifacts
      # Each architecture has packaged the same chart, so one copy replaces the other. The script writes a krew manifest for both.
      - name: Run deploy/publish
        run: |
          mkdir dist
          for artifact in artifacts/*; do cp "$artifact"/* dist; done
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          IMAGE="ghcr.io/${GITHUB_REPOSITORY_OWNER,,}/linkmap" deploy/publish dist
