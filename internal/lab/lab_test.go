package lab_test

import (
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"

	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
)

func threadNamespace() (string, error) { return os.Readlink("/proc/thread-self/ns/net") }

func TestEveryHostReachesTheNodeAndThePod(t *testing.T) {
	net := labtest.Topology(t)
	for _, network := range []string{"tcp", "udp"} {
		labtest.Echo(t, net.Node.Namespace, network, 7)
		labtest.Echo(t, net.Pod.Namespace, network, 7)
		for _, from := range []*lab.Host{net.Member, net.Outsider, net.Node} {
			for _, to := range append(net.Node.Addrs(), net.Pod.Addrs()...) {
				labtest.Check(t, from.Reach(network, netip.AddrPortFrom(to, 7), lab.Patience))
			}
		}
	}
}

func TestDoEntersAndLeaves(t *testing.T) {
	ns := labtest.Namespace(t)
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	before, err1 := threadNamespace()
	inside, err2 := lab.Get(ns, threadNamespace)
	after, err3 := threadNamespace()
	labtest.Check(t, err1, err2, err3)
	if inside == before || after != before {
		t.Errorf("the thread was in %s, then %s, then %s", before, inside, after)
	}
}

func TestCommandRunsInside(t *testing.T) {
	ns := labtest.Namespace(t)
	want, err := lab.Get(ns, threadNamespace)
	var got strings.Builder
	cmd := exec.CommandContext(t.Context(), labtest.NeedProgram(t, "readlink"), "/proc/self/ns/net")
	cmd.Stdout = &got
	labtest.Check(t, err, ns.Run(cmd))
	if strings.TrimSpace(got.String()) != want {
		t.Errorf("the command ran in %s, want %s", &got, want)
	}
	if err := ns.Run(exec.CommandContext(t.Context(), "/no/such/program")); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("running a missing program: %v", err)
	}
}

func TestTapCarriesWhatTheNamespaceSends(t *testing.T) {
	ns := labtest.Namespace(t)
	tun := labtest.Keep(t, func() (*lab.Tap, error) { return ns.Tun("tun0", "192.0.2.1/24", "2001:db8::1/64") })
	conn, err := ns.DialContext(t.Context(), "udp", "192.0.2.2:7")
	labtest.Check(t, err)
	_, err = conn.Write([]byte("hello"))
	labtest.Check(t, err, conn.Close())
	labtest.Eventually(t, func() error {
		packet := make([]byte, 1500)
		n, err := tun.Read(packet)
		if err == nil && !strings.HasSuffix(string(packet[:n]), "hello") {
			err = errors.New("read another packet")
		}
		return err
	})
}

func TestBPFFSLeavesNothing(t *testing.T) {
	labtest.NeedRoot(t)
	bpffs, err := lab.MountBPFFS()
	labtest.Check(t, err)
	labtest.Check(t, bpffs.Close())
	if _, err := os.Stat(bpffs.Path); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("after Close: %v", err)
	}
}
