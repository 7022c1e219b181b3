# Tests in qemu guests; docs/testing.md says what they need.

# Kernels and root images are built once and kept here.
PORTGUARD_VM_CACHE ?= $(CURDIR)/.cache/vm

# These tests build what the guests run, and give them tap devices, so go itself runs as root.
# Without a package argument, go test prints output as it comes and never reuses a result.
VM_TEST = $(AS_ROOT) CGO_ENABLED=0 'GOFLAGS=$(GOFLAGS)' 'PORTGUARD_VM_CACHE=$(PORTGUARD_VM_CACHE)' \
	'PORTGUARD_APT_SOURCES=$(PORTGUARD_APT_SOURCES)' $(GO) test -C test/vm -tags vm -v -timeout 60m

GUESTS ?= 2

.PHONY: test-vm

test-vm: ## Run the kernel-facing tests on Linux 6.1, 6.12 and arm64 (KERNEL=, PKG=, RUN=, GUESTS=)
	@$(VM_TEST) -parallel $(GUESTS) -run '$(if $(PKG)$(RUN),^TestPackages$$,^Test(Packages|Node)$$)' \
		-kernels '$(KERNEL)' -packages '$(PKG)' -tests '$(RUN)'
