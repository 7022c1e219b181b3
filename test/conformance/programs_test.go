package conformance

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/policy"
)

// office is a node that gets its addresses from a router, with a server behind that on a link of a smaller MTU.
//
//	container ── node ── router ── server
type office struct {
	*node
	router, server, container *lab.Namespace
	dir                       string
}

const (
	leased4, leased6 = "192.168.1.50", "fd01::50"
	narrowMTU        = 1300
)

var routerAddresses, serverAddresses = []string{"192.168.1.1", "fd01::1"}, []string{"198.51.100.2", "2001:db8:1::2"}

func newOffice(t *testing.T, l layers) *office {
	t.Helper()
	o := &office{
		node:   newNode(t, labtest.Namespace(t), l, labtest.BPFFS(t)),
		router: labtest.Namespace(t), server: labtest.Namespace(t), container: labtest.Namespace(t), dir: t.TempDir(),
	}
	forwarding := []string{"net.ipv4.ip_forward=1", "net.ipv6.conf.all.forwarding=1"}
	unlimitedICMP := []string{"net.ipv4.icmp_ratelimit=0", "net.ipv6.icmp.ratelimit=0"}
	o.must(o.Sysctl(forwarding...), o.router.Sysctl(slices.Concat(forwarding, unlimitedICMP)...), o.server.Sysctl(unlimitedICMP...),
		lab.Veth(o.Namespace, "eth0", o.router, "lan0"), lab.Veth(o.server, "eth0", o.router, "wan0"), lab.Veth(o.container, "eth0", o.Namespace, lab.PodLink),
		o.Address("eth0", "10.0.0.5/32"), // XDP waits for an address.
		o.Address(lab.PodLink, "172.17.0.1/16", "fd17::1/64"),
		o.container.Address("eth0", "172.17.0.2/16", "fd17::2/64"),
		o.container.Route("eth0", "172.17.0.1", "0.0.0.0/0"), o.container.Route("eth0", "fd17::1", "::/0"),
		o.router.Address("lan0", "192.168.1.1/24", "fd01::1/64"), o.router.Address("wan0", "198.51.100.1/24", "2001:db8:1::1/64"),
		o.server.Address("eth0", "198.51.100.2/24", "2001:db8:1::2/64"),
		o.server.Route("eth0", "198.51.100.1", "0.0.0.0/0"), o.server.Route("eth0", "2001:db8:1::1", "::/0"))
	for ns, name := range map[*lab.Namespace]string{o.router: "wan0", o.server: "eth0"} {
		link, err := ns.Link(name)
		o.must(err, ns.Netlink.LinkSetMTU(link, narrowMTU))
	}
	return o
}

// confined runs a program that can write only to the directory in $0, and cannot set the clock or the host's name.
const confined = `mount --bind "$0" "$0" && cd "$0" && mount -o remount,bind,ro / && exec setpriv --bounding-set -sys_time "$@"`

// program is a real client or server, whose output is shown if the test fails.
type program struct {
	*lab.Process
	t   *testing.T
	log string
}

func (o *office) start(ns *lab.Namespace, name string, args ...string) program {
	o.t.Helper()
	log := labtest.Keep(o.t, func() (*os.File, error) { return os.CreateTemp(o.dir, name) })
	cmd := exec.CommandContext(o.t.Context(), "unshare",
		append([]string{"--mount", "--uts", "sh", "-c", confined, o.dir, labtest.NeedProgram(o.t, name)}, args...)...)
	cmd.Stdout, cmd.Stderr = log, log
	p := program{labtest.Start(o.t, ns, cmd), o.t, log.Name()}
	o.t.Cleanup(func() {
		if o.t.Failed() {
			o.t.Logf("%s %q printed:\n%s", name, args, p.output())
		}
	})
	return p
}

func (p program) output() string {
	text, _ := os.ReadFile(p.log)
	return string(text)
}

// prints waits for the texts, in that order.
func (p program) prints(texts ...string) program {
	p.t.Helper()
	labtest.Eventually(p.t, func() error {
		rest := p.output()
		for _, text := range texts {
			var found bool
			if _, rest, found = strings.Cut(rest, text); !found {
				return fmt.Errorf("%q was not printed", text)
			}
		}
		return nil
	})
	return p
}

func (o *office) dnsmasq(ns *lab.Namespace, args ...string) {
	o.t.Helper()
	o.start(ns, "dnsmasq", append(args, "--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts", "--leasefile-ro")...).prints("started")
}

