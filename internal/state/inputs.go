// Package state keeps the last good policy on disk, with all that is needed to enforce it again
// when its files are broken or gone and the Kubernetes API is down.
package state

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"maps"
	"strings"

	"portguard/internal/policy"
)

// Inputs is everything that a Ruleset is compiled from. It is immutable.
type Inputs struct {
	// Path is the policy file's absolute path. It is empty for a policy from --cluster.
	Path string `json:"path"`
	Text Blob   `json:"text"`
	// Files holds the zone files by path.
	Files     map[string]Blob `json:"files"`
	Overrides Overrides       `json:"overrides"`
	Facts     policy.Facts    `json:"facts"`
}

// SamePolicy reports whether only the Facts can differ.
func (in *Inputs) SamePolicy(other *Inputs) bool {
	return in.Path == other.Path && in.Overrides == other.Overrides && in.Text.Same(other.Text) &&
		maps.EqualFunc(in.Files, other.Files, Blob.Same)
}

// Origin says where the policy came from.
func (in *Inputs) Origin() string { return cmp.Or(in.Path, "--cluster") }

// Overrides holds the flags that win over the file. An empty field overrides nothing.
type Overrides struct {
	Mode     policy.Mode     `json:"mode,omitempty"`
	FastPath policy.FastPath `json:"fastPath,omitempty"`
	Fallback policy.Fallback `json:"fallback,omitempty"`
}

// Over returns o, with base wherever o is empty.
func (o Overrides) Over(base Overrides) Overrides {
	return Overrides{cmp.Or(o.Mode, base.Mode), cmp.Or(o.FastPath, base.FastPath), cmp.Or(o.Fallback, base.Fallback)}
}

// String spells the overrides as flags.
func (o Overrides) String() string {
	var flags []string
	for _, flag := range [][2]string{{"--mode", string(o.Mode)}, {"--fast-path", string(o.FastPath)}, {"--fallback", string(o.Fallback)}} {
		if flag[1] != "" {
			flags = append(flags, flag[:]...)
		}
	}
	return strings.Join(flags, " ")
}

// Blob is a file's contents. JSON holds only their SHA-256, under which they are stored apart,
// so that a change in the cluster rewrites no zone file.
type Blob struct {
	sum  string
	data []byte
}

// NewBlob keeps data, which the caller must not change.
func NewBlob(data []byte) Blob {
	sum := sha256.Sum256(data)
	return Blob{hex.EncodeToString(sum[:]), data}
}

// Bytes returns the contents, which the caller must not change.
func (b Blob) Bytes() []byte { return b.data }

// Sum returns the SHA-256 of the contents, in hexadecimal.
func (b Blob) Sum() string { return b.sum }

// Same reports whether both have the same contents.
func (b Blob) Same(other Blob) bool { return b.sum == other.sum }

// MarshalText implements encoding.TextMarshaler.
func (b Blob) MarshalText() ([]byte, error) { return []byte(b.sum), nil }

// UnmarshalText implements encoding.TextUnmarshaler. It leaves the contents for the Store to fill in.
func (b *Blob) UnmarshalText(text []byte) error {
	sum, err := hex.DecodeString(string(text))
	*b = Blob{sum: hex.EncodeToString(sum)}
	return err
}
