package machine

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// Shell is a guest that runs from memory: busybox, ip, tc, nft and a root shell. It boots in seconds.
type Shell struct {
	*process
	port   *os.File
	output *bufio.Reader
}

// BootShell starts a guest that runs until the test ends.
func BootShell(t testing.TB, c Config) *Shell {
	t.Helper()
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	check(t, err)
	ours, theirs := os.NewFile(uintptr(pair[0]), "guest"), os.NewFile(uintptr(pair[1]), "host")
	t.Cleanup(func() { ours.Close() })
	defer theirs.Close()
	c.Args = append(c.Args, "-no-reboot", "-device", "virtio-serial-pci", "-device", "virtserialport,chardev=shell",
		"-chardev", fmt.Sprintf("socket,id=shell,fd=%d", c.pass(theirs)))
	return &Shell{start(t, c), ours, bufio.NewReader(ours)}
}

// statusMark ends a command's output, and is followed by its exit status.
const statusMark = "\x1eexit status "

// Stream runs a script, copies both of its outputs to out line by line, and returns its exit status.
// It is an error if the guest stops, or if the script does not end in time.
func (s *Shell) Stream(script string, out io.Writer, timeout time.Duration) (int, error) {
	if err := s.port.SetDeadline(time.Now().Add(timeout)); err != nil {
		return 0, err
	}
	if _, err := fmt.Fprintf(s.port, "/bin/sh -ec %s </dev/null; echo '%s'$?\n", Quote(script), statusMark); err != nil {
		return 0, err
	}
	for {
		line, err := s.output.ReadString('\n')
		text, status, ended := strings.Cut(line, statusMark)
		fmt.Fprint(out, text)
		switch {
		case err != nil:
			return 0, fmt.Errorf("the guest hung or stopped: %w", err)
		case ended:
			return strconv.Atoi(strings.TrimSpace(status))
		}
	}
}

// Run runs a script and returns both of its outputs. It ends the test if the script fails.
func (s *Shell) Run(t testing.TB, script string) string {
	t.Helper()
	var out strings.Builder
	status, err := s.Stream(script, &out, 5*time.Minute)
	if err != nil || status != 0 {
		t.Fatalf("%s: exit status %d, error %v\n%s", script, status, err, &out)
	}
	return out.String()
}

// Quote makes text one word for a shell.
func Quote(text string) string {
	return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'"
}
