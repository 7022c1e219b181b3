// Image packs static Linux programs into one multi-arch OCI image, with no container daemon.
// The same programs always give the same bytes.
//
//	image -name registry.example/portguard:1.0 [-version V] [-layer TAR] [-out FILE] [-push] PROGRAM...
package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"os"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote"
)

type options struct {
	name, version, layer, out string
	push                      bool
	programs                  []string
}

func main() {
	var o options
	flag.StringVar(&o.name, "name", "", "the image's `NAME`, as REGISTRY/REPOSITORY:TAG")
	flag.StringVar(&o.version, "version", "", "the `VERSION` for the image's labels")
	flag.StringVar(&o.layer, "layer", "", "add the files in this `TAR`, such as the libraries of a program that is not static")
	flag.StringVar(&o.out, "out", "", "write an OCI archive to this `FILE`")
	flag.BoolVar(&o.push, "push", false, "push to the registry in the name, with the credentials of `docker login`")
	flag.Parse()
	o.programs = flag.Args()
	if err := run(o, os.Stdout); err != nil {
		fmt.Fprintln(os.Stderr, "image:", err)
		os.Exit(2)
	}
}

func run(o options, stdout io.Writer) error {
	// Strict, so that a bare name is never taken for one on Docker Hub.
	tag, err := name.NewTag(o.name, name.StrictValidation)
	if err != nil {
		return fmt.Errorf("%q is not of the form REGISTRY/REPOSITORY:TAG: %w", o.name, err)
	}
	if o.push && tag.RegistryStr() == "localhost" {
		return fmt.Errorf("%s is a local name; to push, give a name in your own registry: make image-push IMAGE=REGISTRY/portguard:TAG", o.name)
	}
	if o.out == "" && !o.push {
		return errors.New("nothing to do: give -out, -push or both")
	}
	index, err := buildIndex(o.programs, o.version, o.layer)
	if err != nil {
		return err
	}
	digest, err := index.Digest()
	if err != nil {
		return err
	}
	if o.out != "" {
		if err := writeArchive(o.out, o.name, index); err != nil {
			return fmt.Errorf("write %s: %w", o.out, err)
		}
		fmt.Fprintf(stdout, "wrote %s@%s to %s\n", o.name, digest, o.out)
	}
	if o.push {
		if err := remote.WriteIndex(tag, index, remote.WithAuthFromKeychain(authn.DefaultKeychain)); err != nil {
			return fmt.Errorf("push %s (credentials come from `docker login` or `podman login`): %w", o.name, err)
		}
		fmt.Fprintf(stdout, "pushed %s@%s\n", o.name, digest)
	}
	return nil
}
