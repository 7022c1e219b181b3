package config

import (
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

// selectable is a kind of object that a selector picks, with a selector that is typical of it.
type selectable struct{ kind, example string }

var (
	ofNodes      = selectable{"node", "tier=control-plane"}
	ofNamespaces = selectable{"namespace", "kubernetes.io/metadata.name=monitoring"}
	ofPods       = selectable{"pod", "app.kubernetes.io/name=prometheus"}
)

// podSelector reads `fromPods`. A key that is left out picks all; one without a value is a mistake.
func (r *reader) podSelector(n *yaml.Node) *policy.PodSelector {
	var s policy.PodSelector
	if n.Kind != yaml.MappingNode || len(n.Content) == 0 {
		r.Failf(r.at(n), "`fromPods` needs label selectors, such as {namespaces: %s, pods: %s}", ofNamespaces.example, ofPods.example)
		return &s
	}
	fields := r.fields(n, "fromPods", "namespaces", "pods")
	if namespaces := fields["namespaces"]; namespaces != nil {
		s.Namespaces, _ = r.selector(namespaces, "namespaces", ofNamespaces)
	} else if fields["pods"] != nil {
		r.Warnf(r.at(n), "`fromPods` has no `namespaces`, so whoever may create a pod anywhere can give it these labels: add one, such as %s", ofNamespaces.example)
	}
	if pods := fields["pods"]; pods != nil {
		s.Pods, _ = r.selector(pods, "pods", ofPods)
	}
	return &s
}

// selector reads a label selector: its text, a list of requirements, or a mapping of labels that must all match.
func (r *reader) selector(n *yaml.Node, what string, of selectable) (string, labels.Selector) {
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
	selector, err := parseSelector(text, of)
	if err != nil {
		r.Failf(r.at(n), "`%s` %v", what, err)
		return "", labels.Nothing()
	}
	return text, selector
}

func parseSelector(text string, of selectable) (labels.Selector, error) {
	const longest = 4096
	if len(text) > longest {
		return nil, fmt.Errorf("is longer than %d bytes: give the %ss a label in common", longest, of.kind)
	}
	selector, err := labels.Parse(text)
	switch {
	case err != nil:
		return nil, fmt.Errorf("has a bad label selector %s (%s): write it as for `kubectl get %ss -l`, such as %s",
			wording.Quote(text), wording.Quote(err.Error()), of.kind, of.example)
	case selector.Empty():
		return nil, fmt.Errorf("needs a label selector, such as %s", of.example)
	case !policy.Satisfiable(selector):
		return nil, fmt.Errorf("is %s, which no %s can match: a comma means \"and\"; for \"or\", write `key in (a, b)`", wording.Quote(text), of.kind)
	}
	return selector, nil
}
