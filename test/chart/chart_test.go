//go:build chart

package chart

import (
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/yaml"

	"portguard/internal/lab/labtest"
	"portguard/internal/policy"
	"portguard/internal/policy/config"
	"portguard/internal/uninstall"
)

const (
	everything = "--values=testdata/everything.yaml"
	manualPath = "../../docs/kubernetes.md"
)

var update = flag.Bool("update", false, "rewrite the plain manifest")

func TestManifestMatchesTheChart(t *testing.T) {
	const path = "../../deploy/kubernetes/portguard.yaml"
	text, err := template("--no-hooks")
	labtest.Check(t, err)
	// Versions of Helm differ in their blank lines.
	text = "# Generated from deploy/helm/portguard by `make manifest`. Put your own image in; see docs/kubernetes.md.\n" +
		strings.ReplaceAll(text, "\n\n", "\n")
	if *update {
		labtest.Check(t, os.WriteFile(path, []byte(text), 0o644))
	}
	if diff := cmp.Diff(text, read(t, path)); diff != "" {
		t.Errorf("run `make manifest`:\n%s", diff)
	}
}

func TestLint(t *testing.T) {
	for _, values := range []string{"--set=policy.mode=audit", everything} {
		_, err := helm("lint", "--strict", chartDir, values)
		labtest.Check(t, err)
	}
}

// compilePolicy compiles the policy that the chart makes of some values, knowing nothing of the cluster.
func compilePolicy(t *testing.T, values string) *policy.Ruleset {
	t.Helper()
	p, err := config.Parse("config.yaml", []byte(policyText(t, values)), nil)
	labtest.Check(t, err)
	rules, err := policy.Compile(p, policy.Facts{})
	labtest.Check(t, err)
	return rules
}

func TestDefaultPolicyNeedsNoAddress(t *testing.T) {
	for _, mode := range []string{"enforce", "audit"} {
		if rules := compilePolicy(t, "--set=policy.mode="+mode); string(rules.Mode) != mode || len(rules.Rules) == 0 {
			t.Errorf("in %s mode the rules are %+v", mode, rules)
		}
	}
}

func TestPolicyChangeRestartsNothing(t *testing.T) {
	changed := render(t, "--set=policy.mode=audit", `--set=policyFiles.a\.txt=10.0.0.1`)
	if diff := cmp.Diff(guardPod(t, render(t)), guardPod(t, changed)); diff != "" {
		t.Error(diff)
	}
}

func TestTextStaysText(t *testing.T) {
	for _, text := range []string{
		"version: 1\n# {{ fail \"not a template\" }}\n",
		"a: 1\n---\nkind: Secret\n...\n",
		"  indented\n\n\n",
		"\ufeffversion: 1\r\n\tmode: audit \r\n",
		"no end of line",
		"0123",
		"# <no value>\n",
		"# größer \u2028 \x1b[0m\n",
		"# gr\xf6\xdfer\n",
		"\xff\xfev\x00e\x00",
	} {
		path := file(t, text)
		all := render(t, "--set-file=policyText="+path, `--set-file=policyFiles.zone\.txt=`+path)
		configMap := get[corev1.ConfigMap](t, all, "ConfigMap/portguard")
		for _, name := range []string{"config.yaml", "zone.txt"} {
			if got := configMap.Data[name] + string(configMap.BinaryData[name]); got != text {
				t.Errorf("%s: %q became %q", name, text, got)
			}
		}
	}
}

func TestExistingConfigMap(t *testing.T) {
	all := render(t, "--set=existingConfigMap=mine")
	if all["ConfigMap/portguard"] != nil || guardPod(t, all).Spec.Volumes[0].ConfigMap.Name != "mine" {
		t.Error("the chart still brings its own ConfigMap")
	}
}

