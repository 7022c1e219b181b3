package publication

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"
)

func packed(text string) []byte {
	var data bytes.Buffer
	packer := gzip.NewWriter(&data)
	_, _ = packer.Write([]byte(text)) // a buffer takes anything
	_ = packer.Close()
	return data.Bytes()
}

func split(t *testing.T, s *Splitter, lists map[string]List) [Shards]Encoded {
	t.Helper()
	shards, err := s.Split(lists)
	if err != nil {
		t.Fatal(err)
	}
	return shards
}

func TestASplitterMissesNoChange(t *testing.T) {
	rng, lists := rand.New(rand.NewPCG(1, 1)), map[string]List{}
	var kept Splitter
	for step := range 60 {
		name := fmt.Sprint("list", rng.IntN(2))
		l := lists[name]
		switch rng.IntN(5) {
		case 0:
			l.Named = !l.Named
		case 1:
			l.Groups = l.Groups[min(1, len(l.Groups)):]
		default:
			l.Groups = append(l.Groups, Group{fmt.Sprint("node", rng.IntN(4)), []netip.Prefix{netip.MustParsePrefix(fmt.Sprintf("10.0.0.%d/32", rng.IntN(4)))}})
		}
		if lists[name] = l; !reflect.DeepEqual(split(t, &kept, lists), split(t, new(Splitter), lists)) {
			t.Fatalf("step %d: a shard is out of date for %v", step, lists)
		}
	}
}

func TestSplitLosesNoMemberAndKeepsAnOwnersTogether(t *testing.T) {
	var nodes, pods List
	for i := range 250 {
		owner := fmt.Sprint("node", i)
		nodes.Groups = append(nodes.Groups, Group{owner, []netip.Prefix{netip.MustParsePrefix(fmt.Sprintf("10.0.0.%d/32", i))}})
		pods.Groups = append(pods.Groups, Group{owner, []netip.Prefix{netip.MustParsePrefix(fmt.Sprintf("10.244.%d.0/24", i))}})
	}
	total := 0
	for _, encoded := range split(t, new(Splitter), map[string]List{"nodes": nodes, "pods": pods}) {
		read := ReadShard(encoded.Data)
		if read.Err != nil || read.Digest != encoded.Digest {
			t.Fatalf("shard %s came back as %+v", encoded.Digest, read)
		}
		shard := read.Shard
		for i, node := range shard["nodes"] {
			if total++; node.Addr().As4()[3] != shard["pods"][i].Addr().As4()[2] {
				t.Errorf("%s is apart from its pods", node)
			}
		}
	}
	if total != len(nodes.Groups) {
		t.Errorf("the shards hold %d nodes", total)
	}
}

// Daemons and controllers of different releases meet in every upgrade.
func TestTheFirstFormatStaysReadable(t *testing.T) {
	shard := ReadShard(packed(`{"zones/nodes":["10.0.0.5/32","fd00::5/128"]}`))
	index := ReadIndex(packed(`{"version":1,"renewed":"2030-01-01T00:00:00Z","validSeconds":180,"shards":["90ed48938a86b34e"],
		"complete":["zones/nodes"],"selectors":{"fromPods":[{"pods":"app=a"}]},"aLaterField":1}`))
	if shard.Err != nil || index.Err != nil {
		t.Fatal(shard.Err, index.Err)
	}
	x := index.Index
	got := fmt.Sprintln(shard.Shard, x.Renewed.Year(), x.ValidSeconds, x.Shards, x.Complete, x.Selectors.FromPods)
	if want := `map[zones/nodes:[10.0.0.5/32 fd00::5/128]] 2030 180 [` + shard.Digest + `] [zones/nodes] [{namespaces: "", pods: "app=a"}]` + "\n"; got != want {
		t.Errorf("got %swant %s", got, want)
	}
}

func TestWhatCannotBeTrustedIsRefused(t *testing.T) {
	for want, part := range map[string]*Part{
		"EOF":                   ReadShard(nil),
		"invalid header":        ReadShard([]byte("this is not packed")),
		"more than 16 MiB":      ReadShard(packed(strings.Repeat(" ", maxText) + "{}")),
		"holds 0.0.0.0/0":       ReadShard(packed(`{"zones/nodes":["0.0.0.0/0"]}`)),
		"holds ::ffff:0.0.0.0/": ReadShard(packed(`{"zones/nodes":["::ffff:0:0/96"]}`)),
		"holds invalid Prefix":  ReadShard(packed(`{"zones/nodes":[""]}`)),
		"has the format 2":      ReadIndex(packed(`{"version":2,"shards":["a"]}`)),
		"names no shard":        ReadIndex(packed(`{"version":1}`)),
	} {
		if part.Err == nil || !strings.Contains(part.Err.Error(), want) || part.Shard != nil || part.Index != nil {
			t.Errorf("got %+v, want an error with %q", part, want)
		}
	}
}

func FuzzRead(f *testing.F) {
	for _, seed := range []string{`{"zones/nodes":["10.0.0.5/32"]}`, `{"version":1,"shards":["a"]}`, `{"a":["::/0"]}`, `null`} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		for _, data := range [][]byte{[]byte(text), packed(text)} {
			if part := ReadIndex(data); part.Err == nil && (part.Index.Version != Version || len(part.Index.Shards) == 0) {
				t.Errorf("%q is taken for an index", text)
			}
			for _, members := range ReadShard(data).Shard {
				if slices.ContainsFunc(members, func(p netip.Prefix) bool { return p.Bits() < WidestIPv4 }) {
					t.Errorf("%q admits %v", text, members)
				}
			}
		}
	})
}
