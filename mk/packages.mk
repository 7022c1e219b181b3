# Packages for servers; see docs/server.md.

ARCHES     ?= amd64 arm64
FORMATS    ?= deb rpm tar
DIST       ?= dist
MAINTAINER ?= portguard

.PHONY: packages

packages: ## Build .deb, .rpm and .tar.gz packages into dist/ (ARCHES=, FORMATS=, VERSION=, MAINTAINER=)
	VERSION='$(VERSION)' LDFLAGS='$(LDFLAGS)' ARCHES='$(ARCHES)' FORMATS='$(FORMATS)' DIST='$(DIST)' \
		MAINTAINER='$(MAINTAINER)' deploy/packages/build.sh
