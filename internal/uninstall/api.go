// Package uninstall takes the guard off every node of a DaemonSet.
//
// Deleting a pod opens nothing, so the DaemonSet is first turned to clean-up: its pods
// run `portguard uninstall node`, and each becomes Ready once its node is clean.
package uninstall

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"portguard/internal/members/kube"
)

const requestTimeout = 30 * time.Second

// API is a Kubernetes API server.
type API struct {
	client *http.Client
	url    string
}

// Connect returns the API that a kubeconfig names or, with none, that of the pod's cluster. It sends no request.
func Connect(kubeconfig string) (*API, error) {
	config, err := kube.LoadConfig(kubeconfig)
	if err != nil {
		return nil, fmt.Errorf("no way to reach the Kubernetes API: %w; set --kubeconfig", err)
	}
	client, err := rest.HTTPClientFor(config)
	if err != nil {
		return nil, err
	}
	return &API{client: client, url: strings.TrimSuffix(config.Host, "/")}, nil
}

// ForgetCondition takes a condition off a Node, if it is there.
func (a *API) ForgetCondition(ctx context.Context, node, condition string) error {
	patch := fmt.Sprintf(`{"status": {"conditions": [{"type": %q, "$patch": "delete"}]}}`, condition)
	return a.call(ctx, http.MethodPatch, "/api/v1/nodes/"+node+"/status", patch, &struct{}{})
}

// call makes one request, and decodes the answer. A body is a strategic merge patch.
func (a *API) call(ctx context.Context, method, path, body string, answer any) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, method, a.url+path, strings.NewReader(body))
	if err != nil {
		return err
	}
	request.Header.Set("Content-Type", string(types.StrategicMergePatchType))
	response, err := a.client.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		var status metav1.Status
		_ = json.NewDecoder(response.Body).Decode(&status) // a proxy's answer has no message
		return fmt.Errorf("the API server answered %s: %s", response.Status, status.Message)
	}
	return json.NewDecoder(response.Body).Decode(answer)
}
