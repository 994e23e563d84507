name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test-and-build:
    runs-on: ubuntu-24.04 # It has no GPU, and needs none.
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false

      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"

      - name: Prepare the runner
        run: |
          # Bazel's sandbox needs user namespaces, which Ubuntu keeps from unprivileged programs.
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
          # For the tests of older CPUs.
          sudo apt-get update
          sudo apt-get install --yes qemu-user-static
          # The default build of torch takes several gigabytes.
          sudo rm -rf /usr/local/lib/android /usr/share/dotnet

      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/opkiln/actions
            ~/.cache/opkiln/archives
          key: opkiln-${{ github.sha }}
          restore-keys: opkiln-

      # Pull requests only read the cache, and those from forks get no token.
      - name: Use the remote cache, if the repository has one
        if: vars.REMOTE_CACHE != ''
        env:
          ADDRESS: ${{ vars.REMOTE_CACHE }}
          CONFIG: ${{ github.event_name == 'push' && 'remote_write' || 'remote' }}
          TOKEN: ${{ github.event_name == 'push' && secrets.REMOTE_CACHE_WRITE_TOKEN || secrets.REMOTE_CACHE_READ_TOKEN }}
        run: |
          cat > user.bazelrc <<END
          build:remote "--remote_cache=$ADDRESS" "--remote_header=authorization=Bearer $TOKEN"
          build --config=$CONFIG
          END

      - run: .ci/run

      - name: Build the wheels
        run: |
          mkdir dist
          for configs in "--config=rocm" "--config=cuda" "--config=rocm --config=cuda"; do
            # shellcheck disable=SC2086
            tools/bazel build //:wheel $configs
            cp bazel-bin/wheel/*.whl dist/
          done

      - uses: actions/upload-artifact@v4
        with:
          name: wheels
          path: dist/
