# build.sh runs nfpm in a directory that holds the files as portguard/, and the two scripts.
name: portguard
arch: ${ARCH}
version: ${PACKAGE_VERSION}
version_schema: none
section: net
priority: optional
maintainer: ${MAINTAINER}
description: |-
  node firewall with an eBPF fast path and an nftables fallback
  portguard closes a node's private ports, such as the kubelet's and etcd's,
  to everyone outside the cluster. It enforces nothing until it has a policy.
contents:
  - src: portguard/
    dst: /usr
  - dst: /etc/portguard
    type: dir
  - dst: /usr/share/portguard
    type: dir
  - dst: /usr/share/doc/portguard
    type: dir
  - src: portguard/share/portguard/fail2ban.conf
    dst: /etc/fail2ban/action.d/portguard.conf
    type: config|noreplace
  # Debian's zsh does not look in site-functions.
  - src: portguard/share/zsh/site-functions/_portguard
    dst: /usr/share/zsh/vendor-completions/_portguard
    packager: deb
scripts:
  postinstall: postinstall.sh
  preremove: preremove.sh
