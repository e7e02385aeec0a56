#!/bin/sh
# Installs what each argument names, where it can, and otherwise says what is skipped and what to install.
# System packages need root on Debian. Everything else goes into .cache.
set -u
cd "$(dirname "$0")/../.." || exit 1
PATH="$PWD/.cache/tools/bin:$PWD/.cache/bin:$PATH"
updated=

has() { command -v "$1" >/dev/null; }

skip() { echo "Skipping $1. To run them, install $2." >&2; }

can_apt() {
    has apt-get && [ "$(id -u)" = 0 ] || return 1
    [ "$updated" ] || apt-get update -qq
    updated=yes
}

# debian PROGRAM PACKAGE
debian() {
    has "$1" && return
    can_apt || return
    echo "Installing $2"
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$2" >/dev/null
}

# conda PROGRAM PACKAGE
conda() {
    has "$1" || from_conda "$2"
}

from_conda() {
    has micromamba || return
    echo "Installing $1 into .cache/tools"
    if [ -d .cache/tools/conda-meta ]; then verb=install; else verb=create; fi
    micromamba "$verb" --quiet --yes --prefix "$PWD/.cache/tools" --override-channels --channel conda-forge "$1"
}

kafka() {
    debian java default-jre-headless || return
    cmp -s tests/support/pom.xml .cache/kafka/pom.xml && return
    debian mvn maven || return
    echo "Fetching Apache Kafka into .cache/kafka"
    rm -rf .cache/kafka .cache/kafka.partial
    mvn --quiet --batch-mode --file tests/support/pom.xml dependency:copy-dependencies \
        -DoutputDirectory="$PWD/.cache/kafka.partial" &&
        cp tests/support/pom.xml .cache/kafka.partial && mv .cache/kafka.partial .cache/kafka
}

recent_node() { has npm && node -e 'process.exit(Number(parseInt(process.versions.node) < 20))'; }

openid_provider() {
    recent_node || from_conda nodejs=22 || debian npm npm
    hash -r
    recent_node || return
    cmp -s tests/support/openid/package.json .cache/openid/package.json && return
    echo "Fetching oidc-provider into .cache/openid"
    rm -rf .cache/openid .cache/openid.partial
    mkdir -p .cache/openid.partial && cp tests/support/openid/package.json .cache/openid.partial &&
        (cd .cache/openid.partial && npm install --silent --no-audit --no-fund --ignore-scripts) &&
        mv .cache/openid.partial .cache/openid
}

oldest_python() {
    has micromamba || return
    echo "Installing Python 3.10 into .cache/python"
    micromamba create --quiet --yes --prefix "$PWD/.cache/python" --override-channels --channel conda-forge python=3.10 &&
        mkdir -p .cache/bin && ln -sf "$PWD/.cache/python/bin/python3.10" .cache/bin/python3.10
}

# Unpacked rather than installed: before Debian 13 it comes only with a Prometheus that would start as a service.
promtool_from_debian() {
    has promtool && return
    can_apt || has apt-get || return
    echo "Unpacking promtool into .cache/bin"
    mkdir -p .cache/bin
    scratch=$(mktemp -d) && chmod 777 "$scratch" || return
    (cd "$scratch" && { apt-get download -qq promtool 2>/dev/null || apt-get download -qq prometheus; } &&
        dpkg-deb --extract ./*.deb .) && cp "$scratch/usr/bin/promtool" .cache/bin
    rm -rf "$scratch"
    has promtool
}

for need in "$@"; do
    case $need in
    venv)
        "$PYTHON" -c 'import ensurepip' 2>/dev/null || debian python3-venv python3-venv ||
            { echo "$PYTHON cannot make a virtual environment. Install python3-venv." >&2; exit 1; }
        ;;
    redis) debian redis-server redis-server || skip "the tests on Redis" redis-server ;;
    kafka) kafka || skip "the tests on Kafka" "Java 17 or later, and Maven" ;;
    wrk) debian wrk wrk || skip "the HTTP benchmarks" wrk ;;
    chromium) debian chromium chromium || skip "the tests in a browser" Chromium ;;
    openid) openid_provider || skip "the tests of single sign-on" "Node.js 20 or later with npm, or micromamba" ;;
    s3) conda weed seaweedfs || skip "the tests on S3" "SeaweedFS or micromamba" ;;
    compose) conda docker-compose docker-compose || skip "the tests of docker-compose.yml" "docker-compose or micromamba" ;;
    traefik) conda traefik traefik || skip "the test that runs docker-compose.yml" "Traefik or micromamba" ;;
    python3.10) { PYENV_VERSION=3.10 python3.10 -V >/dev/null 2>&1 || oldest_python; } ||
        skip "the test of the client's lower bounds" "Python 3.10 or micromamba" ;;
    promtool) promtool_from_debian || skip "the tests of the alert rules" promtool ;;
    *) echo "Unknown argument: $need" >&2; exit 2 ;;
    esac
done
