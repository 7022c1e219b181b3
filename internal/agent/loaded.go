// Package agent keeps the kernel in step with the policy: once, for the commands that exit,
// and in one level-triggered loop for the daemon. It also tells how far the two agree.
package agent

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"

	"portguard/internal/filewatch"
	"portguard/internal/policy"
	"portguard/internal/policy/config"
	"portguard/internal/state"
)

// ErrNoFile means that the policy file does not exist.
var ErrNoFile = errors.New("there is no policy file")

// Source says where a policy comes from.
type Source struct {
	// Path is the policy file. It is not read if Cluster is set.
	Path string
	// Named is set if the user named Path, which is otherwise only the usual place.
	Named bool
	// Cluster holds the entries of --cluster.
	Cluster   []string
	Overrides state.Overrides
}

// Loaded is a policy with what it was made from. It is immutable.
type Loaded struct {
	state.Inputs
	// Policy has the overrides applied.
	Policy *policy.Policy
	// Ruleset is compiled with Facts.
	Ruleset *policy.Ruleset
}

// Load reads the policy and compiles it with no facts.
func (s Source) Load() (*Loaded, error) { return s.load(new(config.Cache), config.ReadFile) }

func (s Source) load(cache *config.Cache, read filewatch.ReadFunc) (*Loaded, error) {
	if s.Overrides.Mode == policy.Disabled {
		// The way out of trouble must not depend on a valid file.
		return disabled(), nil
	}
	in := state.Inputs{Overrides: s.Overrides}
	var text []byte
	var err error
	if len(s.Cluster) > 0 {
		if text, err = config.ClusterText(s.Cluster); err != nil {
			return nil, fmt.Errorf("--cluster: %w", err)
		}
	} else if in.Path, err = filepath.Abs(s.Path); err == nil {
		text, err = read(in.Path)
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%w at %s; write one with `portguard init`, or use --config or --cluster", ErrNoFile, in.Path)
	}
	if err != nil {
		return nil, err
	}
	in.Text = state.NewBlob(text)
	return parse(in, cache, read)
}

func disabled() *Loaded {
	return &Loaded{
		Inputs:  state.Inputs{Text: state.NewBlob(nil), Overrides: state.Overrides{Mode: policy.Disabled}},
		Policy:  &policy.Policy{Mode: policy.Disabled},
		Ruleset: &policy.Ruleset{Mode: policy.Disabled},
	}
}

// Parse makes a policy from in.Text as if the file at in.Path held it, and reads its zone files.
func Parse(in state.Inputs) (*Loaded, error) { return parse(in, new(config.Cache), config.ReadFile) }

func parse(in state.Inputs, cache *config.Cache, read filewatch.ReadFunc) (*Loaded, error) {
	in.Files = map[string]state.Blob{}
	parsed, err := cache.Parse(in.Origin(), in.Text.Bytes(), func(path string) ([]byte, error) {
		// Two zones can share a file, and only one copy of it is saved.
		if blob, ok := in.Files[path]; ok {
			return blob.Bytes(), nil
		}
		data, err := read(path)
		if err == nil {
			in.Files[path] = state.NewBlob(data)
		}
		return data, err
	})
	if err != nil {
		return nil, err
	}
	flags := in.Overrides.Over(state.Overrides{Mode: parsed.Mode, FastPath: parsed.FastPath, Fallback: parsed.Fallback})
	parsed.Mode, parsed.FastPath, parsed.Fallback = flags.Mode, flags.FastPath, flags.Fallback
	if flags.Mode != policy.Disabled && flags.FastPath == policy.NoFastPath && flags.Fallback == policy.NoFallback {
		return nil, errors.New("with no fast path and no fallback nothing would enforce the policy; keep one, or use --mode disabled")
	}
	return (&Loaded{Inputs: in, Policy: parsed}).WithFacts(in.Facts)
}

// Replay makes a saved policy again without touching its files. The overrides win over the saved ones.
func Replay(in state.Inputs, overrides state.Overrides) (*Loaded, error) {
	in.Overrides = overrides.Over(in.Overrides)
	if in.Overrides.Mode == policy.Disabled {
		return disabled(), nil
	}
	loaded, err := parse(in, new(config.Cache), func(path string) ([]byte, error) {
		if blob, ok := in.Files[path]; ok {
			return blob.Bytes(), nil
		}
		return nil, fs.ErrNotExist
	})
	if err != nil {
		return nil, fmt.Errorf("the saved copy of %s cannot be used; replace it with `portguard apply`: %w", in.Origin(), err)
	}
	return loaded, nil
}

// WithFacts compiles the same policy with other facts, which only a policy that follows Kubernetes takes.
func (l *Loaded) WithFacts(facts policy.Facts) (*Loaded, error) {
	if !l.Policy.Kubernetes {
		if l.Ruleset != nil {
			return l, nil
		}
		facts = policy.Facts{}
	}
	ruleset, err := policy.Compile(l.Policy, facts)
	if err != nil {
		return nil, err
	}
	next := &Loaded{Inputs: l.Inputs, Policy: l.Policy, Ruleset: ruleset}
	next.Facts = facts
	return next, nil
}

// Disabled reports whether the policy asks for no guard at all.
func (l *Loaded) Disabled() bool { return l.Ruleset.Mode == policy.Disabled }

// Digest is what the kernel shows while it holds the policy.
func (l *Loaded) Digest() string {
	if l.Disabled() {
		return ""
	}
	return l.Ruleset.Digest()
}

// keepIn makes the policy the one that is enforced at boot.
func (l *Loaded) keepIn(store *state.Store) error {
	if l.Disabled() {
		return store.Clear()
	}
	return store.Save(&state.Saved{Inputs: l.Inputs, Digest: l.Digest()})
}
