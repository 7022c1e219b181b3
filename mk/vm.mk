# Tests in qemu guests; docs/testing.md says what they need.

# Kernels and root images are built once and kept here.
PORTGUARD_VM_CACHE ?= $(CURDIR)/.cache/vm

# These tests build what the guests run, and give them tap devices, so go itself runs as root.
# Without a package argument, go test prints output as it comes and never reuses a result.
VM_TEST = $(AS_ROOT) CGO_ENABLED=0 'GOFLAGS=$(GOFLAGS)' 'PORTGUARD_VM_CACHE=$(PORTGUARD_VM_CACHE)' \
	'PORTGUARD_APT_SOURCES=$(PORTGUARD_APT_SOURCES)' $(GO) test -C test/vm -tags vm -v -timeout 60m

GUESTS ?= 2

.PHONY: vm-images test-vm test-vm-oldest server-kit test-server test-host test-vagrant

# Each test fetches what it lacks; this does it ahead of time.
vm-images:
	@$(VM_TEST) -run '^TestImages$$'

test-vm: ## Run the kernel-facing tests on Linux 6.1, 6.12 and arm64 (KERNEL=, PKG=, RUN=, GUESTS=)
	@$(VM_TEST) -parallel $(GUESTS) -run '$(if $(PKG)$(RUN),^TestPackages$$,^Test(Packages|Node)$$)' \
		-kernels '$(KERNEL)' -packages '$(PKG)' -tests '$(RUN)'

# The whole of test-vm takes too long for CI, which runs this part of it.
test-vm-oldest:
	@$(VM_TEST) -parallel 1 -run '^Test(Packages|Node)$$' -kernels 6.1 -packages ./internal/loader/fastpath
	@$(VM_TEST) -parallel 1 -run '^TestPackages$$' -kernels 6.12 -packages ./internal/loader/fastpath -tests FewestCapabilities
	@$(VM_TEST) -parallel 1 -run '^TestPackages$$' -kernels 6.1 -packages ./test/conformance \
		-tests 'ConntrackArrives|AnyDisguise|AgreeWithTheReference|RepliesToAMasqueradedPod|AChangeTakesEffect'

# What a server under test is given: two versions of the package, and a listener.
KIT := dist/kit

server-kit:
	for version in 1.0.0 1.0.1; do \
		$(MAKE) --no-print-directory packages ARCHES=amd64 FORMATS=deb DIST=$(KIT) VERSION=$$version || exit; \
	done
	GOARCH=amd64 $(GO) build -o $(KIT)/helper ./test/vm/helper

test-server: server-kit ## Install, reboot, upgrade and remove the .deb under systemd, probing all along (KERNEL=, SKIP=)
	@$(VM_TEST) -run '^TestServer$$' $(if $(SKIP),-skip 'TestServer/./($(SKIP))') -kernels '$(or $(KERNEL),6.12)' -kit '$(abspath $(KIT))'

test-host: server-kit ## Follow the default-deny how-to beside Docker, ufw, firewalld and fail2ban; install the .rpm and the arm64 .deb (RUN=)
	$(MAKE) --no-print-directory packages ARCHES=amd64 FORMATS=rpm DIST=$(KIT) VERSION=1.0.0
	$(MAKE) --no-print-directory packages ARCHES=arm64 FORMATS=deb DIST=$(KIT) VERSION=1.0.0
	@$(VM_TEST) -run '$(if $(RUN),^TestHost$$/($(RUN)),^Test(Host|ARMPackage)$$)' -kit '$(abspath $(KIT))'

test-vagrant: server-kit ## Make the checks of test-server on two Vagrant machines, and destroy them if they pass
	GOARCH=amd64 $(GO) test -c -tags vm -ldflags '-s -w' -o $(KIT)/checks ./test/vm
	[ -e $(KIT)/key ] || ssh-keygen -q -t ed25519 -N '' -C portguard-test -f $(KIT)/key
	vagrant up --no-parallel --provision
	vagrant destroy --force
