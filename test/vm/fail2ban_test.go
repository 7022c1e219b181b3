//go:build vm

package vm

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
	"testing"
	"time"

	"golang.org/x/crypto/ssh"

	"portguard/internal/lab/labtest"
)

// testJails get their bans from fail2ban-client alone.
const testJails = `[brief]
enabled = true
bantime = 5
bantime.increment = true
bantime.multipliers = 1 10000
filter =
logpath = /etc/hostname

[permanent]
enabled = true
bantime = -1
filter =
logpath = /etc/hostname
`

type ban struct {
	Address, Reason string
	SecondsLeft     int
}

func (s server) bans(t *testing.T) []ban {
	t.Helper()
	var listed struct{ Bans []ban }
	labtest.Check(t, json.Unmarshal([]byte(s.Run(t, "portguard bans -o json")), &listed))
	return listed.Bans
}

// awaitBan waits for a jail's ban, with a time left in a range of seconds. A permanent ban has 0.
func (s server) awaitBan(t *testing.T, address, jail string, least, most int) {
	t.Helper()
	await(t, func() error {
		bans := s.bans(t)
		if !slices.ContainsFunc(bans, func(b ban) bool {
			return b.Address == address && b.Reason == "fail2ban "+jail && least <= b.SecondsLeft && b.SecondsLeft <= most
		}) {
			return fmt.Errorf("%s has not banned %s for %d to %d s: %+v", jail, address, least, most, bans)
		}
		return nil
	})
}

// failLogins gives a wrong password as often as fail2ban's default allows.
func (s server) failLogins(t *testing.T, r route) {
	t.Helper()
	conn, err := s.open(r, time.Minute)
	labtest.Check(t, err)
	defer conn.Close()
	// The ban may cut the connection.
	labtest.Check(t, conn.SetDeadline(time.Now().Add(time.Minute)))
	_, _, _, err = ssh.NewClientConn(conn, netip.AddrPortFrom(r.to, r.port).String(), &ssh.ClientConfig{
		User: "stranger", Auth: []ssh.AuthMethod{ssh.RetryableAuthMethod(ssh.Password("wrong"), 5)}, HostKeyCallback: ssh.InsecureIgnoreHostKey(),
	})
	if err == nil {
		t.Fatal("a wrong password was taken")
	}
}

func (s server) fail2ban(t *testing.T) {
	const repeater, lifer, operators = "192.0.2.1", "192.0.2.2", "192.0.2.3"
	web := outsider.to("tcp", webPort)
	s.enforce(t)
	s.write(t, "/etc/fail2ban/jail.local", howTo(t, "ini", 1)[0])
	s.write(t, "/etc/fail2ban/jail.d/test.local", testJails)
	t.Cleanup(func() { t.Log(s.Run(t, "systemctl stop fail2ban; cat /var/log/fail2ban.log")) })
	restart := func() {
		s.Run(t, "systemctl stop fail2ban; : >/var/log/fail2ban.log; systemctl start fail2ban")
		s.awaitSuccess(t, `[ "$(grep -c "Jail '.*' started" /var/log/fail2ban.log)" = 3 ]`)
	}
	restart()

	t.Run("failed logins", func(t *testing.T) {
		s.connects(t, web)
		for _, r := range outsider.to("tcp", 22) {
			s.failLogins(t, r)
			s.awaitBan(t, r.from.String(), "sshd", 1, 600)
		}
		s.keepsOut(t, web, 100*time.Millisecond, func() { s.connects(t, member.to("tcp", webPort)); time.Sleep(time.Second) })
		s.Run(t, fmt.Sprintf("fail2ban-client set sshd unbanip %s %s", outsider.v4, outsider.v6))
		s.connects(t, web)
	})
	t.Run("a brief ban ends no longer one", func(t *testing.T) {
		s.Run(t, "portguard ban "+operators+"; fail2ban-client set permanent banip "+lifer)
		s.Run(t, "fail2ban-client set brief banip "+repeater+" "+lifer+" "+operators)
		s.awaitSuccess(t, `[ "$(grep -c 'brief. Unban' /var/log/fail2ban.log)" = 3 ] && ! pgrep -f '^portguard unban'`)
		s.awaitBan(t, lifer, "permanent", 0, 0)
	})
	t.Run("increment", func(t *testing.T) {
		s.Run(t, "fail2ban-client set brief banip "+repeater)
		s.awaitBan(t, repeater, "brief", 40_000, 50_000)
	})
	t.Run("restart", func(t *testing.T) {
		s.Run(t, "systemctl stop fail2ban")
		if bans := s.bans(t); len(bans) != 1 || bans[0].Address != operators {
			t.Errorf("only the operator's ban should outlast fail2ban: %+v", bans)
		}
		restart()
		s.awaitBan(t, lifer, "permanent", 0, 0)
		s.awaitBan(t, repeater, "brief", 40_000, 50_000)
	})
	t.Run("text stays text", func(t *testing.T) {
		s.Run(t, `fail2ban-client set permanent banip '$(touch ran)"; touch ran; "'`)
		s.awaitSuccess(t, "grep 'portguard: bad address' /var/log/fail2ban.log")
		s.Run(t, "[ ! -e /ran ]")
	})
}
