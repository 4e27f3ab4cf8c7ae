name: CI

on:
  push:
    branches: [main]
    tags: ["*"]
  pull_request:
  schedule:
    - cron: "17 3 * * 1"

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0 # The installs from a git URL clone this checkout.
      - uses: actions/setup-python@v6
        with:
          # The last becomes python3. It is the oldest that the project supports.
          python-version: |
            3.13
            3.11
      - uses: actions/cache@v5
        with:
          path: ~/.cache/jax_topk/ci
          key: cubins-${{ github.run_id }}
          restore-keys: cubins-
      - run: .ci/run ${{ (github.event_name == 'schedule' || github.ref_type == 'tag') && '--release' || '' }}
