package demo_test

import (
	"bufio"
	"bytes"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"portguard/internal/lab/demo"
	"portguard/internal/lab/labtest"
)

// scratch returns a directory for temporary files, and checks at the end that it is empty and so holds no mount.
func scratch(t *testing.T) string {
	t.Helper()
	labtest.NeedRoot(t)
	dir := t.TempDir()
	t.Cleanup(func() {
		if left, err := os.ReadDir(dir); err != nil || len(left) > 0 {
			t.Errorf("left behind: %v, %v", left, err)
		}
	})
	return dir
}

func command(t *testing.T) *exec.Cmd {
	t.Helper()
	dir := scratch(t)
	cmd := exec.CommandContext(t.Context(), labtest.Binary(t), "demo")
	// The demo must heed none of the user's settings, and run no other program.
	cmd.Env = []string{"TMPDIR=" + dir, "PATH=", "PORTGUARD_STATE_DIR=" + dir + "/state", "PORTGUARD_MODE=audit"}
	return cmd
}

func TestTheDemoRunsToItsEnd(t *testing.T) {
	t.Parallel()
	output, err := command(t).CombinedOutput()
	if err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	for _, want := range []string{"200 OK", "dropped by the eBPF fast path", "dropped by nftables", "Every step behaved"} {
		if !bytes.Contains(output, []byte(want)) {
			t.Errorf("no %q in:\n%s", want, output)
		}
	}
}

func TestAnInterruptedDemoCleansUp(t *testing.T) {
	t.Parallel()
	for _, signal := range []syscall.Signal{syscall.SIGINT, syscall.SIGHUP} {
		cmd := command(t)
		var stderr bytes.Buffer
		cmd.Stderr = &stderr
		stdout, err := cmd.StdoutPipe()
		labtest.Check(t, err, cmd.Start())
		for lines := bufio.NewScanner(stdout); lines.Scan(); {
			if strings.Contains(lines.Text(), "status:") {
				labtest.Check(t, cmd.Process.Signal(signal))
			}
		}
		if err := cmd.Wait(); cmd.ProcessState.ExitCode() != 2 || !strings.Contains(stderr.String(), "interrupted") {
			t.Errorf("after %s: %v: %s", signal, err, &stderr)
		}
	}
}

func TestTheDemoFailsWhenTheGuardDoes(t *testing.T) {
	t.Setenv("TMPDIR", scratch(t))
	var output strings.Builder
	err := demo.Run(t.Context(), labtest.NeedProgram(t, "false"), &output)
	if err == nil || !strings.Contains(err.Error(), "step 2 failed") || strings.Contains(output.String(), "dropped") {
		t.Errorf("with a daemon that does nothing: %v\n%s", err, &output)
	}
}
