package nft

import (
	"errors"
	"fmt"
	"slices"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"portguard/internal/loader/layer"
	"portguard/internal/loader/nfnl"
)

const (
	tableName = "portguard"
	// tableAttr is the attribute that names the table, in a message of any kind.
	tableAttr = unix.NFTA_TABLE_NAME
)

type attrs = nfnl.Attrs

// conn is a socket to nf_tables, which has answered on it.
type conn struct {
	*nfnl.Conn
	// opened is the ruleset's generation when the socket was opened.
	opened nfnl.Generation
}

func dial() (*conn, error) {
	socket, err := nfnl.Dial()
	if err != nil {
		return nil, unavailable(err)
	}
	opened, err := socket.Generation()
	if err != nil {
		_ = socket.Close()
		return nil, unavailable(err)
	}
	return &conn{socket, opened}, nil
}

func withConn(do func(*conn) error) error {
	c, err := dial()
	if err != nil {
		return err
	}
	// After a transaction, closing waits until the kernel has freed what was deleted.
	defer func() { go c.Close() }()
	return do(c)
}

// redial replaces a socket that may hold unread errors.
func (c *conn) redial() error {
	fresh, err := dial()
	if err == nil {
		go c.Close()
		*c = *fresh
	}
	return err
}

// unavailable explains why nf_tables did not answer at all.
func unavailable(err error) error {
	switch {
	case isAny(err, unix.EPERM, unix.EACCES):
		return fmt.Errorf("nftables is %w: no permission (%w); run as root or with CAP_NET_ADMIN", layer.ErrUnavailable, err)
	case isAny(err, unix.EPROTONOSUPPORT, unix.EAFNOSUPPORT, unix.EOPNOTSUPP, unix.EINVAL):
		return fmt.Errorf("nftables is %w: the kernel has no nf_tables (%w); run `modprobe nf_tables`, or set `fallback: none`",
			layer.ErrUnavailable, err)
	}
	return fmt.Errorf("reach nftables: %w", err)
}

func isAny(err error, targets ...error) bool {
	return slices.ContainsFunc(targets, func(target error) bool { return errors.Is(err, target) })
}

// inTable starts the body of a message about our table.
func inTable() attrs { return attrs{}.Text(tableAttr, tableName) }

func aboutOurTable(m netlink.Message) bool {
	return nfnl.IsInet(m) && nfnl.Body(m).Name(tableAttr) == tableName
}

// has reports whether our table has the item. Unlike a refused transaction, asking takes no time.
func (c *conn) has(kind int, item attrs) (bool, error) {
	err := c.Ask(kind, item)
	if errors.Is(err, unix.ENOENT) {
		return false, nil
	}
	return err == nil, err
}

// list returns our table's items of one kind. A missing table or set has none.
func (c *conn) list(kind int, filter attrs) ([]attrs, error) {
	replies, err := c.Dump(kind, filter)
	// A tool that never stops committing must not keep a policy out. What its commits hide looks like drift, and is written again.
	if err != nil && !isAny(err, unix.ENOENT, nfnl.ErrInterrupted) {
		return nil, fmt.Errorf("read table inet %s: %w", tableName, err)
	}
	var items []attrs
	for _, reply := range replies {
		if aboutOurTable(reply) {
			items = append(items, nfnl.Body(reply))
		}
	}
	return items, nil
}
