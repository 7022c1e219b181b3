package main

import (
	"archive/tar"
	"bytes"
	"debug/elf"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

var architectures = map[elf.Machine]string{elf.EM_X86_64: "amd64", elf.EM_AARCH64: "arm64"}

// buildIndex makes one image from each program, for the architecture that it was built for.
// layer names a tar of more files, or is empty.
func buildIndex(programs []string, version, layer string) (v1.ImageIndex, error) {
	if len(programs) == 0 {
		return nil, errors.New("name at least one program")
	}
	images := map[string]v1.Image{}
	for _, path := range programs {
		program, err := os.ReadFile(path)
		if err != nil {
			return nil, err
		}
		arch, err := architectureOf(program, layer != "")
		if err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
		if images[arch] != nil {
			return nil, fmt.Errorf("%s is a second program for %s", path, arch)
		}
		if images[arch], err = buildImage(filepath.Base(path), program, arch, version); err != nil {
			return nil, err
		}
		if layer != "" {
			if images[arch], err = addLayer(images[arch], layer); err != nil {
				return nil, err
			}
		}
	}
	var index v1.ImageIndex = empty.Index
	for _, arch := range slices.Sorted(maps.Keys(images)) {
		index = mutate.AppendManifests(index, mutate.IndexAddendum{
			Add:        images[arch],
			Descriptor: v1.Descriptor{Platform: &v1.Platform{OS: "linux", Architecture: arch}},
		})
	}
	return index, nil
}

func addLayer(image v1.Image, path string) (v1.Image, error) {
	layer, err := tarball.LayerFromFile(path, tarball.WithMediaType(types.OCILayer), tarball.WithCompressedCaching)
	if err != nil {
		return nil, err
	}
	return mutate.AppendLayers(image, layer)
}

func architectureOf(program []byte, hasLibraries bool) (string, error) {
	file, err := elf.NewFile(bytes.NewReader(program))
	if err != nil {
		return "", fmt.Errorf("not a Linux program (build it with GOOS=linux): %w", err)
	}
	if !hasLibraries && slices.ContainsFunc(file.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }) {
		return "", errors.New("dynamically linked, and the image has no libraries; build it with CGO_ENABLED=0")
	}
	arch, ok := architectures[file.Machine]
	if !ok {
		return "", fmt.Errorf("built for %s; only amd64 and arm64 are supported", file.Machine)
	}
	return arch, nil
}

// buildImage makes the image that the Dockerfile describes.
func buildImage(name string, program []byte, arch, version string) (v1.Image, error) {
	var files bytes.Buffer
	if err := writeTar(&files, 0o755, map[string][]byte{"usr/": nil, "usr/bin/": nil, "usr/bin/" + name: program}); err != nil {
		return nil, err
	}
	layer, err := tarball.LayerFromOpener(func() (io.ReadCloser, error) {
		return io.NopCloser(bytes.NewReader(files.Bytes())), nil
	}, tarball.WithMediaType(types.OCILayer), tarball.WithCompressedCaching)
	if err != nil {
		return nil, err
	}
	base := mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON)
	base, err = mutate.ConfigFile(base, &v1.ConfigFile{
		OS:           "linux",
		Architecture: arch,
		RootFS:       v1.RootFS{Type: "layers"},
		Config: v1.Config{
			Entrypoint: []string{"/usr/bin/" + name},
			Cmd:        []string{"run"},
			Env:        []string{"PATH=/usr/bin"},
			Labels:     map[string]string{"org.opencontainers.image.title": name, "org.opencontainers.image.version": version},
		},
	})
	if err != nil {
		return nil, err
	}
	return mutate.AppendLayers(base, layer)
}

// writeTar writes files in order of name, owned by root and with no date. A name that ends in a slash is a directory.
func writeTar(w io.Writer, mode int64, files map[string][]byte) error {
	archive := tar.NewWriter(w)
	for _, name := range slices.Sorted(maps.Keys(files)) {
		if err := archive.WriteHeader(&tar.Header{Name: name, Mode: mode, Size: int64(len(files[name]))}); err != nil {
			return err
		}
		if _, err := archive.Write(files[name]); err != nil {
			return err
		}
	}
	return archive.Close()
}