func TestEveryOption(t *testing.T) {
	all := render(t, everything)
	pod := guardPod(t, all)
	guard := pod.Spec.Containers[0]
	if guard.SecurityContext.Privileged != nil || guard.ReadinessProbe.HTTPGet.Scheme != corev1.URISchemeHTTPS {
		t.Errorf("the container is %v", guard)
	}
	if !slices.Contains(guard.Env, corev1.EnvVar{Name: "PORTGUARD_LISTEN", Value: ":9790"}) {
		t.Errorf("the variables are %v", guard.Env)
	}
	if pod.Labels["team"] != "007" || pod.Annotations["note"] != "a: {{ b }}\n# c" {
		t.Errorf("the pod has labels %v and annotations %v", pod.Labels, pod.Annotations)
	}

	hook := get[batchv1.Job](t, all, "Job/portguard-uninstall").Spec.Template
	for _, container := range []corev1.Container{guard, hook.Spec.Containers[0]} {
		if want := "registry.example:5000/team/portguard@sha256:" + strings.Repeat("0", 64); container.Image != want {
			t.Errorf("%s runs %s", container.Name, container.Image)
		}
		if !slices.Contains(container.Env, corev1.EnvVar{Name: "KUBERNETES_SERVICE_HOST", Value: "fd00::1"}) {
			t.Errorf("%s is not told where the API server is", container.Name)
		}
	}

	for _, key := range []string{"DaemonSet/portguard", "PodMonitor/portguard"} {
		selector := labels.Set{}
		for name, value := range all[key]["spec"].(map[string]any)["selector"].(map[string]any)["matchLabels"].(map[string]any) {
			selector[name] = value.(string)
		}
		if s := selector.AsSelector(); !s.Matches(labels.Set(pod.Labels)) || s.Matches(labels.Set(hook.Labels)) {
			t.Errorf("%s must select the guard's pods, and not the hook's", key)
		}
	}
}

func TestLongReleaseNameFitsAJob(t *testing.T) {
	text, err := helm("template", strings.Repeat("x", 52)+"y", chartDir)
	labtest.Check(t, err)
	for key := range parse(t, text) {
		if _, name, _ := strings.Cut(key, "/"); len(name) > 63 {
			t.Errorf("%s is too long", key)
		}
	}
}

func TestMistakesAreRefused(t *testing.T) {
	for option, want := range map[string]string{
		"policyText=version: 1,policy.mode=audit":         "policy.mode=audit would be ignored",
		"existingConfigMap=mine,policy.mode=disabled":     "policy.mode=disabled would be ignored",
		"policy.kubernetes.guardPods=off":                 "guardPods",
		"nodeGuardPolicy.name=a,controller.enabled=false": "needs controller.enabled",
		"priviledged=false":                               "priviledged",
		"policy.profile=calico":                           "profile",
		"endpoints.port=70000":                            "port",
		"host.bpffs=relative":                             "bpffs",
		"uninstall.timeout=soon":                          "timeout",
		"maxUnavailable=0":                                "maxUnavailable",
		"node.liftTaint=key:NoSchedule":                   "liftTaint",
		"podMonitor.enabled=true":                         "endpoints.loopbackOnly=false",
		"endpoints.metricsClientAuth=true":                "endpoints.tlsSecret",
		`policyFiles.config\.yaml=version:1`:              "policyText",
	} {
		if _, err := template("--set=" + option); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want an error that names %s", option, err, want)
		}
	}
}

func TestLabelsThatHelmHasAlteredAreRefused(t *testing.T) {
	for _, values := range []string{
		"policy: {rules: [{name: a, ports: [1], allow: [], onNodes: {v: %s}}]}",
		"policy: {labels: {v: %s}}",
		"policy: {zones: {a: {fromNodes: {v: %s}}}}",
		"policy: {zones: {a: {fromPods: {pods: {v: %s}}}}}",
	} {
		if _, err := template("--values=" + file(t, fmt.Sprintf(values, "1.10"))); err == nil || !strings.Contains(err.Error(), "string") {
			t.Errorf("%s: got %v", values, err)
		}
		labtest.Check(t, contains(policyText(t, "--values="+file(t, fmt.Sprintf(values, `"1.10"`))), `v: "1.10"`))
	}
}

func TestPolicyTextMayAgreeWithTheMode(t *testing.T) {
	labtest.Check(t, contains(policyText(t, "--set=policyText=mode: audit,policy.mode=audit"), "mode: audit"))
}

