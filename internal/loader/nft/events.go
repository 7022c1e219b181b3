package nft

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"portguard/internal/loader/layer"
	"portguard/internal/loader/nfnl"
	"portguard/internal/policy"
)

// An nflog group takes one reader, so each event goes to several, and a reader binds the first that is free.
const (
	firstLogGroup = 28770
	logGroups     = 8
	// eventsPerSecond, which is also the burst, holds for each rule.
	eventsPerSecond = 100
	// copiedBytes is as much of a packet as is searched for its ports.
	copiedBytes = 512
)

// From linux/netfilter/nfnetlink_log.h.
const (
	logPacketMessage = unix.NFNL_SUBSYS_ULOG << 8
	logConfigMessage = unix.NFNL_SUBSYS_ULOG<<8 | 1

	logCommandAttr   = 1
	logModeAttr      = 2
	logThresholdAttr = 5
	logBind          = 1
	logCopyPacket    = 2

	logInterfaceAttr = 4
	logPayloadAttr   = 9
	logPrefixAttr    = 10
)

// report sends a sample of the packets to whoever follows events.
func report(action policy.Action, rule policy.RuleID) code {
	out := within(policy.Rate{Count: eventsPerSecond, Per: time.Second})
	prefix := fmt.Sprintf("%s %x", action, uint64(rule))
	for group := range uint16(logGroups) {
		out = join(out, expression("log", attrs{}.Bytes(unix.NFTA_LOG_GROUP, portKey(firstLogGroup+group)).Text(unix.NFTA_LOG_PREFIX, prefix)))
	}
	return out
}

// Events follows a sample of the dropped and audited packets until ctx ends. The table need not be there yet.
func (t *Table) Events(ctx context.Context) (<-chan layer.Event, error) {
	c, err := bindFreeGroup()
	if err != nil {
		return nil, err
	}
	events := make(chan layer.Event, eventsPerSecond)
	go func() {
		defer close(events)
		err := c.Listen(ctx, func(messages []netlink.Message, _ bool) {
			for _, m := range messages {
				if event, ok := parseEvent(nfnl.Body(m)); ok && m.Header.Type == logPacketMessage {
					event.Time = time.Now()
					select {
					case events <- event:
					case <-ctx.Done():
					}
				}
			}
		})
		if err != nil {
			slog.Warn("stopped following nftables' events", "error", err)
		}
	}()
	return events, nil
}

func bindFreeGroup() (*conn, error) {
	c, err := dial()
	if err != nil {
		return nil, err
	}
	config := attrs{}.Bytes(logCommandAttr, []byte{logBind}).
		Bytes(logModeAttr, append(binary.BigEndian.AppendUint32(nil, copiedBytes), logCopyPacket, 0)).
		Uint32(logThresholdAttr, 1) // Otherwise the kernel holds events back for a second.
	for group := range uint16(logGroups) {
		// Under a flood the first reply may be an event. Only an error matters.
		if _, err = c.Send(nfnl.Message(logConfigMessage, netlink.Acknowledge, unix.AF_UNSPEC, firstLogGroup+group, config)); err == nil {
			_, err = c.Receive()
		}
		if err == nil {
			return c, nil
		}
		if !isAny(err, unix.EPERM, unix.EBUSY) {
			break
		}
	}
	_ = c.Close()
	switch {
	case isAny(err, unix.EPERM, unix.EBUSY):
		return nil, fmt.Errorf("nflog groups %d to %d all have a reader; stop one `portguard events`", firstLogGroup, firstLogGroup+logGroups-1)
	case errors.Is(err, unix.EINVAL):
		return nil, fmt.Errorf("nflog is %w (%w); run `modprobe nfnetlink_log`", layer.ErrUnavailable, err)
	}
	return nil, fmt.Errorf("follow nflog: %w", err)
}

// parseEvent refuses what another table logs to the same group.
func parseEvent(body attrs) (event layer.Event, ok bool) {
	action, rule, _ := strings.Cut(body.Name(logPrefixAttr), " ")
	id, err := strconv.ParseUint(rule, 16, 64)
	event = layer.Event{
		Layer: string(policy.Nftables), Rule: policy.RuleID(id), Action: policy.Action(action),
		InterfaceIndex: int(body.Number(logInterfaceAttr)),
	}
	if err != nil || event.Action != policy.Drop && event.Action != policy.Audited {
		return event, false
	}
	source, destination, protocol, transport := parseIP(body.Get(logPayloadAttr))
	var from, to uint16
	if protocol.HasPorts() && len(transport) >= 4 {
		from, to = binary.BigEndian.Uint16(transport), binary.BigEndian.Uint16(transport[2:])
	}
	if f := familyOf(source); protocol == f.icmp && len(transport) > 0 && transport[0] == f.echoRequest {
		protocol = f.ping
	}
	event.Protocol, event.Source, event.Destination = protocol, netip.AddrPortFrom(source, from), netip.AddrPortFrom(destination, to)
	return event, source.IsValid()
}

// parseIP follows the headers as far as the packet goes. The addresses are invalid if it is not IP.
func parseIP(packet []byte) (source, destination netip.Addr, protocol policy.Protocol, transport []byte) {
	after := func(data []byte, n int) []byte { return data[min(n, len(data)):] }
	switch {
	case len(packet) >= 20 && packet[0]>>4 == 4:
		source, destination = netip.AddrFrom4([4]byte(packet[12:])), netip.AddrFrom4([4]byte(packet[16:]))
		return source, destination, policy.Protocol(packet[9]), after(packet, int(packet[0]&0xf)*4)
	case len(packet) < 40 || packet[0]>>4 != 6:
		return source, destination, 0, nil
	}
	source, destination = netip.AddrFrom16([16]byte(packet[8:])), netip.AddrFrom16([16]byte(packet[24:]))
	protocol, transport = policy.Protocol(packet[6]), packet[40:]
	for len(transport) >= 2 {
		size := 8
		switch protocol {
		case unix.IPPROTO_HOPOPTS, unix.IPPROTO_ROUTING, unix.IPPROTO_DSTOPTS:
			size += 8 * int(transport[1])
		case unix.IPPROTO_FRAGMENT:
		default:
			return source, destination, protocol, transport
		}
		protocol, transport = policy.Protocol(transport[0]), after(transport, size)
	}
	return source, destination, protocol, nil
}
