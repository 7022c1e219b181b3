package state

import (
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// The processes of one network namespace find each other by the names of their abstract sockets.
const (
	writerPrefix = "@portguard/writer/"
	timerPrefix  = "@portguard/timer/"
	// listening is the Flags column of a listening socket in /proc/net/unix.
	listening = "00010000"
	// answerTime bounds the wait for a peer that is stopped or starved.
	answerTime    = 3 * time.Second
	longestAnswer = 1 << 16
)

// peer is a connection to another portguard.
type peer struct {
	conn *net.UnixConn
	pid  int
}

// findPeers connects to every trusted socket whose name has the prefix, but for the named one.
func findPeers(prefix, except string) ([]peer, error) {
	table, err := os.ReadFile("/proc/thread-self/net/unix")
	if err != nil {
		return nil, fmt.Errorf("look for another portguard (is /proc mounted?): %w", err)
	}
	var peers []peer
	for line := range strings.Lines(string(table)) {
		if !strings.Contains(line, prefix) {
			continue
		}
		fields := strings.Fields(line)
		if len(fields) != 8 || fields[3] != listening || !strings.HasPrefix(fields[7], prefix) || fields[7] == except {
			continue
		}
		conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Net: "unix", Name: fields[7]})
		if err != nil {
			continue
		}
		if pid, ok := trusted(conn); ok {
			_ = conn.SetDeadline(time.Now().Add(answerTime))
			peers = append(peers, peer{conn, pid})
		} else {
			_ = conn.Close()
		}
	}
	return peers, nil
}

// trusted reports whether the other end belongs to root or to our own user.
func trusted(conn *net.UnixConn) (pid int, ok bool) {
	if raw, err := conn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			if other, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
				pid, ok = int(other.Pid), other.Uid == 0 || int(other.Uid) == os.Geteuid()
			}
		})
	}
	return pid, ok
}

// serve answers each caller in turn, until the listener is closed.
func serve(listener net.Listener, answer func(net.Conn)) {
	for {
		conn, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			time.Sleep(100 * time.Millisecond)
			continue
		}
		_ = conn.SetDeadline(time.Now().Add(answerTime))
		answer(conn)
		_ = conn.Close()
	}
}
