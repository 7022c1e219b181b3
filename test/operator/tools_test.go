package operator_test

import (
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"portguard/internal/inventory"
	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
)

const kubeletPolicy = "{version: 1, zones: {cluster: [10.0.0.0/24]}, profiles: [kubernetes]}"

// handTo gives a socket to a process with that name, and to no other.
func (s *shell) handTo(name string, socket interface {
	File() (*os.File, error)
	Close() error
}) {
	s.t.Helper()
	file, path := labtest.Keep(s.t, socket.File), filepath.Join(s.dir, name)
	labtest.Check(s.t, os.Symlink("/bin/sh", path))
	cmd := exec.Command(path, "-c", "echo; read line")
	cmd.ExtraFiles = []*os.File{file}
	labtest.Keep(s.t, cmd.StdinPipe)
	started := labtest.Keep(s.t, cmd.StdoutPipe)
	labtest.Start(s.t, s.Node.Namespace, cmd)
	_, err := started.Read(make([]byte, 1))
	labtest.Check(s.t, err, socket.Close(), file.Close())
}

func (s *shell) listen(address string) *net.TCPListener {
	s.t.Helper()
	return labtest.Keep(s.t, func() (net.Listener, error) { return s.Node.Listen(address) }).(*net.TCPListener)
}

func TestScanBelievesTheKernelAndNotWhatIsSaved(t *testing.T) {
	s := newShell(t)
	s.listen(":10255")
	s.write(kubeletPolicy)
	s.run(0, "scan --config FILE").has("If applied")

	s.run(0, "apply --config FILE --fast-path none")
	s.run(0, "scan").has("In the kernel")
	s.run(1, "scan --config FILE --mode audit")
	s.nft("flush ruleset")
	s.run(1, "scan").has("No policy is in the kernel", "EXPOSED")
	s.run(0, "plan --config FILE").has("closed to all but cluster")

	s.run(0, "apply --config FILE")
	s.nft("flush ruleset")
	s.run(2, "scan").has("damaged", "portguard restore", `^10255/tcp .* unknown$`)
	s.run(0, "restore")
	s.run(0, "scan")
}

func TestPlanKnowsSSHOnAnyPortAndHonoursVia(t *testing.T) {
	s := newShell(t)
	listener := s.listen(":2222")
	labtest.Keep(t, func() (net.Conn, error) { return s.Member.DialContext(t.Context(), "tcp", "10.0.0.5:2222") })
	s.handTo("sshd-session", labtest.Keep(t, listener.AcceptTCP))
	policy := "{version: 1, zones: {admins: {cidrs: [10.0.0.0/24], via: eth0}}, rules: [{name: ssh, ports: [2222], allow: [admins]}]}"
	s.write(policy)
	s.run(0, "plan --config FILE").lacks("warning")

	labtest.Check(t, s.Node.Address("eth0", "198.51.100.5/24"))
	s.run(0, "plan --config FILE").has(`warning: .*"admins" are trusted on the public interface "eth0"`)

	s.write(strings.Replace(policy, "eth0", "eth1", 1))
	s.run(1, "plan --config FILE").has(`That includes SSH. Rule "ssh" drops 10.0.0.6: allow that address`)
	s.run(2, "apply --config FILE").has("SSH")
	var result struct{ Cuts []inventory.Cut }
	s.run(1, "plan --config FILE -o json").decode(&result)
	if len(result.Cuts) != 1 || !result.Cuts[0].SSH || result.Cuts[0].Process.Name != "sshd-session" || result.Cuts[0].Peer.Addr() != s.Member.V4 {
		t.Errorf("got %+v", result)
	}
	s.run(0, "scan").has("No policy is in the kernel")
}

func TestCheckWarnsOfForgeryOnlyWhereItCanHappen(t *testing.T) {
	s := newShell(t)
	ip := func(line string) {
		labtest.Check(t, s.Node.Run(exec.Command(labtest.NeedProgram(t, "ip"), strings.Fields(line)...)))
	}
	ip("link add wan up type veth peer name isp")
	ip("link set isp up")
	labtest.Check(t, s.Node.Address("wan", "198.51.100.5/24"))
	s.write(kubeletPolicy)
	s.run(0, "check --strict --config FILE").lacks("warning")
	ip("route add 10.0.0.128/25 dev wan")
	s.run(1, "check --strict --config FILE").has(`"cluster" are trusted on the public interface "wan"`)
}

func TestPlanSaysWhenItCannotKnowTheCluster(t *testing.T) {
	s := newShell(t)
	s.write("{version: 1, kubernetes: {enabled: true}, profiles: [kubernetes]}")
	s.run(0, "plan --config FILE").has("only saved members", "may cut more", "still open; audited")
}

