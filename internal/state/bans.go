package state

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"math"
	mathrand "math/rand/v2"
	"net/netip"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"portguard/internal/policy"
)

// Ban is a ban as the operator gave it. Unlike the layers' bans, these may overlap.
type Ban struct {
	policy.Ban
	Since time.Time
	// Reason is the user's text: quote it.
	Reason string
}

// Lifted returns the record that ends a ban: one that ran out long ago.
func Lifted(prefix netip.Prefix) Ban {
	return Ban{Ban: policy.Ban{Prefix: prefix, Until: time.UnixMilli(1)}}
}

// The bans are a log in which the last record of each address counts. It is binary so that a command finds
// the few that it needs within milliseconds, and each record has a checksum so that damage costs no other:
//
//	mark, address length, prefix length, reason length, address (16), until (8), since (8), reason, CRC-32 (4)
const (
	// MaxReason bounds a reason, in bytes.
	MaxReason = math.MaxUint8

	// banMark is in no UTF-8 text, so a reason cannot pass for a record.
	banMark   = 0xff
	banHeader = 36
	// The log is compacted each time that it has grown by banLogStep.
	banLogStep = 256 << 10
)

func (b Ban) appendTo(log []byte) []byte {
	start, addr := len(log), b.Prefix.Addr().As16()
	log = append(log, banMark, byte(b.Prefix.Addr().BitLen()), byte(b.Prefix.Bits()), byte(len(b.Reason)))
	log = append(log, addr[:]...)
	log = binary.BigEndian.AppendUint64(log, uint64(b.Until.UnixMilli()))
	log = binary.BigEndian.AppendUint64(log, uint64(b.Since.UnixMilli()))
	log = append(log, b.Reason...)
	return binary.BigEndian.AppendUint32(log, crc32.ChecksumIEEE(log[start:]))
}

func encodeBans(bans []Ban) (log []byte) {
	for _, ban := range bans {
		log = ban.appendTo(log)
	}
	return log
}

// nextBan returns the record at which the log stands, without its checksum, or nil if there is no sound one.
func nextBan(log *bufio.Reader) (record []byte, prefix netip.Prefix) {
	header, err := log.Peek(banHeader)
	if err != nil || header[0] != banMark {
		return nil, prefix
	}
	size := banHeader + int(header[3])
	if record, err = log.Peek(size + crc32.Size); err != nil || crc32.ChecksumIEEE(record[:size]) != binary.BigEndian.Uint32(record[size:]) {
		return nil, prefix
	}
	addr := netip.AddrFrom16([16]byte(record[4:]))
	if record[1] == 32 {
		addr = addr.Unmap()
	}
	if prefix = netip.PrefixFrom(addr, int(record[2])); !prefix.IsValid() {
		return nil, prefix
	}
	return record[:size], prefix
}

// BanList is what the log holds.
type BanList struct {
	// Bans is sorted, with each prefix once.
	Bans []Ban
	// Records counts all that the log holds, so there are no more bans than that.
	Records int
	// Damaged is set if a part of the log could not be read.
	Damaged bool
}

// ReadBans returns the bans that last beyond a time, and whose prefixes keep picks if it is not nil. It needs no lock.
func (s *Store) ReadBans(beyond time.Time, keep func(netip.Prefix) bool) (list BanList, err error) {
	file, err := os.Open(s.path(bansName))
	if isAbsent(err) {
		return list, nil
	}
	if err == nil {
		defer file.Close()
		list, err = parseBans(file, beyond, keep)
	}
	if err != nil {
		return BanList{}, fmt.Errorf("read the bans: %w", withAdvice(err))
	}
	return list, nil
}

func parseBans(file io.Reader, beyond time.Time, keep func(netip.Prefix) bool) (list BanList, err error) {
	timeAt := func(field []byte) time.Time { return time.UnixMilli(int64(binary.BigEndian.Uint64(field))).UTC() }
	var all []Ban
	for log := bufio.NewReaderSize(file, 64<<10); ; {
		record, prefix := nextBan(log)
		if record == nil {
			if _, err = log.Discard(1); err != nil {
				break
			}
			list.Damaged = true
			continue
		}
		if list.Records++; keep == nil || keep(prefix) {
			all = append(all, Ban{policy.Ban{Prefix: prefix, Until: timeAt(record[20:])}, timeAt(record[28:]), string(record[banHeader:])})
		}
		_, _ = log.Discard(len(record) + crc32.Size)
	}
	if !errors.Is(err, io.EOF) {
		return list, err
	}
	list.Bans = LatestBans(all, beyond)
	return list, nil
}

