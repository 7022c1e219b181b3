//go:build chart

// Package chart checks what the Helm chart renders. test/cluster runs it.
package chart

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/yaml"

	"portguard/internal/lab/labtest"
)

const chartDir = "../../deploy/helm/portguard"

// helm returns Helm's standard output, or its complaints as an error.
func helm(args ...string) (string, error) {
	cmd := exec.Command(cmp.Or(os.Getenv("HELM"), "helm"), args...)
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		return "", errors.Join(err, errors.New(string(out)+stderr.String()))
	}
	return string(out), nil
}

func template(args ...string) (string, error) {
	return helm(append([]string{"template", "portguard", chartDir, "--namespace=kube-system"}, args...)...)
}

// objects holds Kubernetes objects by "Kind/name".
type objects map[string]map[string]any

func render(t *testing.T, args ...string) objects {
	t.Helper()
	text, err := template(args...)
	labtest.Check(t, err)
	return parse(t, text)
}

func parse(t *testing.T, text string) objects {
	t.Helper()
	all := objects{}
	for decoder := yaml.NewYAMLToJSONDecoder(strings.NewReader(text)); ; {
		var object unstructured.Unstructured
		err := decoder.Decode(&object.Object)
		if errors.Is(err, io.EOF) {
			return all
		}
		labtest.Check(t, err)
		if object.Object != nil {
			all[object.GetKind()+"/"+object.GetName()] = object.Object
		}
	}
}

// get returns an object, and fails if it has a field that its type lacks.
func get[T any](t *testing.T, all objects, key string) (object T) {
	t.Helper()
	if all[key] == nil {
		t.Fatalf("there is no %s", key)
	}
	labtest.Check(t, runtime.DefaultUnstructuredConverter.FromUnstructuredWithValidation(all[key], &object, true))
	return object
}

// custom is an object of a CRD.
type custom struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Spec              map[string]any `json:"spec"`
}

func guardPod(t *testing.T, all objects) corev1.PodTemplateSpec {
	t.Helper()
	return get[appsv1.DaemonSet](t, all, "DaemonSet/portguard").Spec.Template
}

func policyText(t *testing.T, values string) string {
	t.Helper()
	return get[corev1.ConfigMap](t, render(t, values), "ConfigMap/portguard").Data["config.yaml"]
}

func contains(text, want string) error {
	if !strings.Contains(text, want) {
		return fmt.Errorf("no %q in:\n%s", want, text)
	}
	return nil
}

func file(t *testing.T, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "file")
	labtest.Check(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	labtest.Check(t, err)
	return string(text)
}
