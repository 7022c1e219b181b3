#!/bin/sh
# dpkg passes "configure", and the old version if this is an upgrade. rpm passes the number of versions installed.
set -e

command -v systemctl >/dev/null || exit 0

case "$1:${2:-}" in
configure: | 1: | abort-remove:*)
	# A unit that the operator has masked stays masked.
	systemctl --quiet enable portguard.service || true
	action=start
	;;
*)
	# The kernel goes on enforcing while the new daemon takes over.
	action=try-restart
	;;
esac

# An image that is being built has no systemd running.
[ -d /run/systemd/system ] || exit 0
if [ -x /usr/sbin/policy-rc.d ] && ! /usr/sbin/policy-rc.d portguard start; then
	exit 0
fi

systemctl daemon-reload
systemctl "$action" portguard.service || echo "portguard did not start; see: journalctl -u portguard" >&2
if [ "$action" = start ] && [ ! -e /etc/portguard/config.yaml ]; then
	echo "portguard enforces nothing until it has a policy: see /usr/share/portguard/config.example.yaml"
fi
