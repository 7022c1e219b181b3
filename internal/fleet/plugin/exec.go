package plugin

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strings"
	"sync"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/remotecommand"
	"k8s.io/client-go/util/exec"
	"k8s.io/streaming/pkg/httpstream"

	"portguard/internal/console"
	"portguard/internal/fleet"
)

var errNoPod = errors.New("no pod of portguard's is on the node")

// relayedRequest is the API server's account of its own request, which buries the cause.
var relayedRequest = regexp.MustCompile(`^.*error sending request: Post "[^"]*": `)

// silence is the state of a node that could not be asked.
func silence(err error) fleet.State {
	if errors.Is(err, errNoPod) {
		return fleet.NoPod
	}
	return fleet.NoAnswer
}

// stream runs portguard on a node until it ends or ctx does. Exit status 1 is an answer, and no error.
func (c *cluster) stream(ctx context.Context, n *node, args []string, stdin io.Reader, stdout io.Writer, stderr *firstWords) error {
	executor, err := c.executor(n, args, stdin != nil)
	if err != nil {
		return err
	}
	// client-go does not heed ctx while it waits for the connection to be upgraded.
	ended := make(chan error, 1)
	go func() {
		ended <- executor.StreamWithContext(ctx, remotecommand.StreamOptions{Stdin: stdin, Stdout: stdout, Stderr: stderr})
	}()
	select {
	case err = <-ended:
	case <-ctx.Done():
	}
	exit, exited := errors.AsType[exec.CodeExitError](err)
	switch said := stderr.String(); {
	case ctx.Err() != nil:
		err = context.Cause(ctx)
	case err == nil || exited && exit.Code == 1:
		return nil
	case exited && (strings.Contains(said, "unknown command") || strings.Contains(said, "unknown flag")):
		return errors.New("its portguard is older than this plugin; upgrade it")
	case exited:
		return errors.New(cmp.Or(strings.TrimPrefix(said, "portguard: "), err.Error()))
	}
	if err = errors.New(relayedRequest.ReplaceAllString(err.Error(), "")); n.down {
		return fmt.Errorf("the Node is not Ready: %w", err)
	}
	return err
}

// executor speaks WebSocket or else, as kubectl does, SPDY.
func (c *cluster) executor(n *node, args []string, stdin bool) (remotecommand.Executor, error) {
	switch {
	case n.pod == nil:
		return nil, errNoPod
	case n.pod.trouble != "":
		return nil, fmt.Errorf("its pod is not running (%s)", n.pod.trouble)
	}
	options := &corev1.PodExecOptions{Container: container, Command: append([]string{"portguard"}, args...), Stdin: stdin, Stdout: true, Stderr: true}
	url := c.client.Post().Namespace(n.pod.namespace).Resource("pods").Name(n.pod.name).SubResource("exec").VersionedParams(options, c.params).URL()
	websocket, err := remotecommand.NewWebSocketExecutor(c.config, http.MethodGet, url.String())
	if err != nil {
		return nil, err
	}
	spdy, err := remotecommand.NewSPDYExecutor(c.config, http.MethodPost, url)
	if err != nil {
		return nil, err
	}
	return remotecommand.NewFallbackExecutor(websocket, spdy, func(err error) bool {
		return httpstream.IsUpgradeFailure(err) || httpstream.IsHTTPSProxyError(err)
	})
}

// ask returns what portguard prints on a node, within the limits of time and size.
func (a *app) ask(ctx context.Context, c *cluster, n *node, args ...string) ([]byte, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, a.timeout, a.errLate())
	defer cancel()
	ctx, refuse := context.WithCancelCause(ctx)
	defer refuse(nil)
	answer, stderr := &boundedAnswer{refuse: refuse}, &firstWords{}
	if err := c.stream(ctx, n, args, nil, answer, stderr); err != nil {
		return nil, err
	}
	if said := stderr.String(); answer.text.Len() == 0 && said != "" {
		return nil, errors.New(said)
	}
	return answer.text.Bytes(), nil
}

func (a *app) errLate() error { return fmt.Errorf("no answer within %s", a.timeout) }

type boundedAnswer struct {
	text   bytes.Buffer
	refuse context.CancelCauseFunc
}

func (b *boundedAnswer) Write(text []byte) (int, error) {
	if b.text.Len()+len(text) > fleet.MaxSize {
		b.refuse(fmt.Errorf("its answer is refused: %w", fleet.ErrTooLarge))
		return 0, fleet.ErrTooLarge
	}
	return b.text.Write(text)
}

// firstWords keeps the start of what a command writes to stderr.
type firstWords struct {
	// heard, if it is set, is called at each write, with all that is kept.
	heard func(string)

	mu   sync.Mutex
	text []byte
}

func (w *firstWords) Write(text []byte) (int, error) {
	const most = 2000
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.text = append(w.text, text[:min(len(text), most-len(w.text))]...); w.heard != nil {
		w.heard(string(w.text))
	}
	return len(text), nil
}

func (w *firstWords) String() string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return strings.TrimSpace(string(w.text))
}

// askAll calls ask for the chosen nodes, some at a time, and take for one answer at a time.
// After an interrupt the nodes that are left fail at once, so what has been heard can still be shown.
func askAll[T any](a *app, c *cluster, ask func(*node) (T, error), take func(*node, T, error)) {
	var mu sync.Mutex
	var group errgroup.Group
	group.SetLimit(a.parallel)
	line := progress{out: a.stderr, total: len(c.chosen)}
	line.show()
	defer line.erase()
	for _, n := range c.chosen {
		group.Go(func() error {
			answer, err := ask(n)
			mu.Lock()
			defer mu.Unlock()
			take(n, answer, err)
			line.count(err == nil)
			return nil
		})
	}
	_ = group.Wait()
}

// progress is a line that is rewritten in place, on a terminal only.
type progress struct {
	out                     *console.Printer
	total, answered, failed int
	width                   int
}

func (p *progress) count(answered bool) {
	if answered {
		p.answered++
	} else {
		p.failed++
	}
	p.show()
}

func (p *progress) show() {
	text := fmt.Sprintf("%d of %d nodes have answered", p.answered, p.total)
	if p.failed > 0 {
		text += fmt.Sprintf(", and %d will not", p.failed)
	}
	if p.width = len(text); p.out.Terminal {
		fmt.Fprint(p.out, "\r", text)
	}
}

func (p *progress) erase() {
	if p.out.Terminal {
		fmt.Fprint(p.out, "\r", strings.Repeat(" ", p.width), "\r")
	}
}
