package inventory

import (
	"bytes"
	"os/exec"
	"strings"
	"testing"

	"portguard/internal/lab/labtest"
)

func TestOtherFirewalls(t *testing.T) {
	input := func(table, body string) string {
		return "table inet " + table + " { chain out { drop; }; chain in { type filter hook input priority 0; " + body + "; }; }\n"
	}
	filter := func(lines ...string) string { return "*filter\n" + strings.Join(lines, "\n") + "\nCOMMIT\n" }
	ufw := filter(":INPUT DROP", ":ufw-before-input -", "-A INPUT -j ufw-before-input", "-A ufw-before-input -p tcp --dport 7 -j DROP")
	idleUfw := filter(":ufw-before-input -", ":unused -", "-A INPUT -p tcp", "-A INPUT -j ufw-before-input", "-A unused -j DROP", "-A OUTPUT -j DROP")
	docker := filter(":FORWARD DROP", ":KUBE-FIREWALL -", "-A INPUT -j KUBE-FIREWALL", "-A KUBE-FIREWALL -m mark --mark 1 -j DROP")
	const nft, mine = "nft -f -", `the chain "in" of the table "inet mine"`
	for _, c := range []struct{ command, rules, want string }{
		{nft, input("mine", "counter"), ""},
		{nft, input("mine", "policy drop"), mine},
		{nft, input("mine", "tcp dport vmap { 7 : jump out }"), mine},
		{nft, input("mine", "policy drop") + "add table inet mine { flags dormant; }", ""},
		{nft, input("portguard", "drop"), ""},
		{nft, input("firewalld", "reject"), "firewalld"},
		{"iptables-nft-restore", ufw, "ufw"},
		{"iptables-nft-restore", idleUfw, ""},
		{"iptables-nft-restore", docker, ""},
		{"iptables-nft-restore", filter("-A INPUT -j REJECT"), `the chain "INPUT" of the table "ip filter"`},
		{"iptables-legacy-restore --wait", ufw, "ufw"},
		{"iptables-legacy-restore --wait", idleUfw, ""},
		{"iptables-legacy-restore --wait", docker, ""},
		{"ip6tables-legacy-restore --wait", filter(":INPUT DROP"), `the chain "INPUT" of ip6tables-legacy`},
	} {
		ns, words := labtest.Namespace(t), strings.Fields(c.command)
		load := exec.Command(labtest.NeedProgram(t, words[0]), words[1:]...)
		var output bytes.Buffer
		load.Stdin, load.Stderr = strings.NewReader(c.rules), &output
		if err := ns.Run(load); err != nil {
			t.Fatalf("%s: %v\n%s", c.command, err, &output)
		}
		labtest.Check(t, ns.Do(func() error {
			if names, notes := OtherFirewalls(); strings.Join(names, ", ") != c.want || len(notes) > 0 {
				t.Errorf("%s with\n%s\ngot %q and %q, want %q", c.command, c.rules, names, notes, c.want)
			}
			return nil
		}))
	}
}
