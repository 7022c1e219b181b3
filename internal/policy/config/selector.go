package config

import (
	"errors"
	"fmt"
	"strings"

	"portguard/internal/policy"
	"portguard/internal/wording"

	"go.yaml.in/yaml/v4"
	"k8s.io/apimachinery/pkg/labels"
)

// labels reads a mapping of labels, or a list of key=value as kubelet's --node-labels takes it.
func (r *reader) labels(n *yaml.Node, what string) map[string]string {
	set := map[string]string{}
	add := func(key, value string, at policy.Position) {
		if _, repeated := set[key]; repeated {
			r.Failf(at, "the label %s is repeated: keep one", wording.Quote(key))
		} else if _, err := labels.ValidatedSelectorFromSet(labels.Set{key: value}); err != nil {
			r.Failf(at, "%s is not a Kubernetes label: in its name and value, %s", wording.Quote(key+"="+value), identifierRule)
		}
		set[key] = value
	}
	if n != nil && n.Kind == yaml.MappingNode {
		for _, p := range r.pairs(n, what) {
			if w, ok := r.scalar(p.value, "a label"); ok && !r.Exhausted() {
				add(p.key.text, w.text, p.key.at)
			}
		}
		return set
	}
	for _, w := range r.words(n, what) {
		if key, value, _ := strings.Cut(w.text, "="); !r.Exhausted() {
			add(trim(key), trim(value), w.at)
		}
	}
	return set
}

// selector reads a label selector: its text, a list of requirements, or a mapping of labels that must all match.
func (r *reader) selector(n *yaml.Node, what string) (string, labels.Selector) {
	before := r.Failures
	var terms []string
	if n.Kind == yaml.MappingNode {
		terms = append(terms, labels.Set(r.labels(n, what)).String())
	} else {
		for _, item := range items(n) {
			w, _ := r.text(item, what)
			terms = append(terms, w.text)
		}
	}
	text := strings.Join(terms, ",")
	if r.Failures > before {
		return "", labels.Nothing()
	}
	selector, err := parseSelector(text)
	if err != nil {
		r.Failf(r.at(n), "`%s` %v", what, err)
		return "", labels.Nothing()
	}
	return text, selector
}

func parseSelector(text string) (labels.Selector, error) {
	const longest = 4096
	if len(text) > longest {
		return nil, fmt.Errorf("is longer than %d bytes: give the nodes a label in common", longest)
	}
	selector, err := labels.Parse(text)
	switch {
	case err != nil:
		return nil, fmt.Errorf("has a bad label selector %s (%s): write it as for `kubectl get nodes -l`, such as tier=control-plane",
			wording.Quote(text), wording.Quote(err.Error()))
	case selector.Empty():
		return nil, errors.New("needs a label selector, such as tier=control-plane")
	case !policy.Satisfiable(selector):
		return nil, fmt.Errorf("is %s, which no node can match: a comma means \"and\"; for \"or\", write `key in (a, b)`", wording.Quote(text))
	}
	return selector, nil
}
