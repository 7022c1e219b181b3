//go:build apiserver

package plugin

import (
	"encoding/json"
	"io"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/remotecommand"
	"k8s.io/streaming/pkg/httpstream"
	"k8s.io/streaming/pkg/httpstream/spdy"
)

// call is one exec. Its stdin is nil unless the caller attached one.
type call struct {
	command        []string
	stdin          io.Reader
	stdout, stderr io.Writer
	// left is closed when the caller has gone.
	left <-chan bool
}

// container runs a call, and returns its exit status.
type container func(call) int

// kubelet serves exec for every Node. Like a container runtime, it ends no command whose caller leaves.
type kubelet struct {
	containers sync.Map // by pod
	running    atomic.Int32
}

func (k *kubelet) handler() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("/exec/{namespace}/{pod}/portguard", k.exec)
	return mux
}

func (k *kubelet) exec(w http.ResponseWriter, r *http.Request) {
	run, found := k.containers.Load(r.PathValue("pod"))
	if !found {
		http.NotFound(w, r)
		return
	}
	if _, err := httpstream.Handshake(r, w, []string{remotecommand.StreamProtocolV4Name}); err != nil {
		return
	}
	type opening struct {
		stream  httpstream.Stream
		replied <-chan struct{}
	}
	opened := make(chan opening, 4)
	conn := spdy.NewResponseUpgrader().UpgradeResponse(w, r, func(stream httpstream.Stream, replied <-chan struct{}) error {
		opened <- opening{stream, replied}
		return nil
	})
	if conn == nil {
		return
	}
	defer conn.Close()
	streams, wanted := map[string]httpstream.Stream{}, 3
	if r.URL.Query().Get(corev1.ExecStdinParam) == "1" {
		wanted++
	}
	for len(streams) < wanted {
		select {
		case o := <-opened:
			<-o.replied
			streams[o.stream.Headers().Get(corev1.StreamType)] = o.stream
		case <-conn.CloseChan():
			return
		}
	}
	k.running.Add(1)
	code := run.(container)(call{
		r.URL.Query()[corev1.ExecCommandParam], streams[corev1.StreamTypeStdin], streams[corev1.StreamTypeStdout], streams[corev1.StreamTypeStderr], conn.CloseChan(),
	})
	k.running.Add(-1)
	status := metav1.Status{Status: metav1.StatusSuccess}
	if code != 0 {
		status = metav1.Status{Status: metav1.StatusFailure, Reason: remotecommand.NonZeroExitCodeReason, Details: &metav1.StatusDetails{
			Causes: []metav1.StatusCause{{Type: remotecommand.ExitCodeCauseType, Message: strconv.Itoa(code)}},
		}}
	}
	_ = json.NewEncoder(streams[corev1.StreamTypeError]).Encode(status)
	for _, stream := range streams {
		_ = stream.Close()
	}
	// Hanging up first could lose what was written last.
	select {
	case <-conn.CloseChan():
	case <-time.After(time.Minute):
	}
}

// says is a container that answers every command alike.
func says(stdout, stderr string, code int) container {
	return func(c call) int {
		for piece := range slices.Chunk([]byte(stdout), 32<<10) {
			_, _ = c.stdout.Write(piece)
		}
		_, _ = io.WriteString(c.stderr, stderr)
		return code
	}
}

// hangs never answers.
func hangs(c call) int {
	<-c.left
	return 0
}
