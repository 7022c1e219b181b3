package main

import (
	"archive/tar"
	"bytes"
	"debug/elf"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/validate"
)

const localName = "localhost/portguard:dev"

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

// program writes the smallest ELF file for a machine, with one segment.
func program(t *testing.T, machine elf.Machine, segment elf.ProgType) string {
	header := elf.Header64{Machine: uint16(machine), Version: 1, Phoff: 64, Phentsize: 56, Phnum: 1}
	copy(header.Ident[:], elf.ELFMAG+"\x02\x01\x01")
	file := must(binary.Append(nil, binary.LittleEndian, header))
	file = must(binary.Append(file, binary.LittleEndian, elf.Prog64{Type: uint32(segment)}))
	path := filepath.Join(t.TempDir(), "portguard")
	check(os.WriteFile(path, file, 0o600))
	return path
}

func programs(t *testing.T) []string {
	return []string{program(t, elf.EM_X86_64, elf.PT_LOAD), program(t, elf.EM_AARCH64, elf.PT_LOAD)}
}

// privateRegistry serves a registry that asks for a password, and returns its address.
func privateRegistry(t *testing.T) string {
	store := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if user, password, _ := r.BasicAuth(); user != "me" || password != "secret" {
			w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		store.ServeHTTP(w, r)
	}))
	t.Cleanup(server.Close)
	return server.Listener.Addr().String()
}

func logIn(t *testing.T, address, password string) {
	dir := t.TempDir()
	t.Setenv("DOCKER_CONFIG", dir)
	config := fmt.Appendf(nil, `{"auths": {%q: {"username": "me", "password": %q}}}`, address, password)
	check(os.WriteFile(filepath.Join(dir, "config.json"), config, 0o600))
}

func TestPushedImageHoldsEachProgramAndNothingElse(t *testing.T) {
	address := privateRegistry(t)
	o := options{name: address + "/team/portguard:1.0", push: true, programs: programs(t)}
	logIn(t, address, "wrong")
	if err := run(o, io.Discard); err == nil || !strings.Contains(err.Error(), "docker login") {
		t.Fatalf("with a wrong password: %v", err)
	}
	logIn(t, address, "secret")
	if err := run(o, io.Discard); err != nil {
		t.Fatal(err)
	}

	for i, arch := range []string{"amd64", "arm64"} {
		image := must(remote.Image(must(name.NewTag(o.name)),
			remote.WithAuthFromKeychain(authn.DefaultKeychain), remote.WithPlatform(v1.Platform{OS: "linux", Architecture: arch})))
		config := must(image.ConfigFile())
		if config.Architecture != arch {
			t.Errorf("the image for %s says %s", arch, config.Architecture)
		}
		files := tar.NewReader(mutate.Extract(image))
		header := must(files.Next())
		for header.Typeflag == tar.TypeDir {
			header = must(files.Next())
		}
		if "/"+header.Name != config.Config.Entrypoint[0] || header.Mode != 0o755 {
			t.Errorf("%s has mode %o, and the entry point is %q", header.Name, header.Mode, config.Config.Entrypoint)
		}
		if !bytes.Equal(must(io.ReadAll(files)), must(os.ReadFile(o.programs[i]))) {
			t.Errorf("the image for %s holds another program", arch)
		}
		if extra, _ := files.Next(); extra != nil {
			t.Errorf("the image also holds %s", extra.Name)
		}
	}
}

func TestArchiveIsReproducibleAndValid(t *testing.T) {
	dir := t.TempDir()
	first, second := filepath.Join(dir, "first.tar"), filepath.Join(dir, "new", "second.tar")
	check(run(options{name: localName, out: first, programs: programs(t)}, io.Discard))
	later := programs(t)
	check(run(options{name: localName, out: second, programs: []string{later[1], later[0]}}, io.Discard))
	if !bytes.Equal(must(os.ReadFile(first)), must(os.ReadFile(second))) {
		t.Error("two builds differ")
	}

	check(exec.Command("tar", "-C", dir, "-xf", first).Run())
	top := must(layout.ImageIndexFromPath(dir))
	if err := validate.Index(top); err != nil {
		t.Error(err)
	}
	if got := must(top.IndexManifest()).Manifests[0].Annotations["io.containerd.image.name"]; got != localName {
		t.Errorf("the archive imports as %q", got)
	}
}

func TestDockerfileDescribesTheSameImage(t *testing.T) {
	config := must(must(buildImage("portguard", nil, "amd64", "")).ConfigFile()).Config
	dockerfile := string(must(os.ReadFile("../../Dockerfile")))
	for _, want := range []string{
		"ENTRYPOINT " + string(must(json.Marshal(config.Entrypoint))),
		"CMD " + string(must(json.Marshal(config.Cmd))),
		"ENV " + strings.Join(config.Env, " "),
		"COPY --from=build /portguard " + config.Entrypoint[0],
	} {
		if !strings.Contains(dockerfile, "\n"+want+"\n") {
			t.Errorf("the Dockerfile lacks the line %s", want)
		}
	}
}

func TestMistakesAreRefused(t *testing.T) {
	good := programs(t)
	for want, o := range map[string]options{
		"REGISTRY/REPOSITORY:TAG": {name: "portguard", programs: good},
		"your own registry":       {name: localName, push: true, programs: good},
		"at least one":            {name: localName},
		"second program":          {name: localName, programs: []string{good[0], good[0]}},
		"GOOS=linux":              {name: localName, programs: []string{"go.mod"}},
		"CGO_ENABLED=0":           {name: localName, programs: []string{program(t, elf.EM_X86_64, elf.PT_INTERP)}},
		"only amd64 and arm64":    {name: localName, programs: []string{program(t, elf.EM_RISCV, elf.PT_LOAD)}},
	} {
		o.out = filepath.Join(t.TempDir(), "image.tar")
		if err := run(o, io.Discard); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
		if _, err := os.Stat(o.out); err == nil {
			t.Errorf("%s: an archive was written", want)
		}
	}
}
