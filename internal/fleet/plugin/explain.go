package plugin

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"

	"portguard/internal/console"
	"portguard/internal/fleet"
	"portguard/internal/policy/config"
	"portguard/internal/wording"
)

func (a *app) explainCommand() *cobra.Command {
	e := explainer{app: a}
	var from string
	var format fleet.Format
	cmd := &cobra.Command{
		Use:   "explain --from SOURCE --port PORT [NODE...]",
		Short: "Say what each node does with a packet from a pod, a Node or an address",
		Long: `Say what each node does with a packet that opens a connection to it, and why.
A pod's packet is judged on its own node first, and then where it arrives: under the pod's
address and, as most network plugins masquerade it, under its node's.
The exit status is 1 if any node drops it.`,
		Example: `  kubectl portguard explain --from pod/monitoring/prometheus-0 --port 9100
  kubectl portguard explain --from node/worker-1 --port 2379 -l node-role.kubernetes.io/control-plane
  kubectl portguard explain --from 203.0.113.9 --port 10250 worker-1`,
		RunE: func(cmd *cobra.Command, nodes []string) (err error) {
			if from == "" || e.port == "" {
				return usageError(cmd, errors.New("give both --from and --port"))
			}
			if ports, err := config.ParsePorts(e.port); err != nil {
				return usageError(cmd, fmt.Errorf("--port: %w", err))
			} else if len(ports) > 1 || ports[0].First != ports[0].Last {
				return usageError(cmd, fmt.Errorf("--port takes one port, not the range %s", ports))
			}
			if e.cluster, err = a.connect(cmd.Context(), nodes); err != nil {
				return err
			}
			if e.sender, err = e.cluster.findSender(cmd.Context(), from); err != nil {
				return err
			}
			result := e.explain(cmd.Context())
			return cmp.Or(format.Show(a.stdout, result, func() { result.print(a.stdout, &format, len(e.cluster.chosen)) }), result.outcome())
		},
	}
	cmd.Flags().StringVar(&from, "from", "", "the `SOURCE`: an address, node/NAME or pod/NAMESPACE/NAME")
	cmd.Flags().StringVar(&e.port, "port", "", "the destination `PORT`, such as 10255/tcp, 4789/udp or ip-proto-4")
	cmd.Flags().StringVar(&e.link, "interface", "", "the `NAME` of the interface on which it arrives")
	format.AddFlag(cmd, fleet.Wide, fleet.JSON, fleet.YAML)
	return cmd
}

// sender is who sends the packet. One on its node's network counts as the node.
type sender struct {
	addresses []netip.Addr
	// home is nil for a bare address.
	home *node
	pod  bool
}

func (c *cluster) findSender(ctx context.Context, from string) (s sender, err error) {
	addr, notAddress := netip.ParseAddr(strings.Trim(from, " []"))
	parts := strings.Split(from, "/")
	kind := strings.TrimSuffix(strings.ToLower(parts[0]), "s")
	switch {
	case notAddress == nil:
		return sender{addresses: []netip.Addr{addr}}, nil
	case c.nodes[from] != nil, kind == "node" && len(parts) == 2:
		s.home, err = c.node(parts[len(parts)-1])
	case kind == "pod" && len(parts) == 2:
		s, err = c.findPod(ctx, c.namespace, parts[1])
	case kind == "pod" && len(parts) == 3:
		s, err = c.findPod(ctx, parts[1], parts[2])
	default:
		err = fmt.Errorf("give an address, node/NAME or pod/NAMESPACE/NAME, not %s", wording.Quote(from))
	}
	if err != nil {
		return s, fmt.Errorf("--from: %w", err)
	}
	if !s.pod {
		s.addresses = s.home.internalAddresses()
	}
	if len(s.addresses) == 0 {
		return s, fmt.Errorf("--from: %s has no address", from)
	}
	return s, nil
}

func (c *cluster) findPod(ctx context.Context, namespace, name string) (sender, error) {
	var pod corev1.Pod
	if err := c.client.Get().Namespace(namespace).Resource("pods").Name(name).Do(ctx).Into(&pod); err != nil {
		return sender{}, fmt.Errorf("in the namespace %s: %w", wording.Quote(namespace), err)
	}
	home := c.nodes[pod.Spec.NodeName]
	if home == nil || pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed {
		return sender{}, fmt.Errorf("the pod %s is not running on any Node", name)
	}
	return sender{addressesOf(&pod), home, !pod.Spec.HostNetwork}, nil
}

// answer is what some nodes do with a packet. Its texts are the first one's.
type answer struct {
	Verdict string     `json:"verdict"`
	From    netip.Addr `json:"from"`
	// Stage is empty for a packet that arrives as it was sent.
	Stage  string   `json:"stage"`
	Rule   string   `json:"rule"`
	Zone   string   `json:"zone"`
	Reason string   `json:"reason"`
	Notes  []string `json:"notes"`
	Nodes  []string `json:"nodes"`
}

const stageLeaving, stageMasqueraded = "as it leaves its node", "if masqueraded"

var (
	verdicts       = []string{"drop", "audit", "pass"}
	verdictColours = []console.Colour{console.Red, console.Yellow, console.Green}
)

type explanation struct {
	Answers []answer         `json:"answers"`
	Silent  []fleet.Standing `json:"silent"`
}

type explainer struct {
	*app
	cluster    *cluster
	sender     sender
	port, link string
	// homeTurn spares the pod's own node, which is asked about every other, within its container's memory limit.
	homeTurn    sync.Mutex
	homeFailure error
}

