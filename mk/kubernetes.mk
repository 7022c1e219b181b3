# The image, the chart and their tests; see docs/kubernetes.md.

IMAGE        ?= localhost/portguard:dev
IMAGE_ARCHES ?= amd64 arm64
HELM         ?= helm

PACK_IMAGE = $(GO) run -C tools/image . -name '$(IMAGE)' -version '$(VERSION)'
IMAGE_PROGRAMS = $(IMAGE_ARCHES:%=$(CURDIR)/dist/image/%/portguard)

.PHONY: image-programs image image-push manifest

image-programs:
	for arch in $(IMAGE_ARCHES); do \
		GOOS=linux GOARCH=$$arch $(GO) build -ldflags '$(LDFLAGS)' -o dist/image/$$arch/portguard ./cmd/portguard || exit; \
	done

image: image-programs ## Build dist/portguard-image.tar, an OCI image for amd64 and arm64 (IMAGE=)
	$(PACK_IMAGE) -out $(CURDIR)/dist/portguard-image.tar $(IMAGE_PROGRAMS)

image-push: image-programs ## Push that image to your registry (IMAGE=REGISTRY/portguard:TAG)
	$(PACK_IMAGE) -push $(IMAGE_PROGRAMS)
