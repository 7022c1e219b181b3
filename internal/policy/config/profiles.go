package config

import (
	"bytes"
	"cmp"
	"embed"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"portguard/internal/policy"
)

//go:embed profiles/*.yaml
var profileFiles embed.FS

// Profile is a built-in set of rules.
type Profile struct {
	Name, Summary string
	// Text is the profile as a policy file.
	Text []byte
	// Rules holds its rules and those of the profiles that it includes. They have no IPSets.
	Rules []policy.Rule
}

// profileFile is a parsed profile.
type profileFile struct {
	text     []byte
	rules    []*policy.RuleSpec
	includes []word
}

var builtinProfiles = sync.OnceValue(func() map[string]profileFile {
	files, err := profileFiles.ReadDir("profiles")
	if err != nil {
		panic(err)
	}
	profiles := map[string]profileFile{}
	for _, file := range files {
		name := strings.TrimSuffix(file.Name(), ".yaml")
		if profiles[name], err = parseProfile(name); err != nil {
			panic(fmt.Sprintf("the built-in profile %s is broken: %v", name, err))
		}
	}
	return profiles
})

func parseProfile(name string) (profileFile, error) {
	r := &reader{path: "profiles/" + name + ".yaml"}
	text, err := profileFiles.ReadFile(r.path)
	if err != nil {
		return profileFile{}, err
	}
	fields, _ := r.topLevel(text)
	file := profileFile{text, r.rules(fields["rules"], 0), r.words(fields["profiles"], "profiles")}
	for _, ru := range file.rules {
		ru.Name, ru.Profile = name+"/"+ru.Name, name
	}
	return file, r.Err()
}

func profileNames() []string { return slices.Sorted(maps.Keys(builtinProfiles())) }

// Profiles returns the built-in profiles, sorted by name.
func Profiles() []Profile {
	var profiles []Profile
	for _, name := range profileNames() {
		text := builtinProfiles()[name].text
		firstLine, _, _ := bytes.Cut(text, []byte("\n"))
		profile := Profile{Name: name, Summary: strings.Trim(string(firstLine), "# ."), Text: bytes.Clone(text)}
		for _, ru := range rulesOfProfile(name) {
			profile.Rules = append(profile.Rules,
				policy.Rule{Name: ru.Name, Mode: ru.Mode, Ports: ru.Ports, Public: ru.Public, Allow: slices.Clone(ru.Allow), Profile: ru.Profile})
		}
		profiles = append(profiles, profile)
	}
	return profiles
}

// profileRules returns the rules of the named profiles, each placed where the file first asks for it.
// Rules of different profiles may share a port: Compile settles that, since it depends on the cluster.
func (r *reader) profileRules(names []word) []*policy.RuleSpec {
	var rules []*policy.RuleSpec
	seen := map[string]bool{}
	for _, w := range names {
		name, err := parseChoice("profile", w.text, profileNames()...)
		if err != nil {
			if r.Failf(w.at, "%v", err); r.Exhausted() {
				break
			}
			continue
		}
		if seen[name] {
			continue
		}
		seen[name] = true
		for _, ru := range rulesOfProfile(name) {
			if i := slices.IndexFunc(rules, func(have *policy.RuleSpec) bool { return have.Name == ru.Name }); i >= 0 {
				rules[i].Ports = policy.NewPortSet(rules[i].Ports, ru.Ports)
				continue
			}
			ru.At, ru.Zones = w.at, slices.Clone(ru.Zones)
			for i := range ru.Zones {
				ru.Zones[i].At = w.at
			}
			rules = append(rules, ru)
		}
	}
	slices.SortStableFunc(rules, byPrecedence)
	return rules
}

// rulesOfProfile returns copies of the rules of a profile and of those that it includes, with each port in one of them.
func rulesOfProfile(name string) []*policy.RuleSpec {
	var rules []*policy.RuleSpec
	for names := []string{name}; len(names) > 0; names = names[1:] {
		file := builtinProfiles()[names[0]]
		for _, included := range file.includes {
			names = append(names, included.text)
		}
		for _, ru := range file.rules {
			rules = append(rules, new(*ru))
		}
	}
	slices.SortStableFunc(rules, byPrecedence)
	var decided policy.PortSet
	for _, ru := range rules {
		ru.Ports, decided = ru.Ports.Without(decided), policy.NewPortSet(decided, ru.Ports)
	}
	return slices.DeleteFunc(rules, func(ru *policy.RuleSpec) bool { return len(ru.Ports) == 0 })
}

func byPrecedence(a, b *policy.RuleSpec) int {
	return cmp.Or(slices.Compare(strictness(a), strictness(b)), cmp.Compare(a.Profile, b.Profile))
}

// strictness is lowest for the rule that is least able to cut a cluster.
func strictness(ru *policy.RuleSpec) []int {
	wait, reach := 1, 0
	if ru.Public || ru.NeedsListedMembers {
		wait = 0
	}
	for _, zone := range []string{policy.ZoneAny, policy.ZoneCluster, policy.ZoneNodes} {
		if slices.Contains(ru.Allow, zone) {
			break
		}
		reach++
	}
	return []int{wait, reach}
}
