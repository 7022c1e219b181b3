package fleet

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"portguard/internal/advise/proposal"
)

var noon = time.Date(2026, 1, 2, 12, 0, 0, 0, time.UTC)

func sound(node string, rules ...Rule) *Snapshot {
	return &Snapshot{
		Kind: Kind, Version: Version, Node: node, Taken: noon, Ports: []Port{}, Rules: rules,
		Status: &Status{Present: true, Ready: true, InSync: true, Mode: "enforce", Policy: "0a1b2c3d"},
	}
}

func seen(rule string, sources ...Source) Rule {
	return Rule{Name: rule, Dropped: 10, Sources: sources, Proposals: []proposal.Proposal{{Allow: []string{"cluster"}}}}
}

func source(address string, packets uint64) Source {
	return Source{Address: netip.MustParseAddr(address), Dropped: true, Packets: packets, First: noon, Last: noon, Suggested: true}
}

func merged(options Options, snapshots ...*Snapshot) *Report {
	m := NewMerger()
	for _, s := range snapshots {
		m.Add(s, "file")
	}
	return m.Report(options)
}

func TestOnlyASoundNodeIsAnAnswerOfYes(t *testing.T) {
	for _, test := range []struct {
		change  func(*Snapshot)
		state   State
		outcome string
	}{
		{func(*Snapshot) {}, Guarded, "<nil>"},
		{func(s *Snapshot) { s.Status.Mode = "audit" }, Auditing, "<nil>"},
		{func(s *Snapshot) { s.Status.Mode = "disabled" }, NotGuarded, "is no"},
		{func(s *Snapshot) { s.Status = &Status{} }, NotGuarded, "is no"},
		{func(s *Snapshot) { s.Status.Ready = false }, NotReady, "is no"},
		{func(s *Snapshot) { s.Status.InSync = false }, NotInSync, "is no"},
		{func(s *Snapshot) { s.Ports = []Port{{Port: "6379/tcp", Reach: "anyone", Exposed: true}} }, Guarded, "is no"},
		{func(s *Snapshot) { s.Unread = []string{"the ports: denied"} }, PartlyRead, "only in part"},
	} {
		s := sound("a")
		test.change(s)
		r := merged(Options{Part: Whole}, s, sound("b"))
		if _, err := written(r, Tables); r.Nodes[0].State != test.state || !strings.Contains(fmt.Sprint(err), test.outcome) {
			t.Errorf("want %s and %q, got %s and %v", test.state, test.outcome, r.Nodes[0].State, err)
		}
	}
}

func TestEveryPartNamesASilentNode(t *testing.T) {
	for _, part := range []Part{PartStatus, PartPorts, PartDrops, PartSuggestions, Whole} {
		m := NewMerger()
		m.Add(sound("a"), "")
		m.AddSilent("quiet-one", NoAnswer, errors.New("too late"))
		for _, format := range []string{Tables, JSON} {
			out, err := written(m.Report(Options{Part: part}), format)
			if !strings.Contains(out, "quiet-one") || !strings.Contains(out, "too late") || err == nil || errors.Is(err, ErrBad) {
				t.Errorf("part %d: got %v after:\n%s", part, err, out)
			}
		}
	}
}

func TestWhatAScanCouldNotSeeIsShownWithThePorts(t *testing.T) {
	s := sound("a")
	s.Status.Gaps = []Gap{{"no-daemon", "is down"}, {ScanGap, "missed DNAT"}}
	for part, want := range map[Part][2]bool{PartStatus: {true, false}, PartPorts: {false, true}, Whole: {true, true}} {
		if out, _ := written(merged(Options{Part: part}, s), Tables); want != [2]bool{strings.Contains(out, "is down"), strings.Contains(out, "missed DNAT")} {
			t.Errorf("part %d:\n%s", part, out)
		}
	}
}

// workers differ in all that should not matter, and every tenth has an exposed port and is out of sync.
func workers(count int) (all []*Snapshot) {
	for i := 1; i <= count; i++ {
		s := sound(fmt.Sprint("worker-", i), seen("db", source("10.9.0.1", 2), source(fmt.Sprintf("203.0.%d.%d", i/256, i%256), 1)))
		s.Ports = []Port{
			{Port: "10250/tcp", Private: true, Reach: "zones", Rule: "kubelet", Allow: []string{"cluster"}},
			{Port: fmt.Sprint(40000+i, "/udp"), Process: "rpc.statd", Reach: "anyone"},
			{Port: fmt.Sprint(2000+i, "/tcp"), Reach: "localhost"},
		}
		if i%10 == 0 {
			s.Status.InSync, s.Status.Reason = false, fmt.Sprintf("held on %s: it would cut 10.0.0.%d:22", s.Node, i)
			s.Ports = append(s.Ports, Port{Port: "6379/tcp", Private: true, Reach: "anyone", Exposed: true})
		}
		all = append(all, s)
	}
	return all
}

