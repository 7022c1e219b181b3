// Package nfnl speaks netfilter's netlink protocol: dumps, transactions and notifications.
// It knows nothing of portguard's table.
package nfnl

import (
	"context"
	"encoding/binary"
	"errors"
	"slices"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

const (
	// headerSize is that of struct nfgenmsg, which leads every message.
	headerSize = 4
	// dumpBuffer is the most that the kernel puts in one datagram of a dump.
	dumpBuffer = 32 << 10
	// listenBuffer lets a listener fall behind by some thousand messages.
	listenBuffer = 4 << 20
	dumpAttempts = 4
)

// Conn is a socket to netfilter. After an error it may hold unread replies, so do not use it again.
type Conn struct {
	*netlink.Conn
	// Commits counts the transactions made through this socket.
	Commits uint32
}

// Dial opens a socket in the calling thread's namespace.
func Dial() (*Conn, error) {
	socket, err := netlink.Dial(unix.NETLINK_NETFILTER, &netlink.Config{MessageBufferSize: 2 * dumpBuffer})
	if err != nil {
		return nil, err
	}
	// Without this, an error would quote the whole of the refused message.
	_ = socket.SetOption(netlink.CapAcknowledge, true)
	return &Conn{Conn: socket}, nil
}

// Message returns a request to any of netfilter's subsystems.
func Message(kind int, flags netlink.HeaderFlags, family byte, resource uint16, body Attrs) netlink.Message {
	data := append(make([]byte, 0, headerSize+len(body)), family, unix.NFNETLINK_V0)
	return netlink.Message{
		Header: netlink.Header{Type: netlink.HeaderType(kind), Flags: netlink.Request | flags},
		Data:   append(binary.BigEndian.AppendUint16(data, resource), body...),
	}
}

// inetMessage returns a request to nf_tables about the inet family.
func inetMessage(kind int, flags netlink.HeaderFlags, body Attrs) netlink.Message {
	return Message(unix.NFNL_SUBSYS_NFTABLES<<8|kind, flags, unix.NFPROTO_INET, 0, body)
}

// Body returns a message's attributes.
func Body(m netlink.Message) Attrs { return m.Data[min(headerSize, len(m.Data)):] }

// IsInet reports whether a message is about the inet family.
func IsInet(m netlink.Message) bool {
	return len(m.Data) >= headerSize && m.Data[0] == unix.NFPROTO_INET
}

// Generation changes with every transaction in a namespace, whoever makes it.
type Generation struct {
	Namespace uint64
	ID        uint32
}

// Generation asks nf_tables for the ruleset's generation.
func (c *Conn) Generation() (now Generation, err error) {
	replies, err := c.Execute(inetMessage(unix.NFT_MSG_GETGEN, 0, nil))
	if err != nil {
		return now, err
	}
	for _, reply := range replies {
		now.ID = uint32(Body(reply).Number(unix.NFTA_GEN_ID))
	}
	raw, err := c.SyscallConn()
	if err != nil {
		return now, err
	}
	err = raw.Control(func(fd uintptr) {
		// Kernels before 5.14 have no cookie, and leave it zero.
		now.Namespace, _ = unix.GetsockoptUint64(int(fd), unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
	})
	return now, err
}

// Ask asks for one item of the inet family, and fails with ENOENT if there is none.
func (c *Conn) Ask(kind int, item Attrs) error {
	_, err := c.Execute(inetMessage(kind, 0, item))
	return err
}

// ErrInterrupted comes with a dump that may skip or repeat items.
var ErrInterrupted = errors.New("transactions kept interrupting the dump")

// Dump lists the inet family's items of one kind, and starts again if a transaction interrupts it.
// If that keeps happening, it returns the last list with ErrInterrupted.
func (c *Conn) Dump(kind int, filter Attrs) (replies []netlink.Message, err error) {
	interrupted := func(m netlink.Message) bool { return m.Header.Flags&netlink.DumpInterrupted != 0 }
	for range dumpAttempts {
		replies, err = c.Execute(inetMessage(kind, netlink.Dump, filter))
		if err != nil || !slices.ContainsFunc(replies, interrupted) {
			return replies, err
		}
	}
	return replies, ErrInterrupted
}

// Listen hands over what arrives, and then closes the socket. It returns nil when ctx ends, or else why it stopped.
func (c *Conn) Listen(ctx context.Context, handle func(messages []netlink.Message, overflowed bool)) error {
	defer c.Close()
	defer context.AfterFunc(ctx, func() { _ = c.Close() })()
	_ = c.SetReadBuffer(listenBuffer) // A smaller one only overflows sooner.
	for {
		messages, err := c.Receive()
		select {
		case <-ctx.Done():
			return nil
		default:
		}
		if err != nil && !errors.Is(err, unix.ENOBUFS) {
			return err
		}
		handle(messages, err != nil)
	}
}
