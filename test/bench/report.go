package main

import (
	"fmt"
	"math"
	"os"
	"regexp"
	"runtime"
	"slices"
	"strings"
)

// row is a subject and what a table calls it.
type row struct{ name, title string }

// describeMachine is called before the run, which adds to the load.
func describeMachine() string {
	find := func(file, pattern string) string {
		text, _ := os.ReadFile(file)
		if match := regexp.MustCompile(pattern).FindSubmatch(text); match != nil {
			return string(match[1])
		}
		return "unknown"
	}
	return fmt.Sprintf("Linux %s on %d cores (%s, %s), with a load average of %s at the start.",
		find("/proc/sys/kernel/osrelease", `^(\d+\.\d+)`), runtime.NumCPU(), find("/proc/cpuinfo", `model name\s*: (.*)`),
		runtime.GOARCH, find("/proc/loadavg", `^(\S+)`))
}

// headline returns the ratios, as Markdown.
func (b *bench) headline(conditions string) string {
	var judged [][]string
	for _, t := range targets {
		if line := t.judge(b.figures); line != nil {
			judged = append(judged, line)
		}
	}
	return conditions + "\n" + table("", []string{"work", "against", "ratio", "target"}, judged)
}

// details returns the median of every figure, as Markdown.
func (b *bench) details() (text string) {
	var subjects []row
	for _, g := range allGuards() {
		subjects = append(subjects, row{g.name, g.title})
	}
	for _, w := range slices.Concat(workloads, blockedWorkloads) {
		text += b.byZone(w.title+": ns for each packet", w.name, subjects)
	}
	for _, f := range floods {
		text += b.byZone(f.requests(), f.requests(), subjects) + b.byZone(f.latency(), f.latency(), subjects)
	}
	text += b.byZone(bulkIn, bulkIn, subjects) + b.byZone(bulkOut, bulkOut, subjects)
	text += b.byZone("Source lookup alone: ns to find a member", findMember, lookups)
	text += b.byZone("Source lookup alone: ns to miss an outsider", missOutsider, lookups)
	text += b.byWork("Loading", []figure{
		{subject: applyCommand, work: wallTime}, {subject: nftCommand, work: wallTime},
		{subject: applyCommand, work: cpuTime}, {subject: nftCommand, work: cpuTime},
		{subject: applyCommand, work: peakMemory}, {subject: nftCommand, work: peakMemory},
		{subject: runningGuard, work: firstLoad}, {subject: runningGuard, work: oneMore},
		{subject: runningGuard, work: noChange}, {subject: runningGuard, work: mapMemory},
	})
	text += b.byWork("A ban", []figure{{subject: banCommand, work: banDelay}, {subject: banCommand, work: cpuTime}})
	return text + b.byWork("The daemon", []figure{{subject: daemon, work: idle}, {subject: daemon, work: flooded}})
}

func (b *bench) byZone(title, work string, subjects []row) string {
	return b.grid(title, work, len(subjects), func(i int) (string, figure) {
		return subjects[i].title, figure{subject: subjects[i].name, work: work}
	})
}

func (b *bench) byWork(title string, rows []figure) string {
	return b.grid(title, rows[0].work, len(rows), func(i int) (string, figure) { return rows[i].subject + ": " + rows[i].work, rows[i] })
}

// grid has a column for each zone with which the work was measured, and leaves out the rows that were not.
func (b *bench) grid(title, work string, rows int, rowAt func(int) (string, figure)) string {
	shapes := b.figures.shapes(work)
	header := []string{""}
	for _, s := range shapes {
		header = append(header, s.String())
	}
	var lines [][]string
	for i := range rows {
		label, name := rowAt(i)
		line := []string{label}
		for _, name.shape = range shapes {
			if values, ok := b.figures[name]; ok {
				line = append(line, amount(median(values)))
			}
		}
		if len(line) > 1 {
			lines = append(lines, line)
		}
	}
	return table("\n### "+title+"\n", header, lines)
}

func table(heading string, header []string, lines [][]string) string {
	if len(lines) == 0 {
		return ""
	}
	var text strings.Builder
	text.WriteString(heading + "\n")
	for _, cells := range slices.Concat([][]string{header, slices.Repeat([]string{"---"}, len(header))}, lines) {
		fmt.Fprintf(&text, "| %s |\n", strings.Join(cells, " | "))
	}
	return text.String()
}

const (
	figuresBegin = "<!-- `make bench-docs` writes from here -->\n"
	figuresEnd   = "<!-- to here -->\n"
)

// updatePage replaces what lies between the page's two marks.
func updatePage(path, report string) error {
	page, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	before, rest, _ := strings.Cut(string(page), figuresBegin)
	_, after, marked := strings.Cut(rest, figuresEnd)
	if !marked {
		return fmt.Errorf("%s lacks the lines %q and %q", path, figuresBegin, figuresEnd)
	}
	return os.WriteFile(path, []byte(before+figuresBegin+"\n"+report+"\n"+figuresEnd+after), 0o644)
}

// amount spells a figure with the digits that mean something.
func amount(value float64) string {
	if value < 100 {
		return fmt.Sprintf("%.3g", value)
	}
	return withCommas(int(math.Round(value)))
}

func withCommas(n int) string {
	if n < 1000 {
		return fmt.Sprint(n)
	}
	return fmt.Sprintf("%s,%03d", withCommas(n/1000), n%1000)
}
