//go:build vm

package vm

import (
	"errors"
	"flag"
	"fmt"
	"slices"
	"strings"
	"testing"

	"portguard/internal/lab/labtest"
	"portguard/internal/loader"
	"portguard/internal/policy"
	"portguard/test/vm/machine"
)

const (
	configPath   = "/etc/portguard/config.yaml"
	brokenPolicy = "version: 1\nzones: [cluster\n"
	// kitDir is where a server holds what `make server-kit` built.
	kitDir = "/opt/kit"
)

var kit = flag.String("kit", "../../dist/kit", "the directory that `make server-kit` built")

// listenerUnit serves the guarded port from before the network is up until after it is down.
var listenerUnit = fmt.Sprintf(`[Unit]
DefaultDependencies=no
Before=network-pre.target
[Service]
ExecStart=%s/helper echo %d
[Install]
WantedBy=sysinit.target
`, kitDir, guardedPort)

// server is a Debian machine under systemd, on which the package is installed.
type server struct {
	*machine.Server
	wire
}

// TestServer follows the package through its life in a qemu guest.
func TestServer(t *testing.T) {
	for _, k := range selectedKernels(t) {
		t.Run(k.Name, func(t *testing.T) {
			if k.Arch != "amd64" {
				t.Fatal("the systemd guest is amd64 only")
			}
			config := machine.Config{Kernel: k, CPUs: 1, Files: t.TempDir()}
			copyKit(t, config, "helper", "portguard_1.0.0_amd64.deb", "portguard_1.0.1_amd64.deb")
			w := newWire(t)
			server{machine.BootServer(t, config, w.Namespace), w}.check(t)
		})
	}
}

func (s server) check(t *testing.T) {
	steps(t, []step{
		{"the port starts open", s.prepare},
		{"installing enforces nothing", s.install},
		{"a policy closes the port", s.start},
		{"sandbox", s.sandbox},
		{"reload", s.reload},
		{"restart", s.opensNothing("systemctl restart portguard")},
		{"crash", s.crash},
		{"restart nftables", s.opensNothing("systemctl restart nftables")},
		{"restart nftables with no daemon", s.opensNothing(
			"systemctl stop portguard; systemctl restart nftables; sleep 1; systemctl start portguard")},
		{"upgrade", s.upgrade},
		{"reboot", s.reboot},
		{"boot with a broken policy", s.bootBroken},
		{"state on a network mount", s.networkState},
		{"remove", s.remove},
	})
}

func (s server) write(t *testing.T, path, text string) {
	t.Helper()
	_, err := s.Try("cat >"+path, strings.NewReader(text))
	labtest.Check(t, err)
}

func (s server) property(t *testing.T, unit, name string) string {
	t.Helper()
	return strings.TrimSpace(s.Run(t, "systemctl show --value --property "+name+" "+unit))
}

// awaitBothLayers waits until the kernel holds the policy in both layers, and returns the status.
func (s server) awaitBothLayers(t *testing.T) (found status) {
	t.Helper()
	labtest.Eventually(t, func() error {
		found = readStatus(t, s)
		slow := func(link loader.InterfaceStatus) bool { return link.FastPath != policy.TC }
		if !found.Ready || found.Fallback != policy.Nftables || len(found.Interfaces) == 0 || slices.ContainsFunc(found.Interfaces, slow) {
			return fmt.Errorf("not enforced by both layers: %+v\n%s", found, s.Run(t, "journalctl --boot --unit 'portguard*'"))
		}
		return nil
	})
	return found
}

// holdsNothing checks that neither the kernel nor the state directory has anything of portguard's.
func (s server) holdsNothing(t *testing.T) {
	t.Helper()
	labtest.Eventually(t, func() error {
		// systemd's own programs and maps are of other types, and it pins none.
		left := s.Run(t, `nft list tables | sed -n /portguard/p
			bpftool prog show | sed -En '/^[0-9]+: (sched_cls|xdp)/p'
			bpftool map show | sed -En '/^[0-9]+: (percpu|lru|ringbuf)/p'
			find /sys/fs/bpf -name 'portguard*'
			for link in $(ls /sys/class/net); do tc filter show dev $link ingress; done
			[ ! -e /var/lib/portguard ] || find /var/lib/portguard`)
		if left != "" {
			return fmt.Errorf("left behind:\n%s", left)
		}
		return nil
	})
	s.isOpen(t)
}

func (s server) prepare(t *testing.T) {
	s.write(t, "/etc/systemd/system/listener.service", listenerUnit)
	// Debian's nftables.service flushes every table when it starts, and when it stops.
	s.Run(t, "systemctl enable --now listener nftables")
	s.isOpen(t)
	s.pinNeighbours(t)
}

func (s server) install(t *testing.T) {
	wantText(t, s.Run(t, "dpkg --install "+kitDir+"/portguard_1.0.0_amd64.deb"), "enforces nothing")
	s.Run(t, `systemctl is-enabled portguard portguard-restore
		portguard check --config /usr/share/portguard/config.example.yaml
		zcat /usr/share/man/man8/portguard.8.gz | grep -q '^.TH PORTGUARD'
		bash -n /usr/share/bash-completion/completions/portguard
		ls /usr/share/zsh/vendor-completions/_portguard /usr/share/fish/vendor_completions.d/portguard.fish \
			/usr/share/portguard/policy.schema.json /etc/fail2ban/action.d/portguard.conf`)
	wantText(t, s.property(t, "portguard", "ActiveState"), "inactive")
	s.holdsNothing(t)
	// This is what a boot with no policy does.
	s.Run(t, "systemctl start portguard-restore")
	s.isOpen(t)
}

