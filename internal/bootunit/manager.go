package bootunit

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	systemd "github.com/coreos/go-systemd/v22/dbus"
	"github.com/godbus/dbus/v5"
)

// managerPatience bounds a whole talk with systemd.
const managerPatience = 2 * time.Minute

// manager is the host's systemd.
type manager struct {
	*systemd.Conn
	cancel context.CancelFunc
}

// connect uses systemd's own socket, as systemctl does: a node need not run a bus.
func (n Node) connect(ctx context.Context) (*manager, error) {
	ctx, cancel := context.WithTimeout(ctx, managerPatience)
	conn, err := systemd.NewConnection(func() (*dbus.Conn, error) {
		conn, err := dbus.Dial("unix:path="+dbus.EscapeBusAddressValue(filepath.Join(n.Root, "run/systemd/private")), dbus.WithContext(ctx))
		if err != nil {
			return nil, err
		}
		return conn, conn.Auth([]dbus.Auth{dbus.AuthExternal(strconv.Itoa(os.Getuid()))})
	})
	if err != nil {
		cancel()
		return nil, fmt.Errorf("no systemd answers on the node: %w", err)
	}
	return &manager{conn, cancel}, nil
}

func (m *manager) Close() {
	m.Conn.Close()
	m.cancel()
}

// activate starts the timer, so that this boot's uptime counts too. Running the count once shows
// now, and not at the next boot, whether the host lets a unit run the binary.
func (m *manager) activate(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, managerPatience)
	defer cancel()
	// systemd reads a new unit by itself, and a reload costs a busy node seconds.
	if slices.ContainsFunc(unitNames, func(unit string) bool { return m.isStale(ctx, unit) }) {
		if err := m.ReloadContext(ctx); err != nil {
			return fmt.Errorf("reload systemd: %w", err)
		}
	}
	for _, unit := range []string{countTimer, countService} {
		done := make(chan string, 1)
		if _, err := m.StartUnitContext(ctx, unit, "replace", done); err != nil {
			return fmt.Errorf("start %s: %w", unit, err)
		}
		select {
		case result := <-done:
			if result != "done" {
				return fmt.Errorf("the node cannot run the binary, perhaps for a noexec mount or SELinux; see `journalctl -u %s` there", unit)
			}
		case <-ctx.Done():
			return fmt.Errorf("start %s: %w", unit, ctx.Err())
		}
	}
	return nil
}

func (m *manager) isStale(ctx context.Context, unit string) bool {
	property, err := m.GetUnitPropertyContext(ctx, unit, "NeedDaemonReload")
	return err != nil || property.Value.Value() != false
}

// forget has systemd drop the units, whose files are gone. Stopping them opens no port.
func (m *manager) forget(ctx context.Context) error {
	for _, unit := range unitNames {
		// Both fail for a unit that is not loaded.
		_, _ = m.StopUnitContext(ctx, unit, "replace", nil)
		_ = m.ResetFailedUnitContext(ctx, unit)
	}
	return m.ReloadContext(ctx)
}
