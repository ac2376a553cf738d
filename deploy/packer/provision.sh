#!/bin/bash
# Turns Debian's cloud image into a rollbox host. Packer runs it as root, with the variables of build.pkr.hcl.
set -euo pipefail
build=/tmp/rollbox-build
export DEBIAN_FRONTEND=noninteractive

# 2 means that it finished with warnings.
cloud-init status --wait || [ $? = 2 ]

# An upgrade would disturb a measurement, and outdate the converted `host` image. Build a new AMI instead.
systemctl disable --now apt-daily.timer apt-daily-upgrade.timer
apt() { apt-get --yes --option DPkg::Lock::Timeout=600 "$@"; }
apt update
apt upgrade --with-new-pkgs --option Dpkg::Options::=--force-confold
apt install --no-install-recommends ca-certificates curl debian-archive-keyring git gpgv python3-venv

ssm=https://s3.amazonaws.com/ec2-downloads-windows/SSMAgent/latest
curl --fail --silent --show-error --retry 3 --output "$build/ssm.deb" \
    "$ssm/debian_$(dpkg --print-architecture)/amazon-ssm-agent.deb"
apt install "$build/ssm.deb"

python3 -m venv /opt/rollbox
case $SOURCE in
git+*) requirement="rollbox[aws] @ $SOURCE" ;;
*) requirement="${SOURCE}[aws]" ;;
esac
/opt/rollbox/bin/pip install --no-cache-dir "$requirement"
ln -sf /opt/rollbox/bin/rollbox /usr/local/bin/rollbox

mkdir -p /etc/rollbox
echo 'home = "/var/lib/rollbox"' >/etc/rollbox/config.toml
install -m 644 "$build/rollbox.service" /etc/systemd/system/

# The cloud image names its mirror in a list, where `host setup` does not look.
mirror=$(grep -Eom1 '^https?://[^[:space:]]+' /etc/apt/mirrors/debian.list || true)
rollbox host setup ${mirror:+--debian-mirror "$mirror"} ${FIRECRACKER_SHA256:+--sha256 "$FIRECRACKER_SHA256"}
rollbox host check

read -ra images <<<"$IMAGES"
for image in "${images[@]}"; do
    rollbox image pull "$image"
done
# This comes after all that installs a package. On a builder with KVM, the first microVM of an image converts it.
# 127 means that the image has no `true`.
for image in host "${images[@]}"; do
    rollbox run --image "$image" -- true || [ $? = 127 ]
done

systemctl enable amazon-ssm-agent.service rollbox.service

# Each instance makes its own identity.
systemctl stop amazon-ssm-agent.service
apt clean
rm -rf "$build" /etc/ssh/ssh_host_* /var/lib/amazon/ssm/* /var/log/amazon/ssm/*
cloud-init clean --logs --machine-id
