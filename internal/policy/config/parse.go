package config

import (
	"errors"
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"portguard/internal/policy"
	"portguard/internal/wording"

	"go.yaml.in/yaml/v4"
)

// topLevel returns the file's top-level values, or nil if nothing more can be said about the file.
func (r *reader) topLevel(text []byte) (map[string]*yaml.Node, policy.Position) {
	root := r.document(text, false)
	if root == nil {
		return nil, policy.Position{}
	}
	// A newer format has keys of its own, and complaints about those would mislead.
	for _, p := range (&reader{}).pairs(root, "") {
		if version, err := strconv.Atoi(trim(p.value.Value)); p.key.text == "version" && err == nil && version > Version {
			r.Failf(r.at(p.value), "version %d is newer than this portguard, which reads version %d: upgrade portguard", version, Version)
			return nil, policy.Position{}
		}
	}
	fields := r.fields(root, "a policy", "version", "mode", "fastPath", "fallback", "interfaces", "labels",
		"zones", "rules", "profiles", "kubernetes", "healthChecks", "include", "default", "block", "addresses")
	if root.Kind != yaml.MappingNode {
		return nil, policy.Position{}
	}
	if fields["version"] == nil {
		r.Failf(r.at(root), "the policy has no version: add `version: %d`", Version)
	}
	value(r, fields["version"], "version", "", func(text string) (string, error) {
		return parseChoice("version", text, strconv.Itoa(Version))
	})
	return fields, r.at(root)
}

// read reads and checks a whole policy file.
func (r *reader) read(text []byte) (*policy.Policy, error) {
	fields, start := r.topLevel(text)
	if fields == nil {
		return nil, r.Err()
	}
	p := &policy.Policy{
		Mode:       value(r, fields["mode"], "mode", policy.Enforce, ParseMode),
		FastPath:   value(r, fields["fastPath"], "fastPath", policy.TC, ParseFastPath),
		Fallback:   value(r, fields["fallback"], "fallback", policy.Nftables, ParseFallback),
		Interfaces: r.interfaces(fields["interfaces"], "interfaces", checkPattern),
		Labels:     r.labels(fields["labels"], "labels"),
		Start:      start,
		Zones:      map[string]*policy.ZoneSpec{},
	}
	if n := fields["fallback"]; n != nil {
		p.FallbackAt = r.at(n)
	}
	r.kubernetes(p, fields["kubernetes"])
	p.Default, p.Addresses = r.defaultRule(fields["default"]), r.destinations(fields["addresses"], "addresses", MaxAddresses)
	parts := r.withIncludes(fields, len(text))
	var profiles []word
	r.each(parts, "zones", func(n *yaml.Node) { r.addZones(p, n) })
	r.each(parts, "rules", func(n *yaml.Node) { p.Rules = append(p.Rules, r.rules(n, len(p.Rules))...) })
	r.each(parts, "profiles", func(n *yaml.Node) { profiles = append(profiles, r.words(n, "profiles")...) })
	p.Rules, p.HealthChecks = append(p.Rules, r.profileRules(profiles)...), r.healthChecks(parts)
	p.Block = r.block(parts)
	p.Files, p.Prefixes = r.files.paths, r.prefixes
	if err := p.Check(&r.Findings); err != nil {
		return nil, err
	}
	return p, nil
}

func (r *reader) interfaces(n *yaml.Node, what string, check func(string) error) []string {
	var names []string
	for _, w := range r.words(n, what) {
		if err := check(w.text); err != nil {
			r.Failf(w.at, "%s in %s: %v", wording.Quote(w.text), what, err)
			continue
		}
		names = append(names, w.text)
	}
	slices.Sort(names)
	return slices.Compact(names)
}

func checkPattern(pattern string) error {
	if _, err := path.Match(pattern, ""); err != nil {
		return errors.New("the pattern is malformed: close each [ with ]")
	}
	if strings.ContainsAny(pattern, "?[") {
		return nil
	}
	return checkInterfaceName(strings.ReplaceAll(pattern, "*", ""))
}

func checkVia(pattern string) error {
	name := strings.TrimSuffix(pattern, "*")
	if strings.ContainsAny(name, `*?[\`) {
		return errors.New(`only one trailing * is a wildcard here: write exact names, or a prefix such as "wg*"`)
	}
	return checkInterfaceName(name)
}

func checkInterfaceName(name string) error {
	const longest = 15 // IFNAMSIZ, less the NUL
	forbidden := func(r rune) bool { return r == '/' || r == ':' || r == ' ' || !unicode.IsPrint(r) }
	if len(name) > longest || strings.ContainsFunc(name, forbidden) {
		return fmt.Errorf("an interface's name has at most %d bytes and no space, slash or colon: see `ip link`", longest)
	}
	return nil
}
