//go:build cluster

package cluster

import (
	"flag"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"testing"
	"time"
)

var hold = flag.Bool("hold", false, "after a step has failed, keep the cluster until SIGUSR1, and then go on")

// patience bounds each wait, on an emulated machine that shares its cores.
const patience = 10 * time.Minute

type step struct {
	name string
	run  func(*testing.T)
}

// inOrder stops at the first failure, since each step starts from where the last one ended.
func inOrder(t *testing.T, steps ...step) (finished bool) {
	for _, s := range steps {
		if t.Run(s.name, s.run) {
			continue
		}
		if !*hold {
			return false
		}
		goOn := make(chan os.Signal, 1)
		signal.Notify(goOn, syscall.SIGUSR1)
		t.Logf("%s failed. To go on: kill -USR1 %d", s.name, os.Getpid())
		<-goOn
	}
	return true
}

// await ends the test unless check returns nil in time. The pauses grow, since a check takes CPU from what it waits for.
func await(t *testing.T, what string, check func() error) {
	t.Helper()
	start := time.Now()
	for logged := start; ; time.Sleep(min(time.Second+time.Since(start)/10, 10*time.Second)) {
		err := check()
		switch {
		case err == nil:
			return
		case time.Since(start) > patience:
			t.Fatalf("waiting until %s: %v", what, err)
		case time.Since(logged) > time.Minute:
			t.Logf("still waiting until %s: %.500v", what, err)
			logged = time.Now()
		}
	}
}

// contains turns a command's result into a check that its output holds some texts.
func contains(out string, err error) func(texts ...string) error {
	return func(texts ...string) error {
		for _, text := range texts {
			if err == nil && !strings.Contains(out, text) {
				return fmt.Errorf("no %q in:\n%s", text, out)
			}
		}
		return err
	}
}
