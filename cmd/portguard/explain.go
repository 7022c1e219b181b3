package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"portguard/internal/advise"
	"portguard/internal/agent"
	"portguard/internal/console"
	"portguard/internal/host"
	"portguard/internal/inventory"
	"portguard/internal/members/kube"
	"portguard/internal/policy"
	"portguard/internal/policy/config"
	"portguard/internal/state"
	"portguard/internal/wording"
)

func (a *app) explainCommand() *cobra.Command {
	var from, to, port, link string
	cmd := &cobra.Command{
		Use:   "explain --from IP --port PORT",
		Short: "Say what happens to a packet, and which rule and zone decide that",
		Long: `Say what happens to a packet that opens a connection to this node, and which rule and
zone decide that. It judges the policy in the kernel; with --config it judges that
file, and needs no privileges. --to names the address dialled; with another node's,
it judges what a pod sends there through this one. The exit status is 1 if the packet is dropped.`,
		Example: `  sudo portguard explain --from 203.0.113.9 --port 10255/tcp
  portguard explain --config new.yaml --from 10.9.0.4 --port 9100 --interface eth1
  sudo portguard explain --from 10.244.1.7 --to 10.0.0.6 --port 2379`,
		Args: noArguments,
		RunE: func(cmd *cobra.Command, _ []string) error {
			packet, err := parsePacket(from, port, link)
			if err == nil {
				packet.Destination, err = parseDestination(to, packet.Source)
			}
			if err != nil {
				return usageError(cmd, err)
			}
			ofFile := a.namesFile() || a.cluster != nil
			loaded, err := a.policyToExplain(cmd.Context(), ofFile)
			if err != nil {
				return err
			}
			snapshot, err := host.Read()
			if err != nil {
				return err
			}
			if err := a.checkInterface(packet.Interface, loaded.Ruleset, snapshot, ofFile); err != nil {
				return err
			}
			question := advise.Question{Packet: packet}
			question.Published, _ = inventory.Published(snapshot) // It only adds to the answer, and needs privileges.
			if question.Ban, err = a.node().BanOn(packet.Source); err != nil && !errors.Is(err, fs.ErrPermission) {
				a.stderr.Warnf("bans are left out: %v", err)
			}
			answer := advise.Explain(loaded.Ruleset, snapshot, question)
			answer.Notes = append(answer.Notes, a.notesOnMembers(cmd.Context(), loaded, ofFile)...)
			if err := a.show(answer, func() { a.printAnswer(answer) }); err != nil || answer.Verdict != policy.Drop {
				return err
			}
			return errNo
		},
	}
	cmd.Flags().StringVar(&from, "from", "", "the packet's source `IP`")
	cmd.Flags().StringVar(&to, "to", "", "its destination `IP` (default: this node)")
	cmd.Flags().StringVar(&port, "port", "", "its destination `PORT`, such as 10255/tcp, 4789/udp, ssh, ping or ip-proto-4")
	cmd.Flags().StringVar(&link, "interface", "", "the `NAME` of the interface on which it arrives")
	return a.withClusterFlag(a.withOutputFlag(cmd))
}

func parsePacket(from, port, link string) (policy.Packet, error) {
	if from == "" || port == "" {
		return policy.Packet{}, errors.New("give both --from and --port")
	}
	source, err := netip.ParseAddr(strings.Trim(from, " []"))
	if err != nil {
		return policy.Packet{}, fmt.Errorf("--from takes one address, such as 203.0.113.9, not %q", from)
	}
	all, err := config.ParsePorts(port)
	if err != nil {
		return policy.Packet{}, fmt.Errorf("--port: %w", err)
	}
	ports := all[0]
	if slices.Equal(all, policy.Ping) && source.Is6() {
		ports = all[1]
	}
	if ports.Protocol.HasPorts() && (len(all) > 1 || ports.First != ports.Last) {
		return policy.Packet{}, fmt.Errorf("--port takes one port, not %s", all)
	}
	packet := policy.Packet{Source: source.WithZone(""), Protocol: ports.Protocol, Port: ports.First, Interface: cmp.Or(link, source.Zone())}
	if packet.Protocol == policy.UDP && packet.Port == dhcpClientPort {
		packet.SourcePort = dhcpServerPort
	}
	return packet, nil
}