func TestAProcessNameStaysText(t *testing.T) {
	s := newShell(t)
	s.handTo("k3s\x1b[2J\nmode: x", s.listen(":8080"))
	labtest.Keep(t, func() (net.Conn, error) { return s.Outsider.DialContext(t.Context(), "tcp", "10.0.0.5:8080") })
	s.write("{version: 1, rules: [{name: web, ports: [8080], allow: []}]}")
	for _, out := range []output{s.run(0, "scan"), s.run(1, "plan --config FILE"), s.run(0, "init --config FILE --overwrite"), s.run(0, "init --stdout")} {
		out.has(`k3s\\x1b\[2J\\nmode: x`).lacks("\x1b", "^mode: x")
	}
	s.run(0, "check --config FILE").has("in audit mode")
}

func TestAFileNameStaysText(t *testing.T) {
	s := newShell(t)
	file := filepath.Join(s.dir, "a\x1b[2J\u009b\r.yaml")
	named := func(cmd *exec.Cmd) { cmd.Args = append(cmd.Args, "--config", file) }
	check := func(status int, line string) {
		t.Helper()
		s.on(s.Node, status, line, named).has(`a\\x1b\[2J\\u009b\\r\.yaml`).lacks("\x1b", "\u009b", "\r")
	}
	check(2, "check")
	check(0, "init")
	check(2, "init")
	for text, status := range map[string]int{"version: 1\nmdoe: audit": 2, strings.Replace(kubeletPolicy, ".0/24", ".5/24", 1): 0} {
		labtest.Check(t, os.WriteFile(file, []byte(text), 0o644))
		for _, line := range []string{"check", "plan", "scan", "apply"} {
			check(status, line)
		}
	}
}

func TestPlanSaysWhetherAnythingChanges(t *testing.T) {
	s := newShell(t)
	s.write(kubeletPolicy)
	check := func(flags string, want bool) {
		t.Helper()
		var result struct{ Changed *bool }
		if s.run(0, "plan --config FILE -o json"+flags).decode(&result); result.Changed == nil || *result.Changed != want {
			t.Errorf("plan%s: want changed to be %t", flags, want)
		}
	}
	check("", true)
	s.run(0, "apply --config FILE")
	check("", false)
	check(" --mode audit", true)
	check(" --fast-path none", true)
}

func TestJSONHasNoNull(t *testing.T) {
	s := newShell(t)
	s.write(kubeletPolicy)
	check := func(h *lab.Host, line string) { s.on(h, 0, line+" -o json").decode(new(map[string]any)) }
	check(s.Node, "scan")
	check(s.Node, "plan --config FILE")
	s.listen(":22")
	s.run(0, "apply --config FILE")
	for _, line := range []string{"scan", "init --stdout", "plan --config FILE", "suggest"} {
		check(s.Node, line)
	}
	check(s.Member, "probe --config FILE --as cluster"+patient+"10.0.0.5")
}

func TestWithoutPrivileges(t *testing.T) {
	s := newShell(t)
	s.listen(":10255")
	binary, err := os.ReadFile(s.binary)
	s.binary = filepath.Join(s.dir, "portguard")
	// A child that another test forks while the copy is open for writing would keep it from running.
	syscall.ForkLock.RLock()
	labtest.Check(t, func() error { defer syscall.ForkLock.RUnlock(); return os.WriteFile(s.binary, binary, 0o755) }(),
		err, os.Chmod(s.dir, 0o755), os.Chmod(filepath.Dir(s.dir), 0o755))
	nobody := func(cmd *exec.Cmd) {
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
	}
	s.on(s.Node, 2, "scan", nobody).has(`^10255/tcp +\* +- .* unknown$`, "processes are not shown; run as root", "use --config")
	s.on(s.Node, 0, "scan --cluster 10.0.0.0/24", nobody).has(`^10255/tcp .* cluster$`)
	s.on(s.Node, 2, "plan --cluster 10.0.0.0/24", nobody).has("run as root")
	s.on(s.Node, 2, "init --config FILE", nobody).has("--stdout")
	s.on(s.Node, 0, "init --stdout", nobody).has("- kubernetes")
	s.on(s.Outsider, 1, "probe --cluster 10.0.0.0/24"+patient+"10.0.0.5", nobody).has("10255 .* open")
}

func TestBadInputNamesTheWayOut(t *testing.T) {
	s := newShell(t)
	s.write(kubeletPolicy)
	for line, want := range map[string]string{
		"probe":                                        "name at least one host",
		"probe --config FILE 10.0.0.0/24":              "no range",
		"probe --port 53/udp 10.0.0.5":                 "only TCP",
		"probe --port 1 --concurrency 0 10.0.0.5":      "--concurrency from 1",
		"probe --config FILE --as node 10.0.0.5":       `"nodes"`,
		"probe --config FILE --control 10250 10.0.0.5": "not expected to be closed",
		"plan --config FILE.absent":                    "portguard init",
		"init --config FILE/below":                     "name another file",
		"suggest --top -1":                             "0 or more",
		"scan eth0":                                    "only flags",
	} {
		s.on(s.Outsider, 2, line).has(want)
	}
}
