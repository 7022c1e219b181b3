package uninstall

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// Patch turns the DaemonSet to clean-up, on all nodes at once so that one that is down holds up no other.
// It sets only fields that the chart sets too, so applying the chart again undoes all of it.
const Patch = `{"spec": {
  "updateStrategy": {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": "100%"}},
  "template": {"spec": {"containers": [{"name": "portguard", "args": ["uninstall", "node"]}]}}}}`

const pollInterval = time.Second

// DaemonSet is the DaemonSet that guards the nodes.
type DaemonSet struct {
	API             *API
	Namespace, Name string
}

// CleanUp turns the DaemonSet to clean-up, and waits until every node has confirmed or the time is up.
// It can be called again: nodes that are clean stay so.
func (d DaemonSet) CleanUp(ctx context.Context, timeout time.Duration, progress io.Writer) (Report, error) {
	var set appsv1.DaemonSet
	if err := d.API.call(ctx, http.MethodPatch, d.path(), Patch, &set); err != nil {
		return Report{}, fmt.Errorf("turn DaemonSet %s/%s to clean-up: %w", d.Namespace, d.Name, err)
	}
	// A node whose pod cannot be replaced has no pod to be named by later.
	first, err := d.pods(ctx, &set)
	if err != nil {
		return Report{}, err
	}
	fmt.Fprintf(progress, "waiting up to %s for the nodes to confirm that they are clean\n", timeout)

	for deadline := time.Now().Add(timeout); ; {
		last := time.Now().After(deadline)
		report, err := d.look(ctx, first, last)
		if last || err == nil && report.Done {
			return report, err
		}
		select {
		case <-ctx.Done():
			return Report{}, ctx.Err()
		case <-time.After(pollInterval):
		}
	}
}

// look lists the pods, which may be thousands, only when the DaemonSet's counts say done or for the last word.
func (d DaemonSet) look(ctx context.Context, first []corev1.Pod, last bool) (Report, error) {
	var set appsv1.DaemonSet
	if err := d.API.call(ctx, http.MethodGet, d.path(), "", &set); err != nil {
		return Report{}, fmt.Errorf("read DaemonSet %s/%s: %w", d.Namespace, d.Name, err)
	}
	if !last && !rolledOut(&set) {
		return Report{}, nil
	}
	pods, err := d.pods(ctx, &set)
	if err != nil {
		return Report{}, err
	}
	return judge(&set, first, pods), nil
}

func (d DaemonSet) path() string {
	return "/apis/apps/v1/namespaces/" + url.PathEscape(d.Namespace) + "/daemonsets/" + url.PathEscape(d.Name)
}

func (d DaemonSet) pods(ctx context.Context, set *appsv1.DaemonSet) ([]corev1.Pod, error) {
	query := url.Values{"labelSelector": {metav1.FormatLabelSelector(set.Spec.Selector)}}
	var list corev1.PodList
	if err := d.API.call(ctx, http.MethodGet, "/api/v1/namespaces/"+set.Namespace+"/pods?"+query.Encode(), "", &list); err != nil {
		return nil, fmt.Errorf("list the pods of DaemonSet %s/%s: %w", d.Namespace, d.Name, err)
	}
	return list.Items, nil
}

func rolledOut(set *appsv1.DaemonSet) bool {
	status := set.Status
	return status.ObservedGeneration >= set.Generation &&
		status.UpdatedNumberScheduled == status.DesiredNumberScheduled && status.NumberReady == status.DesiredNumberScheduled
}
