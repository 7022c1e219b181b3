package uninstall

import (
	"cmp"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
)

// Report says how far a clean-up has come.
type Report struct {
	// Done is set if every node has confirmed.
	Done bool
	// Clean is the number of nodes that have confirmed, out of Nodes.
	Clean, Nodes int
	// Unconfirmed gives the reason for each of the others that can be named.
	Unconfirmed map[string]string
}

// judge reads the outcome from the DaemonSet's pods. first holds those it had at the start.
func judge(set *appsv1.DaemonSet, first, pods []corev1.Pod) Report {
	report := Report{Unconfirmed: map[string]string{}}
	seen := map[string]bool{}
	for _, pod := range pods {
		seen[nodeOf(&pod)] = true
		if reason := whyNotClean(&pod); reason != "" {
			report.Unconfirmed[nodeOf(&pod)] = reason
		}
	}
	report.Clean = len(seen) - len(report.Unconfirmed)
	report.Nodes = max(len(seen), int(set.Status.DesiredNumberScheduled))
	report.Done = rolledOut(set) && report.Clean == report.Nodes
	// When the numbers agree, a node that has lost its pod has left the cluster.
	if len(seen) < report.Nodes {
		for _, pod := range first {
			if !seen[nodeOf(&pod)] {
				report.Unconfirmed[nodeOf(&pod)] = "it has no pod; the DaemonSet's events say why"
			}
		}
	}
	return report
}

// nodeOf returns the node that a DaemonSet's pod is meant for, even before it is scheduled.
func nodeOf(pod *corev1.Pod) string {
	affinity := pod.Spec.Affinity
	if pod.Spec.NodeName == "" && affinity != nil && affinity.NodeAffinity != nil {
		if required := affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution; required != nil {
			for _, term := range required.NodeSelectorTerms {
				for _, field := range term.MatchFields {
					return strings.Join(field.Values, ",")
				}
			}
		}
	}
	return pod.Spec.NodeName
}

// whyNotClean returns nothing for a pod that confirms that its node is clean.
func whyNotClean(pod *corev1.Pod) string {
	const unreachable = "; the node may be down or unreachable"
	cleaning := slices.ContainsFunc(pod.Spec.Containers, func(c corev1.Container) bool {
		return slices.Equal(c.Args, []string{"uninstall", "node"})
	})
	ready := slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
	})
	switch {
	case cleaning && ready:
		return ""
	case pod.DeletionTimestamp != nil:
		return "its kubelet has not stopped pod " + pod.Name + unreachable
	case !cleaning:
		return "pod " + pod.Name + " has not been replaced, and still guards it"
	case pod.Spec.NodeName == "":
		return "pod " + pod.Name + " cannot be scheduled"
	case len(pod.Status.ContainerStatuses) == 0:
		return "its kubelet has not started pod " + pod.Name + unreachable
	}
	for _, status := range pod.Status.ContainerStatuses {
		if ended := cmp.Or(status.State.Terminated, status.LastTerminationState.Terminated); ended != nil {
			return "pod " + pod.Name + " failed: " + oneLine(cmp.Or(ended.Message, ended.Reason))
		}
		if waiting := status.State.Waiting; waiting != nil {
			return "pod " + pod.Name + " has not started: " + oneLine(waiting.Reason+" "+waiting.Message)
		}
	}
	return "pod " + pod.Name + " is not Ready" + unreachable
}

func oneLine(text string) string {
	return strings.Join(strings.Fields(text), " ")
}
