// Package controller watches the cluster once for all its nodes, and publishes the members for their daemons.
package controller

import (
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"time"

	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"

	"portguard/internal/members"
	"portguard/internal/members/kube"
	"portguard/internal/policy/config"
)

// requestTime is the API server's own limit on a request.
const requestTime = time.Minute

// Options sets up the controller.
type Options struct {
	// Source is the policy whose selectors are published.
	Source config.Source
	Kube   kube.Options
}

// Run stands for election, and publishes while it leads, until ctx ends.
func Run(ctx context.Context, options Options) (err error) {
	if options.Kube, err = options.Kube.WithDefaults(); err != nil {
		return err
	}
	if options.Source.Path, err = filepath.Abs(options.Source.Path); err != nil {
		return err
	}
	settings, err := options.Kube.Config()
	if err != nil {
		return fmt.Errorf("no way to reach the Kubernetes API: %w; set --kubeconfig, or run in a pod with a service account token", err)
	}
	settings.QPS = -1 // the publisher paces itself
	settings.Timeout = requestTime
	core, err := corev1client.NewForConfig(settings)
	if err != nil {
		return err
	}
	// On the host's network two replicas can have one host name.
	host, _ := os.Hostname()
	lock, err := newLease(settings, options.Kube.Namespace, options.Kube.Publication, host+"_"+rand.Text())
	if err != nil {
		return err
	}

	log := options.Kube.Logger
	ctx = kube.RouteKlog(ctx, log)
	options.Kube.Wake, options.Kube.Publishing = members.NewSignal(), true
	files := members.FollowFiles(ctx, options.Source, options.Kube.Wake, log)
	return lock.campaign(ctx, func(ctx context.Context) {
		log.Info("leading", "identity", lock.Identity())
		if err := newPublisher(options.Kube, files, core.ConfigMaps(options.Kube.Namespace), lock).run(ctx); err != nil {
			log.Error("cannot follow the cluster", "error", err)
		}
		log.Info("no longer leading")
	})
}
