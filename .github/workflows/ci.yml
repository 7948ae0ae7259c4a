name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  RUSTUP_TOOLCHAIN: "1.100.1"
  MACOSX_DEPLOYMENT_TARGET: "13.0"

jobs:
  build:
    name: ${{ matrix.target }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        include:
          - { target: aarch64-apple-darwin, runner: macos-15, device: auto }
          - { target: x86_64-apple-darwin, runner: macos-15-intel, device: cpu }
          - { target: x86_64-unknown-linux-gnu, runner: ubuntu-24.04, device: cpu }
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      - uses: Swatinem/rust-cache@v2

      - name: Install software Vulkan, and what the MSL emulator needs
        if: runner.os == 'Linux'
        run: |
          sudo apt-get update -qq
          sudo apt-get install -y -qq mesa-vulkan-drivers clang-19 spirv-cross

      - run: cargo fmt --all --check
      - run: cargo clippy --locked --release --workspace --all-targets -- -D warnings
      - run: cargo build --locked --release -p rorqual

      # Before the tests, since on a Mac it is the first word from Apple's own compiler.
      - name: Doctor
        env:
          DEVICE: ${{ matrix.device }}
        run: target/release/rorqual doctor --device "$DEVICE"

      # With CI set, a test that lacks its device or its data would fail, and no runner has them all.
      - name: Test
        if: ${{ !cancelled() }}
        run: env -u CI cargo test --locked --release --workspace

      - name: Pack
        env:
          NAME: rorqual-${{ matrix.target }}
        run: |
          mkdir "$NAME"
          cp -R target/release/rorqual README.md CHANGELOG.md LICENSE docs "$NAME"
          tar -czf "$NAME.tar.gz" "$NAME"
          shasum -a 256 "$NAME.tar.gz" >"$NAME.tar.gz.sha256"
      - uses: actions/upload-artifact@v4
        with:
          name: rorqual-${{ matrix.target }}
          path: rorqual-*.tar.gz*

  release:
    if: startsWith(github.ref, 'refs/tags/')
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - name: Draft a release with the archives
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --draft --generate-notes rorqual-*.tar.gz*
