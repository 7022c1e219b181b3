// Bench measures portguard against its peers in throw-away namespaces, and prints the figures as Markdown.
// docs/performance.md describes the method.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/signal"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"portguard/internal/addrset"
	"portguard/internal/lab"
)

func main() {
	log.SetFlags(log.Ltime)
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, os.Args[1:], os.Stdout)
	stop()
	if err != nil && !errors.Is(err, flag.ErrHelp) {
		log.Fatal(err)
	}
}

type part struct {
	name    string
	measure func(*bench, context.Context) error
}

var parts = []part{
	{"packets", (*bench).measurePackets},
	{"block", (*bench).measureBlock},
	{"bans", (*bench).measureBans},
	{"service", (*bench).measureService},
	{"lookup", (*bench).measureLookups},
	{"load", (*bench).measureLoads},
	{"daemon", (*bench).measureDaemon},
}

// bench is one run: what to measure, and what was found.
type bench struct {
	parts     []part
	guards    []guard
	workloads []workload
	families  []addrset.Family
	// sizes is nil for each part's own.
	sizes           []int
	rounds, packets int
	turn, window    time.Duration
	portguard       string
	chart, page     string

	scratch string
	bpffs   string
	figures figures
}

func run(ctx context.Context, args []string, out io.Writer) (err error) {
	b, err := parseFlags(args)
	if err != nil {
		return err
	}
	if os.Geteuid() != 0 {
		return errors.New("the benchmark makes network namespaces: run it as root, as `make bench` does")
	}
	bpffs, err := lab.MountBPFFS()
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, bpffs.Close(), os.RemoveAll(b.scratch)) }()
	b.bpffs = bpffs.Path
	if b.scratch, err = os.MkdirTemp("", "portguard-bench-"); err != nil {
		return err
	}
	conditions := describeMachine()
	for _, p := range b.parts {
		if err := p.measure(b, ctx); err != nil {
			return fmt.Errorf("%s: %w", p.name, err)
		}
	}
	headline := b.headline(conditions)
	if _, err := io.WriteString(out, headline+b.details()); err != nil {
		return err
	}
	if b.chart != "" {
		err = os.WriteFile(b.chart, b.drawChart(), 0o644)
	}
	if b.page != "" {
		err = errors.Join(err, updatePage(b.page, headline))
	}
	return err
}

func parseFlags(args []string) (*bench, error) {
	b := &bench{figures: figures{}}
	flags := flag.NewFlagSet("bench", flag.ContinueOnError)
	choose(flags, "parts", &b.parts, parts, func(p part) string { return p.name })
	choose(flags, "guards", &b.guards, guards, func(g guard) string { return g.name })
	choose(flags, "workloads", &b.workloads, workloads, func(w workload) string { return w.name })
	choose(flags, "families", &b.families, addrset.Families[:], familyName)
	choose(flags, "sizes", &b.sizes, []int{10, 1000, packedSize, 100_000, wideSize, 1_000_000}, strconv.Itoa)
	b.sizes = nil
	flags.IntVar(&b.rounds, "rounds", 61, "how often to measure a packet's cost; slower parts take fewer")
	flags.IntVar(&b.packets, "packets", 4000, "packets in one round")
	flags.DurationVar(&b.turn, "turn", 100*time.Millisecond, "how long one round of requests or of bulk TCP lasts")
	flags.DurationVar(&b.window, "window", 10*time.Second, "how long to watch the daemon, idle and then flooded")
	flags.StringVar(&b.portguard, "portguard", "bin/portguard", "the binary, for the parts bans, load and daemon")
	flags.StringVar(&b.chart, "chart", "", "draw the chart in this SVG `file`")
	flags.StringVar(&b.page, "page", "", "replace the ratios in this Markdown `file`")
	quick := flags.Bool("quick", false, "a rough pass: 9 rounds, a 3 s window, and size 1000 unless given")
	if err := flags.Parse(args); err != nil {
		return nil, err
	}
	if flags.NArg() > 0 || b.rounds < 1 || b.packets < 1 || b.packets > poolSize || b.turn <= 0 || b.window <= 0 {
		return nil, fmt.Errorf("want only flags, with -rounds, -turn and -window above zero and -packets from 1 to %d; see -h", poolSize)
	}
	if *quick {
		b.rounds, b.window, b.sizes = 9, 3*time.Second, b.sizesOr(1000)
	}
	return b, nil
}

// choose defines a flag that picks some of all, which is its default.
func choose[T any](flags *flag.FlagSet, name string, chosen *[]T, all []T, nameOf func(T) string) {
	var names []string
	for _, item := range all {
		names = append(names, nameOf(item))
	}
	*chosen = all
	flags.Func(name, "measure only some of "+strings.Join(names, ","), func(list string) error {
		wanted := strings.Split(list, ",")
		for _, one := range wanted {
			if !slices.Contains(names, one) {
				return fmt.Errorf("%q is none of %s", one, strings.Join(names, ","))
			}
		}
		*chosen = slices.DeleteFunc(slices.Clone(all), func(item T) bool { return !slices.Contains(wanted, nameOf(item)) })
		return nil
	})
}

func (b *bench) sizesOr(defaults ...int) []int {
	if b.sizes != nil {
		return b.sizes
	}
	return defaults
}

// eachZone makes the zones one at a time, since the largest takes some hundred MiB in each guard.
func (b *bench) eachZone(ctx context.Context, what string, families []addrset.Family, sizes []int, measure func(*zone) error) error {
	for _, family := range families {
		for _, size := range sizes {
			if err := ctx.Err(); err != nil {
				return err
			}
			s := shape{family, size}
			log.Printf("%s: %s", what, s)
			z, err := newZone(s, b.scratch)
			if err == nil {
				err = measure(z)
			}
			if err != nil {
				return fmt.Errorf("%s: %w", s, err)
			}
		}
	}
	return nil
}
