package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"iter"
	"math"
	"net/netip"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/spf13/cobra"
	utf "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"portguard/internal/agent"
	"portguard/internal/console"
	"portguard/internal/policy"
	"portguard/internal/policy/config"
	"portguard/internal/state"
)

func (a *app) banCommand() *cobra.Command {
	var options agent.BanOptions
	cmd := &cobra.Command{
		Use:   "ban ADDR...",
		Short: "Drop some sources on every port, for a time or for ever",
		Long: `Drop addresses or CIDRs on every port, and cut their connections; "-" reads them from
stdin. The kernel ends a ban by itself. Bans outlast reloads, restarts and reboots.
Banning again can lengthen a ban, and never shortens it.

A member of the zone "cluster" is refused, and so is an SSH peer without --force.`,
		Example: `  sudo portguard ban 203.0.113.9 --for 7d --reason "password guessing"
  sudo portguard ban - --for 1h < addresses.txt`,
		RunE: func(cmd *cobra.Command, args []string) error {
			prefixes, err := readPrefixes(cmd, args)
			if err != nil {
				return err
			}
			if options.Reason = strings.ToValidUTF8(options.Reason, "\ufffd"); len(options.Reason) > state.MaxReason {
				return fmt.Errorf("the reason is longer than the limit of %d bytes", state.MaxReason)
			}
			options.SSHConnection = a.getenv("SSH_CONNECTION")
			outcome, err := a.node().Ban(cmd.Context(), prefixes, options)
			length := "for ever"
			if options.For > 0 {
				length = "for " + console.SpanText(options.For)
			}
			return a.showBanChange(outcome, err, "Banned %s "+length+".", "Unchanged: all of that is banned for at least as long already.")
		},
	}
	cmd.Flags().Var(console.Span{Value: &options.For, ForEver: "-1"}, "for", "end the ban after this `TIME`, such as 600 (seconds), 90m or 7d (default for ever)")
	cmd.Flags().StringVar(&options.Reason, "reason", "", "the `TEXT` that \"portguard bans\" shows")
	cmd.Flags().BoolVar(&options.Force, "force", false, "ban an address that has an SSH connection to this host")
	return a.withOutputFlag(cmd)
}

func (a *app) unbanCommand() *cobra.Command {
	var reason string
	cmd := &cobra.Command{
		Use:   "unban ADDR...",
		Short: "Lift bans",
		Long: `Lift the bans on just these addresses or CIDRs; "-" reads them from stdin.
With --reason, lift only bans that carry it, and with no address all that do.`,
		Example: `  sudo portguard unban 203.0.113.9
  sudo portguard unban --reason "password guessing"`,
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			var prefixes []netip.Prefix
			if len(args) > 0 || reason == "" {
				if prefixes, err = readPrefixes(cmd, args); err != nil {
					return err
				}
			}
			outcome, err := a.node().Unban(cmd.Context(), prefixes, strings.ToValidUTF8(reason, "\ufffd"))
			return a.showBanChange(outcome, err, "Unbanned %s.", "Unchanged: there is no such ban.")
		},
	}
	cmd.Flags().StringVar(&reason, "reason", "", "lift only the bans that were given this `TEXT`")
	return a.withOutputFlag(cmd)
}

func (a *app) showBanChange(outcome agent.BanOutcome, err error, changed, unchanged string) error {
	for _, warning := range outcome.Warnings {
		a.stderr.Warnf("%s", warning)
	}
	if err != nil {
		return err
	}
	return a.show(struct {
		Changed  bool     `json:"changed"`
		Warnings []string `json:"warnings"`
	}{len(outcome.Changed) > 0, orEmpty(outcome.Warnings)}, func() {
		switch len(outcome.Changed) {
		case 0:
			a.stdout.Linef("%s", unchanged)
		case 1:
			a.stdout.Linef(changed, banText(outcome.Changed[0]))
		default:
			a.stdout.Linef(changed, fmt.Sprintf("%d addresses or networks", len(outcome.Changed)))
		}
	})
}