func (o *office) getsAddresses() {
	o.t.Helper()
	// The answers are broadcast, since one to an address that the node has yet to take is not judged.
	o.dnsmasq(o.router, "--port=0", "--no-ping", "--dhcp-authoritative", "--dhcp-broadcast", "--enable-ra",
		"--dhcp-range="+leased4+","+leased4, "--dhcp-range="+leased6+","+leased6+",slaac")

	// Unlike dhclient's, this client's sockets lie behind the guard.
	const obtained = "lease of " + leased4 + " obtained"
	client := o.start(o.Namespace, "busybox", "udhcpc", "-f", "-i", "eth0", "-s", "/bin/true").prints(obtained)
	o.must(o.Address("eth0", leased4+"/24"), o.Route("eth0", routerAddresses[0], "0.0.0.0/0"))
	o.reapply()
	// The client loses an answer that comes before it has closed the socket that asked, so it may have to ask again.
	var asked time.Time
	labtest.Eventually(o.t, func() error {
		if strings.Contains(client.output(), "sending renew to server "+routerAddresses[0]+"\nudhcpc: "+obtained) {
			return nil
		}
		if time.Since(asked) > time.Second {
			asked = time.Now()
			o.must(client.Cmd.Process.Signal(syscall.SIGUSR1))
		}
		return errors.New("the lease was not renewed")
	})

	// Starting IPv6 afresh makes the kernel ask for a router.
	const eth0 = "net.ipv6.conf.eth0."
	o.must(o.Sysctl(eth0+"disable_ipv6=1", eth0+"accept_ra=2", eth0+"router_solicitations=-1", eth0+"disable_ipv6=0"), o.AwaitLink("eth0"))
	labtest.Eventually(o.t, func() error {
		if !slices.ContainsFunc(o.snapshot().Local, netip.MustParsePrefix("fd01::/64").Overlaps) {
			return errors.New("SLAAC gave no address")
		}
		return nil
	})
	o.reapply()
	o.must(os.WriteFile(filepath.Join(o.dir, "leases"), nil, 0o600))
	o.start(o.Namespace, "dhclient", "-6", "-d", "-cf", "/dev/null", "-sf", "/bin/true", "-lf", "leases", "--no-pid", "eth0").prints(leased6, "Bound to lease")
}

// reachesOut runs the clients that a host and a container have in common.
func (o *office) reachesOut(ns *lab.Namespace) {
	o.t.Helper()
	for i, server := range serverAddresses {
		o.start(ns, "ping", "-n", "-c1", "-W30", server).prints("1 received")
		o.start(ns, "traceroute", "-n", "-q1", "-N1", "-w30", server).prints(" "+routerAddresses[i]+" ", " "+server+" ")
		o.start(ns, "busybox", "nslookup", "-type=a", "www.example", server).prints("192.0.2.99")
		o.start(ns, "busybox", "wget", "-Y", "off", "-O-", "http://"+at(ip(server), 80).String()).prints("the page")
	}
}

func (o *office) serve() {
	o.t.Helper()
	o.must(os.WriteFile(filepath.Join(o.dir, "boot"), []byte("the image"), 0o644))
	o.dnsmasq(o.server, "--host-record=www.example,192.0.2.99", "--enable-tftp", "--tftp-root="+o.dir)
	o.start(o.server, "chronyd", "-d", "-x", "-u", "root", "local", "allow", "cmdport 0", "bindcmdaddress /", "pidfile server.pid").prints("Disabled control of system clock")
	web := &http.Server{ReadHeaderTimeout: lab.Patience, Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "the page") })}
	listener := labtest.Keep(o.t, func() (net.Listener, error) { return o.server.Listen(":80") })
	go func() { _ = web.Serve(listener) }()
}

func TestRealProgramsWorkUnderDefaultDrop(t *testing.T) {
	if inGuest {
		t.Skip("a guest lacks the programs")
	}
	eachLayer(t, func(t *testing.T, l layers) {
		o := newOffice(t, l)
		o.apply(byDefault("drop"))
		o.serve()
		o.getsAddresses()
		o.reachesOut(o.Namespace)
		for _, server := range serverAddresses {
			o.start(o.Namespace, "chronyd", "-Q", "-u", "root", "server "+server+" iburst maxsamples 1").prints("System clock wrong by")
			// The first learns the path's MTU, and the second goes and comes back in fragments.
			o.start(o.Namespace, "ping", "-n", "-c1", "-W30", "-Mdo", "-s1400", server).prints("mtu", fmt.Sprint(narrowMTU))
			o.start(o.Namespace, "ping", "-n", "-c1", "-W30", "-Mwant", "-s1400", server).prints("1 received")
		}
		o.masqueradeAll()
		o.reachesOut(o.container)
		if l.hasFallback() {
			o.helpTFTP()
			o.reapply()
			for _, server := range serverAddresses {
				o.start(o.Namespace, "busybox", "tftp", "-g", "-r", "boot", "-l", "-", server).prints("the image")
			}
		}
		o.countedNothingSince(nil)

		o.must(o.server.Send(at(ip(leased4), openPort)))
		labtest.Eventually(t, func() error {
			if o.countsSince(nil)[policy.DefaultRule].Dropped == 0 {
				return errors.New("the default drops nothing")
			}
			return nil
		})
	})
}
