name: CI

on:
  push:
    branches: [main]
    tags: ["*"]
  pull_request:
  schedule:
    - cron: "17 3 * * *"

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test-and-build:
    runs-on: ubuntu-24.04 # It has no GPU, and needs none.
    timeout-minutes: 120
    env:
      # Nightly and on tags, every architecture is built and the slower tests run too.
      ALL: ${{ github.event_name == 'schedule' || github.ref_type == 'tag' }}
      TRUSTED: ${{ github.event_name != 'pull_request' && github.ref == 'refs/heads/main' }}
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
          key: opkiln-${{ github.sha }}-${{ env.ALL }}
          restore-keys: opkiln-

      # Only main writes to the cache, and pull requests from forks get no token.
      - name: Use the remote cache, if the repository has one
        if: vars.REMOTE_CACHE != ''
        env:
          ADDRESS: ${{ vars.REMOTE_CACHE }}
          CONFIG: ${{ env.TRUSTED == 'true' && 'remote_write' || 'remote' }}
          TOKEN: ${{ env.TRUSTED == 'true' && secrets.REMOTE_CACHE_WRITE_TOKEN || secrets.REMOTE_CACHE_READ_TOKEN }}
        run: |
          cat > user.bazelrc <<END
          build:remote "--remote_cache=$ADDRESS" "--remote_header=authorization=Bearer $TOKEN"
          build --config=$CONFIG
          END

      - run: .ci/run
        if: env.ALL != 'true'

      - run: .ci/run --all
        if: env.ALL == 'true'

  # It restores no cache, so that every byte of the wheel comes from this commit and its locks.
  wheel:
    if: github.event_name == 'schedule' || github.ref_type == 'tag'
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false

      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"

      - name: Allow the user namespaces of Bazel's sandbox
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0

      - run: .ci/release dist "$TAG"
        env:
          TAG: ${{ github.ref_type == 'tag' && github.ref_name || '' }}

      - uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: dist/

  # The only job that may write, so it runs none of the repository's code.
  publish:
    if: github.ref_type == 'tag'
    needs: [test-and-build, wheel]
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      attestations: write
      contents: write
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: wheel
          path: dist/

      - run: sha256sum --check SHA256SUMS
        working-directory: dist

      - uses: actions/attest-build-provenance@v3
        with:
          subject-path: dist/*.whl

      - name: Publish the release
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
        run: |
          changes="$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/blob/$GITHUB_REF_NAME/CHANGELOG.md"
          gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --title "opkiln $GITHUB_REF_NAME" \
            --notes "One wheel for every card. [What is new]($changes). SHA-256: \`$(cut -d ' ' -f 1 dist/SHA256SUMS)\`"