const dhcpServerPort, dhcpClientPort = 67, 68

// checkInterface refuses a name that can only be a typo. A file may be meant for another host, and a `via` for a link that comes later.
func (a *app) checkInterface(name string, rs *policy.Ruleset, snapshot *host.Snapshot, ofFile bool) error {
	if name == "" || snapshot.Named(name) != nil {
		return nil
	}
	inVia := slices.ContainsFunc(rs.IPSets, func(set policy.IPSet) bool { return policy.MatchesVia(set.Via, name) }) ||
		slices.ContainsFunc(rs.Rules, func(rule policy.Rule) bool { return policy.MatchesVia(rule.Via, name) })
	var names []string
	for _, link := range snapshot.Interfaces {
		names = append(names, link.Name)
	}
	problem := fmt.Sprintf("this host has no interface %q", name)
	if meant := wording.Closest(name, names); meant != "" && !inVia {
		problem += fmt.Sprintf(": did you mean %q?", meant)
	}
	if !ofFile && !inVia {
		return errors.New(problem)
	}
	a.stderr.Warnf("%s", problem)
	return nil
}

// parseDestination returns the zero address for no text.
func parseDestination(to string, source netip.Addr) (netip.Addr, error) {
	if to == "" {
		return netip.Addr{}, nil
	}
	destination, err := netip.ParseAddr(strings.Trim(to, " []"))
	if err != nil || destination.Is4() != source.Is4() {
		return netip.Addr{}, fmt.Errorf("--to takes one address of the same IP version as --from, not %q", to)
	}
	return destination.WithZone(""), nil
}

// stalenessGaps are those under which the members of the cluster may have changed unseen.
var stalenessGaps = []string{"no-daemon", "stale-pod-ranges", kube.NoteAPI, kube.NotePublication, kube.NotePodsUnread}

// notesOnMembers says why an answer may rest on old members.
func (a *app) notesOnMembers(ctx context.Context, loaded *state.Revision, ofFile bool) (notes []string) {
	switch {
	case len(loaded.Facts.Zones) == 0:
		return nil
	case ofFile:
		return []string{"The members of the cluster are those that were last saved"}
	}
	status, err := a.node().Status(ctx, a.source())
	if err != nil {
		return []string{fmt.Sprintf("There is no telling whether the members of the cluster are stale: %v", err)}
	}
	for _, gap := range status.Gaps {
		if slices.Contains(stalenessGaps, gap.Name) {
			notes = append(notes, fmt.Sprintf("The members of the cluster may be stale (%s): %s", gap.Name, gap.Detail))
		}
	}
	return notes
}

func (a *app) policyToExplain(ctx context.Context, ofFile bool) (*state.Revision, error) {
	if ofFile {
		return a.filePolicy()
	}
	loaded, err := a.kernelPolicy(ctx)
	if errors.Is(err, agent.ErrNothingEnforced) {
		return nil, fmt.Errorf("%w, or judge a file with --config", err)
	}
	if err != nil {
		return nil, fmt.Errorf("%w\nto judge a file instead of the kernel, use --config", err)
	}
	return loaded, nil
}

func (a *app) printAnswer(answer advise.Answer) {
	colours := map[policy.Action]console.Colour{policy.Pass: console.Green, policy.Audited: console.Yellow, policy.Drop: console.Red}
	a.stdout.Linef("%s: %s.", a.stdout.Paint(colours[answer.Verdict], string(answer.Verdict)), answer.Reason)
	for _, note := range answer.Notes {
		a.stdout.Linef("%s.", note)
	}
}
