package lock

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// lockFile takes the flock at path, in a file that no other user can open. A full or read-only disk must
// not keep the guard from enforcing, so where the file cannot be had the result is nil and no error.
func lockFile(path string) (*os.File, error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|unix.O_NOFOLLOW, 0o600)
	if err != nil {
		return nil, nil //nolint:nilerr,nilnil // see above
	}
	busy := errors.Is(unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB), unix.EWOULDBLOCK)
	if busy || !stillAt(file, path) {
		_ = file.Close()
		return nil, &HeldError{}
	}
	return file, nil
}

// stillAt is false if the last holder deleted the file between our opening and locking it.
func stillAt(file *os.File, path string) bool {
	opened, err := file.Stat()
	if err != nil {
		return false
	}
	named, err := os.Stat(path)
	return err == nil && os.SameFile(opened, named)
}
