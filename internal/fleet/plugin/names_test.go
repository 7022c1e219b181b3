package plugin

import (
	"net/netip"
	"testing"
	"time"
)

func TestAPodIsNotBlamedForItsAddressesPast(t *testing.T) {
	address, created := netip.MustParseAddr("10.244.1.7"), time.Now()
	d := (&app{}).newDirectory(&cluster{nodes: map[string]*node{"a": {name: "a", podRanges: []string{"10.244.1.0/24"}}}})
	d.pods, d.podsRead = map[netip.Addr]podName{address: {"pod/shop/api", created}}, created.Add(time.Hour)
	for at, want := range map[time.Duration]string{time.Minute: "pod/shop/api", -time.Minute: "in the pod range of node/a"} {
		if got := d.name(t.Context(), address, created.Add(at)); got != want {
			t.Errorf("%s after the pod was made: got %q, want %q", at, got, want)
		}
	}
}
