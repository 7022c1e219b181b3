package labtest

import "fmt"

// ZoneFile returns the text of a zone with so many addresses from 100.64.0.0 up, no two of which touch.
func ZoneFile(addresses int) (text []byte) {
	for i := range addresses {
		text = fmt.Appendf(text, "100.%d.%d.%d\n", 64+i>>15, i>>7&255, i&127*2)
	}
	return text
}
