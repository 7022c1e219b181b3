//go:build apiserver

package apiserver

import (
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
)

const (
	kubeletPort = 10250
	etcdPort    = 2380
	// overlayPort is a UDP port that only nodes may reach.
	overlayPort = 8472
	// dropWait is how long silence must last to count as a drop.
	dropWait = 300 * time.Millisecond

	followingPolicy = "{version: 1, kubernetes: {enabled: true}, profiles: [kubernetes, flannel]"
)

// joinPorts are those that a machine needs before it has a Node.
var joinPorts = []uint16{6443, 9345, 22623, 3988, 50001}

// machine is a lab topology with a line to the control plane, on which the real daemon runs.
type machine struct {
	*lab.Topology
	t      testing.TB
	name   string
	dir    string
	env    []string
	daemon *lab.Process
}

func machineOn(t testing.TB, topology *lab.Topology, name string) *machine {
	m := &machine{Topology: topology, t: t, name: name, dir: t.TempDir()}
	m.env = []string{
		"PORTGUARD_CONFIG=" + m.path("config.yaml"), "PORTGUARD_STATE_DIR=" + m.path("state"), "PORTGUARD_BPFFS=" + labtest.BPFFS(t),
		"PORTGUARD_NODE_NAME=" + name, "PORTGUARD_KUBECONFIG=" + kubeconfigOf(t, directToken),
	}
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("%s:\n%s", name, m.log())
		}
	})
	m.setPolicy("")
	return m
}

// newMachine returns thisNode, unguarded, having shown that outsiders reach its ports.
func newMachine(t testing.TB) *machine {
	m := machineOn(t, labtest.Topology(t), thisNode)
	labtest.Check(t, lab.Veth(m.Node.Namespace, "eth1", control, "node"))
	t.Cleanup(func() { labtest.Check(t, control.Delete("node")) })
	labtest.Check(t, m.Node.Address("eth1", "192.0.2.2/24"), control.Address("node", "192.0.2.254/24"))
	labtest.Echo(t, m.Node.Namespace, "tcp", append(joinPorts, kubeletPort, etcdPort)...)
	m.admits(m.Outsider, kubeletPort, etcdPort)
	return m
}

func (m *machine) path(name string) string { return filepath.Join(m.dir, name) }

func (m *machine) log() string {
	text, _ := os.ReadFile(m.path("log"))
	return string(text)
}

// setPolicy writes followingPolicy with more keys.
func (m *machine) setPolicy(more string) { m.writePolicy(followingPolicy + ", " + more + "}\n") }

func (m *machine) writePolicy(text string) {
	labtest.Check(m.t, os.WriteFile(m.path("new"), []byte(text), 0o600), os.Rename(m.path("new"), m.path("config.yaml")))
}

func (m *machine) command(args ...string) *exec.Cmd {
	cmd := exec.Command(labtest.Binary(m.t), args...)
	cmd.Env = m.env
	return cmd
}

func (m *machine) start(flags ...string) { m.startAs(m.command(append([]string{"run"}, flags...)...)) }

// subscribe has later commands take published members, with no right to anything else.
func (m *machine) subscribe() {
	m.env = append(m.env, "PORTGUARD_MEMBERS=published", "PORTGUARD_KUBECONFIG="+kubeconfigOf(m.t, daemonToken))
}

func (m *machine) startAs(cmd *exec.Cmd) {
	log := labtest.Keep(m.t, func() (*os.File, error) {
		return os.OpenFile(m.path("log"), os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o600)
	})
	cmd.Stdout, cmd.Stderr = log, log
	m.daemon = labtest.Start(m.t, m.Node.Namespace, cmd)
}

func (m *machine) stop() { labtest.Check(m.t, m.daemon.Stop(syscall.SIGTERM)) }

// portguard runs a command and returns all that it printed.
func (m *machine) portguard(args ...string) (string, error) {
	var output strings.Builder
	cmd := m.command(args...)
	cmd.Stdout, cmd.Stderr = &output, &output
	err := m.Node.Run(cmd)
	return output.String(), err
}

// statusShows waits until `status -o json` holds the phrase.
func (m *machine) statusShows(phrase string) {
	m.t.Helper()
	labtest.Eventually(m.t, func() error {
		if output, _ := m.portguard("status", "-o", "json"); !strings.Contains(output, phrase) {
			return fmt.Errorf("status lacks %s: %s", phrase, output)
		}
		return nil
	})
}

