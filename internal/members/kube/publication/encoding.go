package publication

import (
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"io"
	"slices"
)

// maxText bounds a part once it is unpacked. A ConfigMap's 1 MiB of real addresses comes to less.
const maxText = 16 << 20

// Part is an index or a shard, as it was read from a ConfigMap. It is immutable.
type Part struct {
	// Digest is that of the text, so that it does not depend on how that was packed.
	Digest string
	// One of Index, Shard and Err is set.
	Index *Index
	Shard Shard
	Err   error
}

// Encoded is an index or a shard, ready to be written.
type Encoded struct {
	Digest string
	Data   []byte
}

// Encode packs an *Index or a Shard.
func Encode(part any) (Encoded, error) {
	text, err := json.Marshal(part)
	if err != nil {
		return Encoded{}, err
	}
	var packed bytes.Buffer
	packer := gzip.NewWriter(&packed)
	if _, err = packer.Write(text); err == nil {
		err = packer.Close()
	}
	return Encoded{digestOf(text), packed.Bytes()}, err
}

// Read unpacks the part that has this name in a publication. For any other name it returns
// nil: whoever may only create ConfigMaps must not be able to add members.
func Read(publication, name string, data []byte) *Part {
	if name == publication {
		return ReadIndex(data)
	}
	for number := range Shards {
		if name == ShardName(publication, number) {
			return ReadShard(data)
		}
	}
	return nil
}

// ReadIndex unpacks an index.
func ReadIndex(data []byte) *Part {
	index := new(Index)
	digest, err := decode(data, index)
	if err == nil {
		err = index.check()
	}
	if err != nil {
		return &Part{Err: err}
	}
	return &Part{Digest: digest, Index: index}
}

// ReadShard unpacks a shard.
func ReadShard(data []byte) *Part {
	var shard Shard
	digest, err := decode(data, &shard)
	if err == nil {
		err = shard.check()
	}
	if err != nil {
		return &Part{Err: err}
	}
	for name, members := range shard {
		shard[name] = slices.Clone(members) // Decoding leaves room for up to as many again.
	}
	return &Part{Digest: digest, Shard: shard}
}

func decode(data []byte, into any) (digest string, err error) {
	unpacker, err := gzip.NewReader(bytes.NewReader(data))
	if err != nil {
		return "", err
	}
	text, err := io.ReadAll(io.LimitReader(unpacker, maxText+1))
	if err != nil {
		return "", err
	}
	if len(text) > maxText {
		return "", fmt.Errorf("it unpacks to more than %d MiB", maxText>>20)
	}
	return digestOf(text), json.Unmarshal(text, into)
}

// digestOf tells versions apart, and is short because every daemon gets all of them with each change.
func digestOf(text []byte) string {
	sum := sha256.Sum256(text)
	return hex.EncodeToString(sum[:8])
}
