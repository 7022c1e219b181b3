package nfnl

import (
	"errors"
	"testing"

	"github.com/mdlayher/netlink"
	"github.com/mdlayher/netlink/nltest"
	"golang.org/x/sys/unix"
)

func TestAnInterruptedDumpStartsAgain(t *testing.T) {
	for interruptions, want := range map[uint32]error{0: nil, dumpAttempts - 1: nil, dumpAttempts: ErrInterrupted} {
		var dumps uint32
		c := &Conn{Conn: nltest.Dial(func(requests []netlink.Message) ([]netlink.Message, error) {
			dumps++
			reply := inetMessage(unix.NFT_MSG_NEWCHAIN, 0, Attrs{}.Uint32(1, dumps))
			reply.Header.Sequence, reply.Header.PID = requests[0].Header.Sequence, requests[0].Header.PID
			if dumps <= interruptions {
				reply.Header.Flags |= netlink.DumpInterrupted
			}
			return []netlink.Message{reply}, nil
		})}
		replies, err := c.Dump(unix.NFT_MSG_GETCHAIN, nil)
		if !errors.Is(err, want) || len(replies) != 1 || Body(replies[0]).Number(1) != uint64(min(interruptions+1, dumpAttempts)) {
			t.Errorf("after %d interruptions: %v, %v", interruptions, replies, err)
		}
	}
}
