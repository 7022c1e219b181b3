//go:build vm

package vm

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"portguard/internal/policy"
	"portguard/test/vm/machine"
)

// node is a guest with the portguard command, a listener on the guarded port, and a virtio card.
type node struct {
	*machine.Shell
	wire
}

// TestNode runs the command against traffic from outside the guest, and on kernels that lack a layer.
// It leaves out arm64, where it would cost a second build of the whole command.
func TestNode(t *testing.T) {
	t.Parallel()
	for _, k := range selectedKernels(t) {
		if k.Arch != "amd64" {
			continue
		}
		t.Run(k.Name+"/capable", func(t *testing.T) {
			t.Parallel()
			n := bootNode(t, k)
			steps(t, []step{
				{"tc", n.alone(policy.TC, "")},
				{"native XDP", n.alone(policy.XDP, " xdp ")},
			})
		})
		t.Run(k.Name+"/limited", func(t *testing.T) {
			t.Parallel()
			// A card that cannot switch its offloads off cannot do XDP.
			n := bootNode(t, k, "ctrl_guest_offloads=off")
			// Only until nftables is first used can its modules be taken away.
			steps(t, []step{
				{"no nfnetlink", n.withoutModule("nfnetlink")},
				{"no nftables", n.withoutModule("nf_tables")},
				{"neither layer", n.withNeitherLayer},
				{"eBPF refused", n.withoutEBPF},
				{"XDP refused", n.withoutXDP},
			})
		})
	}
}

func bootNode(t *testing.T, k machine.Kernel, cardOptions ...string) node {
	config := machine.Config{Kernel: k, Files: t.TempDir()}
	goBuild(t, k, "build", "-o", filepath.Join(config.Files, "usr/local/bin")+"/", "./cmd/portguard", "./test/vm/helper")
	return bootWith(t, config, cardOptions...)
}

// bootWith is bootNode for a guest whose files hold the helper already.
func bootWith(t *testing.T, config machine.Config, cardOptions ...string) node {
	machine.WriteFile(t, filepath.Join(config.Files, "etc/portguard/config.yaml"), guardingPolicy, 0o644)
	w := newWire(t)
	config.Plug(t, w.Namespace, cardOptions...)
	n := node{machine.BootShell(t, config), w}
	n.Run(t, fmt.Sprintf(`modprobe virtio_net
		ip link set eth0 up
		ip address add %s/24 dev eth0
		ip address add %s/64 dev eth0 nodad
		ip route add default via %s
		ip route add default via %s`, machine.Guest4, machine.Guest6, machine.Peer4, machine.Peer6))
	n.startHelper(t, fmt.Sprint("echo ", guardedPort))
	n.isOpen(t)
	return n
}

// startHelper runs test/vm/helper until the test ends.
func (n node) startHelper(t *testing.T, arguments string) {
	t.Helper()
	pid := strings.TrimSpace(n.Run(t, `log=$(mktemp)
		helper `+arguments+` >$log 2>&1 &
		until [ -s $log ]; do sleep 0.1; done
		grep -qx ready $log || { cat $log; exit 1; }
		echo $!`))
	t.Cleanup(func() { n.Run(t, "kill "+pid+"; while [ -e /proc/"+pid+" ]; do sleep 0.1; done") })
}

// hideModule makes the kernel one that was built without the module, until the test ends.
func (n node) hideModule(t *testing.T, name string) {
	t.Helper()
	path := strings.TrimSpace(n.Run(t, "[ ! -e /sys/module/"+name+" ]; find /lib/modules -name "+name+".ko"))
	n.Run(t, "mv "+path+" /tmp/hidden.ko")
	t.Cleanup(func() { n.Run(t, "mv /tmp/hidden.ko "+path) })
}

// guard applies the policy and checks that it is enforced by the given layers, and no others.
// It returns what apply printed, and the status.
func (n node) guard(t *testing.T, flags string, hook policy.FastPath, fallback policy.Fallback) (string, status) {
	t.Helper()
	printed := n.Run(t, "portguard apply "+flags)
	t.Log(printed)
	n.isGuarded(t)
	s := readStatus(t, n)
	if !s.Ready || s.on("eth0").FastPath != hook || s.Fallback != fallback || len(s.Rules) != 1 || s.Rules[0].Dropped == 0 {
		t.Errorf("want it ready with %s, fallback %s, and drops counted; got %+v", hook, fallback, s)
	}
	return printed, s
}

func (n node) unguard(t *testing.T) {
	t.Helper()
	n.Run(t, "portguard remove")
	n.isOpen(t)
}

// alone tests a hook with no fallback behind it. linkText is what `ip link` shows of it.
func (n node) alone(hook policy.FastPath, linkText string) func(*testing.T) {
	return func(t *testing.T) {
		n.guard(t, fmt.Sprintf("--fast-path %s --fallback none", hook), hook, policy.NoFallback)
		wantText(t, n.Run(t, "ip link show eth0"), linkText)
		n.unguard(t)
	}
}

func (n node) withoutModule(name string) func(*testing.T) {
	return func(t *testing.T) {
		n.hideModule(t, name)
		printed, _ := n.guard(t, "", policy.TC, policy.NoFallback)
		wantText(t, printed, "warning", "nftables")
		n.unguard(t)
	}
}

func (n node) withNeitherLayer(t *testing.T) {
	n.hideModule(t, "nf_tables")
	n.startHelper(t, "refuse-bpf")
	printed := n.Run(t, "portguard apply || echo exit status $?")
	t.Log(printed)
	wantText(t, printed, "exit status 2", "nftables", "BPF")
	n.isOpen(t)
}

func (n node) withoutEBPF(t *testing.T) {
	n.startHelper(t, "refuse-bpf")
	printed, _ := n.guard(t, "", policy.NoFastPath, policy.Nftables)
	wantText(t, printed, "warning", "BPF")
	n.unguard(t)
}

func (n node) withoutXDP(t *testing.T) {
	_, s := n.guard(t, "--fast-path xdp --fallback none", policy.TC, policy.NoFallback)
	wantText(t, s.on("eth0").Reason, "refuses xdp")
	n.unguard(t)
}
