package policy_test

import (
	"slices"
	"testing"

	"portguard/internal/policy"
	"portguard/internal/policy/config"

	"pgregory.net/rapid"
)

func TestPortSetsMatchANaiveModel(t *testing.T) {
	protocols := []policy.Protocol{4, policy.TCP, policy.UDP}
	ports := []uint16{1, 2, 3, 4, 5, 6, 65533, 65534, 65535}
	ranges := rapid.SliceOf(rapid.Custom(func(t *rapid.T) policy.PortRange {
		r := policy.PortRange{Protocol: rapid.SampledFrom(protocols).Draw(t, "protocol")}
		if a, b := rapid.SampledFrom(ports).Draw(t, "a"), rapid.SampledFrom(ports).Draw(t, "b"); r.Protocol.HasPorts() {
			r.First, r.Last = min(a, b), max(a, b)
		}
		return r
	}))
	rapid.Check(t, func(t *rapid.T) {
		a, b := ranges.Draw(t, "a"), ranges.Draw(t, "b")
		rest := policy.NewPortSet(a).Without(policy.NewPortSet(b))
		for _, protocol := range protocols {
			for _, port := range ports {
				in := func(set []policy.PortRange) bool {
					return slices.ContainsFunc(set, func(r policy.PortRange) bool { return r.Contains(protocol, port) })
				}
				if in(rest) != (in(a) && !in(b)) {
					t.Fatalf("%v is wrong about %d/%s", rest, port, protocol)
				}
			}
		}
		for _, r := range a {
			if again, err := config.ParsePorts(r.String()); err != nil || len(again) != 1 || again[0] != r {
				t.Fatalf("%v reads back as %v, %v", r, again, err)
			}
		}
	})
}