func (s server) start(t *testing.T) {
	s.write(t, configPath, guardingPolicy)
	s.Run(t, "systemctl start portguard")
	// The port is closed as soon as systemd calls the daemon started.
	s.staysGuarded(t, func() { t.Logf("%+v", s.awaitBothLayers(t)) })
}

func (s server) sandbox(t *testing.T) {
	// It fails above the threshold, which is in tenths.
	t.Log(s.Run(t, "systemd-analyze security --threshold=29 portguard >/tmp/score || { cat /tmp/score; exit 1; }; tail -n 1 /tmp/score"))
	fed := s.property(t, "portguard", "WatchdogTimestampMonotonic")
	labtest.Eventually(t, func() error {
		if s.property(t, "portguard", "WatchdogTimestampMonotonic") == fed {
			return errors.New("the daemon has not fed the watchdog")
		}
		return nil
	})
	s.Run(t, "curl --fail --silent --show-error http://127.0.0.1:9789/readyz")
}

func (s server) reload(t *testing.T) {
	s.staysGuarded(t, func() {
		s.write(t, configPath, brokenPolicy)
		s.Run(t, "! systemctl reload portguard")
		s.write(t, configPath, guardingPolicy+"  - {name: added, ports: [9100], allow: [cluster]}\n")
		s.Run(t, "systemctl reload portguard")
		labtest.Eventually(t, func() error {
			if found := s.awaitBothLayers(t); !found.InSync || len(found.Rules) != 2 {
				return fmt.Errorf("the added rule is not enforced: %+v", found)
			}
			return nil
		})
	})
	wantText(t, s.property(t, "portguard", "NRestarts"), "0")
}

func (s server) opensNothing(script string) func(*testing.T) {
	return func(t *testing.T) {
		s.staysGuarded(t, func() {
			s.Run(t, script)
			s.awaitBothLayers(t)
		})
	}
}

// replacesDaemon checks that the script opens nothing, and that another daemon runs after it.
func (s server) replacesDaemon(t *testing.T, script string) {
	before := s.property(t, "portguard", "InvocationID")
	s.staysGuarded(t, func() {
		s.Run(t, script)
		labtest.Eventually(t, func() error {
			if s.property(t, "portguard", "InvocationID") == before || s.property(t, "portguard", "SubState") != "running" {
				return errors.New("no new daemon is running")
			}
			return nil
		})
		s.awaitBothLayers(t)
	})
}

func (s server) crash(t *testing.T) {
	s.replacesDaemon(t, "systemctl kill --signal KILL portguard")
}

func (s server) upgrade(t *testing.T) {
	s.replacesDaemon(t, "dpkg --install "+kitDir+"/portguard_1.0.1_amd64.deb")
	wantText(t, s.Run(t, "/proc/"+s.property(t, "portguard", "MainPID")+"/exe version"), "1.0.1")
}

// slowState moves the state to a disk that is mounted late, as one that needs a check is.
func (s server) slowState(t *testing.T) {
	s.write(t, "/etc/systemd/system/slow-disk.service",
		"[Unit]\nDefaultDependencies=no\n[Service]\nType=oneshot\nRemainAfterExit=yes\nExecStart=sleep 3\n")
	s.Run(t, `systemctl stop portguard; mv /var/lib/portguard /srv/state; mkdir /var/lib/portguard
		echo '/srv/state /var/lib/portguard none bind,x-systemd.requires=slow-disk.service' >>/etc/fstab`)
}

func (s server) networkState(t *testing.T) {
	s.Run(t, `systemctl stop portguard; umount /var/lib/portguard; rmdir /var/lib/portguard; mv /srv/state /var/lib/portguard
		echo '/dev/sdz /var/lib/portguard ext4 _netdev' >/etc/fstab; systemctl daemon-reload`)
	wantText(t, s.Run(t, "portguard status"), "late-state")
	if found := s.Run(t, "systemd-analyze verify --man=no default.target 2>&1 || true"); strings.Contains(found, "cycle") {
		t.Errorf("the next boot would break:\n%s", found)
	}
	s.Run(t, ": >/etc/fstab; systemctl daemon-reload; systemctl start portguard")
}

func (s server) reboot(t *testing.T) {
	s.staysClosed(t, func() {
		s.Reboot(t)
		s.awaitBothLayers(t)
	})
	wantText(t, s.property(t, "portguard-restore", "SubState"), "exited")
	wantText(t, s.property(t, "portguard", "SubState"), "running")
}

func (s server) bootBroken(t *testing.T) {
	s.write(t, configPath, brokenPolicy)
	s.slowState(t)
	s.reboot(t)
	wantText(t, s.Run(t, "journalctl --boot --unit portguard-restore"), "Restored")
	if readStatus(t, s).InSync {
		t.Error("status says that the broken file is in the kernel")
	}
	wantText(t, s.Run(t, "journalctl --boot --unit portguard"), configPath+":")
}

func (s server) remove(t *testing.T) {
	t.Log(s.Run(t, "dpkg --remove portguard 2>&1"))
	s.holdsNothing(t)
	if left := s.Run(t, "find /etc/systemd -name 'portguard*'; pgrep -a portguard || true"); left != "" {
		t.Errorf("left behind:\n%s", left)
	}
	s.Run(t, "test -s "+configPath)
}
