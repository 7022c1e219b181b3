# The image, the chart and their tests; see docs/kubernetes.md.

IMAGE         ?= localhost/portguard:dev
IMAGE_ARCHES  ?= amd64 arm64
IMAGE_FILE    ?= dist/portguard-image.tar
IMAGE_PROGRAMS = $(IMAGE_ARCHES:%=dist/image/%/portguard)
PACK_IMAGE     = $(GO) run -C tools/image . -version '$(VERSION)'

# Helm comes from conda-forge (needs micromamba), once; or set HELM to the full path of your own.
HELM_VERSION := 4.2.0
HELM_PREFIX  := $(CURDIR)/.cache/helm-$(HELM_VERSION)
HELM         ?= $(HELM_PREFIX)/bin/helm

CLUSTER_BUILT := $(CURDIR)/.cache/cluster

.PHONY: image-programs image image-push manifest test-chart cluster-programs test-cluster test-kubeadm

image-programs:
	for arch in $(IMAGE_ARCHES); do \
		GOOS=linux GOARCH=$$arch $(GO) build -ldflags '$(LDFLAGS)' -o dist/image/$$arch/portguard ./cmd/portguard || exit; \
	done

image: image-programs ## Build dist/portguard-image.tar, an OCI image for amd64 and arm64 (IMAGE=)
	$(PACK_IMAGE) -name '$(IMAGE)' -out $(abspath $(IMAGE_FILE) $(IMAGE_PROGRAMS))

image-push: image-programs ## Push that image to your registry (IMAGE=REGISTRY/portguard:TAG)
	$(PACK_IMAGE) -name '$(IMAGE)' -push $(abspath $(IMAGE_PROGRAMS))

$(HELM_PREFIX)/bin/helm:
	micromamba create --yes --quiet --prefix '$(HELM_PREFIX)' --override-channels --channel conda-forge kubernetes-helm=$(HELM_VERSION)

manifest: $(HELM) ## Generate deploy/kubernetes/portguard.yaml from the chart, and copy the alert rules and the CRDs into it
	cp deploy/monitoring/alerts.yaml deploy/kubernetes/crds.yaml deploy/helm/portguard/
	HELM='$(HELM)' $(GO) test -tags chart -count=1 -run '^TestManifestMatchesTheChart$$' ./test/chart -update

test-chart: $(HELM) ## Check the chart, the plain manifest and the image builder
	HELM='$(HELM)' $(GO) test -tags chart -count=1 ./test/chart
	$(GO) test -C tools/image -count=1 .

# For very large programs that have little to do.
IN_HASTE := -gcflags 'all=-N -l -dwarf=false' -gcflags std= -ldflags '-s -w'

$(CLUSTER_BUILT)/metrics-server: tools/metrics-server/go.mod
	GOGC=400 $(GO) build -C tools/metrics-server $(IN_HASTE) -o $@ sigs.k8s.io/metrics-server/cmd/metrics-server

cluster-programs: $(HELM) kube-programs
	$(MAKE) image IMAGE=localhost/portguard:dev IMAGE_ARCHES=amd64 IMAGE_FILE=$(CLUSTER_BUILT)/portguard.tar
	$(GO) build -ldflags '-s -w' -o $(CLUSTER_BUILT)/workload ./test/cluster/workload
	$(PACK_IMAGE) -name localhost/workload:test -out $(CLUSTER_BUILT)/workload.tar $(CLUSTER_BUILT)/workload

CLUSTER_TEST = $(AS_ROOT) CGO_ENABLED=0 'GOFLAGS=$(GOFLAGS)' 'KUBE_BIN=$(KUBE_BIN)' 'PORTGUARD_VM_CACHE=$(PORTGUARD_VM_CACHE)' \
	'PORTGUARD_APT_SOURCES=$(PORTGUARD_APT_SOURCES)' $(GO) test -C test/cluster -tags cluster -v -built '$(CLUSTER_BUILT)' -helm '$(HELM)' \
	$(if $(HOLD),-hold)

# RUN=helm, which CI runs, does without compiling metrics-server.
test-cluster: cluster-programs $(if $(filter helm,$(RUN)),,$(CLUSTER_BUILT)/metrics-server) ## Run the image and the chart on a real kubelet, in a qemu guest (RUN=)
	$(CLUSTER_TEST) -timeout 60m -run 'TestCluster/($(RUN))'

FLANNEL_VERSION := v0.28.11
FLANNEL         := $(CLUSTER_BUILT)/flannel-$(FLANNEL_VERSION)

# Flannel is built in a copy of its module, without the backends that need Tencent's SDK or cgo.
$(FLANNEL)/flanneld:
	$(GO) mod download github.com/flannel-io/flannel@$(FLANNEL_VERSION)
	rm -rf '$(FLANNEL)' && mkdir -p '$(CLUSTER_BUILT)'
	cp -r --no-preserve=mode "$$($(GO) env GOMODCACHE)/github.com/flannel-io/flannel@$(FLANNEL_VERSION)" '$(FLANNEL)'
	sed -i -E '/backend.(tencentvpc|udp)/d' '$(FLANNEL)/main.go'
	$(GO) build -C '$(FLANNEL)' -buildvcs=false -o install-conf ./cmd/install_conf
	GOGC=400 $(GO) build -C '$(FLANNEL)' -buildvcs=false $(IN_HASTE) -o $@ .

test-kubeadm: cluster-programs $(CLUSTER_BUILT)/metrics-server $(FLANNEL)/flanneld ## Run the chart on two guests, with kubeadm, Flannel and kube-proxy (DEFAULT_DENY=1)
	ln -sf $(abspath dist/image/amd64/portguard) $(CLUSTER_BUILT)/kubectl-portguard
	$(CLUSTER_TEST) -timeout 3h -run '^TestKubeadm$$' -flannel '$(FLANNEL)' $(if $(DEFAULT_DENY),-default-deny)
