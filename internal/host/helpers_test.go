package host_test

import (
	"os"
	"testing"

	"portguard/internal/host"
	"portguard/internal/lab/labtest"
)

func TestConntrackHelpersAreSeenOnlyInUse(t *testing.T) {
	if os.Getenv("PORTGUARD_TEST_VM") != "" {
		t.Skip("a guest lacks iptables")
	}
	setups := map[string][2]string{"nft": {
		`nft table inet t { ct helper h { type "tftp" protocol udp ; } ; chain c { type filter hook output priority 0 ; } ; }`,
		`nft add rule inet t c udp dport 69 ct helper set "h"`,
	}}
	for _, program := range []string{"iptables-nft", "ip6tables-nft", "iptables-legacy", "ip6tables-legacy"} {
		rule := program + " -w -t raw -A OUTPUT -p udp --dport 69 -j CT "
		setups[program] = [2]string{rule + "--zone 7", rule + "--helper tftp"}
	}
	for name, commands := range setups {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ns := labtest.Namespace(t)
			used := func() bool { return in(t, ns, host.Read).ConntrackHelpers }
			if used() {
				t.Error("a helper is seen in an empty namespace")
			}
			if run(t, ns, commands[0]); used() {
				t.Errorf("a helper is seen after only %s", commands[0])
			}
			if run(t, ns, commands[1]); !used() {
				t.Errorf("no helper is seen after %s", commands[1])
			}
		})
	}
}
