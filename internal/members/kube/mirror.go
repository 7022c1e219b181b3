package kube

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net/url"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/apis/meta/internalversion"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/utils/clock"
)

// pageSize bounds how many whole objects are in memory at once, where the API cannot stream a list.
const pageSize = 100

// retries waits 10 to 20 s at most: less than client-go's minute, because a new node is shut out meanwhile.
var retries = wait.Backoff{Duration: 250 * time.Millisecond, Factor: 2, Jitter: 1, Cap: 10 * time.Second, Steps: math.MaxInt}

// mirror keeps one kind of the view in step with the API.
type mirror struct {
	store
	resource *resource
	scope    scope
}

func newMirror(s store) *mirror {
	return &mirror{store: s, resource: &resources[s.kind], scope: s.kind.scope(&s.cluster.options)}
}

func (m *mirror) run(ctx context.Context) {
	const (
		backoffReset = 2 * time.Minute
		// watchTime is longer than client-go's, since renewing thousands of watches is much of what an idle cluster costs.
		watchTime = 30 * time.Minute
	)
	defer m.cluster.problems.clear(problemKey("list", m.kind))
	defer m.cluster.problems.clear(problemKey("watch", m.kind))
	reflector := cache.NewReflectorWithOptions(
		&cache.ListWatch{ListWithContextFunc: m.list, WatchFuncWithContext: m.watch}, m.resource.object, m.store,
		cache.ReflectorOptions{Name: m.resource.String(), Backoff: &retries, MinWatchTimeout: watchTime})
	delay := retries.DelayWithReset(clock.RealClock{}, backoffReset)
	for ctx.Err() == nil {
		if err := reflector.ListAndWatchWithContext(ctx); m.isAbsent(err) {
			_ = m.Replace(nil, "")
			m.awaitDefinition(ctx)
		}
		sleep(ctx, delay())
	}
}

func (m *mirror) isAbsent(err error) bool { return m.resource.optional && apierrors.IsNotFound(err) }

// orAbsent turns a refusal into "not found" if the API does not serve the group at all. Anyone may ask that,
// so a role needs no rule for a network plugin that the cluster does not have.
func (m *mirror) orAbsent(ctx context.Context, err error) error {
	if !m.resource.optional || !apierrors.IsForbidden(err) {
		return err
	}
	if request, _ := m.get(m.resource.groupPath(), metav1.ListOptions{}); request != nil {
		if absent := request.Timeout(requestTimeout).Do(ctx).Error(); apierrors.IsNotFound(absent) {
			return absent
		}
	}
	return err
}

// list returns every object, stripped page by page. It ignores the reflector's options, which ask for the
// API server's cached copy: that comes in one piece whatever the limit, and may lack a member that was saved.
func (m *mirror) list(ctx context.Context, _ metav1.ListOptions) (_ runtime.Object, err error) {
	defer func() { m.note("list", err) }()
	all := &internalversion.List{}
	for options := (metav1.ListOptions{Limit: pageSize}); ; {
		records, position, err := m.page(ctx, options)
		if err != nil {
			return nil, m.orAbsent(ctx, err)
		}
		all.Items = append(all.Items, records...)
		all.ResourceVersion, options.Continue = position.GetResourceVersion(), position.GetContinue()
		if options.Continue == "" {
			return all, nil
		}
	}
}

func (m *mirror) page(ctx context.Context, options metav1.ListOptions) (records []runtime.Object, position metav1.ListInterface, err error) {
	request, err := m.getObjects(options)
	if err != nil {
		return nil, nil, err
	}
	page := m.resource.list.DeepCopyObject()
	if err := request.Timeout(requestTimeout).Do(ctx).Into(page); err != nil {
		return nil, nil, err
	}
	err = meta.EachListItem(page, func(object runtime.Object) error {
		records = append(records, m.put(object))
		return nil
	})
	return records, page.(metav1.ListInterface), err
}

func (m *mirror) watch(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
	options.Watch = true
	request, err := m.getObjects(options)
	if err != nil {
		return nil, err
	}
	events, err := request.MaxRetries(0).Watch(ctx) // the reflector backs off
	// A list takes the place of a stream that is refused, and speaks for itself.
	if err == nil || options.SendInitialEvents == nil {
		m.note("watch", err)
	}
	return events, err
}

// awaitDefinition returns when a CustomResourceDefinition for the resource exists, and otherwise after
// 5 to 10 minutes. If it cannot watch it returns at once, and the caller's retries become polling.
func (m *mirror) awaitDefinition(ctx context.Context) {
	patience := wait.Jitter(5*time.Minute, 1)
	if m.kind == serviceCIDRs { // built in: only an upgrade brings it
		sleep(ctx, patience)
		return
	}
	request, err := m.get("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", metav1.ListOptions{
		Watch: true, ResourceVersion: "0", FieldSelector: "metadata.name=" + m.resource.String(), TimeoutSeconds: new(int64(patience.Seconds())),
	})
	if err != nil {
		return
	}
	events, err := request.SetHeader("Accept", "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1").MaxRetries(0).Watch(ctx)
	if err == nil {
		<-events.ResultChan()
		events.Stop()
	}
}

func (m *mirror) getObjects(options metav1.ListOptions) (*rest.Request, error) {
	options.FieldSelector, options.LabelSelector = m.scope.fields, m.scope.labels
	return m.get(m.resource.path(m.scope.namespace), options)
}

func (m *mirror) get(path string, options metav1.ListOptions) (*rest.Request, error) {
	client, err := m.cluster.api.client()
	if err != nil {
		return nil, err
	}
	return client.Get().AbsPath(path).SpecificallyVersionedParams(&options, metav1.ParameterCodec, metav1.SchemeGroupVersion), nil
}

// note records how a list or a watch went.
func (m *mirror) note(verb string, err error) {
	key := problemKey(verb, m.kind)
	declined := apierrors.IsForbidden(err) && slices.Contains(declinableKinds, m.kind)
	if isReported(err) {
		return
	}
	refused := err != nil && !m.isAbsent(err)
	if m.setRefused(refused, declined); refused && !declined {
		m.cluster.problems.set(key, NoteAPI, "cannot %s %s: %s", verb, m.resource, withAdvice(err))
	} else {
		m.cluster.problems.clear(key)
	}
}

func problemKey(verb string, k kind) string { return fmt.Sprint(verb, k) }

// isReported tells the failures that the connection reports, once for all requests.
func isReported(err error) bool {
	var noAnswer *url.Error
	return errors.Is(err, errNoClient) || errors.Is(err, context.Canceled) || errors.As(err, &noAnswer)
}

func withAdvice(err error) string {
	switch {
	case apierrors.IsForbidden(err):
		return err.Error() + "; grant this in portguard's ClusterRole or Role"
	case apierrors.IsUnauthorized(err):
		return err.Error() + "; renew the token or the kubeconfig"
	default:
		return err.Error()
	}
}
