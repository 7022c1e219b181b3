#!/bin/sh
# Gives Vagrant's node what the qemu guest has: the tools that the checks use, its addresses, and root over ssh.
set -eu

packages="nftables bpftool curl procps"
# shellcheck disable=SC2086 # It is a list.
dpkg --status $packages >/dev/null 2>&1 || {
	apt-get update
	DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends $packages
}

install -D -m 600 /opt/kit/key.pub /root/.ssh/authorized_keys

# networkd takes only this card, and leaves the box's own way of setting up the first one alone.
cat >/etc/systemd/network/10-portguard-test.network <<'END'
[Match]
Name=eth1
[Network]
Address=10.0.0.5/24
Address=fd00::5/64
IPv6AcceptRA=no
[Route]
Destination=203.0.113.9/32
Gateway=10.0.0.6
[Route]
Destination=2001:db8:bad::9/128
Gateway=fd00::6
END
systemctl enable systemd-networkd
systemctl restart systemd-networkd
