//go:build chart

package chart

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"sigs.k8s.io/yaml"

	"portguard/internal/lab/labtest"
)

const shippedAlerts = "../../deploy/monitoring/alerts.yaml"

type alertRules struct {
	Groups []struct {
		Name  string
		Rules []struct {
			Alert, Expr, For    string
			Labels, Annotations map[string]string
		}
	}
}

func TestTheChartsCopyOfTheAlertsIsCurrent(t *testing.T) {
	if diff := cmp.Diff(read(t, shippedAlerts), read(t, chartDir+"/alerts.yaml")); diff != "" {
		t.Errorf("run `make manifest`:\n%s", diff)
	}
}

func TestAlertsAreTheShippedOnesForThisReleaseAlone(t *testing.T) {
	all := render(t, everything, "--set=fullnameOverride=edge")
	rule := get[custom](t, all, "PrometheusRule/edge")
	text, err := yaml.Marshal(rule.Spec)
	var got, want alertRules
	labtest.Check(t, err, yaml.UnmarshalStrict(text, &got), yaml.UnmarshalStrict([]byte(read(t, shippedAlerts)), &want))

	const scope = `helm_release="edge"`
	want.Groups[0].Name = "edge"
	for i, alert := range got.Groups[0].Rules {
		if series := regexp.MustCompile(`\b(portguard_\w+|up)\b`).FindAllString(alert.Expr, -1); len(series) != strings.Count(alert.Expr, "{"+scope) {
			t.Errorf("%s also watches other releases: %s", alert.Alert, alert.Expr)
		}
		got.Groups[0].Rules[i].Expr = strings.NewReplacer("{"+scope+"}", "", scope+", ", "").Replace(alert.Expr)
		want.Groups[0].Rules[i].Labels["helm_release"] = "edge"
	}
	if diff := cmp.Diff(want, got); diff != "" || rule.Labels["release"] != "prometheus" {
		t.Errorf("labels %v\n%s", rule.Labels, diff)
	}
	labtest.Check(t, contains(fmt.Sprint(get[custom](t, all, "PodMonitor/edge").Spec),
		"map[replacement:east targetLabel:cluster] map[replacement:edge targetLabel:helm_release]]"))
}

func TestAlertsNeedNoLabelFromAnotherScraper(t *testing.T) {
	rule := get[custom](t, render(t, "--set=prometheusRule.enabled=true"), "PrometheusRule/portguard")
	labtest.Check(t, contains(fmt.Sprint(rule.Spec), "portguard_ready == 0"))
}
