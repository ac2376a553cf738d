# An image for `rollbox runners --image`: CUDA, GitHub's runner, Docker and the usual tools.
# docs/runners.md says how to build it. For a machine with no GPU, give BASE=ubuntu:24.04.
ARG BASE=nvidia/cuda:12.8.1-devel-ubuntu24.04
FROM ${BASE}

# Each job starts a Docker daemon of its own, from this image. The libraries are those of the runner's .NET.
RUN export DEBIAN_FRONTEND=noninteractive \
    && apt-get update \
    && apt-get install --yes --no-install-recommends \
        build-essential ca-certificates ccache cmake curl git git-lfs gnupg jq ninja-build openssh-client \
        pkg-config python3 python3-dev python3-pip python3-venv rsync sudo unzip wget xz-utils zip zstd \
        docker.io docker-buildx docker-compose-v2 iptables mount util-linux \
        libicu74 libkrb5-3 liblttng-ust1t64 libssl3t64 zlib1g \
    && rm -rf /var/lib/apt/lists/*

RUN useradd --create-home --shell /bin/bash --uid 1001 runner \
    && echo 'runner ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/runner \
    && chmod 440 /etc/sudoers.d/runner \
    && install --directory --owner runner --group runner /runner /opt/hostedtoolcache

# The daemon fetches newer releases between jobs, so this one only has to be recent enough to start.
ARG RUNNER_VERSION=2.336.0
# From the release's page. If it is given, the download is checked against it.
ARG RUNNER_SHA256=
ARG RUNNER_RELEASES=https://github.com/actions/runner/releases/download
ARG TARGETARCH
USER runner
WORKDIR /runner
RUN case "$TARGETARCH" in amd64) machine=x64 ;; *) machine=$TARGETARCH ;; esac \
    && curl --fail --silent --show-error --location --retry 3 --output /tmp/runner.tar.gz \
        "$RUNNER_RELEASES/v$RUNNER_VERSION/actions-runner-linux-$machine-$RUNNER_VERSION.tar.gz" \
    && { [ -z "$RUNNER_SHA256" ] || echo "$RUNNER_SHA256  /tmp/runner.tar.gz" | sha256sum --check; } \
    && tar -xzf /tmp/runner.tar.gz \
    && rm /tmp/runner.tar.gz

ENV RUNNER_TOOL_CACHE=/opt/hostedtoolcache
