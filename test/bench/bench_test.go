package main

import (
	"bytes"
	"encoding/xml"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"portguard/internal/addrset"
	"portguard/internal/lab/labtest"
)

// Every part runs, with every verdict checked, but too briefly for its figures to mean anything.
func TestEveryPartRuns(t *testing.T) {
	labtest.NeedRoot(t)
	for _, program := range []string{"nft", "iptables-restore", "ipset", "xdp-filter", "time"} {
		labtest.NeedProgram(t, program)
	}
	chart, page := filepath.Join(t.TempDir(), "chart.svg"), filepath.Join(t.TempDir(), "page.md")
	labtest.Check(t, os.WriteFile(page, []byte("before\n"+figuresBegin+"stale\n"+figuresEnd+"after\n"), 0o600))
	var out bytes.Buffer
	labtest.Check(t, run(t.Context(), []string{
		"-sizes=1000", "-rounds=1", "-packets=64", "-window=100ms", "-portguard", labtest.Binary(t), "-chart", chart, "-page", page,
	}, &out))

	wanted := []string{"IPv6, 1,000", "LPM trie", nftCommand + ": " + peakMemory, changeBeside, "under a flood"}
	for _, g := range guards {
		wanted = append(wanted, g.title)
	}
	for _, text := range wanted {
		if !strings.Contains(out.String(), text) {
			t.Errorf("the report lacks %q:\n%s", text, &out)
		}
	}
	if text, _ := os.ReadFile(page); string(text) != "before\n"+figuresBegin+"\n"+out.String()+"\n"+figuresEnd+"after\n" {
		t.Errorf("the page:\n%s", text)
	}
	var picture struct {
		Boxes []struct{} `xml:"rect"`
	}
	text, err := os.ReadFile(chart)
	labtest.Check(t, err, xml.Unmarshal(text, &picture))
	// Beside the bars there are a background and a key. No guard and the two on a blocking tap have no bar.
	if bars, want := len(picture.Boxes)-2, len(guards)-3; bars != want {
		t.Errorf("the chart has %d bars, want %d", bars, want)
	}
}

func TestWrongVerdictsEndTheRun(t *testing.T) {
	labtest.NeedRoot(t)
	z, err := newZone(shape{addrset.IPv4, 10}, t.TempDir())
	labtest.Check(t, err)
	err = (&bench{bpffs: labtest.BPFFS(t)}).withNode(func(n *node) error { return n.checkGuarded(z) })
	if err == nil || !strings.Contains(err.Error(), "wrong verdicts") {
		t.Errorf("with no guard: %v", err)
	}
}

func TestTargetsAreJudgedByTheWorstZone(t *testing.T) {
	f := figures{}
	for size, cost := range map[int]float64{10: 50, 1000: 20, 100_000: 40} {
		f[figure{"ours", "work", shape{size: size}}], f[figure{"theirs", "work", shape{size: size}}] = cost, 100
	}
	for _, c := range []struct {
		target
		want []string
	}{
		{atMost("", "ours", "work", 0.5, "theirs"), []string{"", "at most 0.5x", "0.50x", "IPv4, 10", "met"}},
		{cheaper("", "ours", "work", 3, "theirs", 1000, 100_000), []string{"", "at least 3x cheaper", "2.50x cheaper", "IPv4, 100,000", "**missed**"}},
		{atMost("", "ours", "work", 1, "absent"), nil},
	} {
		if got := c.judge(f); !slices.Equal(got, c.want) {
			t.Errorf("%q, want %q", got, c.want)
		}
	}
}
