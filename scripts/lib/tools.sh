# Sourced by the scripts: finds the repository, and installs the tools they need under $KEELKV_TOOLS.
set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
TARGET=${CARGO_TARGET_DIR:-$ROOT/target}
export KEELKV_TOOLS=${KEELKV_TOOLS:-$TARGET/tools}
export PYTHONPATH=$ROOT/scripts/lib

# need_conda FOLDER PROGRAM PACKAGE: puts a package of conda-forge in $KEELKV_TOOLS/FOLDER, unless its program is there.
need_conda() {
    local prefix=$KEELKV_TOOLS/$1 package=$3
    [ -x "$prefix/bin/$2" ] && return
    if ! command -v micromamba >/dev/null; then
        echo "Install micromamba to fetch $package from conda-forge, or put that build in $prefix/bin." >&2
        exit 1
    fi
    echo "Installing $package in $prefix" >&2
    micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "$package" >&2
}

# need_peer redis|valkey: puts that server and its tools in $KEELKV_TOOLS/NAME/bin.
need_peer() {
    case $1 in
        redis) need_conda redis redis-server redis-server=8.8.0 ;;
        valkey) need_conda valkey valkey-server valkey-server=9.1.0 ;;
    esac
}

# need_helm: puts helm on PATH, unless it is there.
need_helm() {
    command -v helm >/dev/null && return
    need_conda helm helm kubernetes-helm=4.2.0
    export PATH=$KEELKV_TOOLS/helm/bin:$PATH
}

# need_cargo_deny: puts cargo-deny on PATH, unless it is there.
need_cargo_deny() {
    command -v cargo-deny >/dev/null && return
    need_conda cargo-deny cargo-deny cargo-deny=0.19.0
    export PATH=$KEELKV_TOOLS/cargo-deny/bin:$PATH
}

# apt_get ARGS...: runs apt-get as root, with fresh lists of packages.
apt_get() {
    local as_root=()
    [ "$EUID" = 0 ] || as_root=(sudo)
    [ -n "${apt_is_fresh:-}" ] || "${as_root[@]}" apt-get update --quiet >&2
    apt_is_fresh=1
    "${as_root[@]}" apt-get --quiet --yes --no-install-recommends "$@" >&2
}

# need_memcached: installs Debian's Memcached, and libmemcached with its tools and SASL's plain mechanism.
need_memcached() {
    local packages=(memcached libmemcached-tools libmemcached-dev libsasl2-modules)
    dpkg --status "${packages[@]}" >/dev/null 2>&1 || apt_get install "${packages[@]}"
}

# need_chromium: sets CHROMIUM to the browser's path, unless that is set already.
need_chromium() {
    [ -n "${CHROMIUM:-}" ] || command -v chromium >/dev/null || apt_get install chromium fonts-dejavu-core
    export CHROMIUM=${CHROMIUM:-$(command -v chromium)}
}

# need_prometheus: puts Debian's promtool and prometheus-redis-exporter in $KEELKV_TOOLS/prometheus/bin.
# The packages are only unpacked, because installing them would start their services.
need_prometheus() {
    local folder=$KEELKV_TOOLS/prometheus package
    [ -e "$folder/bin" ] && return
    mkdir -p "$folder"
    (cd "$folder" && apt_get download prometheus prometheus-redis-exporter)
    for package in "$folder"/*.deb; do dpkg --extract "$package" "$folder"; done
    rm -f "$folder"/*.deb
    ln -s usr/bin "$folder/bin"
}

# need_keelkv debug|release: builds the server and sets KEELKV_BIN, unless that is set already.
need_keelkv() {
    [ -n "${KEELKV_BIN:-}" ] && return
    build "$1" keelkv
    export KEELKV_BIN=$TARGET/$1/keelkv
}

# build debug|release BINARY: builds $TARGET/PROFILE/BINARY.
build() {
    local profile=$1
    [ "$profile" = debug ] && profile=dev
    (cd "$ROOT" && cargo build --quiet --workspace --profile "$profile" --bin "$2")
}

# need_python: puts the packages of scripts/requirements.txt, and their python3, on PATH.
need_python() {
    local wanted=$ROOT/scripts/requirements.txt venv=$KEELKV_TOOLS/python
    if ! cmp -s "$wanted" "$venv/requirements.txt"; then
        python3 -m venv "$venv"
        "$venv/bin/pip" install --quiet --disable-pip-version-check --requirement "$wanted" >&2
        cp "$wanted" "$venv/requirements.txt"
    fi
    export PATH=$venv/bin:$PATH
}

# need_node: installs the packages of the interop checks' package-lock.json.
need_node() {
    local folder=$ROOT/scripts/lib/interop
    if ! cmp -s "$folder/package-lock.json" "$folder/node_modules/.installed"; then
        (cd "$folder" && npm ci --silent --ignore-scripts --no-audit --no-fund >&2)
        cp "$folder/package-lock.json" "$folder/node_modules/.installed"
    fi
}
