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

# fetch DIRECTORY MANIFEST COMMAND...
# Runs the command beside a copy of the manifest in .cache/DIRECTORY, unless that is up to date.
fetch() {
    directory=.cache/$1 manifest=$2
    shift 2
    cmp -s "$manifest" "$directory/${manifest##*/}" && return
    echo "Fetching what $manifest lists into $directory"
    rm -rf "$directory" "$directory.partial"
    mkdir -p "$directory.partial" && cp "$manifest" "$directory.partial" &&
        (cd "$directory.partial" && "$@") && mv "$directory.partial" "$directory"
}

maven_copy() {
    debian mvn maven && mvn --quiet --batch-mode dependency:copy-dependencies -DoutputDirectory=.
}

kafka() { debian java default-jre-headless && fetch kafka tests/support/pom.xml maven_copy; }

recent_node() { has npm && node -e 'process.exit(Number(parseInt(process.versions.node) < 20))'; }

# node_modules DIRECTORY MANIFEST
node_modules() {
    recent_node || from_conda nodejs=22 || debian npm npm
    hash -r
    recent_node && fetch "$1" "$2" npm install --silent --no-audit --no-fund --ignore-scripts
}

java_provider() {
    debian javac default-jdk-headless && fetch providers/java tests/callers/providers/pom.xml maven_copy
}

# Building it here also compiles net/http once, where each of pytest's workers would otherwise do so.
go_provider() {
    conda go go && fetch providers/go tests/callers/providers/go.mod \
        env CGO_ENABLED=0 go build -mod=mod github.com/open-feature/go-sdk-contrib/providers/ofrep
}

oldest_python() {
    has micromamba || return
    echo "Installing Python 3.10 into .cache/python"
    micromamba create --quiet --yes --prefix "$PWD/.cache/python" --override-channels --channel conda-forge python=3.10 &&
        mkdir -p .cache/bin && ln -sf "$PWD/.cache/python/bin/python3.10" .cache/bin/python3.10
}

# unpacked PATH PACKAGE [OTHER_PACKAGE]
# Takes one program out of a Debian package, or else the other. Installing the package would start a service.
unpacked() {
    has "${1##*/}" && return
    can_apt || has apt-get || return
    echo "Unpacking ${1##*/} into .cache/bin"
    mkdir -p .cache/bin
    scratch=$(mktemp -d) && chmod 777 "$scratch" || return
    (cd "$scratch" && { apt-get download -qq "$2" 2>/dev/null || apt-get download -qq "${3:-$2}"; } &&
        dpkg-deb --extract ./*.deb .) && cp "$scratch$1" .cache/bin
    rm -rf "$scratch"
    has "${1##*/}"
}

language_model() {
    conda llama-server llama.cpp || return
    [ -f .cache/models/smollm2.gguf ] && return
    echo "Fetching SmolLM2-135M-Instruct into .cache/models"
    HF_HUB_DISABLE_PROGRESS_BARS=1 HF_HUB_DISABLE_TELEMETRY=1 .venv/bin/python -m tests.support.llama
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
    openid) node_modules openid tests/support/openid/package.json ||
        skip "the tests of single sign-on" "Node.js 20 or later with npm, or micromamba" ;;
    s3) conda weed seaweedfs || skip "the tests on S3" "SeaweedFS or micromamba" ;;
    compose) conda docker-compose docker-compose || skip "the tests of docker-compose.yml" "docker-compose or micromamba" ;;
    traefik) conda traefik traefik || skip "the tests behind Traefik" "Traefik or micromamba" ;;
    python3.10) { PYENV_VERSION=3.10 python3.10 -V >/dev/null 2>&1 || oldest_python; } ||
        skip "the test of the client's lower bounds" "Python 3.10 or micromamba" ;;
    promtool) unpacked /usr/bin/promtool promtool prometheus || skip "the tests of the alert rules" promtool ;;
    nginx) unpacked /usr/sbin/nginx nginx || skip "the tests behind nginx" nginx ;;
    go) go_provider || skip "the tests of callers in Go" "Go 1.26 or later, or micromamba" ;;
    java) java_provider || skip "the tests of callers in Java" "a JDK, 17 or later, and Maven" ;;
    node) node_modules providers/node tests/callers/providers/package.json ||
        skip "the tests of callers in Node" "Node.js 20 or later with npm, or micromamba" ;;
    llama) language_model || skip "the tests of the judge on a real model" "llama.cpp or micromamba, with access to huggingface.co" ;;
    *) echo "Unknown argument: $need" >&2; exit 2 ;;
    esac
done
