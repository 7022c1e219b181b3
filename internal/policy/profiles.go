package policy

import (
	"bytes"
	"cmp"
	"embed"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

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
	Rules []Rule
}

// profileFile is a parsed profile.
type profileFile struct {
	text     []byte
	rules    []*rule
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
		ru.name, ru.profile = name+"/"+ru.name, name
	}
	return file, r.err()
}

func profileNames() []string { return slices.Sorted(maps.Keys(builtinProfiles())) }

// Profiles returns the built-in profiles, sorted by name.
func Profiles() []Profile {
	var profiles []Profile
	for _, name := range profileNames() {
		text := builtinProfiles()[name].text
		firstLine, _, _ := bytes.Cut(text, []byte("\n"))
		profile := Profile{Name: name, Summary: strings.Trim(string(firstLine), "# ."), Text: bytes.Clone(text)}
		var decided portSet
		for _, ru := range rulesOfProfiles([]word{{text: name}}) {
			if ports := ru.ports.without(decided); len(ports) > 0 {
				profile.Rules = append(profile.Rules,
					Rule{Name: ru.name, Mode: ru.mode, Ports: ports, Public: ru.public, Allow: slices.Clone(ru.allow), Profile: ru.profile})
				decided = newPortSet(decided, ports)
			}
		}
		profiles = append(profiles, profile)
	}
	return profiles
}

func (r *reader) profileRules(n *yaml.Node) []*rule {
	var wanted []word
	for _, w := range r.words(n, "profiles") {
		if name, err := parseChoice("profile", w.text, profileNames()...); err == nil {
			wanted = append(wanted, word{name, w.at})
		} else if r.failf(w.at, "%v", err); r.exhausted() {
			break
		}
	}
	return rulesOfProfiles(wanted)
}

// rulesOfProfiles returns the rules of the wanted profiles and of those that they include,
// each placed where the user's file asks for it.
func rulesOfProfiles(wanted []word) []*rule {
	var rules []*rule
	seen := map[string]bool{}
	for i := 0; i < len(wanted); i++ {
		w := wanted[i]
		if seen[w.text] {
			continue
		}
		seen[w.text] = true
		file := builtinProfiles()[w.text]
		wanted = append(wanted, placedAt(w.at, file.includes)...)
		for _, original := range file.rules {
			ru := *original
			ru.at, ru.zones = w.at, placedAt(w.at, ru.zones)
			rules = append(rules, &ru)
		}
	}
	slices.SortStableFunc(rules, func(a, b *rule) int {
		return cmp.Or(slices.Compare(a.strictness(), b.strictness()), cmp.Compare(a.profile, b.profile))
	})
	return rules
}

func placedAt(at Position, words []word) []word {
	placed := make([]word, len(words))
	for i, w := range words {
		placed[i] = word{w.text, at}
	}
	return placed
}

// strictness orders profiles' rules, lowest first. Distributions use one port for different things,
// so where two profiles name it, the rule that is least able to cut a cluster decides.
func (ru *rule) strictness() []int {
	wait, reach := 1, 0
	if ru.public || ru.needsListedMembers {
		wait = 0
	}
	for _, zone := range []string{ZoneAny, ZoneCluster, ZoneNodes} {
		if slices.Contains(ru.allow, zone) {
			break
		}
		reach++
	}
	return []int{wait, reach}
}
