package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"portguard/internal/console"
	"portguard/internal/policy"
	"portguard/internal/policy/config"
	"portguard/internal/probe"
	"portguard/internal/state"
	"portguard/internal/wording"
)

// controlRule stands in the place of a rule's name for the port of --control.
const controlRule = "(control)"

type probeOptions struct {
	prober      probe.Prober
	as, control string
	ports       []string
}

type probeResult struct {
	OK    bool           `json:"ok"`
	Hosts []probe.Report `json:"hosts"`
}

func (a *app) probeCommand() *cobra.Command {
	options := probeOptions{prober: probe.Prober{Dial: new(net.Dialer).DialContext}}
	cmd := &cobra.Command{
		Use:   "probe HOST...",
		Short: "Check from another machine that the policy's TCP ports are closed",
		Long: `Connect to each TCP port that the policy guards, on every address of the named hosts,
and say whether it is open, refused or filtered. It needs no privileges and sends no data.
With no policy file it tries the ports of the kubernetes profile.

An outsider expects no port to be open. With --as, ports that allow that zone must not
be filtered. A host that is down looks filtered too, so give --control in scripts.

The exit status is 1 if a port is not as expected, and 2 if a host cannot be reached.`,
		Example: `  portguard probe --config policy.yaml --control 22 node1 node2
  portguard probe --config policy.yaml --as nodes 10.0.0.5`,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, hosts []string) error {
			switch {
			case len(hosts) == 0:
				return usageError(cmd, errors.New("name at least one host"))
			case options.prober.Timeout <= 0 || options.prober.Concurrency < 1 || options.prober.Concurrency > 1000:
				return usageError(cmd, errors.New("--timeout must be more than 0, and --concurrency from 1 to 1000"))
			}
			return a.probe(cmd.Context(), hosts, options)
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&options.as, "as", "", "expect what a member of this `ZONE`, or this address, may reach")
	flags.StringVar(&options.control, "control", "", "a `PORT` that must answer, to show that the host is up")
	flags.StringSliceVar(&options.ports, "port", nil, "try these `PORTS` in place of the policy's, expecting them closed")
	// Longer than the three seconds in which the kernel finds that a neighbour is not there.
	flags.DurationVar(&options.prober.Timeout, "timeout", 4*time.Second, "the `TIME` after which a silent port is filtered")
	flags.IntVar(&options.prober.Concurrency, "concurrency", 64, "try at most `N` ports at once")
	return a.withClusterFlag(a.withOutputFlag(cmd))
}

func (a *app) probe(ctx context.Context, hosts []string, options probeOptions) error {
	checks, err := a.probeChecks(options)
	if err != nil {
		return err
	}
	if checks, err = withControl(checks, options.control); err != nil {
		return err
	}
	targets, err := probe.Resolve(ctx, hosts)
	if err != nil {
		return err
	}
	for _, target := range targets {
		if target.IsThisMachine() {
			a.stderr.Warnf("%s is this machine, and loopback is never guarded; probe it from another", target.Address)
		}
	}
	reports, err := a.runProber(ctx, options.prober, targets, checks)
	if err != nil {
		return errors.New("interrupted before every port was tried")
	}
	unreached := a.findUnreached(reports)
	result := probeResult{OK: unreached == nil && countUnexpected(reports) == 0, Hosts: reports}
	return cmp.Or(a.show(result, func() { a.printProbe(result, unreached == nil) }), unreached, noIf(!result.OK))
}

func (a *app) probeChecks(options probeOptions) ([]probe.Check, error) {
	if len(options.ports) > 0 {
		if options.as != "" {
			return nil, errors.New("--as takes its ports from the policy, so give either it or --port")
		}
		return checksOfFlag("--port", options.ports, "", probe.WantClosed)
	}
	// This machine's saved facts are not the target's.
	request, err := a.source().Read()
	if errors.Is(err, config.ErrNoFile) && a.config == "" && options.as == "" {
		a.stderr.Warnf("there is no policy file here, so the ports of the kubernetes profile are tried; name yours with --config")
		request, err = config.Source{Cluster: []string{"127.0.0.1"}}.Read()
	}
	if err != nil {
		return nil, err
	}
	loaded, err := state.Resolve(request, policy.Facts{})
	if err != nil {
		return nil, err
	}
	checks, unsure, err := probe.Checks(loaded.Ruleset, options.as)
	if err != nil {
		return nil, fmt.Errorf("--as: %w", err)
	}
	a.warnEach(unsure)
	if len(checks) == 0 {
		return nil, errors.New("the policy has no TCP port to check; name some with --port")
	}
	return checks, nil
}

