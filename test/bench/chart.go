package main

import (
	"fmt"
	"html"
	"slices"
	"strings"
)

// drawChart draws what a dropped SYN costs: for each guard, a bar for each of a few zones.
func (b *bench) drawChart() []byte {
	const width, labels, longestBar, top, barHeight, gap = 760, 240, 450, 64, 12, 12
	shapes := slices.DeleteFunc(b.figures.shapes(synFlood), func(s shape) bool {
		return s.family != b.families[0] || s.size == 10 || s.size == packedSize || s.size == wideSize
	})
	drawn := slices.DeleteFunc(slices.Clone(b.guards), func(g guard) bool { return g.name == noGuard || !g.canDo(workload{dropped: true}) })
	dearest := 1.0
	for _, g := range drawn {
		for _, s := range shapes {
			dearest = max(dearest, b.figures[figure{g.name, synFlood, s}])
		}
	}
	var body []byte
	text := func(x, y int, style, words string) {
		body = fmt.Appendf(body, "<text x=\"%d\" y=\"%d\" %s>%s</text>\n", x, y, style, html.EscapeString(words))
	}
	bar := func(x, y, length int, colour string, zone int) {
		body = fmt.Appendf(body, "<rect x=\"%d\" y=\"%d\" width=\"%d\" height=\"%d\" fill=%q fill-opacity=\"%.2f\"/>\n",
			x, y, length, barHeight-1, colour, float64(zone+2)/float64(len(shapes)+1))
	}
	const ours, others = "#0b62c4", "#555555"
	text(16, 24, `font-size="15" font-weight="bold"`, "CPU time to drop one "+familyName(b.families[0])+" SYN, in ns, the write to the tap included")
	for i, s := range shapes {
		bar(labels+i*150, 38, barHeight, others, i)
		text(labels+i*150+barHeight+5, 48, "", s.sizeName()+" prefixes")
	}
	y := top
	for _, g := range drawn {
		colour := others
		if strings.HasPrefix(g.title, "portguard") {
			colour = ours
		}
		text(labels-8, y+len(shapes)*barHeight/2+4, `text-anchor="end"`, g.title)
		for i, s := range shapes {
			cost := b.figures[figure{g.name, synFlood, s}]
			length := int(longestBar * cost / dearest)
			bar(labels, y, length, colour, i)
			text(labels+length+5, y+barHeight-2, `font-size="10"`, amount(cost))
			y += barHeight
		}
		y += gap
	}
	return fmt.Appendf(nil, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="12">
<rect width="100%%" height="100%%" fill="white"/>
%s</svg>
`, width, y, body)
}
