package control

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"portguard/internal/state"
)

// Serve answers for the daemon until ctx ends. The caller holds the guard's lock, so any old socket is dead.
func Serve(ctx context.Context, dir string, daemon Daemon) error {
	var listener *net.UnixListener
	socket := filepath.Join(dir, state.SocketName)
	_ = os.Remove(socket)
	err := withSocketPath(dir, func(path string) (err error) {
		listener, err = listenPrivately(ctx, path)
		return err
	})
	if err != nil {
		return fmt.Errorf("listen on %s: %w", socket, err)
	}
	defer os.Remove(socket)
	defer listener.Close()
	defer context.AfterFunc(ctx, func() { _ = listener.Close() })()
	for {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		go answer(ctx, conn, daemon)
	}
}

// listenPrivately sets the mode before binding, which leaves no moment in which the umask decides.
func listenPrivately(ctx context.Context, path string) (*net.UnixListener, error) {
	config := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) (err error) {
		failed := raw.Control(func(fd uintptr) { err = unix.Fchmod(int(fd), 0o600) })
		return cmp.Or(failed, err)
	}}
	listener, err := config.Listen(ctx, "unix", path)
	if err != nil {
		return nil, err
	}
	private := listener.(*net.UnixListener)
	// By then the path, which goes through a descriptor, leads elsewhere.
	private.SetUnlinkOnClose(false)
	return private, nil
}

func answer(ctx context.Context, conn net.Conn, daemon Daemon) {
	defer conn.Close()
	_ = conn.SetReadDeadline(time.Now().Add(time.Minute))
	var ask request
	if json.NewDecoder(conn).Decode(&ask) != nil {
		return
	}
	var out reply
	if ask.Reload {
		daemon.Reload()
	}
	if ask.Trial != nil {
		if err := daemon.Try(ctx, *ask.Trial); err != nil {
			out.Error = err.Error()
		}
	}
	out.Report = daemon.Report()
	_ = conn.SetWriteDeadline(time.Now().Add(time.Minute))
	_ = json.NewEncoder(conn).Encode(out)
}
