#!/bin/sh
# Stands in for Flannel's CNI plugin, a project of its own. Like that, it gives flanneld's subnet to the bridge plugin.
set -e
# shellcheck disable=SC1091 # flanneld writes it.
[ "$CNI_COMMAND" = VERSION ] || . /run/flannel/subnet.env
exec /usr/lib/cni/bridge <<END
{
  "cniVersion": "1.0.0", "name": "cbr0", "type": "bridge",
  "isDefaultGateway": true, "hairpinMode": true, "mtu": ${FLANNEL_MTU:-0},
  "ipam": {"type": "host-local", "subnet": "${FLANNEL_SUBNET%.*}.0/24", "routes": [{"dst": "$FLANNEL_NETWORK"}]}
}
END
