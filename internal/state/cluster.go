package state

import (
	"bytes"
	"cmp"
	"net/netip"
	"os"
	"sort"

	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"portguard/internal/policy"
)

// Glance is what a ban needs to know of the saved policy.
type Glance struct {
	// Saved is set if there is a last good policy or a trial, even one that cannot be read.
	Saved bool
	Mode  policy.Mode
	// InCluster is the first of the prefixes to hold a member of `cluster`, if one does.
	InCluster netip.Prefix
}

// Glance looks at the trial, or else at the last good policy. Unlike Load, it reads no zone whole.
func (s *Store) Glance(prefixes []netip.Prefix) (g Glance, err error) {
	for _, name := range []string{trialName, goodName} {
		var saved struct{ Ruleset storedRuleset }
		found, failure := load(s, name, &saved, func() (err error) {
			g.InCluster, err = s.firstInCluster(&saved.Ruleset, prefixes)
			return err
		})
		if err = cmp.Or(err, failure); found {
			return Glance{true, saved.Ruleset.Mode, g.InCluster}, nil
		}
	}
	return Glance{Saved: err != nil}, err
}

func (s *Store) firstInCluster(rs *storedRuleset, prefixes []netip.Prefix) (netip.Prefix, error) {
	for _, index := range rs.Cluster {
		set := rs.IPSets[index]
		text := []byte(set.Ranges)
		if len(text) == 0 && set.Digest != emptyDigest {
			var err error
			if text, err = mapFile(s.path(filesName, set.Digest)); err != nil {
				return netip.Prefix{}, err
			}
			defer func() { _ = unix.Munmap(text) }()
		}
		for _, prefix := range prefixes {
			members := firstRangeFrom(text, prefix.Addr())
			// A zone of everyone on some interface does not make a member of everyone.
			whole, _ := members.Prefix()
			if members.Overlaps(netipx.RangeOfPrefix(prefix)) && (len(set.Via) == 0 || whole.Bits() != 0) {
				return prefix, nil
			}
		}
	}
	return netip.Prefix{}, nil
}

// firstRangeFrom searches what spell wrote for the first range that does not end before addr.
func firstRangeFrom(text []byte, addr netip.Addr) netipx.IPRange {
	rangeAt := func(offset int) netipx.IPRange {
		field, _, _ := bytes.Cut(text[bytes.LastIndexByte(text[:offset], ' ')+1:], []byte(" "))
		return parseRange(field)
	}
	return rangeAt(sort.Search(len(text), func(offset int) bool { return !rangeAt(offset).To().Less(addr) }))
}

func mapFile(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	return unix.Mmap(int(file.Fd()), 0, int(info.Size()), unix.PROT_READ, unix.MAP_PRIVATE)
}
