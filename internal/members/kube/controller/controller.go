// Package controller watches the cluster once for all its nodes, publishes the members for their daemons,
// and rolls NodeGuardPolicies out.
package controller

import (
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"time"

	"k8s.io/client-go/dynamic"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"

	"portguard/internal/members"
	"portguard/internal/members/kube"
	"portguard/internal/policy/config"
	"portguard/internal/rollout"
)

// requestTime is the API server's own limit on a request.
const requestTime = time.Minute

// Options sets up the controller.
type Options struct {
	// Source is the policy whose selectors are published.
	Source config.Source
	Kube   kube.Options
}

// Run stands for election, and works while it leads, until ctx ends.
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
	settings.QPS = -1                             // the publisher and the roll-out pace themselves
	custom, err := dynamic.NewForConfig(settings) // with no time limit, which would end its watches
	if err != nil {
		return err
	}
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
		defer log.Info("no longer leading")
		rollouts := &rollout.Controller{Client: custom, Logger: log, NeedsChanged: options.Kube.Wake}
		publisher := newPublisher(options.Kube, policies{file: files, rollouts: rollouts, log: log}, core.ConfigMaps(options.Kube.Namespace), lock)
		if err := publisher.follow(ctx); err != nil {
			log.Error("cannot follow the cluster", "error", err)
			return
		}
		rollouts.Nodes, rollouts.Leads = publisher.cluster.Nodes, func() bool {
			_, held := lock.held()
			return held
		}
		var work sync.WaitGroup
		work.Go(func() { rollouts.Run(ctx) })
		publisher.run(ctx)
		work.Wait()
	})
}
