package feed

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/net/dns/dnsmessage"

	"portguard/internal/lab/labtest"
	"portguard/internal/members"
	"portguard/internal/policy"
	"portguard/internal/policy/config"
	"portguard/internal/policy/policytest"
)

const fourEntries = "192.0.2.1/32 192.0.2.3/32 192.0.2.5/32 2001:db8::/32"

func policyWith(t *testing.T, zone string) *policy.Policy {
	p, err := config.Parse("c.yaml", []byte("version: 1\nzones: {z: {"+zone+"}}\nrules: [{name: r, ports: [1], allow: [z]}]"), nil)
	labtest.Check(t, err)
	return p
}

// ask is one `apply`. It returns the zone's members, and the gaps.
func ask(t *testing.T, s *Supplier, p *policy.Policy, known *policy.Facts) (admitted, gaps string) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	in := members.Await(ctx, func() members.Inputs {
		return members.Gather(ctx, members.Inputs{Policies: []*policy.Policy{p}, Facts: *known}, s)
	})
	*known = in.Facts
	rs := policytest.MustCompile(t, p, in.Facts)
	if !rs.Rules[0].Enforces() {
		t.Errorf("a feed has opened the port: %+v", rs.Rules[0])
	}
	return policytest.PrefixText(rs.Zones[0].Members), fmt.Sprint(in.Gaps)
}

func says(text string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, text) }
}

func TestABadAnswerKeepsTheLastGoodCopy(t *testing.T) {
	var handler atomic.Value
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { handler.Load().(http.HandlerFunc)(w, r) }))
	defer server.Close()
	p := policyWith(t, fmt.Sprintf("urls: [%q]", strings.Replace(server.URL, "//", "//user:secret@", 1)+"/list?token=secret"))
	var known policy.Facts
	answer := func(h http.HandlerFunc, force bool) (admitted, gaps string) {
		s := &Supplier{Client: server.Client()}
		if handler.Store(h); force {
			s.AcceptAnyway()
		}
		return ask(t, s, p, &known)
	}
	redirect := func(to string) http.HandlerFunc {
		return func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/moved" {
				says(fourEntries)(w, r)
			} else {
				http.Redirect(w, r, to, http.StatusFound)
			}
		}
	}
	if admitted, gaps := answer(http.NotFound, false); admitted != "" || !strings.Contains(gaps, "has never been fetched") {
		t.Errorf("with no copy: got %s, %s", admitted, gaps)
	}
	if admitted, gaps := answer(redirect("/moved"), false); admitted != fourEntries || gaps != "[]" {
		t.Fatalf("got %s, %s", admitted, gaps)
	}
	usual := fetchTime
	for want, bad := range map[string]http.HandlerFunc{
		"list is empty; if": says(""),
		"larger than the": func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Length", fmt.Sprint(config.MaxZoneFileBytes+1))
		},
		"answers 404":           http.NotFound,
		"is empty":              says("# nothing\n"),
		"web page":              says("<html>192.0.2.9</html>"),
		"from 4 entries to 1":   says("192.0.2.9"),
		"bad address":           says(fourEntries + "\n192.0.2"),
		"to plain http":         redirect("http" + strings.TrimPrefix(server.URL, "https") + "/moved"),
		"redirects more than 5": redirect("/list"),
		"larger than the limit": says(strings.Repeat("#", config.MaxZoneFileBytes+1)),
		"limit of 1,000,000":    says(strings.Repeat("::1\n", config.MaxPrefixes+1)),
		"broke off": func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Length", "100")
			says("192.0.2.1\n192.0.2.3\n192.0.2.0/2")(w, r)
		},
		"no whole answer": func(w http.ResponseWriter, r *http.Request) {
			says(fourEntries+"\n192.0.2.9\n")(w, r)
			w.(http.Flusher).Flush()
			<-r.Context().Done()
		},
	} {
		if fetchTime = usual; want == "no whole answer" {
			fetchTime = 200 * time.Millisecond
		}
		if admitted, gaps := answer(bad, false); admitted != fourEntries || !strings.Contains(gaps, want) || strings.Contains(gaps, "secret") {
			t.Errorf("want the last copy and %q, got %s, %s", want, admitted, gaps)
		}
	}
	fetchTime = usual
	if admitted, gaps := answer(says("192.0.2.9\n0.0.0.0/0\n"), true); admitted != "192.0.2.9/32" || gaps != "[]" {
		t.Errorf("by force: got %s, %s", admitted, gaps)
	}
	if warnings := fmt.Sprint(policytest.MustCompile(t, p, known).Warnings); !strings.Contains(warnings, `"0.0.0.0/0"`) || strings.Contains(warnings, "secret") {
		t.Errorf("got %s", warnings)
	}
}

