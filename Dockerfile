# The same image as `make image`, for those who build with Docker or Podman:
#   docker buildx build --platform linux/amd64,linux/arm64 -t REGISTRY/portguard:TAG --push .
FROM --platform=$BUILDPLATFORM docker.io/library/golang:1.26 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY cmd cmd
COPY internal internal
COPY deploy/systemd deploy/systemd
ARG TARGETARCH
ARG VERSION=unknown
RUN CGO_ENABLED=0 GOARCH=$TARGETARCH go build -trimpath -ldflags "-s -w -X main.version=$VERSION" -o /portguard ./cmd/portguard

FROM scratch
ARG VERSION=unknown
LABEL org.opencontainers.image.title=portguard org.opencontainers.image.version=$VERSION
COPY --from=build /portguard /usr/bin/portguard
ENV PATH=/usr/bin
ENTRYPOINT ["/usr/bin/portguard"]
CMD ["run"]
