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

	"go.yaml.in/yaml/v4"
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
	file := profileFile{text, r.rules(fields["rules"]), r.words(fields["profiles"], "profiles")}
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
		var decided policy.PortSet
		for _, ru := range rulesOfProfiles([]word{{text: name}}) {
			if ports := ru.Ports.Without(decided); len(ports) > 0 {
				profile.Rules = append(profile.Rules,
					policy.Rule{Name: ru.Name, Mode: ru.Mode, Ports: ports, Public: ru.Public, Allow: slices.Clone(ru.Allow), Profile: ru.Profile})
				decided = policy.NewPortSet(decided, ports)
			}
		}
		profiles = append(profiles, profile)
	}
	return profiles
}

func (r *reader) profileRules(n *yaml.Node) []*policy.RuleSpec {
	var wanted []word
	for _, w := range r.words(n, "profiles") {
		if name, err := parseChoice("profile", w.text, profileNames()...); err == nil {
			wanted = append(wanted, word{name, w.at})
		} else if r.Failf(w.at, "%v", err); r.Exhausted() {
			break
		}
	}
	return rulesOfProfiles(wanted)
}

// rulesOfProfiles returns the rules of the wanted profiles and of those that they include,
// each placed where the user's file asks for it.
func rulesOfProfiles(wanted []word) []*policy.RuleSpec {
	var rules []*policy.RuleSpec
	seen := map[string]bool{}
	for i := 0; i < len(wanted); i++ {
		w := wanted[i]
		if seen[w.text] {
			continue
		}
		seen[w.text] = true
		file := builtinProfiles()[w.text]
		for _, included := range file.includes {
			wanted = append(wanted, word{included.text, w.at})
		}
		for _, original := range file.rules {
			ru := *original
			ru.At, ru.Zones = w.at, slices.Clone(ru.Zones)
			for i := range ru.Zones {
				ru.Zones[i].At = w.at
			}
			rules = append(rules, &ru)
		}
	}
	slices.SortStableFunc(rules, func(a, b *policy.RuleSpec) int {
		return cmp.Or(slices.Compare(strictness(a), strictness(b)), cmp.Compare(a.Profile, b.Profile))
	})
	return rules
}

// strictness orders profiles' rules, lowest first. Distributions use one port for different things,
// so where two profiles name it, the rule that is least able to cut a cluster decides.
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
