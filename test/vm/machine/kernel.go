package machine

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

// Kernel is one of Debian's kernels.
type Kernel struct {
	// Name is how tests and `make test-vm KERNEL=` call it.
	Name string
	// Arch is the architecture, which Go and Debian spell alike.
	Arch string
	// Package is the meta package that depends on the newest build.
	Package string
}

// The kernels that portguard is tested on. 6.1 has no TCX, so it takes the clsact path.
var (
	Linux61  = Kernel{"6.1", "amd64", "linux-image-cloud-amd64"}
	Linux612 = Kernel{"6.12", "amd64", "linux-image-6.12-cloud-amd64"}
	LinuxARM = Kernel{"arm64", "arm64", "linux-image-6.12-cloud-arm64"}
	Kernels  = []Kernel{LinuxARM, Linux61, Linux612}
)

// Fetch returns a folder with the kernel as vmlinuz, and its modules under lib/modules.
func (k Kernel) Fetch(t testing.TB) string {
	t.Helper()
	return Cached(t, "linux-"+k.Name, k, func(dir string) {
		unpack(t, k.Arch, dir, func(run apt) {
			depends := run("apt-cache", "depends", k.Package)
			image := regexp.MustCompile(`linux-image-\d+\.\d+\.\d+\S*`).FindString(depends)
			if image == "" {
				t.Fatalf("%s depends on no kernel:\n%s", k.Package, depends)
			}
			run("apt-get", "download", image)
		})
		// Decompressing is slow under emulation, so it is done here.
		Tool(t, dir, "find", "lib/modules", "-name", "*.ko.xz", "-exec", "unxz", "{}", "+")
		version := kernelVersion(t, dir)
		Tool(t, dir, "depmod", "--basedir", dir, version)
		check(t, os.Rename(filepath.Join(dir, "boot", "vmlinuz-"+version), filepath.Join(dir, "vmlinuz")))
	})
}

func kernelVersion(t testing.TB, dir string) string {
	t.Helper()
	entries, err := os.ReadDir(filepath.Join(dir, "lib", "modules"))
	check(t, err)
	return entries[0].Name()
}

// wantedModules is networking and virtio. The rest would only make booting slower.
var wantedModules = regexp.MustCompile(`^kernel/(arch/.*/crypto|crypto|lib|drivers/virtio|` +
	`net/(8021q|bridge|ipv4|ipv6|netfilter|netlink|packet|sched|sctp|unix|xfrm)|` +
	`drivers/net/(bonding|ipvlan|vxlan|wireguard))/|^kernel/drivers/net/[^/]*$|/(virtio[^/]*|overlay)\.ko$`)

// moduleFiles lists, relative to the fetched kernel in dir, the wanted modules and all that modprobe needs for them.
func moduleFiles(t testing.TB, dir string) []string {
	t.Helper()
	base := filepath.Join("lib", "modules", kernelVersion(t, dir))
	files := strings.Fields(Tool(t, dir, "find", "lib", "-type", "d", "-o", "-name", "modules.*"))
	dependencies, err := os.ReadFile(filepath.Join(dir, base, "modules.dep"))
	check(t, err)
	for line := range strings.Lines(string(dependencies)) {
		module, needs, _ := strings.Cut(line, ":")
		if wantedModules.MatchString(module) {
			for _, file := range append(strings.Fields(needs), module) {
				files = append(files, filepath.Join(base, file))
			}
		}
	}
	return files
}
