package machine

import (
	"os"
	"path/filepath"
	"testing"
)

// aptSources returns the host's list of Debian 12 mirrors, without its third-party lists.
func aptSources(t testing.TB) string {
	t.Helper()
	if path := os.Getenv("PORTGUARD_APT_SOURCES"); path != "" {
		return path
	}
	for _, path := range []string{"/etc/apt/sources.list.d/debian.sources", "/etc/apt/sources.list"} {
		if _, err := os.Stat(path); err == nil {
			return path
		}
	}
	t.Fatal("found no apt sources: set PORTGUARD_APT_SOURCES to a sources file for Debian 12")
	return ""
}

// Programs returns a folder with the files of some of Debian's packages, and of all that they need.
func Programs(t testing.TB, arch string, packages ...string) string {
	t.Helper()
	return Cached(t, "programs-"+arch, packages, func(dir string) {
		unpack(t, arch, dir, func(run apt) {
			run("apt-get", append([]string{"install", "--yes", "--download-only"}, packages...)...)
		})
		Tool(t, dir, "sh", "-c", "rm -rf usr/share usr/lib/*/gconv usr/lib/*/perl-base")
	})
}

// apt runs apt-get or apt-cache, and returns its output.
type apt func(program string, args ...string) string

// unpack extracts into root the packages that download fetches. The apt that it is given has
// a state of its own, in which nothing is installed, so the host's packages are left alone.
func unpack(t testing.TB, arch, root string, download func(apt)) {
	t.Helper()
	state := filepath.Join(cacheDir(t), "apt-"+arch)
	defer lock(t, state).Close()
	debs := t.TempDir()
	WriteFile(t, filepath.Join(state, "status"), "", 0o644)
	check(t, os.MkdirAll(filepath.Join(state, "lists", "partial"), 0o755))
	var options []string
	for _, option := range []string{
		"Dir::State=" + state,
		"Dir::State::status=" + filepath.Join(state, "status"),
		"Dir::Cache=" + state,
		"Dir::Cache::pkgcache=pkgcache.bin",
		"Dir::Cache::archives=" + debs,
		"Dir::Etc::SourceList=" + aptSources(t),
		"Dir::Etc::SourceParts=-",
		"APT::Architecture=" + arch,
		"APT::Architectures::=" + arch,
		"APT::Install-Recommends=false",
		"Acquire::Retries=3",
	} {
		options = append(options, "-o", option)
	}
	run := func(program string, args ...string) string {
		t.Helper()
		return Tool(t, debs, program, append(args, options...)...)
	}
	run("apt-get", "update")
	download(run)
	files, err := filepath.Glob(filepath.Join(debs, "*.deb"))
	check(t, err)
	for _, file := range files {
		Tool(t, "", "dpkg-deb", "--extract", file, root)
	}
}
