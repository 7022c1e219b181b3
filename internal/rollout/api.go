// Package rollout brings a NodeGuardPolicy to the nodes in stages, and takes it back if a node suffers.
//
// The controller and each daemon talk through that node's own NodeGuardState. No daemon watches an object that
// another node's progress changes, so a roll-out costs the API a fixed number of writes and events for each node.
package rollout

import (
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/intstr"
)

// The resources of deploy/kubernetes/crds.yaml.
var (
	groupVersion = schema.GroupVersion{Group: "portguard.internal", Version: "v1alpha1"}
	Policies     = groupVersion.WithResource("nodeguardpolicies")
	States       = groupVersion.WithResource("nodeguardstates")
)

// Policy is a NodeGuardPolicy.
type Policy struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		Policy  runtime.RawExtension `json:"policy"`
		Rollout Pace                 `json:"rollout"`
	} `json:"spec"`
	Status PolicyStatus `json:"status"`
}

// Pace is spec.rollout. The schema gives the defaults.
type Pace struct {
	// Canary is a number, a percentage or a label selector.
	Canary      intstr.IntOrString `json:"canary"`
	MaxParallel intstr.IntOrString `json:"maxParallel"`
	Soak        metav1.Duration    `json:"soak"`
	Force       bool               `json:"force,omitempty"`
}

// Phase is how far the roll-out of one generation has come.
type Phase string

// The phases of a policy. Only an edit leaves any but the first.
const (
	Progressing Phase = "Progressing"
	Complete    Phase = "Complete"
	RolledBack  Phase = "RolledBack"
	Invalid     Phase = "Invalid"
)

// PolicyStatus holds, with the NodeGuardStates, all that a new leader needs to go on.
type PolicyStatus struct {
	ObservedGeneration int64    `json:"observedGeneration,omitempty"`
	Phase              Phase    `json:"phase,omitempty"`
	Target             Revision `json:"target"`
	LastGood           Revision `json:"lastGood"`
	// Message says why the roll-out has stopped.
	Message  string   `json:"message,omitempty"`
	Warnings []string `json:"warnings,omitempty"`
	// Nodes counts those that follow the policy, and Updated those that keep Target.
	Nodes      int                `json:"nodes"`
	Updated    int                `json:"updated"`
	Conditions []metav1.Condition `json:"conditions,omitempty"`
}

// Revision is one spec.policy. Its name comes from its text, which is empty if it has a mistake.
type Revision struct {
	Name string `json:"revision,omitempty"`
	Text string `json:"text,omitempty"`
}

// State is a NodeGuardState. It has the name of its Node, whose daemon creates it.
type State struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Spec              Assignment `json:"spec"`
	Status            Report     `json:"status"`
}

// Assignment is what the controller asks of a node.
type Assignment struct {
	Policy string `json:"policy,omitempty"`
	// Revision is the one to keep. To name the trial's confirms that.
	Revision string `json:"revision,omitempty"`
	Trial    *Trial `json:"trial,omitempty"`
}

// Trial asks a node to try a revision.
type Trial struct {
	// ID names the generation of the policy, so that each edit is tried once.
	ID       string          `json:"id"`
	Revision string          `json:"revision"`
	Soak     metav1.Duration `json:"soak"`
	Force    bool            `json:"force,omitempty"`
	Started  metav1.Time     `json:"started"`
	// Kubelet is the address and port at which the control plane dials the node.
	Kubelet string `json:"kubelet,omitempty"`
	// WasReady and KubeletAnswered are how the node was before. It is held to no more than that.
	WasReady        bool `json:"wasReady,omitempty"`
	KubeletAnswered bool `json:"kubeletAnswered,omitempty"`
}

// patience is how long either side waits for the other. It outlasts a change of leader.
func (t *Trial) patience() time.Duration { return max(30*time.Second, t.Soak.Duration) }

// Limit is when the node undoes the trial by itself.
func (t *Trial) Limit() time.Duration { return t.Soak.Duration + t.patience() }

// Progress is how far a node's trial has come.
type Progress string

// A node times the soak itself, so that Soaked also shows that it still reaches the API.
const (
	Trying Progress = "Trying"
	Soaked Progress = "Soaked"
	Failed Progress = "Failed"
)

// Report is what a daemon says of its node.
type Report struct {
	Policy string `json:"policy,omitempty"`
	// Revision is the one that the node keeps, and would go back to.
	Revision string   `json:"revision,omitempty"`
	Trial    string   `json:"trial,omitempty"`
	Progress Progress `json:"progress,omitempty"`
	Message  string   `json:"message,omitempty"`
	// ClosesKubelet is set during a forced trial whose rules keep the control plane from the kubelet.
	ClosesKubelet bool `json:"closesKubelet,omitempty"`
}
