package rollout

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"
	"sigs.k8s.io/yaml"

	"portguard/internal/policy"
	"portguard/internal/policy/config"
)

var errLocal = errors.New("a NodeGuardPolicy cannot name a file or a URL, which would differ from node to node: list the addresses in it")

// Origin stands for a NodeGuardPolicy where a policy's file would be named.
func Origin(name string) string { return config.ObjectPrefix + name }

// NameOf returns the name of the revision with that text.
func NameOf(text config.Blob) string { return text.Sum()[:10] }

func parse(name, text string, overrides config.Overrides) (*config.Request, error) {
	request, err := config.Request{Path: Origin(name), Text: config.NewBlob([]byte(text)), Overrides: overrides}.
		Parse(new(config.Cache), func(string) ([]byte, error) { return nil, errLocal })
	if err != nil {
		return nil, err
	}
	if p := request.Policy; slices.ContainsFunc(p.Feeds(), func(f policy.Feed) bool { return f.URL != "" }) ||
		slices.ContainsFunc(p.HealthChecks, func(c policy.HealthCheck) bool { return c.CA+c.Cert != "" }) {
		return nil, errLocal
	}
	return request, nil
}

// adopt starts on a new generation.
func adopt(p *Policy) PolicyStatus {
	status := PolicyStatus{ObservedGeneration: p.Generation, Phase: Progressing, LastGood: p.Status.LastGood, Conditions: p.Status.Conditions}
	text, err := yaml.JSONToYAML(p.Spec.Policy.Raw)
	status.Target.Name = NameOf(config.NewBlob(text))
	if err == nil {
		status.Warnings, err = check(p, string(text))
	}
	if problems, ok := errors.AsType[policy.Problems](err); ok {
		err = errors.New(strings.Join(messagesOf(problems), "; "))
	}
	if err != nil {
		status.Phase, status.Message = Invalid, err.Error()
		return status
	}
	if status.Target.Text = string(text); status.Target == status.LastGood {
		status.Phase = Complete
	}
	return status
}

func check(p *Policy, text string) (warnings []string, err error) {
	if _, err := p.Spec.Rollout.canaries(0); err != nil {
		return nil, fmt.Errorf("spec.rollout.canary is no number, percentage or label selector: %w", err)
	}
	request, err := parse(p.Name, text, config.Overrides{})
	if err != nil {
		return nil, err
	}
	if _, err := policy.Compile(request.Policy, policy.Facts{}); err != nil {
		return nil, err
	}
	return messagesOf(request.Policy.Warnings), nil
}

// messagesOf leaves out the places, which are in a text that the user has never seen.
func messagesOf(problems []policy.Problem) (messages []string) {
	const most = 10
	for _, problem := range problems[:min(len(problems), most)] {
		messages = append(messages, problem.Message)
	}
	return messages
}

// canaries says which workers go first: those that match the selector, or if that is nil, any count.
type canaries struct {
	selector labels.Selector
	count    int
}

func (p Pace) canaries(nodes int) (c canaries, err error) {
	if p.Canary.Type == intstr.String && !strings.HasSuffix(p.Canary.StrVal, "%") {
		c.selector, err = labels.Parse(p.Canary.StrVal)
		return c, err
	}
	c.count, err = intstr.GetScaledValueFromIntOrPercent(&p.Canary, nodes, true)
	c.count = max(1, c.count)
	return c, err
}

func (p Pace) waveSize(nodes int) int {
	size, _ := intstr.GetScaledValueFromIntOrPercent(&p.MaxParallel, nodes, true) // The schema has checked it.
	return max(1, size)
}