func TestAListThatHasNotChangedIsNotSentAgain(t *testing.T) {
	var sent atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if w.Header().Set("ETag", `"1"`); r.Header.Get("If-None-Match") != `"1"` {
			sent.Add(1)
		}
		http.ServeContent(w, r, "", time.Time{}, strings.NewReader(`{"a": ["192.0.2.1", "192.0.2.9"]}`))
	}))
	defer server.Close()
	p, known := policyWith(t, fmt.Sprintf("urls: [%q], query: .a, except: [192.0.2.9]", server.URL)), policy.Facts{}
	for range 2 {
		if admitted, gaps := ask(t, new(Supplier), p, &known); admitted != "192.0.2.1/32" || gaps != "[]" || sent.Load() != 1 {
			t.Errorf("got %s, %s after %d lists", admitted, gaps, sent.Load())
		}
	}
	if !strings.Contains(fmt.Sprint(p.Warnings), "plain http") {
		t.Errorf("got %v", p.Warnings)
	}
}

// Two of the ways to answer badly are no code on the wire.
const silent, truncated dnsmessage.RCode = 14, 15

// serveDNS answers every name with the addresses of the question's type, or with the code for that type.
func serveDNS(t *testing.T, addresses string, codes map[dnsmessage.Type]dnsmessage.RCode) *net.Resolver {
	socket := labtest.Keep(t, func() (net.PacketConn, error) { return net.ListenPacket("udp", "127.0.0.1:0") })
	go func() {
		for buffer := make([]byte, 1500); ; {
			size, from, err := socket.ReadFrom(buffer)
			var m dnsmessage.Message
			if err != nil || m.Unpack(buffer[:size]) != nil {
				return
			}
			q := m.Questions[0]
			m.Response, m.RecursionAvailable, m.RCode, m.Additionals = true, true, codes[q.Type], nil
			for text := range strings.FieldsSeq(addresses) {
				header := dnsmessage.ResourceHeader{Name: q.Name, Class: q.Class}
				if ip := netip.MustParseAddr(text); ip.Is4() && q.Type == dnsmessage.TypeA {
					m.Answers = append(m.Answers, dnsmessage.Resource{Header: header, Body: &dnsmessage.AResource{A: ip.As4()}})
				} else if ip.Is6() && q.Type == dnsmessage.TypeAAAA {
					m.Answers = append(m.Answers, dnsmessage.Resource{Header: header, Body: &dnsmessage.AAAAResource{AAAA: ip.As16()}})
				}
			}
			if m.Truncated = m.RCode == truncated; m.Truncated {
				m.RCode = dnsmessage.RCodeSuccess
			}
			if answer, _ := m.Pack(); m.RCode != silent {
				_, _ = socket.WriteTo(answer, from)
			}
		}
	}()
	return &net.Resolver{PreferGo: true, StrictErrors: true, Dial: func(_ context.Context, network, _ string) (net.Conn, error) {
		if network != "udp" {
			return nil, errors.New("the server takes no TCP")
		}
		return net.Dial("udp", socket.LocalAddr().String())
	}}
}

func TestANameIsFollowedAndAFailureKeepsItsAddresses(t *testing.T) {
	p, known := policyWith(t, "names: [backup.test.]"), policy.Facts{}
	usual := fetchTime
	type codes = map[dnsmessage.Type]dnsmessage.RCode
	const first = "192.0.2.1/32 192.0.2.3/32 2001:db8::1/128"
	for _, step := range []struct {
		addresses string
		codes     codes
		want, gap string
	}{
		{"", codes{dnsmessage.TypeA: dnsmessage.RCodeRefused, dnsmessage.TypeAAAA: dnsmessage.RCodeRefused}, "", "has never been fetched"},
		{"192.0.2.1 192.0.2.3 2001:db8::1", nil, first, "[]"},
		{"", codes{dnsmessage.TypeA: dnsmessage.RCodeNameError, dnsmessage.TypeAAAA: dnsmessage.RCodeNameError}, first, "no such host"},
		{"192.0.2.9", codes{dnsmessage.TypeAAAA: dnsmessage.RCodeServerFailure}, first, "keeps its last good copy"},
		{"", nil, first, "no such host"},
		{"192.0.2.9", codes{dnsmessage.TypeA: truncated, dnsmessage.TypeAAAA: truncated}, first, "keeps its last good copy"},
		{"192.0.2.9 2001:db8::9", codes{dnsmessage.TypeA: truncated}, first, "keeps its last good copy"},
		{"192.0.2.9", codes{dnsmessage.TypeAAAA: silent}, first, "keeps its last good copy"},
		{"192.0.2.9", nil, "192.0.2.9/32", "[]"},
	} {
		if fetchTime = usual; step.codes[dnsmessage.TypeAAAA] == silent {
			fetchTime = 200 * time.Millisecond
		}
		if admitted, gaps := ask(t, &Supplier{Resolver: serveDNS(t, step.addresses, step.codes)}, p, &known); admitted != step.want || !strings.Contains(gaps, step.gap) {
			t.Errorf("%+v: got %s, %s", step, admitted, gaps)
		}
	}
}
