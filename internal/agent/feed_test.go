package agent_test

import (
	"errors"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"portguard/internal/agent/agenttest"
	"portguard/internal/lab/labtest"
)

var fromURL = strings.Replace(fromZoneFile, "files: [members.txt]", `urls: ["http://127.0.0.1:8080/members"], refresh: 1s`, 1)

// publish serves a list on the node. While that is empty, the server is out of order.
func publish(t *testing.T, n *agenttest.Node) *atomic.Value {
	var list atomic.Value
	list.Store("")
	listener := labtest.Keep(t, func() (net.Listener, error) { return n.Node.Listen("127.0.0.1:8080") })
	go func() {
		_ = http.Serve(listener, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			if text := list.Load().(string); text == "" {
				w.WriteHeader(http.StatusServiceUnavailable)
			} else {
				_, _ = io.WriteString(w, text)
			}
		}))
	}()
	return &list
}

func awaitFeedGap(t *testing.T, n *agenttest.Node) {
	t.Helper()
	labtest.Eventually(t, func() error {
		if !n.HasGap("feed") {
			return errors.New("status has no gap for the feed")
		}
		return nil
	})
}

func TestAListIsFetchedSavedAndUsedWhileItsServerIsDown(t *testing.T) {
	n := newNode(t)
	list := publish(t, n)
	n.Write(n.Config, fromURL)
	n.Expect(0, "there is no copy of http://127.0.0.1:8080/members yet", "check")
	n.Expect(2, "answers 503", "apply")
	n.Guards()

	list.Store(members)
	n.Expect(0, "Applied", "apply")
	list.Store("")
	n.Expect(0, "keeps its last good copy", "apply")
	n.Expect(0, "10.0.0.0/24", "check")
	n.AwaitStatus(true, true, "")

	n.Reboot()
	n.Expect(0, "Restored", "restore")
	n.Besiege(portA)
	n.Daemon(fromURL + "# edited\n")
	awaitFeedGap(t, n)
	n.Guards(portA)
}

func TestTheDaemonFollowsAList(t *testing.T) {
	n := newNode(t)
	list := publish(t, n)
	daemon := n.Daemon(fromURL)
	if awaitFeedGap(t, n); agenttest.Knock(n.Outsider.Namespace, n.Node.V4, portA) == nil {
		t.Fatal("a list that was never fetched leaves the port open")
	}
	list.Store(members + "203.0.113.9\n2001:db8:bad::9\n")
	n.AwaitGuards()

	list.Store("10.0.0.6\nfd00::6\n")
	awaitFeedGap(t, n)
	n.Guards()
	changes(t, n, false, "apply", "--force", "--dry-run")
	n.Expect(0, "", "apply", "--force")
	n.Guards(portA)

	labtest.Check(t, daemon.Stop(syscall.SIGTERM))
	n.Reboot()
	n.Expect(0, "Restored", "restore")
	n.Guards(portA)
}

func TestIncludedFilesAreFollowed(t *testing.T) {
	n := newNode(t)
	n.Daemon(guarding(portA) + "include: [conf.d/*.yaml]\n")
	more := n.Write(n.Path("conf.d/more.yaml"), "rules: [{name: more, ports: [kubelet], allow: [nodes]}]\n")
	n.AwaitGuards(portA, portB)

	n.Write(more, "rules: [")
	n.AwaitStatus(true, false, "more.yaml:")
	n.Guards(portA, portB)

	labtest.Check(t, os.Remove(more))
	n.AwaitGuards(portA)
}

const blocking = "zones:\n  abusers: {urls: [\"http://127.0.0.1:8080/abusers\"], refresh: 1s}\n"

func TestSavedListsAreUsedByTrialsRollbacksAndRestores(t *testing.T) {
	n := newNode(t)
	list := publish(t, n)
	list.Store(outsider4 + "\n" + outsider6 + "\n")
	text := strings.Replace(withCluster, "zones:\n", blocking, 1) + "block: [abusers]\n"
	n.Apply(text)
	list.Store("")

	try(n, text+"default: audit\n", "1h")
	n.Guards(everyPort...)
	try(n, withCluster, "1h")
	n.Guards(portA)
	n.Expect(0, "Rolled back", "rollback")
	n.Guards(everyPort...)
	n.Reboot()
	n.Expect(0, "Restored", "restore", "--fallback", "none")
	n.Guards(everyPort...)

	n.Daemon(text)
	try(n, withCluster, "1h")
	n.Guards(portA)
	n.Expect(0, "Rolled back", "rollback")
	n.Guards(everyPort...)
	try(n, text+"default: audit\n", "1h")
	n.Expect(0, "Confirmed", "confirm")
	n.Guards(everyPort...)
}

func TestTheDaemonHoldsABlockListThatHasNoCopy(t *testing.T) {
	n := newNode(t)
	list := publish(t, n)
	n.Daemon(withCluster + "block: [" + outsider4 + ", \"" + outsider6 + "\"]\n")
	n.Besiege(portB)
	n.Write(n.Config, strings.Replace(withCluster, "zones:\n", blocking, 1)+"block: [abusers]\n")
	awaitHeld(t, n, "`block` has no copy of http://127.0.0.1:8080/abusers")
	list.Store(outsider4 + "\n" + outsider6 + "\n")
	n.AwaitStatus(true, true, "")
	n.Guards(everyPort...)
}
