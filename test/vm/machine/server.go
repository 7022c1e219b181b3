package machine

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"strings"
	"testing"
	"time"

	"golang.org/x/crypto/ssh"

	"portguard/internal/lab"
)

// patience bounds a boot or a command, on an emulated machine that shares its cores.
const patience = 10 * time.Minute

// Server is a Debian 12 guest under systemd, reached over ssh. What it writes to its disk lasts
// through a reboot, and ends with the test.
type Server struct {
	*process
	peer    *lab.Namespace
	address netip.Addr
	auth    []ssh.AuthMethod
	client  *ssh.Client
}

// BootServer starts a guest that is plugged into peer, and returns when systemd has started it up.
func BootServer(t testing.TB, c Config, peer *lab.Namespace) *Server {
	t.Helper()
	c.Plug(t, peer)
	c.Args = append(c.Args, "-drive", "if=virtio,format=raw,snapshot=on,cache=unsafe,file="+c.Extras.Image(t))
	return (&Server{process: start(t, c), peer: peer, address: Guest4}).open(t)
}

// ReachServer is BootServer for a machine that something else runs at the guest's addresses.
func ReachServer(t testing.TB, peer *lab.Namespace, rootKey ssh.Signer) *Server {
	t.Helper()
	return (&Server{process: &process{}, peer: peer, address: Guest4, auth: []ssh.AuthMethod{ssh.PublicKeys(rootKey)}}).open(t)
}

func (s *Server) open(t testing.TB) *Server {
	t.Helper()
	s.awaitBoot(t, "")
	t.Cleanup(func() { s.client.Close() })
	return s
}

// Reboot shuts the guest down in good order, and returns when systemd has started it up again.
func (s *Server) Reboot(t testing.TB) {
	t.Helper()
	before := s.Run(t, "cat "+bootID)
	s.Run(t, "systemd-run --quiet --on-active=100ms --timer-property=AccuracySec=1ms systemctl reboot")
	s.client.Close()
	s.awaitBoot(t, before)
}

// Reconnect closes the ssh connection, and opens a new one.
func (s *Server) Reconnect(t testing.TB) {
	t.Helper()
	s.client.Close()
	check(t, lab.Await(s.connect))
}

const bootID = "/proc/sys/kernel/random/boot_id"

func (s *Server) awaitBoot(t testing.TB, previousID string) {
	t.Helper()
	for deadline := time.Now().Add(patience); ; time.Sleep(time.Second) {
		err := s.connect()
		if err == nil {
			var id string
			if id, err = s.Try("cat "+bootID, nil); err == nil && id != previousID {
				break
			}
			s.client.Close()
		}
		select {
		case <-s.exited:
			t.Fatal("the guest stopped while booting")
		default:
		}
		if time.Now().After(deadline) {
			t.Fatalf("the guest did not boot: %v", err)
		}
	}
	// A failed unit is for the test to judge.
	s.Run(t, "systemctl is-system-running --wait || true")
}

func (s *Server) connect() error {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
	defer cancel()
	address := netip.AddrPortFrom(s.address, 22).String()
	conn, err := s.peer.DialContext(ctx, "tcp", address)
	if err != nil {
		return err
	}
	defer time.AfterFunc(time.Minute, func() { conn.Close() }).Stop()
	session, channels, requests, err := ssh.NewClientConn(conn, address,
		&ssh.ClientConfig{User: "root", Auth: s.auth, HostKeyCallback: ssh.InsecureIgnoreHostKey()})
	if err != nil {
		return err
	}
	s.client = ssh.NewClient(session, channels, requests)
	return nil
}

// Try runs a script as root under `sh -e`, and returns its standard output. Its standard error is
// in the error, if it fails. stdin may be nil. Several scripts can run at once.
func (s *Server) Try(script string, stdin io.Reader) (string, error) {
	client := s.client
	if client == nil {
		return "", errors.New("the guest has not been switched on")
	}
	defer time.AfterFunc(patience, func() { client.Close() }).Stop()
	session, err := client.NewSession()
	if err != nil {
		return "", err
	}
	defer session.Close()
	var stderr strings.Builder
	session.Stdin, session.Stderr = stdin, &stderr
	out, err := session.Output("exec sh -ec " + Quote(script))
	if err != nil {
		err = fmt.Errorf("%s: %w\n%s%s", script, err, out, &stderr)
	}
	return string(out), err
}

// Run is Try with no input. It ends the test if the script fails.
func (s *Server) Run(t testing.TB, script string) string {
	t.Helper()
	out, err := s.Try(script, nil)
	check(t, err)
	return out
}
