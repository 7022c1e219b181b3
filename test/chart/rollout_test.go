//go:build chart

package chart

import (
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
)

const following = "--set=nodeGuardPolicy.name=nodes"

func TestTheCheckSeesThePolicyThatIsInstalled(t *testing.T) {
	all := render(t, everything)
	installed, checked := get[corev1.ConfigMap](t, all, "ConfigMap/portguard"), get[corev1.ConfigMap](t, all, "ConfigMap/portguard-check")
	if diff := cmp.Diff(installed.Data, checked.Data); diff != "" {
		t.Error(diff)
	}
	job := get[batchv1.Job](t, all, "Job/portguard-check")
	pod := job.Spec.Template.Spec
	if job.Annotations["helm.sh/hook"] != "pre-install,pre-upgrade" || pod.Volumes[0].ConfigMap.Name != checked.Name || !pod.HostNetwork {
		t.Errorf("the job is %v", job)
	}
	if mounts := pod.Containers[0].VolumeMounts; len(mounts) != 2 || mounts[1].MountPath != "/pki" {
		t.Errorf("the check lacks the operator's volume: %v", mounts)
	}
	for _, option := range []string{"checkPolicy=false", "uninstall.cleanUp=true", "existingConfigMap=not-there-yet"} {
		if render(t, "--set="+option)["Job/portguard-check"] != nil {
			t.Errorf("%s still checks", option)
		}
	}
}

func TestFollowingANodeGuardPolicy(t *testing.T) {
	all := render(t, following)
	for key, want := range parse(t, read(t, "../../deploy/kubernetes/crds.yaml")) {
		if diff := cmp.Diff(want, all[key]); diff != "" {
			t.Errorf("run `make manifest`:\n%s", diff)
		}
		if render(t, following, "--set=nodeGuardPolicy.installCRDs=false")[key] != nil {
			t.Errorf("%s is still installed", key)
		}
	}
	if !slices.Contains(guardPod(t, all).Spec.Containers[0].Env, corev1.EnvVar{Name: "PORTGUARD_POLICY", Value: "nodes"}) {
		t.Error("the daemons do not follow the policy")
	}
	// The tests against a real API server run with these rights.
	for _, account := range []string{"portguard", "portguard-controller"} {
		usual := rightsOf(t, render(t), account)
		added := slices.DeleteFunc(rightsOf(t, all, account), func(right string) bool { return slices.Contains(usual, right) })
		if want := rightsOf(t, parse(t, read(t, "../apiserver/testdata/rollout-rights.yaml")), account); !slices.Equal(added, want) {
			t.Errorf("%s gains %q, want %q", account, added, want)
		}
	}
}