// LatestBans sorts records in place, and keeps the last of each prefix if it lasts beyond a time.
func LatestBans(records []Ban, beyond time.Time) []Ban {
	slices.SortStableFunc(records, func(a, b Ban) int { return a.Prefix.Compare(b.Prefix) })
	bans := records[:0]
	for i, ban := range records {
		if superseded := i+1 < len(records) && records[i+1].Prefix == ban.Prefix; !superseded && ban.LastsBeyond(beyond) {
			bans = append(bans, ban)
		}
	}
	return bans
}

// HasBanLog reports whether a ban may be saved.
func (s *Store) HasBanLog() bool { return exists(s.path(bansName)) }

// BanLog is the right to change the bans, in the log and in the kernel. It is not the guard's lock, so no ban waits for a pass.
type BanLog struct {
	// Untidy has Close compact the log.
	Untidy bool

	store *Store
	file  *os.File
	// readOnly says why nothing can be added.
	readOnly error
	written  bool
}

// LockBans waits, until ctx ends, for whoever else is changing the bans.
func (s *Store) LockBans(ctx context.Context) (*BanLog, error) {
	for path := s.path(bansName); ; {
		l := &BanLog{store: s}
		var err error
		if l.file, l.readOnly = os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE|unix.O_NOFOLLOW, 0o600); l.readOnly != nil {
			if l.file, err = os.Open(path); err != nil {
				return nil, fmt.Errorf("lock the bans: %w", withAdvice(l.readOnly))
			}
		}
		// The last holder may have replaced the file between our opening and locking it.
		err = unix.Flock(int(l.file.Fd()), unix.LOCK_EX|unix.LOCK_NB)
		if err == nil && sameFile(path, fmt.Sprintf("/proc/self/fd/%d", l.file.Fd())) {
			return l, nil
		}
		if _ = l.file.Close(); err != nil && !errors.Is(err, unix.EWOULDBLOCK) {
			return nil, fmt.Errorf("lock %s: %w", path, err)
		}
		select {
		case <-ctx.Done():
			return nil, errors.New("another portguard is changing the bans and has not finished; try again when it has")
		case <-time.After(time.Millisecond + mathrand.N(4*time.Millisecond)):
		}
	}
}

// Append adds all of the records or none. Others read them at once, and Close makes them durable.
func (l *BanLog) Append(bans []Ban) error {
	if len(bans) == 0 {
		return nil
	}
	records := encodeBans(bans)
	size, err := l.file.Seek(0, io.SeekEnd)
	if err = errors.Join(l.readOnly, err); err == nil {
		if _, err = l.file.Write(records); err != nil {
			_ = l.file.Truncate(size)
		}
	}
	if err != nil {
		return fmt.Errorf("save the bans: %w", withAdvice(err))
	}
	l.written, l.Untidy = true, l.Untidy || size/banLogStep != (size+int64(len(records)))/banLogStep
	return nil
}

// Close lets the next writer in, and then waits for the disk.
func (l *BanLog) Close() error {
	defer l.file.Close()
	if l.Untidy && l.compact() == nil || !l.written {
		return nil
	}
	_ = unix.Flock(int(l.file.Fd()), unix.LOCK_UN)
	// With room set aside, a ban can be lifted although the disk has filled up.
	if info, err := l.file.Stat(); err == nil {
		_ = unix.Fallocate(int(l.file.Fd()), unix.FALLOC_FL_KEEP_SIZE, 0, (info.Size()/banLogStep+1)*banLogStep)
	}
	if err := errors.Join(l.file.Sync(), syncDirectory(l.store.Dir)); err != nil {
		return fmt.Errorf("a reboot may undo this: %w", withAdvice(err))
	}
	return nil
}

// compact leaves at least one record, since an empty log counts as one that was lost.
func (l *BanLog) compact() error {
	list, err := l.store.ReadBans(time.Now(), nil)
	if err != nil {
		return err
	}
	if len(list.Bans) == 0 {
		list.Bans = []Ban{Lifted(netip.PrefixFrom(netip.IPv4Unspecified(), 32))}
	}
	return l.store.writeWhole(bansName, encodeBans(list.Bans))
}
