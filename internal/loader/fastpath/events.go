package fastpath

import (
	"context"
	"net/netip"
	"time"

	"portguard/internal/loader/layer"
	"portguard/internal/policy"
)

const eventPollInterval = 100 * time.Millisecond

// Events implements layer.Layer.
func (p *Path) Events(ctx context.Context) (<-chan layer.Event, error) {
	reader := eventReader{path: p}
	var err error
	if reader.read, err = reader.last(); err != nil {
		return nil, err
	}
	events := make(chan layer.Event)
	go func() {
		defer close(events)
		ticker := time.NewTicker(eventPollInterval)
		defer ticker.Stop()
		for {
			select {
			case <-ctx.Done():
				return
			case <-ticker.C:
			}
			for _, event := range reader.poll() {
				select {
				case <-ctx.Done():
					return
				case events <- event:
				}
			}
		}
	}()
	return events, nil
}

// eventReader follows the ring in bpf/report.h. It opens the pins afresh each time, so that it
// neither keeps a removed guard's maps alive nor misses the next guard's.
type eventReader struct {
	path *Path
	// read is the sequence number of the last event that was returned or given up on.
	read uint64
}

func (r *eventReader) last() (uint64, error) {
	entries, err := readPersistent[uint32, uint64](r.path, bpfMapLastEvent)
	return entries[0], err
}

// poll returns what is new. Events are a sample, so one that cannot be read is left out.
func (r *eventReader) poll() (events []layer.Event) {
	last, err := r.last()
	if err != nil || last == r.read {
		return nil
	}
	if last < r.read {
		r.read = 0 // The ring is a new one.
	}
	ring, _ := r.path.persistentMap(bpfMapEvents)
	if ring == nil {
		return nil
	}
	defer ring.Close()

	slots, boot := uint64(ring.MaxEntries()), bootTime()
	r.read = max(r.read, last-min(last, slots))
	for ; r.read < last; r.read++ {
		var event bpfEvent
		sequence := r.read + 1
		if ring.Lookup(uint32(sequence%slots), &event) != nil || event.Sequence < sequence {
			break // It is still being written.
		}
		if event.Sequence == sequence {
			events = append(events, event.convert(boot))
		}
	}
	return events
}

func (e *bpfEvent) convert(boot time.Time) layer.Event {
	event := layer.Event{
		Time: boot.Add(time.Duration(e.BootNs)), Layer: string(policy.TC), Rule: policy.RuleID(e.Rule), Action: policy.Drop,
		InterfaceIndex: int(e.Ifindex), Protocol: policy.Protocol(e.Protocol),
		Source:      netip.AddrPortFrom(addrFrom(e.Source.Words, e.IpVersion), e.SourcePort),
		Destination: netip.AddrPortFrom(addrFrom(e.Destination.Words, e.IpVersion), e.DestinationPort),
	}
	if e.FromXdp {
		event.Layer = string(policy.XDP)
	}
	if e.Audited {
		event.Action = policy.Audited
	}
	return event
}
