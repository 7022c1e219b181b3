//go:build vm

package vm

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"portguard/internal/lab/labtest"
)

// neighbour is a program that writes netfilter rules of its own.
type neighbour struct {
	// start, reload and restart are scripts.
	start, reload, restart string
	// works checks that the neighbour does its job.
	works func()
	// isFirewall is set if it drops the web port, which the policy allows.
	isFirewall bool
}

// beside checks that portguard and the neighbour leave each other's rules alone, whatever either goes through.
func (s server) beside(t *testing.T, n neighbour) {
	const (
		ourHandle  = "nft --handle list table inet portguard | sed -n 1p"
		theirRules = "nft --stateless list ruleset | sed '/^table inet portguard/,/^}/d'"
	)
	s.enforce(t)
	s.scanSeesFirewall(t, false)
	ours := s.Run(t, ourHandle)
	s.keepsOut(t, outsiderRoutes, 200*time.Millisecond, func() {
		for _, script := range []string{n.start, n.reload, n.restart} {
			s.Run(t, script)
			n.works()
			s.reaches(t, memberRoutes)
		}
	})
	s.awaitBothLayers(t)
	if now := s.Run(t, ourHandle); now != ours {
		t.Errorf("portguard's table had to be made again: it was %q, and is %q", ours, now)
	}
	s.scanSeesFirewall(t, n.isFirewall)

	theirs := s.Run(t, theirRules)
	unharmed := func(script string) {
		s.Run(t, script)
		if now := s.Run(t, theirRules); now != theirs {
			t.Errorf("%s changed the neighbour's rules from\n%s\nto\n%s", script, theirs, now)
		}
	}
	unharmed("systemctl stop portguard; portguard remove")
	// So it was portguard that kept the outsider out.
	s.isOpen(t)
	unharmed("systemctl start portguard")
	s.staysGuarded(t, func() { unharmed("systemctl reload portguard; systemctl restart portguard") })
	n.works()
}

func (s server) scanSeesFirewall(t *testing.T, want bool) {
	t.Helper()
	out := s.Run(t, "portguard scan 2>&1")
	if t.Log(out); strings.Contains(strings.ToLower(out), "another firewall") != want {
		t.Errorf("whether scan names another firewall should be %t", want)
	}
}

// startDocker is a script that starts Docker, and makes an image of the helper.
const startDocker = "systemctl enable --now docker; tar -C " + kitDir + " -c helper | docker import - helper\n"

// runEcho is a script that starts a container whose echo server is published on the ports.
func runEcho(name string, ports ...uint16) string {
	var publish string
	for _, port := range ports {
		publish += fmt.Sprintf(" -p %d:7 -p %[1]d:7/udp", port)
	}
	return "docker run --detach --restart always --name " + name + publish + " helper /helper echo 7\n"
}

const stopDocker = "docker ps --all --quiet | xargs -r docker rm --force; systemctl disable --now docker.socket docker containerd"

// goesOut returns a check that a container reaches a server beyond the host.
func (s server) goesOut(t *testing.T, container string) func() {
	const port = 7007
	labtest.Echo(t, s.Namespace, "tcp", port)
	labtest.Echo(t, s.Namespace, "udp", port)
	return func() {
		t.Helper()
		s.awaitSuccess(t, fmt.Sprintf("docker exec %s /helper reach %s", container, netip.AddrPortFrom(member.v4, port)))
	}
}

func (s server) besideDocker(t *testing.T) {
	s.atEnd(t, stopDocker)
	s.beside(t, neighbour{
		start:   startDocker + runEcho("private", guardedPort),
		reload:  "systemctl reload docker",
		restart: "systemctl restart docker",
		works:   s.goesOut(t, "private"),
	})
}

// dropsWeb waits until the other firewall keeps the outsider from the web server.
func (s server) dropsWeb(t *testing.T) {
	t.Helper()
	for _, r := range outsider.to("tcp", webPort) {
		await(t, func() error {
			if s.dial(r) == nil {
				return fmt.Errorf("%s: the other firewall lets it in", r)
			}
			return nil
		})
	}
}

func (s server) besideUFW(t *testing.T) {
	s.listen(t)
	s.connects(t, outsider.to("tcp", webPort))
	s.atEnd(t, "ufw disable")
	s.beside(t, neighbour{
		start:      fmt.Sprintf("ufw allow 22/tcp; ufw allow %d; ufw --force enable", guardedPort),
		reload:     "ufw reload",
		restart:    "systemctl restart ufw",
		works:      func() { s.dropsWeb(t) },
		isFirewall: true,
	})
}

func (s server) besideFirewalld(t *testing.T) {
	s.listen(t)
	s.connects(t, outsider.to("tcp", webPort))
	s.write(t, "/etc/firewalld/zones/public.xml", fmt.Sprintf(
		`<zone><service name="ssh"/><port port="%d" protocol="tcp"/><port port="%[1]d" protocol="udp"/></zone>`, guardedPort))
	s.atEnd(t, "systemctl stop firewalld")
	s.beside(t, neighbour{
		start:   "systemctl start firewalld",
		reload:  "systemctl reload firewalld",
		restart: "systemctl restart firewalld",
		works: func() {
			// systemctl returns before the rules are in.
			s.awaitSuccess(t, "firewall-cmd --state")
			s.dropsWeb(t)
		},
		isFirewall: true,
	})
}
