# Builds a tag's sdist, wheel and images. It publishes nothing but the run's own artifacts.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  sdist:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v4
        with: {name: sdist, path: dist}

  wheel:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - run: pipx run cibuildwheel --output-dir dist
      - uses: actions/upload-artifact@v4
        with: {name: wheel, path: dist}

  image:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        engine: [vllm, sglang]
    env:
      ENGINE: ${{ matrix.engine }}
    steps:
      - uses: actions/checkout@v5
      - name: Make room for the engine's image
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc /opt/hostedtoolcache
      - run: docker build --file "docker/$ENGINE.Dockerfile" --tag "kvq-$ENGINE:$GITHUB_REF_NAME" .
      - run: docker save "kvq-$ENGINE:$GITHUB_REF_NAME" | zstd -T0 -o "kvq-$ENGINE.tar.zst"
      - uses: actions/upload-artifact@v4
        with:
          name: image-${{ matrix.engine }}
          path: "*.tar.zst"
          compression-level: 0
          retention-days: 7
