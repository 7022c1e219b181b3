# `make help` lists the targets. Building needs only Go; targets that touch the kernel run through sudo.

GO      ?= go
VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo unknown)
SUDO    ?= $(if $(filter 0,$(shell id -u)),,sudo)

# One set of build flags for every target, so that nothing is compiled twice.
export CGO_ENABLED := 0
export GOFLAGS     := -trimpath $(filter-out -trimpath,$(GOFLAGS))
LDFLAGS            := -s -w -X main.version=$(VERSION)

# sudo drops the environment, and tests run go and the tools in sbin.
AS_ROOT = $(SUDO) env 'PATH=$(PATH):/usr/sbin:/sbin' 'CI=$(CI)'

# Every build tag that hides code from `go test ./...`.
TAGS = $(shell git grep -h '^//go:build [a-z]*$$' -- 'test/*.go' | cut -d' ' -f2 | sort -u | paste -sd,)

.DEFAULT_GOAL := build
.PHONY: build generate lint test test-race demo clean help

build: ## Build the static binary, bin/portguard
	$(GO) build -ldflags '$(LDFLAGS)' -o bin/portguard ./cmd/portguard

generate: ## Compile bpf/ into the committed objects (needs Debian 12's clang-14, llvm-14 and libbpf-dev)
	BPF2GO_CC=clang-14 BPF2GO_STRIP=llvm-strip-14 $(GO) generate ./...

lint: ## Run golangci-lint, go vet, clang-format and shellcheck, and check that go.mod is tidy
	golangci-lint run --build-tags '$(TAGS)' ./...
	cd tools/image && golangci-lint run ./...
	$(GO) vet -tags '$(TAGS)' ./...
	git ls-files '*.c' '*.h' | xargs -r clang-format-14 --dry-run --Werror
	git grep -lE '^#!.*(/| )(ba)?sh$$' -- ':!*.go' ':!*.md' | xargs -r shellcheck --external-sources
	$(GO) mod tidy -diff

test: ## Run the tests on this kernel, in throw-away namespaces (PKG=, RUN=, TESTFLAGS=)
	$(GO) test -exec "$(AS_ROOT)" $(TESTFLAGS) -run '$(RUN)' $(or $(PKG),./...)

test-race: ## Run the unit tests, and the daemon that they start, under the race detector (needs a C compiler)
	CGO_ENABLED=1 $(GO) test -race -exec "$(AS_ROOT)" $(TESTFLAGS) -run '$(RUN)' \
		$(or $(PKG),$$($(GO) list ./cmd/... ./internal/... | grep -v /kube/controller))

demo: build ## Show the guard working, in throw-away namespaces
	$(SUDO) bin/portguard demo

clean: ## Delete what was built, but keep the downloads in .cache
	rm -rf bin dist

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "  %-16s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

include $(wildcard mk/*.mk)
