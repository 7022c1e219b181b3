package main

import (
	"context"
	"encoding/json"
	"io"
	"net/netip"

	"github.com/spf13/cobra"

	"portguard/internal/events"
	"portguard/internal/wording"
)

const eventTime = "2006-01-02T15:04:05.000Z07:00"

func (a *app) eventsCommand() *cobra.Command {
	var untilStdinEnds bool
	cmd := &cobra.Command{
		Use:   "events",
		Short: "Follow dropped and audited packets as they happen",
		Long: `Print a line for each dropped or audited packet, from either layer, until interrupted.
The kernel limits the rate, and a line says how many packets were left out.
With -o json each line is one object. Several readers can follow at once.`,
		Example: `  sudo portguard events
  sudo portguard events -o json | jq -r 'select(.action == "drop").source'`,
		Args: noArguments,
		RunE: func(cmd *cobra.Command, _ []string) error {
			ctx, stop := context.WithCancel(cmd.Context())
			defer stop()
			if untilStdinEnds {
				go func() { _, _ = io.Copy(io.Discard, cmd.InOrStdin()); stop() }()
			}
			return events.Follow(ctx, a.node(), a.source(), eventPrinter{a})
		},
	}
	cmd.Flags().BoolVar(&untilStdinEnds, "until-stdin-ends", false, "stop when a remote caller leaves, as `kubectl portguard` needs")
	_ = cmd.Flags().MarkHidden("until-stdin-ends")
	return a.withOutputFlag(cmd)
}

type eventPrinter struct{ *app }

func (p eventPrinter) Following(guarded bool) {
	if !guarded {
		p.stderr.Warnf("no policy is in the kernel, so there will be no event until one is applied")
	}
	p.stderr.Linef("Following dropped and audited packets; Ctrl-C stops.")
}

func (p eventPrinter) Packet(e events.Packet) error {
	if p.output.json {
		return json.NewEncoder(p.stdout).Encode(e)
	}
	var note string
	if e.OverRate {
		note = ", over its rate"
	} else if e.Rejected {
		note = ", rejected"
	}
	p.stdout.Linef("%s %-5s %s %s > %s on %s rule %q (%s)%s", e.Time.Format(eventTime), e.Action, e.Protocol,
		endpointText(e.Source, e.SourcePort), endpointText(e.Destination, e.DestinationPort), wording.Escape(e.Interface), e.Rule, e.Layer, note)
	return p.stdout.Err
}

func (p eventPrinter) LeftOut(e events.LeftOut) error {
	if p.output.json {
		return json.NewEncoder(p.stdout).Encode(e)
	}
	p.stdout.Linef("%s %s left out", e.Time.Format(eventTime), wording.Plural(e.Packets, "more packet"))
	return p.stdout.Err
}

func endpointText(addr netip.Addr, port uint16) string {
	if port == 0 {
		return addr.String()
	}
	return netip.AddrPortFrom(addr, port).String()
}
