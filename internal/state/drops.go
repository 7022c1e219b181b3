package state

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"time"

	"portguard/internal/policy"
)

// Drop sums up the packets of one source to one port that one rule dropped or audited.
type Drop struct {
	Action   policy.Action   `json:"action"`
	Rule     string          `json:"rule"`
	Source   netip.Addr      `json:"source"`
	Protocol policy.Protocol `json:"protocol"`
	// Port is zero for a protocol without ports.
	Port uint16 `json:"port"`
	// Packets counts those that were in the kernel's sample of events, so there were at least so many.
	Packets uint64    `json:"packets"`
	First   time.Time `json:"first"`
	Last    time.Time `json:"last"`
}

// largestDrops bounds what a damaged file can unpack to.
const largestDrops = 64 << 20

// LoadDrops returns the record as a daemon last saved it.
func (s *Store) LoadDrops() (drops []Drop, err error) {
	packed, err := os.ReadFile(s.path(dropsName))
	if isAbsent(err) {
		return nil, nil
	} else if err != nil {
		return nil, fmt.Errorf("read the record of drops: %w", withAdvice(err))
	}
	var text []byte
	unpacked, err := gzip.NewReader(bytes.NewReader(packed))
	if err == nil {
		text, err = io.ReadAll(io.LimitReader(unpacked, largestDrops))
	}
	if err == nil {
		err = json.Unmarshal(text, &drops)
	}
	if err != nil {
		return nil, fmt.Errorf("%s is corrupt (%w); the daemon starts a new record", s.path(dropsName), err)
	}
	return drops, nil
}

// SaveDrops replaces the record. It may be called beside any other method.
func (s *Store) SaveDrops(drops []Drop) error {
	var packed bytes.Buffer
	packer := gzip.NewWriter(&packed)
	if err := errors.Join(json.NewEncoder(packer).Encode(drops), packer.Close()); err != nil {
		return err
	}
	return s.writeWhole(dropsName, packed.Bytes())
}

// writeWhole replaces a file that has one writer at a time. The draft's name is fixed, so crashes leave at most one behind.
func (s *Store) writeWhole(name string, data []byte) error {
	draft := s.path(name + draftSuffix)
	file, err := os.OpenFile(draft, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return withAdvice(err)
	}
	defer os.Remove(draft)
	_, err = file.Write(data)
	if err = errors.Join(err, file.Sync(), file.Close()); err == nil {
		err = os.Rename(draft, s.path(name))
	}
	if err != nil {
		return withAdvice(err)
	}
	return syncDirectory(s.Dir)
}
