package config_test

import (
	"fmt"
	"strings"
	"testing"

	"portguard/internal/policy"
	"portguard/internal/policy/config"
	"portguard/internal/policy/policytest"
)

func parseList(text, query string) (*policy.Policy, error) {
	if query != "" {
		query = fmt.Sprintf(", query: %q", query)
	}
	keys := "version: 1\nzones: {z: {files: [list]" + query + "}}\nrules: [{name: r, ports: [80], allow: [z]}]"
	return config.Parse("c.yaml", []byte(keys), func(string) ([]byte, error) { return []byte(text), nil })
}

const providersJSON = `{"prefixes": [{"ip_prefix": "192.0.2.0/24", "service": "A"}, {"ipv6": "2001:db8::/32", "service": "A"},
	{"ip_prefix": "198.51.100.0/24", "service": "B"}]}`

func TestListsAreReadAsProvidersPublishThem(t *testing.T) {
	const both = "192.0.2.0/24 2001:db8::/32"
	for name, c := range map[string]struct{ text, query string }{
		"semicolon comments":   {"; a list\n192.0.2.0/24 ; was 198.51.100.1\n2001:db8::/32\t; SBL1\n", ""},
		"notes":                {"192.0.2.0/24 office, since 2024-01-02 12:30\n2001:db8::/32  aa:bb:cc:dd:ee:ff\n", ""},
		"a geofeed":            {"192.0.2.0/24,NZ,,,\r\n2001:db8::/32,NZ,NZ-AUK,\"Auckland, NZ\",\r\n", ""},
		"a header":             {"\ufeffNetwork,Name,Gateway\n\"192.0.2.0/24\",office,10.0.0.1\n,,\n2001:db8::/32,lab,\n", ""},
		"rows above a header":  {"sep=;\nOur networks\n\nNetwork;Site\n192.0.2.0/24;a\n2001:db8::/32;b\n", ""},
		"a cell of two lines":  {"Network,Note\n192.0.2.0/24,\"a \"\"rack\"\" #2, once\n10.0.0.0/8\"\n2001:db8::/32,19\" rack\n", ""},
		"a European sheet":     {"Netz;Ort\n192.0.2.0/24;Köln\n2001:db8::/32;Bonn\n", ""},
		"several on a line":    {"192.0.2.0/25 192.0.2.128/26,192.0.2.192/26;2001:db8::/32 # all\n", ""},
		"spaces in an entry":   {"192.0.2.0 - 192.0.2.255 - the office\n2001:db8:: / 32\n", ""},
		"a plain JSON list":    {`["192.0.2.0/24", "2001:db8::/32"]`, ""},
		"a provider's JSON":    {providersJSON, `.prefixes[] | select(.service == "A") | .ip_prefix, .ipv6`},
		"JSON lines":           {"{\"cidr\": \"192.0.2.0/24\"}\n{\"cidr\": [\"2001:db8::/32\"]}\n{\"type\": \"metadata\"}\n", ".cidr"},
		"text beside a query ": {both, ".cidr"},
	} {
		p, err := parseList(c.text, c.query)
		if err != nil {
			t.Errorf("%s: %v", name, err)
		} else if got := policytest.PrefixText(p.Zones["z"].Members); got != both || len(p.Warnings) > 0 {
			t.Errorf("%s: got %s, %v", name, got, p.Warnings)
		}
	}
}

func TestAListThatCouldBeMisreadIsRefusedOnce(t *testing.T) {
	for _, c := range []struct{ text, query, want string }{
		{providersJSON, "", "give the zone a `query`"},
		{providersJSON, ".prefixes[]", "which is no address"},
		{providersJSON, ".prefixes.ip_prefix", "the query fails"},
		{providersJSON, ".prefixes[", "bad query"},
		{providersJSON, "$ENV.HOME // input", "bad query"},
		{providersJSON[:40], ".prefixes[].ip_prefix", "not valid JSON"},
		{"<!DOCTYPE html>\n<p>192.0.2.1", "", "a web page"},
		{"192.0.2.0 255.255.255.0\n", "", "list:1:11: 255.255.255.0 is a netmask"},
		{"192.0.2.1, 192.0.2.300\n", "", `bad address "192.0.2.300"`},
		{"backup.example.org\n192.0.2.1\n", "", `bad address "backup.example.org"`},
		{"Not Found\n", "", "no address below"},
		{"office,192.0.2.1\n", "", "put the addresses first"},
		{"Network,Note\n192.0.2.1,\"open\n192.0.2.2,b\n", "", "list:2:1: a quoted cell"},
	} {
		if _, err := parseList(c.text, c.query); err == nil || !strings.Contains(err.Error(), c.want) || strings.Contains(err.Error(), "\n") {
			t.Errorf("%q with %q: want %q, got %v", c.text, c.query, c.want, err)
		}
	}
}

func TestAnAddressInANoteIsNotAdmittedInSilence(t *testing.T) {
	p, err := parseList("192.0.2.1 replaces 192.0.2.9\n", "")
	if err != nil || policytest.PrefixText(p.Zones["z"].Members) != "192.0.2.1/32" || !strings.Contains(fmt.Sprint(p.Warnings), "taken for a note") {
		t.Errorf("got %+v, %v", p, err)
	}
}

func TestAFetchedListCannotOpenAPortToTheWorld(t *testing.T) {
	list := config.ParseFetched("l", []byte("0.0.0.0/0\n8.0.0.0/7\n10.0.0.0/8\n1.0.0.0-2.0.0.0\n3.0.0.0-3.255.255.255\n2000::/15\n2001::/16\n::-ffff::\n::ffff:0:0/96\n"), policy.Feed{})
	if got := policytest.PrefixText(list.Members); got != "3.0.0.0/8 10.0.0.0/8 2001::/16" || len(list.TooWide) != 6 || list.Err() != nil {
		t.Errorf("got %s, left out %q (%v)", got, list.TooWide, list.Err())
	}
}

func TestABlockListThatEndsAByteEarlyBlocksNoEighthOfTheInternet(t *testing.T) {
	list := config.ParseFetched("l", []byte("224.0.0.0/3\n192.0.2.7/24\n198.51.100.1/3"), policy.Feed{OnlyBlocks: true})
	if got := policytest.PrefixText(list.Members); got != "192.0.2.0/24 224.0.0.0/3" {
		t.Errorf("got %s", got)
	}
}

func FuzzParseFetched(f *testing.F) {
	f.Add("sep=,\nNetwork,Note\n\"192.0.2.1\",\"a\n10.0.0.1\"\n", "")
	f.Add("a,b\n192.0.2.0/24;x ; y\n2001:db8:: - 2001:db8::9", "")
	f.Add(providersJSON, ".prefixes[].ip_prefix")
	f.Fuzz(func(t *testing.T, text, query string) {
		if query != "" {
			query = ".prefixes[].ip_prefix" // Any other may run until its time limit.
		}
		if list := config.ParseFetched("l", []byte(text), policy.Feed{Query: query}); list.Members.Len() > list.Entries {
			t.Errorf("%d ranges from %d entries", list.Members.Len(), list.Entries)
		}
	})
}
