package nfnl

import (
	"errors"
	"fmt"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// sendBuffer only caps a transaction; the kernel reserves nothing for it.
const sendBuffer = 256 << 20

// Batch is an nf_tables transaction in the making.
type Batch struct {
	messages []netlink.Message
	// purposes says what each message is for, so that an error can name it.
	purposes []string
	size     int
}

// Add appends a message about the inet family.
func (b *Batch) Add(purpose string, kind int, flags netlink.HeaderFlags, body Attrs) {
	b.messages = append(b.messages, inetMessage(kind, flags, body))
	b.purposes = append(b.purposes, purpose)
	b.size += unix.NLMSG_HDRLEN + headerSize + len(body)
}

// Append adds another batch's messages.
func (b *Batch) Append(more *Batch) {
	b.messages, b.purposes, b.size = append(b.messages, more.messages...), append(b.purposes, more.purposes...), b.size+more.size
}

// Size returns the batch's length in bytes.
func (b *Batch) Size() int { return b.size }

// Refusal is the kernel's answer to a transaction of which it kept nothing.
type Refusal struct {
	// Kind is the type of the refused message, or -1 if the transaction was refused as a whole.
	Kind    int
	purpose string
	cause   error
}

func (r *Refusal) Error() string { return fmt.Sprintf("%s: %v", r.purpose, r.cause) }
func (r *Refusal) Unwrap() error { return r.cause }

// Commit sends the batch as one transaction.
func (c *Conn) Commit(b *Batch) error {
	if len(b.messages) == 0 {
		return nil
	}
	// Errors are always reported, and in order, so one acknowledgement at the end is enough.
	b.messages[len(b.messages)-1].Header.Flags |= netlink.Acknowledge
	mark := func(kind int) netlink.Message {
		return Message(kind, 0, unix.AF_UNSPEC, unix.NFNL_SUBSYS_NFTABLES, nil)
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
		c.Commits++
		return nil
	}
	if failed, ok := errors.AsType[*netlink.OpError](err); ok {
		for i, purpose := range b.purposes {
			if m := sent[i+1]; m.Header.Sequence == failed.Sequence {
				return &Refusal{int(m.Header.Type & 0xff), purpose, failed.Err}
			}
		}
	}
	return &Refusal{-1, "commit", err}
}
