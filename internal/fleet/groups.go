package fleet

import (
	"cmp"
	"regexp"
	"slices"
	"strings"
)

// particular matches the words in which like messages differ: addresses, counts and the random ends of pods' names.
var particular = regexp.MustCompile(`\S*\d\S*`)

// Gist returns what a node's message has in common with the same message from another.
func Gist(message, node string) string {
	words := strings.Fields(particular.ReplaceAllString(message, "#"))
	for i, word := range words {
		if strings.Trim(word, `"':;,.()`) == node {
			words[i] = "#"
		}
	}
	return strings.Join(words, " ")
}

// Standings groups nodes that are alike.
func Standings(nodes []Node) []Standing {
	type key struct {
		state                 State
		gist, policy, release string
	}
	alike := map[key]*Standing{}
	for _, node := range nodes {
		s := entry(alike, key{node.State, Gist(node.Reason, node.Name), node.Policy, node.Release})
		if s.Nodes = withNode(s.Nodes, node.Name); s.Nodes[0] == node.Name {
			*s = Standing{node.State, oneLine(node.Reason), node.Policy, node.Release, s.Nodes}
		}
	}
	return sorted(alike, func(a, b Standing) int {
		return cmp.Or(a.State.rank()-b.State.rank(), len(b.Nodes)-len(a.Nodes), compareNames(a.Nodes[0], b.Nodes[0]))
	})
}

func groupsOf(nodes []Node) []Group {
	type key struct {
		state State
		ports uint64
	}
	alike := map[key]*Group{}
	for _, node := range nodes {
		g := entry(alike, key{node.State, node.privatePorts})
		g.State, g.Nodes = node.State, append(g.Nodes, node.Name)
	}
	for _, g := range alike {
		g.Name = nameOf(g.Nodes)
	}
	return sorted(alike, func(a, b Group) int {
		return cmp.Or(a.State.rank()-b.State.rank(), len(b.Nodes)-len(a.Nodes), compareNames(a.Nodes[0], b.Nodes[0]))
	})
}

// nameOf names nodes by what their names begin with.
func nameOf(nodes []string) string {
	if len(nodes) == 1 {
		return nodes[0]
	}
	low, high := []rune(slices.Min(nodes)), []rune(slices.Max(nodes))
	shared := 0
	for shared < min(len(low), len(high)) && low[shared] == high[shared] {
		shared++
	}
	if stem := strings.TrimRight(string(low[:shared]), digits); len(stem) > 1 {
		return stem + "*"
	}
	return nodes[0] + " and others"
}

const digits = "0123456789"

// compareNames puts worker-2 before worker-10.
func compareNames(a, b string) int {
	isDigit := func(c byte) bool { return '0' <= c && c <= '9' }
	for a != "" && b != "" {
		n, m := 1, 1
		if isDigit(a[0]) && isDigit(b[0]) {
			for n < len(a) && isDigit(a[n]) {
				n++
			}
			for m < len(b) && isDigit(b[m]) {
				m++
			}
		}
		if order := cmp.Or(n-m, strings.Compare(a[:n], b[:m])); order != 0 {
			return order
		}
		a, b = a[n:], b[m:]
	}
	return len(a) - len(b)
}
