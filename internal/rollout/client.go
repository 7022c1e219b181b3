package rollout

import (
	"context"
	"encoding/json"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/tools/cache"

	"portguard/internal/members"
)

const requestTime = time.Minute

// resource is a client for objects of one kind.
type resource[T any] struct{ client dynamic.ResourceInterface }

func decode[T any](object *unstructured.Unstructured, err error) (*T, error) {
	if err != nil {
		return nil, err
	}
	typed := new(T)
	return typed, runtime.DefaultUnstructuredConverter.FromUnstructured(object.Object, typed)
}

func (r resource[T]) get(ctx context.Context, name string) (*T, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTime)
	defer cancel()
	return decode[T](r.client.Get(ctx, name, metav1.GetOptions{}))
}

// replace sets the spec or the status of an object. Given a resource version, it fails if the object has changed since.
func (r resource[T]) replace(ctx context.Context, name, resourceVersion, part string, value any) (*T, error) {
	steps := []map[string]any{{"op": "add", "path": "/" + part, "value": value}}
	if resourceVersion != "" {
		steps = append(steps, map[string]any{"op": "replace", "path": "/metadata/resourceVersion", "value": resourceVersion})
	}
	patch, err := json.Marshal(steps)
	if err != nil {
		return nil, err
	}
	var subresource []string
	if part == "status" {
		subresource = []string{part}
	}
	ctx, cancel := context.WithTimeout(ctx, requestTime)
	defer cancel()
	return decode[T](r.client.Patch(ctx, name, types.JSONPatchType, patch, metav1.PatchOptions{}, subresource...))
}

// mirror holds the objects as the API last showed them.
type mirror[T any] struct {
	store  cache.Store
	synced func() bool
}

// follow raises wake at each change, until ctx ends.
func (r resource[T]) follow(ctx context.Context, fieldSelector string, wake members.Signal) mirror[T] {
	store, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ListerWatcher: &cache.ListWatch{
			ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
				options.FieldSelector = fieldSelector
				return r.client.List(ctx, options)
			},
			WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
				options.FieldSelector = fieldSelector
				return r.client.Watch(ctx, options)
			},
		},
		ObjectType: &unstructured.Unstructured{},
		Transform: func(object any) (any, error) {
			raw, ok := object.(*unstructured.Unstructured)
			if !ok {
				return object, nil
			}
			raw.SetManagedFields(nil)
			return decode[T](raw, nil)
		},
		Handler: cache.ResourceEventHandlerFuncs{
			AddFunc: func(any) { wake.Raise() }, UpdateFunc: func(_, _ any) { wake.Raise() }, DeleteFunc: func(any) { wake.Raise() },
		},
	})
	go informer.RunWithContext(ctx)
	return mirror[T]{store, informer.HasSynced}
}

func (m mirror[T]) list() (all []*T) {
	for _, object := range m.store.List() {
		all = append(all, object.(*T))
	}
	return all
}

func sleep(ctx context.Context, d time.Duration, wake members.Signal) {
	select {
	case <-ctx.Done():
	case <-wake:
	case <-time.After(d):
	}
}
