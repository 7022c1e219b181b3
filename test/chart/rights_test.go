//go:build chart

package chart

import (
	"slices"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
)

const withController = "--set=controller.enabled=true"

func TestWritesAreOptIn(t *testing.T) {
	for option, want := range map[string][]string{
		"privileged=true":     nil,
		"node.condition=true": {"patch nodes/status"},
		"node.events=true":    {"create events"},
		"node.liftTaint=key":  {"patch nodes"},
	} {
		var writes []string
		for _, rule := range get[rbacv1.ClusterRole](t, render(t, "--set="+option), "ClusterRole/portguard").Rules {
			for _, verb := range rule.Verbs {
				if verb != "list" && verb != "watch" {
					writes = append(writes, verb+" "+strings.Join(rule.Resources, ","))
				}
			}
		}
		if !slices.Equal(writes, want) {
			t.Errorf("%s allows %q, want %q", option, writes, want)
		}
	}
}

// rightsOf returns what an account may do anywhere, as "VERB RESOURCE", or "VERB RESOURCE/named" if only to some objects.
func rightsOf(t *testing.T, all objects, account string) (rights []string) {
	for key := range all {
		if !strings.Contains(key, "RoleBinding/") {
			continue
		}
		if binding := get[rbacv1.RoleBinding](t, all, key); binding.Subjects[0].Name == account {
			for _, rule := range get[rbacv1.Role](t, all, binding.RoleRef.Kind+"/"+binding.RoleRef.Name).Rules {
				for _, resource := range rule.Resources {
					if len(rule.ResourceNames) > 0 {
						resource += "/named"
					}
					for _, verb := range rule.Verbs {
						rights = append(rights, verb+" "+resource)
					}
				}
			}
		}
	}
	slices.Sort(rights)
	return rights
}

func TestOnlyTheControllerReadsPods(t *testing.T) {
	all := render(t, withController)
	if got := rightsOf(t, all, "portguard"); !slices.Equal(got, []string{"list configmaps", "list nodes", "watch configmaps", "watch nodes"}) {
		t.Errorf("a daemon may %q", got)
	}
	rights := rightsOf(t, all, "portguard-controller")
	writes := slices.DeleteFunc(slices.Clone(rights), func(r string) bool { return strings.HasPrefix(r, "list ") || strings.HasPrefix(r, "watch ") })
	want := []string{"create configmaps/named", "create leases/named", "get leases/named", "patch configmaps/named", "update leases/named"}
	if !slices.Contains(rights, "watch pods") || !slices.Contains(rights, "watch services") || !slices.Equal(writes, want) {
		t.Errorf("the controller may %q", rights)
	}
}

func TestWithNoControllerTheDaemonsWatch(t *testing.T) {
	all := render(t, "--set=controller.enabled=false")
	published := slices.ContainsFunc(guardPod(t, all).Spec.Containers[0].Env, func(v corev1.EnvVar) bool { return v.Name == "PORTGUARD_MEMBERS" })
	if published || all["Deployment/portguard-controller"] != nil || !slices.Contains(rightsOf(t, all, "portguard"), "watch pods") {
		t.Error("the daemons still depend on a controller")
	}
}

func TestTheControllerWaitsOnNothingAndAvoidsDeadNodes(t *testing.T) {
	pod := get[appsv1.Deployment](t, render(t, everything), "Deployment/portguard-controller").Spec.Template.Spec
	if context := pod.Containers[0].SecurityContext; !pod.HostNetwork || !*context.RunAsNonRoot || context.Privileged != nil || len(context.Capabilities.Add) > 0 {
		t.Errorf("the pod is %v", pod)
	}
	for taint, want := range map[string]bool{
		"node.kubernetes.io/not-ready":          true,
		"node-role.kubernetes.io/control-plane": true,
		"example.com/unguarded":                 true,
		"infra":                                 true,
		"node.kubernetes.io/unreachable":        false,
		"node.kubernetes.io/unschedulable":      false,
	} {
		if slices.ContainsFunc(pod.Tolerations, func(t corev1.Toleration) bool { return t.Key == taint || t.Key == "" }) != want {
			t.Errorf("tolerates %s: %t", taint, !want)
		}
	}
}

func TestAccountsAndRightsOfTheOperatorsOwn(t *testing.T) {
	if all := render(t, withController, "--set=serviceAccount.name=mine"); all["ServiceAccount/mine"] == nil || len(rightsOf(t, all, "mine-controller")) == 0 {
		t.Error("the accounts are not renamed")
	}
	all := render(t, withController, "--set=rbac.create=false,serviceAccount.create=false,serviceAccount.name=mine")
	for key := range all {
		if strings.Contains(key, "Role") || strings.HasPrefix(key, "ServiceAccount/") {
			t.Errorf("%s is still made", key)
		}
	}
	accounts := []string{
		guardPod(t, all).Spec.ServiceAccountName,
		get[appsv1.Deployment](t, all, "Deployment/portguard-controller").Spec.Template.Spec.ServiceAccountName,
		get[batchv1.Job](t, all, "Job/portguard-uninstall").Spec.Template.Spec.ServiceAccountName,
	}
	if !slices.Equal(accounts, []string{"mine", "mine-controller", "mine-uninstall"}) {
		t.Errorf("the pods run as %q", accounts)
	}
}
