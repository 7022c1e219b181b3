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
	for _, program := range []string{"nft", "iptables-restore", "ipset", "time"} {
		labtest.NeedProgram(t, program)
	}
	chart, page := filepath.Join(t.TempDir(), "chart.svg"), filepath.Join(t.TempDir(), "page.md")
	labtest.Check(t, os.WriteFile(page, []byte("before\n"+figuresBegin+"stale\n"+figuresEnd+"after\n"), 0o600))
	var out bytes.Buffer
	labtest.Check(t, run(t.Context(), []string{
		"-sizes=1000", "-rounds=1", "-packets=64", "-turn=10ms", "-window=100ms", "-portguard", labtest.Binary(t), "-chart", chart, "-page", page,
	}, &out))

	wanted := []string{"IPv6, 1,000", "LPM trie", nftCommand + ": " + peakMemory, oneMore, flooded, bulkIn, floods[1].latency()}
	for _, g := range allGuards() {
		wanted = append(wanted, g.title)
	}
	for _, target := range targets {
		wanted = append(wanted, "| "+target.title+" | "+target.againstTitle()+" |")
	}
	for _, text := range wanted {
		if !strings.Contains(out.String(), text) {
			t.Errorf("the report lacks %q:\n%s", text, &out)
		}
	}
	headline, _, _ := strings.Cut(out.String(), "\n###")
	if text, _ := os.ReadFile(page); string(text) != "before\n"+figuresBegin+"\n"+headline+"\n"+figuresEnd+"after\n" {
		t.Errorf("the page:\n%s", text)
	}
	var picture struct {
		Boxes []struct{} `xml:"rect"`
	}
	text, err := os.ReadFile(chart)
	labtest.Check(t, err, xml.Unmarshal(text, &picture))
	if bars, want := len(picture.Boxes)-1, len(panels)*len(compared); bars != want { // One is the background.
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

func TestTargetsTakeTheMedianRoundOfTheWorstZone(t *testing.T) {
	small, large := shape{size: 1000}, shape{size: 100_000}
	f := figures{
		// The second round was slow for everyone, and the third for one alone.
		{bothLayers, "work", small}: {30, 60, 90}, {peerStateful, "work", small}: {100, 200, 100}, {noGuard, "work", small}: {20, 40, 20},
		{bothLayers, "work", large}: {60}, {peerStateful, "work", large}: {100}, {noGuard, "work", large}: {20},
	}
	for _, c := range []struct {
		target
		want []string
	}{
		{target{against: peerStateful}, []string{"0.30-0.60", ""}},
		{target{against: peerStateful, atMost: 0.5}, []string{"0.30-0.60", "at most 0.50: **missed**"}},
		{target{against: peerStateful, atMost: 0.5, above: noGuard}, []string{"0.12-0.50", "at most 0.50: met"}},
		{target{against: noGuard, atLeast: 2}, []string{"1.50-3.00", "at least 2.00: **missed**"}},
	} {
		c.subject, c.work = bothLayers, "work"
		if got := c.judge(f)[2:]; !slices.Equal(got, c.want) {
			t.Errorf("%q, want %q", got, c.want)
		}
	}
	if got := (target{subject: bothLayers, work: "work", against: peerIpset}).judge(f); got != nil {
		t.Errorf("what was not measured gave %q", got)
	}
}