// readPrefixes reads the arguments, and stdin for "-". The list is never nil.
func readPrefixes(cmd *cobra.Command, args []string) ([]netip.Prefix, error) {
	if len(args) == 0 {
		return nil, usageError(cmd, errors.New(`give an address or a CIDR, or "-" to read them from stdin`))
	}
	prefixes := []netip.Prefix{}
	add := func(word string) error {
		set, err := config.ParseAddresses(word)
		if prefixes = slices.AppendSeq(prefixes, set.Prefixes()); len(prefixes) > policy.MaxBans {
			return fmt.Errorf("that is more than the limit of %d bans, so nothing was changed; put long lists under `block`", policy.MaxBans)
		}
		return err
	}
	for _, arg := range args {
		var err error
		if arg == "-" {
			err = eachWord(cmd.InOrStdin(), add)
		} else if items := slices.Collect(words(arg)); len(items) == 0 {
			err = add(arg)
		} else {
			for _, item := range items {
				err = cmp.Or(err, add(item))
			}
		}
		if err != nil {
			return nil, err
		}
	}
	return prefixes, nil
}

// eachWord reads text as it may come in a zone file, and leaves out comments.
func eachWord(in io.Reader, use func(string) error) error {
	const longest = 64 << 20
	text, err := io.ReadAll(transform.NewReader(io.LimitReader(in, longest+1), utf.BOMOverride(transform.Nop)))
	if err != nil {
		return fmt.Errorf("read stdin: %w", err)
	} else if len(text) > longest {
		return errors.New("stdin holds more than the limit of 64 MiB, so nothing was changed")
	}
	number := 0
	for line := range strings.Lines(strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(text))) {
		number++
		if end := strings.IndexAny(line, "#;"); end >= 0 {
			line = line[:end]
		}
		for word := range words(line) {
			if err := use(word); err != nil {
				return fmt.Errorf("stdin:%d: %w", number, err)
			}
		}
	}
	return nil
}

// words keeps neighbours apart, so that each can be unbanned by itself.
func words(text string) iter.Seq[string] {
	return strings.FieldsFuncSeq(text, func(r rune) bool { return r == ',' || unicode.IsSpace(r) })
}

type banRow struct {
	Address string    `json:"address"`
	Since   time.Time `json:"since"`
	// Until and SecondsLeft are null for a ban that never ends.
	Until       *time.Time `json:"until"`
	SecondsLeft *int64     `json:"secondsLeft"`
	Reason      string     `json:"reason"`
}

func (a *app) bansCommand() *cobra.Command {
	return a.withOutputFlag(&cobra.Command{
		Use:     "bans",
		Short:   "List the bans, with the time that is left",
		Long:    "List the bans that have not ended, with the time that is left and the reason.",
		Example: "  sudo portguard bans\n  sudo portguard bans -o json",
		Args:    noArguments,
		RunE: func(*cobra.Command, []string) error {
			list, err := a.node().Bans()
			if err != nil {
				return err
			}
			if list.Damaged {
				a.stderr.Warnf("%s", agent.DamagedBans)
			}
			rows := make([]banRow, len(list.Bans))
			for i, ban := range list.Bans {
				if rows[i] = (banRow{Address: banText(ban.Prefix), Since: ban.Since, Reason: ban.Reason}); !ban.Until.IsZero() {
					rows[i].Until, rows[i].SecondsLeft = &ban.Until, new(int64(math.Ceil(time.Until(ban.Until).Seconds())))
				}
			}
			return a.show(map[string]any{"bans": rows}, func() { a.printBans(rows) })
		},
	})
}

func (a *app) printBans(rows []banRow) {
	if len(rows) == 0 {
		a.stdout.Linef("Nobody is banned.")
		return
	}
	bans := console.NewTable("ADDRESS", "SINCE", "LEFT", "REASON")
	for _, row := range rows {
		left := "for ever"
		if row.SecondsLeft != nil {
			left = console.SpanText(time.Duration(*row.SecondsLeft) * time.Second)
		}
		bans.Add(row.Address, row.Since.Local().Format(time.DateTime), left, row.Reason)
	}
	a.stdout.Table(bans)
}

func banText(prefix netip.Prefix) string {
	if prefix.IsSingleIP() {
		return prefix.Addr().String()
	}
	return prefix.String()
}
