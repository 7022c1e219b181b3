// Package demo shows the guard working in throw-away namespaces, and checks every line that it prints.
package demo

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"

	"portguard/internal/lab"
	"portguard/internal/policy"
)

const kubeletPort = 10255

// policyFile takes the fast path and the rule's allow list.
const policyFile = `version: 1
fastPath: %s
zones:
  cluster: [10.0.0.0/24, "fd00::/64"]
  monitoring: [203.0.113.9, "2001:db8:bad::9"]
rules:
  - {name: kubelet, ports: [10255], allow: [%s]}
`

// Run tells the story on out, with binary as the portguard command. It stops at the first step that
// does not behave, or when ctx ends, and either way leaves nothing behind.
func Run(ctx context.Context, binary string, out io.Writer) (err error) {
	if os.Geteuid() != 0 {
		return errors.New("the demo makes network namespaces, which needs root: run `sudo portguard demo`")
	}
	s := &stage{binary: binary, out: out}
	defer func() { err = errors.Join(err, s.close()) }()
	if err := s.build(); err != nil {
		return fmt.Errorf("set up the demo: %w", err)
	}
	s.sayf("A node, a cluster member and an outsider, in throw-away network namespaces.")
	for i, step := range s.steps() {
		s.sayf("\n%d. %s", i+1, step.title)
		for _, action := range step.actions {
			if err := action(ctx); ctx.Err() != nil {
				return errors.New("the demo was interrupted")
			} else if err != nil {
				return fmt.Errorf("step %d failed: %w%s", i+1, err, s.daemonLog())
			}
		}
	}
	s.sayf("\nEvery step behaved. This machine's own network was not touched.")
	return nil
}

type action = func(context.Context) error

type step struct {
	title   string
	actions []action
}

func (s *stage) steps() []step {
	outsider := visitor{"outsider", s.net.Outsider, s.net.Node.Addrs()}
	member := visitor{"member", s.net.Member, s.net.Node.Addrs()}
	localhost := visitor{"the node", s.net.Node, loopback}
	return []step{
		{"Unguarded, the kubelet's read-only port answers anyone.", []action{
			s.served(outsider),
		}},
		{"`portguard run` closes it to all but the cluster.", []action{
			s.write(policy.TC, "cluster"), s.showPolicy, s.startDaemon, s.awaitPolicy(policy.TC), s.followEvents,
			s.dropped(outsider, "tc"), s.served(member), s.served(localhost),
		}},
		{"The file is edited to `allow: [cluster, monitoring]`, and the daemon follows.", []action{
			s.write(policy.TC, "cluster, monitoring"), s.awaitPolicy(policy.TC),
			s.served(outsider),
		}},
		{"Back to `allow: [cluster]`, with `fastPath: none`: nftables does the job alone.", []action{
			s.write(policy.NoFastPath, "cluster"), s.awaitPolicy(policy.NoFastPath),
			s.dropped(outsider, "nftables"), s.served(member),
		}},
		{"It follows an edit too: `allow: [monitoring]` swaps the two.", []action{
			s.write(policy.NoFastPath, "monitoring"), s.awaitPolicy(policy.NoFastPath),
			s.served(outsider), s.dropped(member, "nftables"),
		}},
		{"Killing the daemon opens nothing.", []action{
			s.killDaemon, s.dropped(member, "nftables"),
		}},
		{"`portguard remove` does.", []action{
			s.remove, s.served(member),
		}},
	}
}

// visitor is a machine that asks for the kubelet's port.
type visitor struct {
	name string
	*lab.Host
	targets []netip.Addr
}

var loopback = []netip.Addr{netip.MustParseAddr("127.0.0.1"), netip.IPv6Loopback()}
