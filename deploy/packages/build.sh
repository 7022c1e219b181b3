#!/bin/bash
# Builds the packages. `make packages` runs it from the top of the tree, and gives it these variables.
set -euo pipefail
: "${VERSION:?}" "${MAINTAINER:?}" "${ARCHES:?}" "${FORMATS:?}" "${DIST:?}" "${LDFLAGS:?}"
umask 022

# A package's version starts with a digit and grows with every commit. v1.2.3-4-gabcdef, four commits
# after a release, becomes 1.2.3+4.gabcdef; v1.2.3-rc1 becomes 1.2.3~rc1, which sorts before 1.2.3.
if [[ $VERSION =~ ^v?[0-9]+\. ]]; then
	PACKAGE_VERSION=$(sed -E 's/^v//; s/-([0-9]+-g|dirty)/+\1/; s/^([0-9.]+)-/\1~/; s/-/./g' <<<"$VERSION")
else
	PACKAGE_VERSION=0.0.0+$(git rev-list --count HEAD 2>/dev/null || echo 0).${VERSION//-/.}
fi
export PACKAGE_VERSION MAINTAINER

mkdir -p "$DIST"
dist=$(realpath "$DIST")
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
tree=$stage/portguard
nfpm=$(go tool -C tools/nfpm -n nfpm)

build() {
	GOARCH=$1 go build -ldflags "$LDFLAGS" -o "$tree/bin/portguard" ./cmd/portguard
}

# The manual page and the completions come from a binary that runs here.
build "$(go env GOHOSTARCH)"
"$tree/bin/portguard" man "$tree/share/man/man8"
gzip --best --no-name "$tree/share/man/man8/portguard.8"
completion() {
	"$tree/bin/portguard" completion "$1" | install -D -m 644 /dev/stdin "$tree/share/$2"
}
completion bash bash-completion/completions/portguard
completion zsh zsh/site-functions/_portguard
completion fish fish/vendor_completions.d/portguard.fish
install -D -m 644 -t "$tree/lib/systemd/system" deploy/systemd/*.service
install -D -m 644 -t "$tree/share/portguard" deploy/packages/{config.example.yaml,fail2ban.conf} \
	deploy/policy.schema.json deploy/monitoring/{alerts.yaml,dashboard.json}
install -D -m 644 -t "$tree/share/doc/portguard" docs/* CHANGELOG.md
cp deploy/packages/{nfpm.yaml,postinstall.sh,preremove.sh} "$stage"

for arch in $ARCHES; do
	build "$arch"
	for format in $FORMATS; do
		if [ "$format" = tar ]; then
			tarball=$dist/portguard_${PACKAGE_VERSION}_linux_$arch.tar.gz
			tar -C "$stage" --owner=0 --group=0 --sort=name -czf "$tarball" portguard
			echo "created package: $tarball"
		else
			(cd "$stage" && ARCH=$arch "$nfpm" package --packager "$format" --target "$dist")
		fi
	done
done
