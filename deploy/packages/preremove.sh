#!/bin/sh
# dpkg passes "remove", and rpm 0, when the package is going for good. An upgrade must open nothing.
set -e

case "$1" in
remove | 0) ;;
*) exit 0 ;;
esac

if command -v systemctl >/dev/null; then
	systemctl --quiet disable portguard.service portguard-restore.service || true
	# In a chroot the kernel, and so the guard, is another system's.
	if systemd-detect-virt --quiet --chroot; then
		exit 0
	fi
fi
if [ -d /run/systemd/system ]; then
	systemctl stop portguard.service portguard-restore.service
fi

# The units may have been given another state directory or bpffs.
if [ -r /etc/default/portguard ]; then
	set -a
	# shellcheck disable=SC1091 # It is the operator's file.
	. /etc/default/portguard
	set +a
fi
if portguard remove; then
	rmdir /var/lib/portguard 2>/dev/null || true
else
	echo "portguard could not clear the kernel; whatever it left there goes at the next boot" >&2
fi
