package kube

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
)

const (
	// dialTimeout is short because at a cold start the API's Service address leads nowhere until
	// kube-proxy runs, and only a new connection finds out that it does.
	dialTimeout    = 5 * time.Second
	requestTimeout = time.Minute
)

// errNoClient stands for a failure that the connection has already reported.
var errNoClient = errors.New("no usable configuration for the Kubernetes API")

// connection hands out the API client, and reports when there is none or it gets no answer.
type connection struct {
	options  *Options
	problems *problems

	mu     sync.Mutex
	cached *rest.RESTClient
	text   []byte // of the kubeconfig from which cached was built
}

// client is called for each request, so a kubeconfig or token that appears or is renewed needs no restart.
func (c *connection) client() (*rest.RESTClient, error) {
	const key = "configuration"
	c.mu.Lock()
	defer c.mu.Unlock()
	text, _ := os.ReadFile(c.options.Kubeconfig) // load reports what is wrong
	if c.cached != nil && bytes.Equal(text, c.text) {
		return c.cached, nil
	}
	client, err := c.load()
	switch {
	case err == nil:
		c.cached, c.text = client, text
	case c.cached == nil:
		c.problems.set(key, NoteAPI, "no way to reach the Kubernetes API: %v; set --kubeconfig, or run in a pod with a service account token", err)
		return nil, errNoClient
	}
	c.problems.clear(key)
	return c.cached, nil
}

func (c *connection) load() (*rest.RESTClient, error) {
	config, err := c.options.Config()
	if err != nil {
		return nil, err
	}
	config.ContentType = runtime.ContentTypeJSON
	config.AcceptContentTypes = runtime.ContentTypeProtobuf + "," + runtime.ContentTypeJSON // custom resources have no protobuf
	config.NegotiatedSerializer = serializer.NewCodecFactory(newScheme()).WithoutConversion()
	transport, err := rest.TransportFor(config)
	if err != nil {
		return nil, err
	}
	return rest.UnversionedRESTClientForConfigAndClient(config, &http.Client{Transport: reachability{transport, c.problems}})
}

// Config returns the settings for a client of the API.
func (o *Options) Config() (*rest.Config, error) {
	config, err := LoadConfig(o.Kubeconfig)
	if err != nil {
		return nil, err
	}
	config.UserAgent = "portguard"
	config.QPS, config.Burst = 20, 100 // the default would stretch a paged list over seconds
	if config.Dial = o.Dial; o.Dial == nil {
		config.Dial = (&net.Dialer{Timeout: dialTimeout}).DialContext
	}
	return config, nil
}

// LoadConfig reads a kubeconfig or, with none, the pod's service account.
func LoadConfig(kubeconfig string) (*rest.Config, error) {
	if kubeconfig == "" {
		config, err := rest.InClusterConfig()
		if err == nil && config.CAFile == "" {
			err = errors.New("the service account's ca.crt is missing or damaged")
		}
		return config, err
	}
	file, err := (&clientcmd.ClientConfigLoadingRules{ExplicitPath: kubeconfig}).Load()
	if err != nil {
		return nil, err
	}
	config, err := clientcmd.NewDefaultClientConfig(*file, nil).ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		err = fmt.Errorf("%s names no current context with a server", kubeconfig)
	}
	return config, err
}

// reachability sits under client-go, which hides time-outs and hang-ups from those who watch.
type reachability struct {
	next     http.RoundTripper
	problems *problems
}

// RoundTrip implements http.RoundTripper.
func (r reachability) RoundTrip(request *http.Request) (*http.Response, error) {
	response, err := r.next.RoundTrip(request)
	switch {
	case err == nil:
		r.problems.clear(unreachable)
	case !errors.Is(err, context.Canceled) && !r.problems.has(unreachable): // the first cause stands for the whole outage
		r.problems.set(unreachable, NoteAPI, "the Kubernetes API at %s cannot be reached: %v; known members stay, and new ones are not seen", request.URL.Host, err)
	}
	return response, err
}
