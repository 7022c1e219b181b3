package plugin

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"strings"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"portguard/internal/fleet"
	"portguard/internal/wording"
)

func (a *app) eventsCommand() *cobra.Command {
	f := follower{app: a}
	cmd := &cobra.Command{
		Use:   "events [NODE...]",
		Short: "Follow dropped and audited packets as they happen",
		Long: `Print a line for each dropped or audited packet, until interrupted. It follows at most
--parallel nodes. With -o json each line is one object.`,
		Example: "  kubectl portguard events worker-1 worker-2\n  kubectl portguard events -l topology.kubernetes.io/zone=a -o json",
		RunE: func(cmd *cobra.Command, nodes []string) (err error) {
			if f.cluster, err = a.connect(cmd.Context(), nodes); err != nil {
				return err
			}
			if count := len(f.cluster.chosen); count > a.parallel {
				return fmt.Errorf("that is %d nodes, each with a connection of its own; name some, select some with -l, or allow them with --parallel %[1]d", count)
			}
			return f.followAll(cmd.Context())
		},
	}
	f.format.AddFlag(cmd, fleet.JSON)
	return cmd
}

// event is a line of `portguard events -o json`, with the node and the source's name.
type event struct {
	Node            string     `json:"node"`
	Time            time.Time  `json:"time"`
	Action          string     `json:"action,omitzero"`
	Rule            string     `json:"rule,omitzero"`
	Layer           string     `json:"layer,omitzero"`
	Interface       string     `json:"interface,omitzero"`
	Protocol        string     `json:"protocol,omitzero"`
	Source          netip.Addr `json:"source,omitzero"`
	SourceName      string     `json:"sourceName,omitzero"`
	SourcePort      uint16     `json:"sourcePort,omitzero"`
	Destination     netip.Addr `json:"destination,omitzero"`
	DestinationPort uint16     `json:"destinationPort,omitzero"`
	OverRate        bool       `json:"overRate,omitzero"`
	Rejected        bool       `json:"rejected,omitzero"`
	LeftOut         uint64     `json:"leftOut,omitzero"`
}

type follower struct {
	*app
	cluster *cluster
	format  fleet.Format

	// mu guards the streams and what follows.
	mu              sync.Mutex
	names           *directory
	following, lost int
}

func (f *follower) followAll(ctx context.Context) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	f.names = f.newDirectory(f.cluster)
	var all, starting sync.WaitGroup
	starting.Add(len(f.cluster.chosen))
	for _, n := range f.cluster.chosen {
		all.Go(func() {
			settled := sync.OnceFunc(starting.Done)
			defer settled()
			err := f.follow(ctx, n, sync.OnceFunc(func() {
				f.locked(func() { f.following++ })
				settled()
			}))
			f.locked(func() {
				if f.stdout.Err != nil {
					stop()
				} else if ctx.Err() == nil {
					f.lost++
					f.stderr.Warnf("%s is not followed: %s", n.name, wording.Escape(err.Error()))
				}
			})
		})
	}
	starting.Wait()
	f.locked(func() {
		if f.following > 0 {
			f.stderr.Linef("Following dropped and audited packets on %s; Ctrl-C stops.", wording.Plural(f.following, "node"))
		}
	})
	if all.Wait(); f.lost > 0 {
		return errSilent(f.lost)
	}
	return nil
}

func (f *follower) locked(do func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	do()
}

// follow returns why it ended.
func (f *follower) follow(ctx context.Context, n *node, started func()) error {
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	late := time.AfterFunc(f.timeout, func() { end(f.errLate()) })
	defer late.Stop()
	// The command says on stderr that it is following.
	stderr := &firstWords{heard: func(said string) {
		if strings.Contains(said, "Following") && late.Stop() {
			started()
		}
	}}
	// A container runtime does not end a command whose caller has left, but it does close its stdin.
	stdin, hangUp := io.Pipe()
	defer hangUp.Close()
	lines, stdout := io.Pipe()
	defer lines.Close()
	go func() {
		err := f.cluster.stream(ctx, n, []string{"events", "--output=json", "--until-stdin-ends"}, stdin, stdout, stderr)
		stdout.CloseWithError(cmp.Or(err, errors.New("its command has ended")))
	}()
	scanner := bufio.NewScanner(lines)
	for scanner.Scan() {
		var e event
		if json.Unmarshal(scanner.Bytes(), &e) != nil || e.LeftOut == 0 && !e.Source.IsValid() {
			return cmp.Or(scanner.Err(), errors.New("it sent a line that is no event"))
		}
		fleet.Tame(&e)
		e.Node, e.Source, e.Destination = n.name, e.Source.WithZone(""), e.Destination.WithZone("")
		if err := f.print(ctx, e); err != nil {
			return err
		}
	}
	return scanner.Err()
}

func (f *follower) print(ctx context.Context, e event) error {
	const layout = "2006-01-02T15:04:05.000Z07:00"
	f.mu.Lock()
	defer f.mu.Unlock()
	if e.SourceName = ""; e.Source.IsValid() {
		e.SourceName = f.names.name(ctx, e.Source, e.Time)
	}
	source := endpointText(e.Source, e.SourcePort)
	if e.SourceName != "" {
		source += " (" + e.SourceName + ")"
	}
	var note string
	if e.OverRate {
		note = ", over its rate"
	} else if e.Rejected {
		note = ", rejected"
	}
	switch {
	case f.format.Name == fleet.JSON:
		return json.NewEncoder(f.stdout).Encode(e)
	case e.LeftOut > 0:
		f.stdout.Linef("%s %s %s left out", e.Time.Local().Format(layout), e.Node, wording.Plural(e.LeftOut, "more packet"))
	default:
		f.stdout.Linef("%s %s %-5s %s %s > %s on %s rule %q%s", e.Time.Local().Format(layout), e.Node, e.Action, e.Protocol,
			source, endpointText(e.Destination, e.DestinationPort), e.Interface, e.Rule, note)
	}
	return f.stdout.Err
}

func endpointText(addr netip.Addr, port uint16) string {
	if port == 0 {
		return addr.String()
	}
	return netip.AddrPortFrom(addr, port).String()
}
