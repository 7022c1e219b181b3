# Tests against a real kube-apiserver and etcd. The programs come from conda-forge (needs micromamba)
# and tools/etcd, once; or set KUBE_PREFIX to a directory whose bin/ has them.

KUBE_VERSION := 1.34.3
KUBE_PREFIX  ?= $(CURDIR)/.cache/kubernetes-$(KUBE_VERSION)
KUBE_BIN     := $(KUBE_PREFIX)/bin

APISERVER_TEST = $(GO) test -tags apiserver -count=1 -exec "$(AS_ROOT) 'KUBE_BIN=$(KUBE_BIN)' 'PORTGUARD_TEST_BINARY=$(CURDIR)/bin/portguard'" $(TESTFLAGS)

.PHONY: kube-programs test-apiserver bench-scale bench-rollout

kube-programs: $(KUBE_BIN)/kube-apiserver $(KUBE_BIN)/etcd

$(KUBE_BIN)/kube-apiserver:
	micromamba create --yes --quiet --prefix '$(KUBE_PREFIX)' --override-channels --channel conda-forge \
		$(foreach part,server node client,kubernetes-$(part)=$(KUBE_VERSION))

# micromamba wants to make the directory itself.
$(KUBE_BIN)/etcd: | $(KUBE_BIN)/kube-apiserver
	$(GO) build -C tools/etcd -ldflags '-s -w' -o '$@' .

test-apiserver: build kube-programs ## Test the Kubernetes zones and roll-outs against a real API server (RUN=)
	$(APISERVER_TEST) -timeout 20m -run '$(RUN)' ./test/apiserver

bench-scale: build kube-programs ## Measure the controller and the daemons against a real API server with 5,000 Nodes and 50,000 pods
	$(APISERVER_TEST) -timeout 30m -run '^$$' -bench Scale -benchtime 1x ./test/apiserver

bench-rollout: build kube-programs ## Measure what a roll-out to 500 and to 5,000 simulated nodes costs a real API server
	$(APISERVER_TEST) -timeout 30m -run '^$$' -bench Rollout -benchtime 1x ./test/apiserver
