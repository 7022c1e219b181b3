package fleet

import (
	"bufio"
	"encoding/json"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"portguard/internal/lab/labtest"
)

type object = map[string]any

// browser is one tab of a headless Chromium, driven over its DevTools pipe. It runs in a namespace with no network.
type browser struct {
	t        *testing.T
	commands *os.File
	answers  *bufio.Reader
	session  string
	lastID   int
	// requests holds the URLs that the page has asked for, and complaints its errors.
	requests, complaints []string
}

func newBrowser(t *testing.T) *browser {
	program, namespace := labtest.NeedProgram(t, "chromium"), labtest.Namespace(t)
	theirIn, commands, err := os.Pipe()
	labtest.Check(t, err)
	answers, theirOut, err := os.Pipe()
	labtest.Check(t, err, answers.SetReadDeadline(time.Now().Add(5*time.Minute)))
	// Not t.TempDir, which fails the test if a helper process of the browser's writes there as it ends.
	home, err := os.MkdirTemp("", "portguard-browser-")
	labtest.Check(t, err)
	// Namespaces need root, and as root Chromium starts only without its sandbox.
	cmd := exec.Command(program, "--headless", "--no-sandbox", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
		"--disable-component-update", "--disable-sync", "--disable-dev-shm-usage", "--hide-scrollbars", "--remote-debugging-pipe", "--user-data-dir="+home)
	cmd.Env, cmd.ExtraFiles = append(os.Environ(), "HOME="+home, "TMPDIR="+home), []*os.File{theirIn, theirOut}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	process, err := namespace.Start(cmd)
	labtest.Check(t, err, theirIn.Close(), theirOut.Close())
	t.Cleanup(func() {
		_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL)
		_, _, _, _ = process.Wait(), commands.Close(), answers.Close(), os.RemoveAll(home)
	})

	b := &browser{t: t, commands: commands, answers: bufio.NewReader(answers)}
	var tab struct{ TargetID, SessionID string }
	b.call("Target.createTarget", object{"url": "about:blank"}, &tab)
	b.call("Target.attachToTarget", object{"targetId": tab.TargetID, "flatten": true}, &tab)
	b.session = tab.SessionID
	for _, domain := range []string{"Network", "Log", "Runtime", "Page"} {
		b.call(domain+".enable", object{}, nil)
	}
	return b
}

type message struct {
	ID                    int
	Method                string
	Params, Result, Error json.RawMessage
}

// await reads up to the message that matches, and notes the events on the way.
func (b *browser) await(matches func(message) bool) (m message) {
	b.t.Helper()
	for !matches(m) {
		text, err := b.answers.ReadBytes(0)
		labtest.Check(b.t, err)
		m = message{}
		labtest.Check(b.t, json.Unmarshal(text[:len(text)-1], &m))
		switch m.Method {
		case "Network.requestWillBeSent":
			var event struct{ Request struct{ URL string } }
			labtest.Check(b.t, json.Unmarshal(m.Params, &event))
			b.requests = append(b.requests, event.Request.URL)
		case "Log.entryAdded", "Runtime.exceptionThrown":
			if m.Method != "Log.entryAdded" || strings.Contains(string(m.Params), `"level":"error"`) {
				b.complaints = append(b.complaints, string(m.Params))
			}
		}
	}
	return m
}

func (b *browser) send(method string, params object) {
	b.t.Helper()
	b.lastID++
	command := object{"id": b.lastID, "method": method, "params": params}
	if b.session != "" {
		command["sessionId"] = b.session
	}
	text, err := json.Marshal(command)
	labtest.Check(b.t, err)
	_, err = b.commands.Write(append(text, 0))
	labtest.Check(b.t, err)
}

func (b *browser) call(method string, params object, result any) {
	b.t.Helper()
	b.send(method, params)
	if m := b.await(func(m message) bool { return m.ID == b.lastID }); m.Error != nil {
		b.t.Fatalf("%s: %s", method, m.Error)
	} else if result != nil {
		labtest.Check(b.t, json.Unmarshal(m.Result, result))
	}
}

func (b *browser) open(url string) {
	b.requests = nil
	b.send("Page.navigate", object{"url": url})
	b.await(func(m message) bool {
		return m.Method == "Page.frameNavigated" && strings.Contains(string(m.Params), url)
	})
	b.await(func(m message) bool { return m.Method == "Page.loadEventFired" })
}

// evaluate returns the value of an expression, as text.
func (b *browser) evaluate(expression string) string {
	b.t.Helper()
	var answer struct {
		Result           struct{ Value string }
		ExceptionDetails json.RawMessage
	}
	if b.call("Runtime.evaluate", object{"expression": "String(" + expression + ")"}, &answer); answer.ExceptionDetails != nil {
		b.t.Fatalf("%s: %s", expression, answer.ExceptionDetails)
	}
	return answer.Result.Value
}
