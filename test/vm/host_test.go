//go:build vm

package vm

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"portguard/internal/lab/labtest"
	"portguard/internal/policy"
	"portguard/test/vm/machine"
)

// hostExtras make the guest an ordinary server. Each part of the test starts the services that it needs.
var hostExtras = machine.Extras{
	Packages: []string{"docker.io", "ufw", "firewalld", "fail2ban", "python3-systemd", "nginx-light", "rpm", "sudo", "rsync"},
	Setup: `systemctl --root=. disable docker.service docker.socket firewalld.service fail2ban.service nginx.service
chroot . useradd --create-home --password '' admin
echo 'admin ALL=(ALL) NOPASSWD: ALL' >etc/sudoers.d/admin
`,
}

const (
	webPort    = 80
	denyPolicy = guardingPolicy + "  - {name: public, ports: [ssh, http], allow: [any]}\ndefault: drop\n"
)

// TestHost has portguard as the firewall of a whole server. Its parts share a guest, and each can run alone.
func TestHost(t *testing.T) {
	bootHost(t).checkHost(t)
}

func (s server) checkHost(t *testing.T) {
	for _, part := range []struct {
		name string
		run  func(server, *testing.T)
	}{
		{"how-to", server.followHowTo},
		{"docker", server.besideDocker},
		{"fail2ban", server.fail2ban},
		{"ansible", server.ansible},
		{"ufw", server.besideUFW},
		{"firewalld", server.besideFirewalld},
		{"rpm", server.rpm},
	} {
		t.Run(part.name, func(t *testing.T) {
			t.Cleanup(func() { s.reset(t) })
			part.run(s, t)
		})
	}
}

func bootHost(t *testing.T) server {
	config := machine.Config{
		Kernel: machine.Linux612, MemoryMiB: 2048, CPUs: 1, Files: t.TempDir(), Extras: hostExtras,
		CommandLine: "apparmor=0 systemd.default_timeout_start_sec=600",
	}
	copyKit(t, config, "helper", "portguard_1.0.0_amd64.deb", "portguard-1.0.0-1.x86_64.rpm")
	w := newWire(t)
	s := server{machine.BootServer(t, config, w.Namespace), w}
	s.Run(t, "dpkg --install "+kitDir+"/*.deb; systemctl enable --now nginx")
	s.connects(t, outsider.to("tcp", webPort))
	s.pinNeighbours(t)
	return s
}

func copyKit(t *testing.T, config machine.Config, names ...string) {
	t.Helper()
	dir := filepath.Join(config.Files, kitDir)
	labtest.Check(t, os.MkdirAll(dir, 0o755))
	machine.Tool(t, *kit, "cp", append(names, dir)...)
}

// reset leaves the guest with no policy and no other firewall, after showing what a failure left.
func (s server) reset(t *testing.T) {
	if t.Failed() {
		out, err := s.Try("journalctl --lines 80; portguard status || true; portguard drops || true", nil)
		t.Log(out, err)
	}
	s.Run(t, `if command -v portguard; then systemctl stop portguard; portguard remove; fi
		rm -f /etc/portguard/*; nft flush ruleset`)
}

// atEnd runs a script when the test ends.
func (s server) atEnd(t *testing.T, script string) {
	t.Cleanup(func() { s.Run(t, script) })
}

// listen serves the guarded port until the test ends.
func (s server) listen(t *testing.T) {
	t.Helper()
	s.write(t, "/etc/systemd/system/listener.service", listenerUnit)
	s.Run(t, "systemctl enable --now listener")
	s.atEnd(t, "systemctl disable --now listener")
	s.isOpen(t)
}

func (s server) enforce(t *testing.T) {
	t.Helper()
	s.write(t, configPath, denyPolicy)
	s.Run(t, "systemctl start portguard")
}

// await is labtest.Eventually for what takes an emulated machine minutes.
func await(t *testing.T, check func() error) {
	t.Helper()
	deadline := time.Now().Add(5 * time.Minute)
	for err := check(); err != nil; err = check() {
		if time.Now().After(deadline) {
			t.Fatal(err)
		}
		time.Sleep(2 * time.Second)
	}
}

func (s server) awaitSuccess(t *testing.T, script string) {
	t.Helper()
	await(t, func() error {
		_, err := s.Try(script, nil)
		return err
	})
}

// rpm installs the .rpm with Debian's rpm, whose empty database does not know that there is a /bin/sh.
func (s server) rpm(t *testing.T) {
	s.listen(t)
	install := "rpm --upgrade --nodeps --replacepkgs " + kitDir + "/*.rpm"
	wantText(t, s.Run(t, "dpkg --purge portguard; "+install), "enforces nothing")
	s.Run(t, "systemctl is-enabled portguard portguard-restore; rpm --verify --nodeps portguard")
	wantText(t, s.Run(t, "rpm --query --configfiles portguard"), "/etc/fail2ban/action.d/portguard.conf")
	s.enforce(t)
	s.staysGuarded(t, func() {
		s.Run(t, install)
		s.awaitBothLayers(t)
	})
	s.Run(t, "rpm --erase portguard; test -s "+configPath)
	s.holdsNothing(t)
}

// TestARMPackage installs the arm64 .deb in a guest that has dpkg and no systemd.
func TestARMPackage(t *testing.T) {
	config := machine.Config{Kernel: machine.LinuxARM, CPUs: 1, Files: t.TempDir()}
	machine.Tool(t, "", "cp", "--archive", machine.Programs(t, "arm64", "dpkg")+"/.", config.Files)
	goBuild(t, config.Kernel, "build", "-o", filepath.Join(config.Files, "usr/local/bin")+"/", "./test/vm/helper")
	copyKit(t, config, "portguard_1.0.0_arm64.deb")
	n := bootWith(t, config)
	// dpkg looks for an ldconfig, which this package does not need.
	n.Run(t, "mkdir -p /var/log; dpkg --force-bad-path --install "+kitDir+"/*.deb")
	wantText(t, n.Run(t, "uname -m; portguard version"), "aarch64", "1.0.0")
	n.guard(t, "", policy.TC, policy.Nftables)
	n.Run(t, "dpkg --force-bad-path --remove portguard")
	n.isOpen(t)
}