func (e *explainer) explain(ctx context.Context) explanation {
	byNode := map[*node][]answer{}
	var silent []fleet.Node
	askAll(e.app, e.cluster, func(n *node) (all []answer, err error) {
		for _, from := range e.sender.addresses {
			answers, err := e.follow(ctx, from, n)
			if err != nil {
				return nil, err
			}
			all = append(all, answers...)
		}
		return all, nil
	}, func(n *node, answers []answer, err error) {
		if byNode[n] = answers; err != nil {
			silent = append(silent, fleet.Node{Name: n.name, State: silence(err), Reason: err.Error()})
		}
	})
	result, places := explanation{Answers: []answer{}, Silent: fleet.Standings(silent)}, map[[6]string]int{}
	for _, n := range e.cluster.chosen {
		for _, a := range byNode[n] {
			key := [6]string{a.Verdict, a.From.String(), a.Stage, a.Rule, a.Zone, fleet.Gist(a.Reason, n.name)}
			if _, found := places[key]; !found {
				places[key], result.Answers = len(result.Answers), append(result.Answers, a)
			}
			alike := &result.Answers[places[key]]
			alike.Nodes = append(alike.Nodes, n.name)
		}
	}
	slices.SortStableFunc(result.Answers, func(a, b answer) int { return slices.Index(verdicts, a.Verdict) - slices.Index(verdicts, b.Verdict) })
	return result
}

// follow takes one address's packet to a node. A stage that changes nothing is left out.
func (e *explainer) follow(ctx context.Context, from netip.Addr, n *node) ([]answer, error) {
	home, link := e.sender.home, e.link
	if n == home && !e.sender.pod {
		link = cmp.Or(link, "lo")
	}
	arriving, err := e.judge(ctx, n, "", from, "--interface="+link)
	if err != nil || !e.sender.pod || n == home {
		return []answer{arriving}, err
	}
	answers := []answer{arriving}
	if to := n.addressLike(from); to.IsValid() && home.pod != nil {
		leaving, err := e.judgeLeaving(ctx, from, to)
		switch {
		case err != nil:
			return nil, err
		case leaving.Verdict == "drop":
			return []answer{leaving}, nil
		case leaving.Verdict != "pass":
			answers = append(answers, leaving)
		}
	}
	if mask := home.addressLike(from); mask.IsValid() {
		masqueraded, err := e.judge(ctx, n, stageMasqueraded, mask, "--interface="+link)
		if err != nil {
			return nil, err
		}
		if masqueraded.Verdict != arriving.Verdict {
			answers = append(answers, masqueraded)
		}
	}
	return answers, nil
}

// judgeLeaving gives up on the pod's node after one failure, or every node would wait out the time limit in turn.
func (e *explainer) judgeLeaving(ctx context.Context, from, to netip.Addr) (a answer, err error) {
	e.homeTurn.Lock()
	defer e.homeTurn.Unlock()
	if e.homeFailure == nil {
		if a, err = e.judge(ctx, e.sender.home, stageLeaving, from, "--to="+to.String()); err != nil {
			e.homeFailure = fmt.Errorf("the pod's own node, %s, did not answer: %w", e.sender.home.name, err)
		}
	}
	return a, e.homeFailure
}

func (e *explainer) judge(ctx context.Context, n *node, stage string, from netip.Addr, flag string) (a answer, err error) {
	// The empty --config overrides the pod's variable, which would have a file judged in place of the kernel.
	text, err := e.ask(ctx, e.cluster, n, "explain", "--config=", "--output=json", "--from="+from.String(), "--port="+e.port, flag)
	if err != nil {
		return a, err
	}
	if err := json.Unmarshal(text, &a); err != nil || !slices.Contains(verdicts, a.Verdict) {
		return a, errors.New("its answer is refused: it holds no verdict")
	}
	const mostNotes = 20
	// The plugin has no --to, and asks that question itself.
	a.Notes = slices.DeleteFunc(a.Notes, func(note string) bool { return strings.Contains(note, "--to ") })
	a.From, a.Stage, a.Nodes, a.Notes = from, stage, nil, append([]string{}, a.Notes[:min(len(a.Notes), mostNotes)]...)
	fleet.Tame(&a)
	return a, nil
}

func (r explanation) print(out *console.Printer, format *fleet.Format, total int) {
	for i, a := range r.Answers {
		if i > 0 {
			out.Linef("")
		}
		verdict := out.Paint(verdictColours[slices.Index(verdicts, a.Verdict)], a.Verdict)
		out.Linef("%s: %s to %s", verdict, strings.TrimSuffix(a.From.String()+", "+a.Stage+",", ", ,"), format.Nodes(a.Nodes, total))
		for _, line := range append([]string{a.Reason}, a.Notes...) {
			out.Linef("  %s.", line)
		}
	}
	if len(r.Silent) > 0 {
		fleet.PrintStandings(out, format, r.Silent, total)
	}
}

func (r explanation) outcome() error {
	silent := 0
	for _, standing := range r.Silent {
		silent += len(standing.Nodes)
	}
	switch {
	case silent > 0:
		return errSilent(silent)
	case len(r.Answers) > 0 && r.Answers[0].Verdict == "drop":
		return fleet.ErrBad
	}
	return nil
}

func errSilent(nodes int) error {
	return fmt.Errorf("the answer is incomplete: nothing is known of %s", wording.Plural(nodes, "node"))
}
