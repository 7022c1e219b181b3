package main

import (
	"fmt"
	"html"
)

// panels holds what the chart shows, two to a line.
var panels = []row{
	{unguarded, "CPU for a packet to an unguarded port, ns"},
	{allowed, "CPU for a member's packet, ns"},
	{synFlood, "CPU for an outsider's SYN, ns"},
	{heavySYNs.requests(), "Requests a second " + heavySYNs.String()},
}

// drawChart draws, for the first zone, a bar for each guard in each panel.
func (b *bench) drawChart() []byte {
	const panelWidth, panelHeight, margin, labels, longestBar, barPitch = 400, 130, 16, 125, 195, 22
	var body []byte
	text := func(x, y int, style, words string) {
		body = fmt.Appendf(body, "<text x=\"%d\" y=\"%d\" %s>%s</text>\n", x, y, style, html.EscapeString(words))
	}
	var zone shape
	for i, panel := range panels {
		shapes := b.figures.shapes(panel.name)
		if len(shapes) == 0 {
			continue
		}
		zone = shapes[0]
		values, most := map[string]float64{}, 0.0
		for _, name := range compared {
			if rounds := b.figures[figure{name, panel.name, zone}]; rounds != nil {
				values[name] = median(rounds)
				most = max(most, values[name])
			}
		}
		x, y := margin+i%2*panelWidth, 2*margin+i/2*panelHeight
		text(x, y, `font-size="13" font-weight="bold"`, panel.title)
		for _, name := range compared {
			value, measured := values[name]
			if !measured {
				continue
			}
			y += barPitch
			length, colour := max(int(longestBar*value/most), 1), "#999999"
			if name == bothLayers {
				colour = "#0b62c4"
			}
			text(x+labels-8, y, `text-anchor="end"`, titleOf(name))
			body = fmt.Appendf(body, "<rect x=\"%d\" y=\"%d\" width=\"%d\" height=\"16\" fill=%q/>\n", x+labels, y-12, length, colour)
			text(x+labels+length+5, y, "", amount(value))
		}
	}
	height := 2*margin + len(panels)/2*panelHeight + margin
	text(margin, height-margin, `fill="#555555"`, zone.String()+" prefixes, one core. Less CPU is better, and so are more requests. CPU includes the write to the tap device.")
	return fmt.Appendf(nil, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="12">
<rect width="100%%" height="100%%" fill="white"/>
%s</svg>
`, 2*panelWidth+margin, height, body)
}
