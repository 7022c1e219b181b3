package nft

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"portguard/internal/loader/layer"
)

const (
	tableName = "portguard"
	// tableAttr is the attribute that names the table, in a message of any kind.
	tableAttr = unix.NFTA_TABLE_NAME
	// headerSize is that of struct nfgenmsg, which leads every message.
	headerSize = 4
	// sendBuffer only caps a transaction; the kernel reserves nothing for it.
	sendBuffer = 256 << 20
	// dumpBuffer is the most that the kernel puts in one datagram of a dump.
	dumpBuffer = 32 << 10
)

// conn is a socket to nf_tables. After an error it may hold unread replies, so it is not used again.
type conn struct {
	*netlink.Conn
	// opened is the ruleset's generation when the socket was opened.
	opened generation
	// commits counts the transactions made through this socket.
	commits uint32
}

// generation changes with every transaction in a namespace, whoever makes it.
type generation struct {
	namespace uint64
	id        uint32
}

// dial opens a socket in the calling thread's namespace and checks that nf_tables answers.
func dial() (*conn, error) {
	socket, err := netlink.Dial(unix.NETLINK_NETFILTER, &netlink.Config{MessageBufferSize: 2 * dumpBuffer})
	if err != nil {
		return nil, unavailable(err)
	}
	c := &conn{Conn: socket}
	if c.opened, err = c.generation(); err != nil {
		c.close()
		return nil, unavailable(err)
	}
	// Without this, an error would quote the whole of the refused message.
	_ = c.SetOption(netlink.CapAcknowledge, true)
	return c, nil
}

func (c *conn) close() { _ = c.Close() }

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
	for _, target := range targets {
		if errors.Is(err, target) {
			return true
		}
	}
	return false
}

func netfilterMessage(kind int, flags netlink.HeaderFlags, family byte, resource uint16, body attrs) netlink.Message {
	data := append(make([]byte, 0, headerSize+len(body)), family, unix.NFNETLINK_V0)
	return netlink.Message{
		Header: netlink.Header{Type: netlink.HeaderType(kind), Flags: netlink.Request | flags},
		Data:   append(binary.BigEndian.AppendUint16(data, resource), body...),
	}
}

func message(kind int, flags netlink.HeaderFlags, body attrs) netlink.Message {
	return netfilterMessage(unix.NFNL_SUBSYS_NFTABLES<<8|kind, flags, unix.NFPROTO_INET, 0, body)
}

func bodyOf(m netlink.Message) attrs { return m.Data[min(headerSize, len(m.Data)):] }

// inTable starts the body of a message about our table.
func inTable() attrs { return attrs{}.text(tableAttr, tableName) }

func aboutOurTable(m netlink.Message) bool {
	return len(m.Data) >= headerSize && m.Data[0] == unix.NFPROTO_INET && bodyOf(m).name(tableAttr) == tableName
}

func (c *conn) generation() (generation, error) {
	replies, err := c.Execute(message(unix.NFT_MSG_GETGEN, 0, nil))
	if err != nil {
		return generation{}, err
	}
	var now generation
	for _, reply := range replies {
		now.id = uint32(bodyOf(reply).number(unix.NFTA_GEN_ID))
	}
	raw, err := c.SyscallConn()
	if err != nil {
		return generation{}, err
	}
	err = raw.Control(func(fd uintptr) {
		// Kernels before 5.14 have no cookie. There a Table must stay with one namespace.
		now.namespace, _ = unix.GetsockoptUint64(int(fd), unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
	})
	return now, err
}

// list returns our table's items of one kind. A missing table or set has none.
func (c *conn) list(kind int, filter attrs) ([]attrs, error) {
	replies, err := c.Execute(message(kind, netlink.Dump, filter))
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return nil, fmt.Errorf("read table inet %s: %w", tableName, err)
	}
	var items []attrs
	for _, reply := range replies {
		if aboutOurTable(reply) {
			items = append(items, bodyOf(reply))
		}
	}
	return items, nil
}

// batch is a transaction in the making.
type batch struct {
	messages []netlink.Message
	// purposes says what each message is for, so that an error can name it.
	purposes []string
	size     int
}

func (b *batch) add(purpose string, kind int, flags netlink.HeaderFlags, body attrs) {
	b.messages = append(b.messages, message(kind, flags, body))
	b.purposes = append(b.purposes, purpose)
	b.size += unix.NLMSG_HDRLEN + headerSize + len(body)
}

func (b *batch) append(more *batch) {
	b.messages, b.purposes, b.size = append(b.messages, more.messages...), append(b.purposes, more.purposes...), b.size+more.size
}

// refusal is the kernel's answer to a transaction of which it kept nothing.
type refusal struct {
	purpose string
	// kind is the type of the refused message, or -1 if the transaction was refused as a whole.
	kind  int
	cause error
}

func (r *refusal) Error() string { return fmt.Sprintf("%s: %v", r.purpose, r.cause) }
func (r *refusal) Unwrap() error { return r.cause }

// commit sends the batch as one transaction.
func (c *conn) commit(b *batch) error {
	if len(b.messages) == 0 {
		return nil
	}
	// Errors are always reported, and in order, so one acknowledgement at the end is enough.
	b.messages[len(b.messages)-1].Header.Flags |= netlink.Acknowledge
	mark := func(kind int) netlink.Message {
		return netfilterMessage(kind, 0, unix.AF_UNSPEC, unix.NFNL_SUBSYS_NFTABLES, nil)
	}
	all := append([]netlink.Message{mark(unix.NFNL_MSG_BATCH_BEGIN)}, b.messages...)
	if err := c.SetWriteBuffer(sendBuffer); err != nil {
		return err
	}
	sent, err := c.SendMessages(append(all, mark(unix.NFNL_MSG_BATCH_END)))
	if errors.Is(err, unix.EMSGSIZE) {
		return fmt.Errorf("a transaction of %d bytes is over the limit in a user namespace; raise net.core.wmem_max: %w", b.size, err)
	} else if err != nil {
		return err
	}
	if _, err = c.Receive(); errors.Is(err, unix.ENOBUFS) {
		_, err = c.Receive() // More errors than fit; the first is still there.
	}
	if err == nil {
		c.commits++
		return nil
	}
	if failed, ok := errors.AsType[*netlink.OpError](err); ok {
		for i, purpose := range b.purposes {
			if m := sent[i+1]; m.Header.Sequence == failed.Sequence {
				return &refusal{purpose, int(m.Header.Type & 0xff), failed.Err}
			}
		}
	}
	return &refusal{"commit", -1, err}
}
