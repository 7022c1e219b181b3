# The image, the chart and their tests; see docs/kubernetes.md.

IMAGE        ?= localhost/portguard:dev
IMAGE_ARCHES ?= amd64 arm64

# Helm comes from conda-forge (needs micromamba), once; or set HELM to the path of your own.
HELM_VERSION := 4.2.0
HELM_PREFIX  := $(CURDIR)/.cache/helm-$(HELM_VERSION)
HELM         ?= $(HELM_PREFIX)/bin/helm

PACK_IMAGE = $(GO) run -C tools/image . -name '$(IMAGE)' -version '$(VERSION)'
IMAGE_PROGRAMS = $(IMAGE_ARCHES:%=$(CURDIR)/dist/image/%/portguard)

.PHONY: image-programs image image-push manifest test-chart test-cluster

image-programs:
	for arch in $(IMAGE_ARCHES); do \
		GOOS=linux GOARCH=$$arch $(GO) build -ldflags '$(LDFLAGS)' -o dist/image/$$arch/portguard ./cmd/portguard || exit; \
	done

image: image-programs ## Build dist/portguard-image.tar, an OCI image for amd64 and arm64 (IMAGE=)
	$(PACK_IMAGE) -out $(CURDIR)/dist/portguard-image.tar $(IMAGE_PROGRAMS)

image-push: image-programs ## Push that image to your registry (IMAGE=REGISTRY/portguard:TAG)
	$(PACK_IMAGE) -push $(IMAGE_PROGRAMS)

$(HELM_PREFIX)/bin/helm:
	micromamba create --yes --quiet --prefix '$(HELM_PREFIX)' --override-channels --channel conda-forge kubernetes-helm=$(HELM_VERSION)

manifest: $(HELM) ## Generate deploy/kubernetes/portguard.yaml from the chart
	HELM='$(HELM)' $(GO) test -tags chart -count=1 -run '^TestManifestMatchesTheChart$$' ./test/chart -update

test-chart: $(HELM) ## Check the chart, the plain manifest and the image builder
	HELM='$(HELM)' $(GO) test -tags chart -count=1 ./test/chart
	$(GO) test -C tools/image .
