//go:build apiserver

package apiserver

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/rest"

	"portguard/internal/members/kube/publication"
)

// crowd is many simulated daemons. Each has a connection of its own and a real daemon's two watches, and only counts what comes.
type crowd struct {
	// received counts bytes on the wire, and published the changes to the publication.
	received, published atomic.Int64

	readers sync.WaitGroup
	cancel  context.CancelFunc
}

// gather returns once every daemon has its first lists.
func gather(b *testing.B, daemons int) *crowd {
	ctx, cancel := context.WithCancel(b.Context())
	c := &crowd{cancel: cancel}
	b.Cleanup(c.disperse)
	inParallel(b, daemons, func(i int) error {
		client, err := rest.HTTPClientFor(&rest.Config{
			Host: api.URL(), BearerToken: daemonToken, TLSClientConfig: rest.TLSClientConfig{CAFile: api.CAFile},
			Dial: func(dialCtx context.Context, network, address string) (net.Conn, error) {
				conn, err := control.DialContext(dialCtx, network, address)
				if err != nil {
					return nil, err
				}
				context.AfterFunc(ctx, func() { _ = conn.Close() })
				return countingConn{conn, &c.received}, nil
			},
		})
		if err != nil {
			return err
		}
		if err := c.watch(ctx, b, client, nodesPath+"?fieldSelector=metadata.name%3D"+scaleName(i), 1, new(atomic.Int64)); err != nil {
			return err
		}
		return c.watch(ctx, b, client, allParts+"%3D"+publication.DefaultName, publication.Shards+1, &c.published)
	})
	return c
}

func (c *crowd) disperse() {
	c.cancel()
	c.readers.Wait()
}

// watch reads a streaming list of so many objects, and goes on counting their changes.
func (c *crowd) watch(ctx context.Context, b *testing.B, client *http.Client, path string, objects int, changes *atomic.Int64) error {
	const streaming = "&watch=true&sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true&timeoutSeconds=1800"
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, api.URL()+path+streaming, nil)
	if err != nil {
		return err
	}
	request.Header.Set("Accept", "application/vnd.kubernetes.protobuf")
	response, err := client.Do(request) // its body ends with ctx
	if err != nil {
		return err
	}
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("watch %s: %s", path, response.Status)
	}
	for range objects {
		if event, err := nextEvent(response.Body); err != nil || event != watch.Added {
			return fmt.Errorf("list %s: got %q, %w", path, event, err)
		}
	}
	c.readers.Go(func() {
		for {
			event, err := nextEvent(response.Body)
			if err != nil {
				if ctx.Err() == nil {
					b.Errorf("a watch ended early: %v", err)
				}
				return
			}
			if event != watch.Bookmark {
				changes.Add(1)
			}
		}
	})
	return nil
}

func nextEvent(stream io.Reader) (watch.EventType, error) {
	var length uint32
	if err := binary.Read(stream, binary.BigEndian, &length); err != nil {
		return "", err
	}
	frame := make([]byte, length)
	if _, err := io.ReadFull(stream, frame); err != nil {
		return "", err
	}
	var event metav1.WatchEvent
	err := event.Unmarshal(frame)
	return watch.EventType(event.Type), err
}

type countingConn struct {
	net.Conn
	count *atomic.Int64
}

func (c countingConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	c.count.Add(int64(n))
	return n, err
}
