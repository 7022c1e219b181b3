package fleet

import (
	"crypto/sha256"
	_ "embed" // for the page's parts
	"encoding/base64"
	"fmt"
	"html/template"
	"io"
	"slices"
	"strconv"
	"strings"
	"time"

	"portguard/internal/wording"
)

var (
	//go:embed page/report.html
	pageTemplate string
	//go:embed page/report.css
	pageStyle string
	//go:embed page/report.js
	pageScript string
)

// page is a report and what its template cannot work out.
type page struct {
	*Report
	Style    template.CSS
	Script   template.JS
	Security string

	StatusLine, PortsLine                        string
	Shares                                       []share
	Unsound, ExposedPorts, ExposedNodes, Sources int
	Dropped, Audited                             uint64
	Matrix                                       matrix
}

// share is a stretch of the bar of states, in per cent.
type share struct {
	State        State
	Count        int
	Start, Width float64
}

func (r *Report) writePage(out io.Writer) error {
	layout, err := template.New("report").Funcs(template.FuncMap{
		"join":  func(texts []string) string { return strings.Join(texts, ", ") },
		"some":  func(nodes []string) string { return (&Format{}).Nodes(nodes, len(r.Nodes)) },
		"ports": portsText, "plural": wording.Plural[int], "number": numberText,
		"time": func(t time.Time) string { return t.UTC().Format("2006-01-02 15:04") },
	}).Parse(pageTemplate)
	if err != nil {
		return err
	}
	p := page{
		Report: r, Style: template.CSS(pageStyle), Script: template.JS(pageScript),
		// The browser then loads nothing, and runs no script but this one.
		Security:   fmt.Sprintf("default-src 'none'; base-uri 'none'; form-action 'none'; style-src %s; script-src %s", hashSource(pageStyle), hashSource(pageScript)),
		StatusLine: r.statusLine(), PortsLine: r.portsLine(), Shares: r.shares(), Unsound: len(r.Nodes) - r.Count(State.Sound), Matrix: r.matrix(),
	}
	p.ExposedPorts, p.ExposedNodes = r.exposed()
	p.Dropped, p.Audited = r.packets()
	for _, rule := range r.Rules {
		p.Sources += len(rule.Sources)
	}
	return layout.Execute(out, p)
}

func hashSource(text string) string {
	// A browser reads CRLF as LF, and a checkout on Windows may have it.
	digest := sha256.Sum256([]byte(strings.ReplaceAll(text, "\r\n", "\n")))
	return "'sha256-" + base64.StdEncoding.EncodeToString(digest[:]) + "'"
}

func numberText(number any) string {
	text := fmt.Sprint(number)
	for i := len(text) - 3; i > 0; i -= 3 {
		text = text[:i] + "," + text[i:]
	}
	return text
}

// shares gives even one node in a thousand a stretch that can be seen.
func (r *Report) shares() (shares []share) {
	const least = 1.0
	for _, state := range worstFirst {
		if count := r.Count(func(s State) bool { return s == state }); count > 0 {
			shares = append(shares, share{State: state, Count: count})
		}
	}
	start, room := 0.0, 100-least*float64(len(shares))
	for i := range shares {
		shares[i].Start, shares[i].Width = start, least+room*float64(shares[i].Count)/float64(len(r.Nodes))
		start += shares[i].Width
	}
	return shares
}

// matrix has a row for each port and a column for each group.
type matrix struct {
	Groups []Group
	Rows   []matrixRow
}

type matrixRow struct {
	Port, Service string
	Cells         []matrixCell
}

// matrixCell is the worst that holds on any node of a group. It is zero if none listens.
type matrixCell struct {
	Exposure Exposure
	// Part says on how many nodes, unless that is all.
	Part, Detail string

	nodes map[string]bool
}

// Rank sorts the worst first.
func (c matrixCell) Rank() int {
	if c.Exposure == "" {
		return Limited.rank() + 1
	}
	return c.Exposure.rank()
}

func (r *Report) matrix() matrix {
	m, column, rowOf := matrix{Groups: fewGroups(r.Groups)}, map[string]int{}, map[[2]string]int{}
	blank := make([]matrixCell, len(m.Groups))
	for i, group := range m.Groups {
		for _, node := range group.Nodes {
			column[node] = i
		}
		if group.State.Silent() {
			blank[i] = matrixCell{Exposure: Unknown, Detail: string(group.State)}
		}
	}
	for _, port := range r.Ports {
		key := [2]string{port.Port, port.Service}
		if _, found := rowOf[key]; !found {
			rowOf[key], m.Rows = len(m.Rows), append(m.Rows, matrixRow{port.Port, port.Service, slices.Clone(blank)})
		}
		for _, node := range port.Nodes {
			// The ports come worst first.
			cell := &m.Rows[rowOf[key]].Cells[column[node]]
			if cell.nodes == nil {
				*cell = matrixCell{Exposure: port.Exposure, Detail: "reachable by " + port.ReachableBy, nodes: map[string]bool{}}
			}
			if cell.Exposure == port.Exposure {
				cell.nodes[node], cell.Part = true, ""
				if len(cell.nodes) < len(m.Groups[column[node]].Nodes) {
					cell.Part = strconv.Itoa(len(cell.nodes))
				}
			}
		}
	}
	return m
}

// fewGroups folds each state's smallest groups into one, until the columns fit a page.
func fewGroups(groups []Group) (few []Group) {
	const most = 12
	for each := most; each == most || len(few) > most; each-- {
		few = nil
		counts := map[State]int{}
		for _, group := range groups {
			if counts[group.State]++; counts[group.State] <= each {
				few = append(few, group)
			} else {
				last := &few[len(few)-1]
				last.Name, last.Nodes = "others", slices.Concat(last.Nodes, group.Nodes)
			}
		}
	}
	return few
}