// hasGap waits until `status` lists the gap, or does not.
func (m *machine) hasGap(name string, want bool) {
	m.t.Helper()
	labtest.Eventually(m.t, func() error {
		output, _ := m.portguard("status", "-o", "json")
		return equal("the gap "+name+" in "+output, strings.Contains(output, `"name": "`+name+`"`), want)
	})
}

// expect runs a command, and checks its exit status and that it prints the phrase.
func (m *machine) expect(status int, phrase string, args ...string) {
	m.t.Helper()
	output, err := m.portguard(args...)
	if exit, failed := errors.AsType[*exec.ExitError](err); failed && exit.ExitCode() == status {
		err = nil
	} else if err == nil && status != 0 {
		err = errors.New("it succeeded")
	}
	if err != nil || !strings.Contains(output, phrase) {
		m.t.Fatalf("%s: want status %d and %q, got %v:\n%s", args, status, phrase, err, output)
	}
}

// besiege has the outsider and the member send datagrams to a port that is for nodes, until the test ends.
// The test fails if the outsider is ever answered, or one datagram of the member's is not.
func (m *machine) besiege(port uint16) {
	var siege sync.WaitGroup
	m.t.Cleanup(siege.Wait)
	for _, address := range m.Node.Addrs() {
		to := netip.AddrPortFrom(address, port)
		repeat := func(check func() error) {
			siege.Go(func() {
				for ; m.t.Context().Err() == nil; time.Sleep(10 * time.Millisecond) {
					if err := check(); err != nil {
						m.t.Error(err)
						return
					}
				}
			})
		}
		repeat(func() error { return m.Member.Reach("udp", to, lab.Patience) })
		repeat(func() error {
			return equal("the outsider reaches "+to.String(), m.Outsider.Reach("udp", to, 50*time.Millisecond) == nil, false)
		})
	}
}

// openUDP serves a port, and shows that the outsider reaches it while nothing guards it.
func (m *machine) openUDP(port uint16) {
	m.t.Helper()
	labtest.Echo(m.t, m.Node.Namespace, "udp", port)
	for _, address := range m.Node.Addrs() {
		labtest.Check(m.t, m.Outsider.Reach("udp", netip.AddrPortFrom(address, port), lab.Patience))
	}
}

func (m *machine) metric(name string) (float64, error) {
	response, err := m.Node.HTTPClient().Get("http://127.0.0.1:9789/metrics")
	if err != nil {
		return 0, err
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	if err != nil {
		return 0, err
	}
	return valueIn(text, name)
}

// valueIn finds a number by its name in Prometheus' text format, or in /proc/PID/status.
func valueIn(text []byte, name string) (float64, error) {
	for line := range strings.Lines(string(text)) {
		if words := strings.Fields(line); len(words) > 1 && words[0] == name {
			return strconv.ParseFloat(words[1], 64)
		}
	}
	return 0, errors.New("no value for " + name)
}

func (m *machine) metricBecomes(name string, want float64) {
	m.t.Helper()
	labtest.Eventually(m.t, func() error {
		got, err := m.metric(name)
		return errors.Join(err, equal(name, got, want))
	})
}

func (m *machine) becomesReady() {
	m.t.Helper()
	m.metricBecomes("portguard_ready", 1)
}

// admits waits until a host reaches the ports, over both IP versions.
func (m *machine) admits(from *lab.Host, ports ...uint16) {
	m.t.Helper()
	for _, port := range ports {
		for _, address := range m.Node.Addrs() {
			labtest.Eventually(m.t, func() error { return from.Reach("tcp", netip.AddrPortFrom(address, port), dropWait) })
		}
	}
}

// drops waits until a host gets no answer on the port, over either IP version.
func (m *machine) drops(from *lab.Host, port uint16) {
	m.t.Helper()
	for _, address := range m.Node.Addrs() {
		labtest.Eventually(m.t, func() error {
			if err := from.Reach("tcp", netip.AddrPortFrom(address, port), dropWait); !os.IsTimeout(err) {
				return errors.Join(fmt.Errorf("%s is not dropped on %s port %d", from.V4, address, port), err)
			}
			return nil
		})
	}
}

func addresses(h *lab.Host) []string { return []string{h.V4.String(), h.V6.String()} }

// join gives the machine and its member their Nodes.
func (m *machine) join() {
	create(m.t, nodesPath, node(thisNode, append(addresses(m.Node), "10.244.1.0/24", "fd00:244:0:1::/64")...))
	create(m.t, nodesPath, node("member", addresses(m.Member)...))
}
