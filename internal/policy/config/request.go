package config

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path/filepath"
	"strings"

	"portguard/internal/policy"
)

// ErrNoFile means that the policy file does not exist.
var ErrNoFile = errors.New("there is no policy file")

// ReadFunc reads one file.
type ReadFunc = func(path string) ([]byte, error)

// Source says where a policy comes from.
type Source struct {
	// Path is the policy file. It is not read if Cluster is set.
	Path string
	// Named is set if the user named Path, which is otherwise only the usual place.
	Named bool
	// Cluster holds the entries of --cluster.
	Cluster   []string
	Overrides Overrides
	// RelativeTo, if it is set, stands in for the directory of Path. It is not saved, so it is for checking only.
	RelativeTo string
}

// Request is what the operator asked for: a text, the files that it names, and the flags. It is immutable.
type Request struct {
	// Path is the policy file's absolute path, or names an object. It is empty for a policy from --cluster.
	Path string `json:"path"`
	Text Blob   `json:"text"`
	// Files holds the zone files and the included files by path.
	Files     map[string]Blob `json:"files"`
	Overrides Overrides       `json:"overrides"`
	// Policy is what all of that means. A saved request has none until it is parsed again.
	Policy *policy.Policy `json:"-"`

	relativeTo string
}

// Disabled returns the request for no guard at all.
func Disabled() *Request {
	return &Request{Text: NewBlob(nil), Overrides: Overrides{Mode: policy.Disabled}, Policy: &policy.Policy{Mode: policy.Disabled}}
}

// Read reads and parses the policy.
func (s Source) Read() (*Request, error) { return s.ReadWith(new(Cache), ReadFile) }

// ReadWith is Read for a caller that follows the files.
func (s Source) ReadWith(cache *Cache, read ReadFunc) (*Request, error) {
	if s.Overrides.Mode == policy.Disabled {
		// The way out of trouble must not depend on a valid file.
		return Disabled(), nil
	}
	request := Request{Overrides: s.Overrides, relativeTo: s.RelativeTo}
	var text []byte
	var err error
	if len(s.Cluster) > 0 {
		if text, err = ClusterText(s.Cluster); err != nil {
			return nil, fmt.Errorf("--cluster: %w", err)
		}
	} else if request.Path, err = filepath.Abs(s.Path); err == nil {
		text, err = read(request.Path)
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%w at %s; write one with `portguard init`, or use --config or --cluster", ErrNoFile, request.Path)
	}
	if err != nil {
		return nil, err
	}
	request.Text = NewBlob(text)
	return request.Parse(cache, read)
}

// Parse gives the text its meaning, with the zone files that read supplies.
func (r Request) Parse(cache *Cache, read ReadFunc) (*Request, error) {
	r.Files = map[string]Blob{}
	parsed, err := cache.parse(r.Origin(), r.relativeTo, r.Text.Bytes(), func(path string) ([]byte, error) {
		data, err := read(path)
		if err == nil {
			r.Files[path] = NewBlob(data)
		}
		return data, err
	})
	if err != nil {
		return nil, err
	}
	flags := r.Overrides.Over(Overrides{Mode: parsed.Mode, FastPath: parsed.FastPath, Fallback: parsed.Fallback})
	parsed.Mode, parsed.FastPath, parsed.Fallback = flags.Mode, flags.FastPath, flags.Fallback
	if flags.Mode != policy.Disabled && flags.FastPath == policy.NoFastPath && flags.Fallback == policy.NoFallback {
		return nil, errors.New("with no fast path and no fallback nothing would enforce the policy; keep one, or use --mode disabled")
	}
	r.Policy = parsed
	return &r, nil
}

// Reparse parses a saved request from its own copies of the files. The overrides win over the saved ones.
func (r Request) Reparse(overrides Overrides) (*Request, error) {
	if r.Overrides = overrides.Over(r.Overrides); r.Overrides.Mode == policy.Disabled {
		return Disabled(), nil
	}
	parsed, err := r.Parse(new(Cache), func(path string) ([]byte, error) {
		if blob, ok := r.Files[path]; ok {
			return blob.Bytes(), nil
		}
		return nil, fs.ErrNotExist
	})
	if err != nil {
		return nil, fmt.Errorf("the saved copy of %s cannot be used; replace it with `portguard apply`: %w", r.Origin(), err)
	}
	return parsed, nil
}

// ObjectPrefix starts the Path of a policy that is a Kubernetes object.
const ObjectPrefix = "NodeGuardPolicy/"

// IsObject tells the Path of an object from that of a file.
func IsObject(path string) bool { return strings.HasPrefix(path, ObjectPrefix) }

// Same reports whether both ask for the same thing. A copy of a file is as good as the file, but an object is not:
// a node has to record that it has moved from one to the other.
func (r *Request) Same(other *Request) bool {
	return r.Overrides == other.Overrides && r.Text.Same(other.Text) && maps.EqualFunc(r.Files, other.Files, Blob.Same) &&
		(r.Path == other.Path || !IsObject(r.Path) && !IsObject(other.Path))
}

// Origin says where the policy came from.
func (r *Request) Origin() string { return cmp.Or(r.Path, "--cluster") }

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

// Changes reports whether o overrides anything that base has otherwise.
func (o Overrides) Changes(base Overrides) bool { return o.Over(base) != base }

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

// UnmarshalText implements encoding.TextUnmarshaler. It leaves the contents for whoever stores them to fill in.
func (b *Blob) UnmarshalText(text []byte) error {
	sum, err := hex.DecodeString(string(text))
	*b = Blob{sum: hex.EncodeToString(sum)}
	return err
}
