package lock

import (
	"encoding/json"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const (
	namePrefix = "@portguard/writer/"
	// listening is the Flags column of a listening socket in /proc/net/unix.
	listening = "00010000"
	// answerTime bounds the wait for a holder that is stopped or starved.
	answerTime = 3 * time.Second
)

// writer is a connection to a process that holds the lock or is trying to.
type writer struct {
	conn *net.UnixConn
	pid  int
}

// findWriters connects to every trusted writer's socket but the named one.
func findWriters(except string) ([]writer, error) {
	table, err := os.ReadFile("/proc/thread-self/net/unix")
	if err != nil {
		return nil, fmt.Errorf("look for another portguard (is /proc mounted?): %w", err)
	}
	var writers []writer
	for line := range strings.Lines(string(table)) {
		if !strings.Contains(line, namePrefix) {
			continue
		}
		fields := strings.Fields(line)
		if len(fields) != 8 || fields[3] != listening || !strings.HasPrefix(fields[7], namePrefix) || fields[7] == except {
			continue
		}
		if w, ok := dialTrusted(fields[7]); ok {
			writers = append(writers, w)
		}
	}
	return writers, nil
}

func dialTrusted(name string) (writer, bool) {
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Net: "unix", Name: name})
	if err != nil {
		return writer{}, false
	}
	var peer *unix.Ucred
	if raw, err := conn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			if found, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
				peer = found
			}
		})
	}
	if peer == nil || peer.Uid != 0 && int(peer.Uid) != os.Geteuid() {
		_ = conn.Close()
		return writer{}, false
	}
	return writer{conn, int(peer.Pid)}, true
}

// identify hears the writers out and closes them. Only the one that has the lock answers.
func identify(writers []writer) Holder {
	var holder Holder
	deadline := time.Now().Add(answerTime)
	for _, w := range writers {
		if holder.Command == "" {
			holder = Holder{PID: w.pid}
			_ = w.conn.SetReadDeadline(deadline)
			_ = json.NewDecoder(io.LimitReader(w.conn, 1<<16)).Decode(&holder)
		}
		_ = w.conn.Close()
	}
	return holder
}