func checksOfFlag(flag string, texts []string, rule string, want probe.Want) ([]probe.Check, error) {
	var ranges []policy.PortRange
	for _, text := range texts {
		ports, err := config.ParsePorts(text)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", flag, err)
		} else if ports[0].Protocol != policy.TCP { // A name has its TCP ports first.
			return nil, fmt.Errorf("%s: only TCP can be probed, not %s", flag, ports)
		}
		ranges = append(ranges, ports[0])
	}
	return probe.ChecksOf(ranges, rule, want), nil
}

func withControl(checks []probe.Check, port string) ([]probe.Check, error) {
	if port == "" {
		return checks, nil
	}
	control, err := checksOfFlag("--control", []string{port}, controlRule, probe.WantAllowed)
	if err != nil {
		return nil, err
	}
	if len(control) > 1 || slices.ContainsFunc(checks, func(c probe.Check) bool { return c.Port == control[0].Port && c.Want == probe.WantClosed }) {
		return nil, fmt.Errorf("--control: give one port that is not expected to be closed, not %s", port)
	}
	return append(control, checks...), nil
}

func (a *app) runProber(ctx context.Context, prober probe.Prober, targets []probe.Target, checks []probe.Check) ([]probe.Report, error) {
	if a.stderr.Terminal {
		width := 0
		prober.Progress = func(done, total int) { width, _ = fmt.Fprintf(a.stderr, "\rProbing: %d of %d", done, total) }
		prober.Progress(0, len(targets)*len(checks))
		defer func() { _, _ = fmt.Fprintf(a.stderr, "\r%*s\r", width, "") }()
	}
	return prober.Run(ctx, targets, checks)
}

// findUnreached fails for each host whose results prove nothing, and warns of those that may.
func (a *app) findUnreached(reports []probe.Report) error {
	var errs []error
	for _, report := range reports {
		switch first := report.Ports[0]; {
		case report.Error != "":
			errs = append(errs, fmt.Errorf("cannot reach %s (%s); check the address and the route to it", report.Address, report.Error))
		case first.Rule == controlRule && !first.OK:
			errs = append(errs, fmt.Errorf("%s does not answer on the control port %d; check that it is up", report.Address, first.Port))
		case !report.Answered:
			a.stderr.Warnf("nothing on %s answered, which is also how a host that is down looks; tell them apart with --control PORT", report.Address)
		}
	}
	return errors.Join(errs...)
}

func countUnexpected(reports []probe.Report) (count int) {
	for _, report := range reports {
		for _, port := range report.Ports {
			if !port.OK {
				count++
			}
		}
	}
	return count
}

func (a *app) printProbe(result probeResult, reached bool) {
	t := console.NewTable("HOST", "PORTS", "RULE", "EXPECTED", "FOUND")
	for _, report := range result.Hosts {
		name := report.Address.String()
		if !strings.Contains(report.Host, name) {
			name = report.Host + " (" + name + ")"
		}
		for _, group := range report.Groups() {
			found := console.Green.Cell(string(group.State))
			if !group.OK {
				found = console.Red.Cell(string(group.State) + "  FAIL")
			}
			t.Add(name, wording.Abridge(group.Ports, len(group.Ports), 4, ""), cmp.Or(group.Rule, "-"), group.Want, found)
		}
	}
	a.stdout.Table(t)
	if result.OK {
		a.stdout.Linef("\nEvery port is as expected.")
	} else if reached {
		a.stdout.Linef("\nNot as expected: %s. On the host, see `portguard status` and `portguard explain`.", wording.Plural(countUnexpected(result.Hosts), "port"))
	}
}
