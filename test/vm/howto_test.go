//go:build vm

package vm

import (
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"portguard/internal/lab/labtest"
	"portguard/test/vm/machine"
)

// howTo returns the how-to's blocks in one language, of which there must be so many.
func howTo(t *testing.T, language string, want int) (blocks []string) {
	t.Helper()
	page, err := os.ReadFile("../../docs/default-deny.md")
	labtest.Check(t, err)
	for _, match := range regexp.MustCompile("(?s)```"+language+"\n(.*?)```").FindAllStringSubmatch(string(page), -1) {
		blocks = append(blocks, match[1])
	}
	if len(blocks) != want {
		t.Fatalf("the how-to has %d blocks of %s, and the test knows %d", len(blocks), language, want)
	}
	return blocks
}

// followHowTo runs the page's commands on a server with sshd, nginx, and a container with a public and a private port.
func (s server) followHowTo(t *testing.T) {
	const app, database, unused = 8080, 5432, 9
	backup := source{netip.MustParseAddr("198.51.100.20"), netip.MustParseAddr("2001:db8:b::20")}
	pest := source{netip.MustParseAddr("192.0.2.66"), netip.MustParseAddr("2001:db8:66::66")}
	labtest.Check(t, s.Address("lo", backup.v4.String(), backup.v6.String(), pest.v4.String(), pest.v6.String()))
	commands := howTo(t, "sh", 6)
	draft, audit, suggest, enforcingCopy, try, confirm := commands[0], commands[1], commands[2], commands[3], commands[4], commands[5]

	s.atEnd(t, stopDocker)
	s.Run(t, startDocker+runEcho("app", app, database))
	t.Log(s.Run(t, draft+"cat "+configPath))
	// The container publishes each port over UDP too, which nobody wants for the database.
	s.Run(t, fmt.Sprintf("sed -i 's|%d/udp, ||' %s", database, configPath))
	s.Run(t, audit)
	// No rule names this listener, which comes after the draft.
	s.listen(t)
	s.reaches(t, slices.Concat(outsider.to("tcp", app, database), backup.to("tcp", database), pest.to("tcp", app)))

	suggested := s.Run(t, "exec 2>&1; "+strings.TrimSpace(suggest)+" || [ $? = 1 ]")
	t.Log(suggested)
	wantText(t, suggested, "(default)", outsider.v4.String(), backup.v4.String(), backup.v6.String())
	s.Run(t, enforcingCopy)
	s.Run(t, fmt.Sprintf(`sed -i '/name: postgres/,/allow:/ s/allow: \[/&%s, "%s", /' /etc/portguard/new.yaml`, backup.v4, backup.v6))
	wantText(t, s.Run(t, try), "On trial")
	s.Reconnect(t)
	wantText(t, s.Run(t, confirm), "Confirmed")
	s.Run(t, fmt.Sprintf("portguard ban %s %s --for 1h", pest.v4, pest.v6))

	closed := slices.Concat(outsiderRoutes, outsider.to("tcp", database, unused), outsider.to("udp", database, unused), pest.to("tcp", webPort, app))
	goesOut := s.goesOut(t, "app")
	s.keepsOut(t, closed, 500*time.Millisecond, func() {
		s.Reboot(t)
		goesOut()
		s.connects(t, outsider.to("tcp", 22, webPort))
		s.reaches(t, slices.Concat(outsider.to("tcp", app), backup.to("tcp", database), member.to("tcp", database)))
	})
	if found := s.awaitBothLayers(t); !found.InSync {
		t.Errorf("the confirmed policy is not the daemon's file: %+v", found)
	}
	// Those were all the ports that there are.
	ports := s.Run(t, `ss -Hltun | awk '$5 !~ /^127/ { sub(/.*:/, "", $5); print $5 }' | sort -nu | xargs`)
	if want := fmt.Sprintln(22, webPort, database, app, guardedPort); ports != want {
		t.Errorf("the guest listens on %s and the test probed %s", ports, want)
	}
	t.Log(s.Run(t, "portguard scan 2>&1; portguard bans; portguard drops"))
	s.Run(t, fmt.Sprintf("portguard unban %s %s", pest.v4, pest.v6))
	s.reaches(t, pest.to("tcp", app))
}

// ansible runs the page's play from the guest's peer, as a user who needs sudo.
func (s server) ansible(t *testing.T) {
	program, dir := labtest.NeedProgram(t, "ansible-playbook"), t.TempDir()
	machine.WriteFile(t, filepath.Join(dir, "play.yaml"), howTo(t, "yaml", 1)[0], 0o644)
	play := func(policy string) (string, error) {
		machine.WriteFile(t, filepath.Join(dir, "portguard.yaml"), policy, 0o644)
		cmd := exec.Command(program, "--inventory", machine.Guest4.String()+",", "--user", "admin", "--timeout", "120",
			"--extra-vars", "ansible_python_interpreter=/usr/bin/python3", "--ssh-common-args", "-o UserKnownHostsFile=/dev/null", "play.yaml")
		var out strings.Builder
		cmd.Dir, cmd.Stdout, cmd.Stderr, cmd.WaitDelay = dir, &out, &out, time.Minute
		cmd.Env = append(os.Environ(), "HOME="+dir, "LC_ALL=C.UTF-8", "ANSIBLE_HOST_KEY_CHECKING=false", "ANSIBLE_PIPELINING=true")
		err := s.Namespace.Run(cmd)
		t.Log(&out)
		return out.String(), err
	}
	changes := func(policy string) {
		t.Helper()
		s.Run(t, "journalctl --cursor-file /run/cursor --lines 1")
		_, err := play(policy)
		labtest.Check(t, err)
		journal := s.Run(t, "journalctl --cursor-file /run/cursor")
		if !regexp.MustCompile(`(?s)portguard apply.*Accepted \w+ for admin.*portguard confirm`).MatchString(journal) {
			t.Errorf("no new connection came between the trial and its confirmation:\n%s", journal)
		}
	}
	holds := func(policy string) {
		t.Helper()
		if found, file := s.awaitBothLayers(t), s.Run(t, "cat "+configPath); !found.InSync || found.Trial != nil || file != policy {
			t.Errorf("want this enforced for good:\n%s\ngot %+v and the file\n%s", policy, found, file)
		}
	}

	s.listen(t)
	changes(denyPolicy)
	holds(denyPolicy)
	s.isGuarded(t)

	out, err := play(denyPolicy)
	labtest.Check(t, err)
	wantText(t, out, "changed=0")

	if out, err = play(brokenPolicy); err == nil {
		t.Error("the play took a broken policy")
	}
	wantText(t, out, "failed to validate", "changed=0")

	// This time the daemon runs.
	opened := strings.Replace(denyPolicy, "allow: [cluster]", "allow: [any]", 1)
	changes(opened)
	holds(opened)
	s.isOpen(t)
}
