# `kubectl portguard`, and the report of a fleet.

PLUGIN_PLATFORMS ?= linux/amd64 linux/arm64 darwin/amd64 darwin/arm64 windows/amd64

.PHONY: plugin plugins test-fleet bench-report report-picture

plugin: ## Build the kubectl plugin for this machine, bin/kubectl-portguard
	$(GO) build -ldflags '$(LDFLAGS)' -o bin/ ./cmd/kubectl-portguard

plugins: ## Build the kubectl plugin for Linux, macOS and Windows, into dist/OS-ARCH/ (PLUGIN_PLATFORMS=)
	for platform in $(PLUGIN_PLATFORMS); do \
		GOOS=$${platform%/*} GOARCH=$${platform#*/} \
			$(GO) build -ldflags '$(LDFLAGS)' -o "dist/$${platform%/*}-$${platform#*/}/" ./cmd/kubectl-portguard || exit; \
	done

test-fleet: build kube-programs ## Test the kubectl plugin against a real API server (RUN=)
	$(APISERVER_TEST) -run '$(RUN)' ./test/fleet/plugin

bench-report: build ## Measure `portguard report` over 1,000 snapshots
	PORTGUARD_TEST_BINARY='$(CURDIR)/bin/portguard' $(GO) test -run '^$$' -bench Report -benchtime 3x ./test/fleet

report-picture: build ## Take docs/report.png again (needs chromium)
	$(GO) test -count=1 -exec "$(AS_ROOT) 'PORTGUARD_TEST_BINARY=$(CURDIR)/bin/portguard'" -run TestThePage ./test/fleet -picture '$(CURDIR)/docs/report.png'
