#!/bin/sh
# Builds the image pier-agents:NAME for each NAME, from its makers' wheels. Needs uv and Docker.
# BASE is a glibc image that has bash, git and Python 3.11 or later.
set -eu

if [ $# -lt 2 ]; then
    echo "usage: $0 BASE NAME...   (NAME: mini, claude, codex, hermes or sdks)" >&2
    exit 2
fi
base=$1
shift
python=$(docker run --rm --pull never --network none --entrypoint python3 "$base" \
    -c 'import sys; print("%d.%d" % sys.version_info[:2])')
context=$(mktemp -d)
trap 'rm -rf "$context"' EXIT

install() {
    uv pip install --quiet --python-version "$python" --only-binary :all: "$@"
}

# An agent that is a self-contained program: only DIRECTORY of its wheel goes into the image.
add_program() {
    install --no-deps --target "$context/wheel" "$1"
    mv "$context/wheel/$2" "$context/agent"
    rm -r "$context/wheel"
    echo "ENV PATH=/opt/agent:/opt/agent/bin:\$PATH"
}

add_python_packages() {
    install --target "$context/agent" "$@"
    sed -i '1s|^#!.*python.*|#!/usr/bin/env python3|' "$context"/agent/bin/*
    echo "ENV PATH=/opt/agent/bin:\$PATH PYTHONPATH=/opt/agent"
    # The sandbox's root is read-only, so Python would compile every module again at each start.
    echo "RUN python3 -m compileall -qq -j0 /opt/agent || true"
}

for name; do
    {
        echo "FROM $base"
        echo "COPY agent /opt/agent"
        case $name in
        mini) add_python_packages mini-swe-agent==2.4.6 ;;
        claude) add_program claude-agent-sdk==0.2.205 claude_agent_sdk/_bundled ;;
        codex) add_program openai-codex-cli-bin==0.173.0 codex_cli_bin ;;
        hermes) add_python_packages hermes-agent==0.19.0 ;;
        sdks) add_python_packages openai==3.77.0 anthropic==2.25.0 ;;
        *) echo "$0: unknown name $name" >&2 && exit 2 ;;
        esac
    } >"$context/Dockerfile"
    docker build --quiet --network none --tag "pier-agents:$name" "$context"
    rm -r "$context/agent"
done