func TestAThousandNodesReadLikeFifty(t *testing.T) {
	options := Options{Part: Whole, Top: 3}
	few, _ := written(merged(options, workers(50)...), Tables)
	r := merged(options, workers(1000)...)
	many, _ := written(r, Tables)
	if strings.Count(many, "\n") != strings.Count(few, "\n") || len(r.Groups) != 2 || r.Groups[1].Name != "worker-*" {
		t.Errorf("with %d groups:\n%s", len(r.Groups), many)
	}
	last := -1
	for _, want := range []string{
		"1000 nodes: 100 not in sync, 900 guarded.", "held on worker-10:", "1 private port, on 100 nodes",
		"EXPOSED: anyone  worker-10, worker-20 and 98 more", "32768+/udp", "10000 packets dropped", "2000 packets", "998 quieter sources", "- 10.9.0.1\n",
	} {
		at := strings.Index(many, want)
		if at <= last {
			t.Errorf("%q is missing or out of order in:\n%s", want, many)
		}
		last = at
	}
	if wide, _ := written(r, Wide); !strings.Contains(wide, "worker-999") || !strings.Contains(wide, "10250/tcp") {
		t.Error("-o wide leaves out a node or a guarded port")
	}
}

func TestTheOrderOfArrivalMakesNoDifference(t *testing.T) {
	snapshots, random := workers(40), rand.New(rand.NewPCG(1, 2))
	for i, s := range snapshots {
		s.Status.Gaps = []Gap{{"held", s.Node}}
		s.Bans = []Ban{{Address: "203.0.113.9", Until: noon.Add(time.Duration(i) * time.Hour)}}
		s.Rules[0].Proposals[0].Allow = []string{s.Node}
		s.Rules[0].Sources[0].Ports = []string{fmt.Sprint(i, "/tcp")}
	}
	want, _ := written(merged(Options{Part: Whole}, snapshots...), JSON)
	for range 10 {
		random.Shuffle(len(snapshots), func(i, j int) { snapshots[i], snapshots[j] = snapshots[j], snapshots[i] })
		if got, _ := written(merged(Options{Part: Whole}, snapshots...), JSON); got != want {
			t.Fatalf("got:\n%s\nwant:\n%s", got, want)
		}
	}
}

func TestScannersCrowdOutNobodyWhoNeedsAdmitting(t *testing.T) {
	client := source("10.9.0.1", 1)
	client.SuggestedFor = []string{"5432/tcp"}
	rule := Rule{Name: "(default)", Sources: []Source{client}, Proposals: []proposal.Proposal{
		{Port: "5432/tcp", NewRule: "db", Ports: []string{"5432/tcp"}}, {Port: "80/tcp", NewRule: "web", Ports: []string{"80/tcp"}},
	}}
	for i := range 2 * mostSources {
		rule.Sources = append(rule.Sources, Source{Address: netip.AddrFrom4([4]byte{198, 18, byte(i >> 8), byte(i)}), Packets: math.MaxUint64})
	}
	m := NewMerger()
	m.Add(sound("a", rule), "")
	m.Add(sound("b", rule), "")
	r := m.Report(Options{Part: Whole, Top: 2, Name: func(Source) string { return "pod/shop/api" }})
	if want := "rules:\n  # A new rule.\n  - name: db\n    ports: [5432/tcp]\n    allow:\n      - 10.9.0.1  # pod/shop/api\n"; r.YAML != want {
		t.Errorf("got:\n%s", r.YAML)
	}
	if total := r.Rules[0]; len(m.rules["(default)"].sources) > mostSources || total.Omitted != 2*mostSources-2 || total.Sources[0].Packets != math.MaxUint64 {
		t.Errorf("kept %d sources, and got %+v", len(m.rules["(default)"].sources), total)
	}
}

func TestTheMatrixFitsAPageAndHidesNoExposure(t *testing.T) {
	snapshots := workers(60)
	for i, s := range snapshots {
		s.Ports = append(s.Ports, Port{Port: fmt.Sprint(7000+i, "/tcp"), Private: true, Reach: "anyone", Exposed: true})
	}
	m := merged(Options{Part: Whole}, snapshots...).matrix()
	nodes := 0
	for _, group := range m.Groups {
		nodes += len(group.Nodes)
	}
	exposed := slices.DeleteFunc(m.Rows, func(row matrixRow) bool {
		return !slices.ContainsFunc(row.Cells, func(c matrixCell) bool { return c.Exposure == Exposed })
	})
	if len(m.Groups) > 12 || nodes != 60 || len(exposed) != 61 {
		t.Errorf("got %d columns with %d nodes, and %d exposed rows", len(m.Groups), nodes, len(exposed))
	}
}