func TestTheChartStandsAlone(t *testing.T) {
	copied := filepath.Join(t.TempDir(), "portguard")
	labtest.Check(t, exec.Command("cp", "-r", chartDir, copied).Run())
	_, err := helm("template", copied, everything)
	labtest.Check(t, err)
}

// `helm upgrade --reuse-values` gives the templates the first chart's values.yaml, in which these are missing.
func TestValuesThatAnOlderChartLackedHaveTheirDefaults(t *testing.T) {
	older := "--set=controller=null,host.bootUnit=null,rbac=null,serviceAccount=null,commonLabels=null,fullnameOverride=null," +
		"checkPolicy=null,nodeGuardPolicy=null,uninstall.cleanUp=null,podMonitor.relabelings=null"
	const monitored = "--set=podMonitor.enabled=true,prometheusRule.enabled=true,endpoints.loopbackOnly=false"
	if diff := cmp.Diff(render(t, monitored), render(t, monitored, older)); diff != "" {
		t.Error(diff)
	}
}

func TestNamesAndLabels(t *testing.T) {
	for key, object := range render(t, everything, "--set=fullnameOverride=guard,commonLabels.owner=net") {
		if _, name, _ := strings.Cut(key, "/"); strings.HasPrefix(key, "CustomResourceDefinition/") {
			continue
		} else if !strings.HasPrefix(name, "guard") {
			t.Errorf("%s keeps its name", key)
		}
		if owner, _, _ := unstructured.NestedString(object, "metadata", "labels", "owner"); owner != "net" {
			t.Errorf("%s lacks the common label", key)
		}
		// A selector cannot change, so no label of the operator's may be in one.
		if _, found, _ := unstructured.NestedString(object, "spec", "selector", "matchLabels", "owner"); found {
			t.Errorf("%s selects by the common label", key)
		}
	}
}

func TestOnlyTheBootUnitMountsTheHostsEtc(t *testing.T) {
	for option, want := range map[string][]string{
		"host.bootUnit=true":  {"/sys/fs/bpf", "/var/lib/portguard", "/etc", "/run/systemd"},
		"host.bootUnit=false": {"/sys/fs/bpf", "/var/lib/portguard"},
	} {
		var paths []string
		for _, volume := range guardPod(t, render(t, "--set="+option)).Spec.Volumes {
			if volume.HostPath != nil {
				paths = append(paths, volume.HostPath.Path)
			}
		}
		if !slices.Equal(paths, want) {
			t.Errorf("%s mounts %q", option, paths)
		}
	}
}

func TestCleanUpValueDoesWhatTheHookDoes(t *testing.T) {
	// With one container, reading the patch over the object applies it.
	want := get[appsv1.DaemonSet](t, render(t), "DaemonSet/portguard")
	labtest.Check(t, json.Unmarshal([]byte(uninstall.Patch), &want))
	if diff := cmp.Diff(want, get[appsv1.DaemonSet](t, render(t, "--set=uninstall.cleanUp=true"), "DaemonSet/portguard")); diff != "" {
		t.Error(diff)
	}
}

func TestEveryValueIsInTheManual(t *testing.T) {
	var values map[string]any
	labtest.Check(t, yaml.Unmarshal([]byte(read(t, chartDir+"/values.yaml")), &values))
	manual := read(t, manualPath)
	for name := range values {
		if !strings.Contains(manual, "`"+name+"`") && !strings.Contains(manual, "`"+name+".") {
			t.Errorf("docs/kubernetes.md does not mention %s", name)
		}
	}
}

func TestManualGivesTheCleanUpPatch(t *testing.T) {
	if !strings.Contains(read(t, manualPath), "--patch '"+uninstall.Patch+"'") {
		t.Errorf("the manual lacks --patch '%s'", uninstall.Patch)
	}
}

func TestManualsValuesGiveValidPolicies(t *testing.T) {
	for _, block := range strings.Split(read(t, manualPath), "```yaml\n")[1:] {
		values, _, _ := strings.Cut(block, "```")
		compilePolicy(t, "--values="+file(t, values))
	}
}
