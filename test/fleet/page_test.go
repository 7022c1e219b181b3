package fleet

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"portguard/internal/fleet"
	"portguard/internal/lab/labtest"
)

var (
	picture = flag.String("picture", "", "write a picture of the page to this `file`")
	height  = flag.Int("height", 836, "the picture's height in `pixels`")
	scheme  = flag.String("scheme", "light", "the picture's colours: light or dark")
)

func (b *browser) openReport(snapshots []*fleet.Snapshot) {
	b.t.Helper()
	page := report(b.t, 1, "-o", "html", save(b.t, snapshots))
	path := filepath.Join(b.t.TempDir(), "report.html")
	labtest.Check(b.t, os.WriteFile(path, []byte(page), 0o600))
	b.open("file://" + path)
	if b.evaluate("1"); !slices.Equal(b.requests, []string{"file://" + path}) || b.complaints != nil {
		b.t.Errorf("the page asked for %q, and the browser said %s", b.requests, b.complaints)
	}
}

// column returns what a table shows under a heading, with "|" between the rows.
func (b *browser) column(table string, number int) string {
	return b.evaluate(fmt.Sprintf(`[...document.querySelectorAll("#%s tbody td:nth-child(%d)")]
		.filter(cell => cell.checkVisibility()).map(cell => cell.innerText).join("|")`, table, number))
}

func (b *browser) clickHeading(table string, number int) {
	b.evaluate(fmt.Sprintf(`document.querySelector("#%s th:nth-child(%d) button").click()`, table, number))
}

func (b *browser) filter(text string) {
	b.evaluate(`[document.querySelector("input")].map(box => (box.focus(), box.select()))`)
	b.call("Input.insertText", object{"text": text}, nil)
}

func TestThePage(t *testing.T) {
	b := newBrowser(t)
	expect := func(what, got, want string) {
		t.Helper()
		if got != want {
			t.Errorf("%s: got %q, want %q", what, got, want)
		}
	}
	b.call("Emulation.setDeviceMetricsOverride", object{"width": 1280, "height": *height, "deviceScaleFactor": 1, "mobile": false}, nil)
	b.call("Emulation.setEmulatedMedia", object{"features": []object{{"name": "prefers-color-scheme", "value": *scheme}}}, nil)
	b.openReport(madeUpFleet(1000))
	if *picture != "" {
		var shot struct{ Data []byte }
		b.call("Page.captureScreenshot", object{}, &shot)
		labtest.Check(t, os.WriteFile(*picture, shot.Data, 0o644))
	}
	expect("the style", b.evaluate(`getComputedStyle(document.querySelector("header")).position`), "sticky")
	expect("the states", b.column("states", 1), "not guarded|not in sync|auditing|guarded")
	expect("the groups", b.evaluate(`[...document.querySelectorAll(".group b")].map(name => name.innerText)`), "worker-17,worker-*,gpu-*,worker-*,edge-*,cache-*,control-*")
	expect("the ports", b.column("matrix", 1), "6379/tcp|9100/tcp|10250/tcp|22/tcp|443/tcp|6443/tcp|8080/tcp|179/tcp|2379/tcp")
	expect("the workers", b.column("matrix", 6), "|guarded|guarded|open|||open 19||")

	b.clickHeading("matrix", 1)
	expect("sorted by port", b.column("matrix", 1), "22/tcp|179/tcp|443/tcp|2379/tcp|6379/tcp|6443/tcp|8080/tcp|9100/tcp|10250/tcp")
	b.clickHeading("states", 2)
	b.clickHeading("states", 2)
	expect("most nodes first", b.column("states", 1), "guarded|auditing|not in sync|not guarded")
	b.filter("GPU-33 exposed")
	expect("filtered by a folded node", b.column("listeners", 1), "9100/tcp|10250/tcp")
	expect("with no match", b.evaluate(`document.querySelector("#bans tfoot").checkVisibility()`), "true")
	b.filter("redis")
	expect("filtered by service", b.column("matrix", 1), "6379/tcp")

	const markup = `"><img src=//a.invalid/b onerror=alert(1)></script><b>&amp;{{.}}`
	hostile := madeUpFleet(62)[3:5]
	for _, s := range hostile {
		s.Node, s.Bans[0].Reason, s.Rules[0].Name = markup+s.Node, markup, markup
		s.Ports = []fleet.Port{openPort("6379/tcp", markup, markup, true)}
		s.Rules[0].Sources[0].Suggested, s.Rules[0].Sources[0].Note = true, markup
	}
	b.openReport(hostile)
	for _, place := range []struct {
		table  string
		column int
	}{{"listeners", 3}, {"matrix", 2}, {"rules", 1}, {"bans", 3}} {
		expect(place.table, b.column(place.table, place.column), markup)
	}
	expect("images and scripts", b.evaluate(`[document.images.length, document.scripts.length]`), "0,1")
	if yaml := b.evaluate(`document.querySelector("pre").innerText`); !strings.Contains(yaml, "# "+markup) {
		t.Errorf("the YAML is %q", yaml)
	}
}
