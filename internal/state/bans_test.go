package state

import (
	"bytes"
	"net/netip"
	"slices"
	"testing"
	"time"

	"portguard/internal/policy"
)

var someBans = []Ban{
	{policy.Ban{Prefix: netip.MustParsePrefix("192.0.2.0/24")}, time.UnixMilli(5).UTC(), ""},
	{policy.Ban{Prefix: netip.MustParsePrefix("192.0.2.1/32"), Until: time.UnixMilli(1 << 42).UTC()}, time.UnixMilli(6).UTC(), "é\n"},
	{policy.Ban{Prefix: netip.MustParsePrefix("2001:db8::/64")}, time.UnixMilli(7).UTC(), "guessing"},
}

func mustParseBans(t *testing.T, log []byte) BanList {
	t.Helper()
	list, err := parseBans(bytes.NewReader(log), time.Unix(1, 0), nil)
	if err != nil {
		t.Fatal(err)
	}
	return list
}

func TestDamageToOneBanCostsNoOther(t *testing.T) {
	for i := range encodeBans(someBans) {
		log := encodeBans(someBans)
		log[i] ^= 0x55
		list := mustParseBans(t, log)
		if !list.Damaged || len(list.Bans) != 2 || !slices.Contains(someBans, list.Bans[0]) || !slices.Contains(someBans, list.Bans[1]) {
			t.Fatalf("byte %d: got %+v", i, list)
		}
	}
}

func TestTheLogOfBansDoesNotGrowForEver(t *testing.T) {
	s := &Store{Dir: t.TempDir()}
	for _, records := range [][]Ban{someBans, slices.Repeat([]Ban{someBans[0], Lifted(someBans[0].Prefix)}, 4000)} {
		log, err := s.LockBans(t.Context())
		if err != nil {
			t.Fatal(err)
		}
		if appended, closed := log.Append(records), log.Close(); appended != nil || closed != nil {
			t.Fatal(appended, closed)
		}
	}
	if list, err := s.ReadBans(time.Now(), nil); err != nil || list.Records != 2 || !slices.Equal(list.Bans, someBans[1:]) {
		t.Errorf("got %+v, %v", list, err)
	}
}

func FuzzBanLog(f *testing.F) {
	f.Add(encodeBans(someBans))
	f.Add(encodeBans(someBans)[:60])
	f.Fuzz(func(t *testing.T, log []byte) {
		list := mustParseBans(t, log)
		if again := mustParseBans(t, encodeBans(list.Bans)); again.Damaged || !slices.Equal(again.Bans, list.Bans) {
			t.Errorf("%+v is saved as %+v", list, again)
		}
	})
}
